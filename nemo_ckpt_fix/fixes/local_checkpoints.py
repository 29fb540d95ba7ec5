"""nvidia-resiliency-ext's LocalCheckpointManager. It names, replicates and deletes the files."""

import functools
import sys
import uuid
from contextvars import ContextVar
from types import ModuleType
from typing import IO, Any

import torch
import wrapt

from ..checkpoint import local_load
from ..checkpoint.local_save import LocalSave, sealing
from ..checkpoint.writing import write
from ..distributed import calls
from ..distributed.attempt import Attempt
from ..distributed.lockstep import LockStep
from ..patching import gates
from ..patching.patch import Patch, replaces, wraps
from ..patching.wrappers import Call, changed
from ..storage.paths import locate
from ..transfer import buffers
from ..undo import overriding, setting
from . import catalog
from .dcp import shutdown
from .megatron.calls import to_search

#: A save asks for the latest checkpoint too, to see that every rank has its files.
_is_saving: ContextVar[bool] = ContextVar("is saving", default=False)


def _gate(module: ModuleType) -> None:
    manager = module.BaseCheckpointManager
    gates.need_parameters(manager.save, "state_dict iteration is_async")
    gates.need(gates.words(manager.save), "_save_fn find_latest", manager.__name__)


def _manager_gate(module: ModuleType) -> None:
    manager = module.LocalCheckpointManager
    gates.need_parameters(manager._local_ckpt_path_from_id, "ckpt_id is_dirty")
    gates.need_parameters(manager._save, "state_dict ckpt_id")
    gates.need(gates.words(manager.find_latest), "globally_available_ids", manager.__name__)


BASE_MANAGER, LOCAL_MANAGER = Patch(_gate), Patch(_manager_gate)


@wraps("BaseCheckpointManager.save", BASE_MANAGER)
def save(call: Call) -> object:
    return calls.numbered(
        None,
        # Each rank has a directory of its own, so only the iteration tells two saves apart.
        lambda: ("", dict(call.arguments)),
        lambda ticket: _save(ticket, call),
    )


def _save(ticket: calls.NumberedCall, call: Call) -> Any:
    manager = call.instance
    manager, given = call.instance, call.arguments
    is_known = hasattr(manager, "local_ckpt_dir") and not changed(manager, "_save_fn")
    if not (is_known and catalog.ENGINE.is_applied(catalog.LOCAL)):
        ticket.leave_to_stock()
        return _save_as_upstream(manager, given["is_async"], call.run)
    undo = functools.partial(manager._cleanup_failed_save, given["iteration"])
    whole = LocalSave(ticket, locate(manager.local_ckpt_dir), undo, _errors(), _subgroups(manager))
    write_file = functools.partial(_write_file, manager)

    def blocking() -> Any:
        with overriding(manager, _save_fn=functools.partial(whole.write_now, write_file)):
            return _as_part_of_a_save(call.run)

    def in_the_background() -> Any:
        live = {each.data_ptr() for each in given["state_dict"].tensors if each.is_cpu}
        request = call.run()
        (states,) = request.async_fn_args
        job = whole.snapshot(write_file, states, live)
        finalizers = [functools.partial(_as_part_of_a_save, each) for each in request.finalize_fns]
        finalize = functools.partial(whole.finalize, finalizers)
        return request._replace(async_fn=write, async_fn_args=(job,), finalize_fns=[finalize])

    shutdown.register()
    job_id = vars(manager).setdefault("_nemo_ckpt_fix_job_id", uuid.uuid4().hex)
    state = to_search(getattr(given["state_dict"], "sharded_state_dict", None))
    return whole.run(job_id, state, in_the_background if given["is_async"] else blocking)


def _save_as_upstream(manager: Any, is_async: bool, ticket: Any) -> Any:
    """Wait for the GPU before nvrx copies the tensors, and again before it writes the copies."""
    write_all = manager._save_fn

    def write_once_copied(*args: Any, **kwargs: Any) -> Any:
        buffers.wait_for_gpus()
        return write_all(*args, **kwargs)

    buffers.wait_for_gpus()
    if is_async:  # That waits by itself, and pickles the method for its worker.
        return ticket()
    with overriding(manager, _save_fn=write_once_copied):
        return ticket()


def _as_part_of_a_save(ticket: Any) -> Any:
    with setting(_is_saving, True):
        return ticket()


def _write_file(manager: Any, state: object, name: object) -> None:
    # What a killed save or a failed try has left would make upstream refuse this one.
    locate(manager._local_ckpt_path_from_id(name, True)).delete()
    manager._save(state, name)


@replaces("torch", LOCAL_MANAGER)
class SealingTorch(wrapt.ObjectProxy):  # type: ignore[misc]
    """For the name `torch` in the manager's module."""

    def save(self, state: object, stream: IO[bytes], *args: Any, **kwargs: Any) -> None:
        with sealing(stream, lambda name: name.replace(".dirty", "")) as sealed:
            torch.save(state, sealed, *args, **kwargs)

    def load(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        local_load.refuse_if_damaged(locate(path))
        return torch.load(path, *args, **kwargs)


@wraps("LocalCheckpointManager._my_ckpt_ids", LOCAL_MANAGER)
def my_ckpt_ids(call: Call) -> list[Any]:
    manager = call.instance
    found = call.run()
    return [name for name in found if not local_load.is_rejected(_file(manager, name))]


@wraps("LocalCheckpointManager.find_latest", LOCAL_MANAGER)
def find_latest(call: Call) -> int:
    manager = call.instance
    if _is_saving.get() or manager.latest_iteration != -1:
        return int(call.run())

    def newest() -> tuple[int, list[Any]]:
        manager.latest_iteration = -1
        latest = call.run()
        held, manager.latest_iteration = manager.globally_available_ids, -1
        # A replica is read only if its own rank has no file.
        names = [
            name
            for name in held[manager.rank]
            if name[0] == latest and (name[1] == manager.rank or name not in held[name[1]])
        ]
        return latest, [_file(manager, name) for name in names]

    folder = locate(manager.local_ckpt_dir)
    latest = manager.latest_iteration = local_load.newest_valid(folder, newest, _errors())
    return latest


@wraps("LocalCheckpointManager.load", LOCAL_MANAGER)
def load(call: Call) -> object:
    manager = call.instance
    strategy = manager.repl_strategy
    if strategy is None:  # Upstream makes no collective.
        return call.run()
    exchange = strategy.retrieve_execute

    def body(attempt: Attempt) -> Any:
        def once_all_have_read(*args: Any, **kwargs: Any) -> Any:
            attempt.round("read")  # Or a rank that failed would leave its peer in a receive.
            return exchange(*args, **kwargs)

        with overriding(strategy, retrieve_execute=once_all_have_read):
            return call.run()

    what = f"loading {str(manager.local_ckpt_dir)!r}"
    return LockStep(what, subgroups=_subgroups(manager), error=_errors()).run(body)


def _file(manager: Any, name: object) -> Any:
    return locate(manager._local_ckpt_path_from_id(name))


def _subgroups(manager: Any) -> list[Any]:
    """List the group within which this rank's files are replicated."""
    strategy = getattr(manager.repl_strategy, "replication_strategy", manager.repl_strategy)
    group = getattr(getattr(strategy, "local_group", None), "group", None)
    return [] if group is None else [group]


def _errors() -> list[type]:
    module = sys.modules["nvidia_resiliency_ext.checkpointing.local.ckpt_managers.base_manager"]
    return [module.CheckpointingException]
