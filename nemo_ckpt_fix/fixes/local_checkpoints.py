"""nvidia-resiliency-ext's LocalCheckpointManager, which names, replicates and deletes its files.

We seal and sync those files, check them when they are loaded, and keep the ranks in lock-step.
"""

import functools
import sys
import uuid
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import IO, Any

import torch
import torch.distributed as dist
import wrapt

from ..checkpoint import local_load, local_save
from ..checkpoint.local_save import Sealer
from ..checkpoint.save import Request, Save
from ..distributed.attempt import Attempt
from ..distributed.calls import Ticket, numbered
from ..distributed.lockstep import LockStep
from ..format import layout
from ..patching import gates
from ..patching.patch import Patch, replaces, wraps
from ..patching.wrappers import Call, changed, wrap
from ..storage.paths import StoragePath, locate
from ..transfer import buffers
from ..undo import overriding
from . import catalog, context
from .dcp import shutdown
from .dcp.save import run_job
from .megatron.common import state_for_nan_check


def _base_gate(module: ModuleType) -> None:
    gates.need_words(module.BaseCheckpointManager.save, "_save_fn find_latest")


def _local_gate(module: ModuleType) -> None:
    manager = module.LocalCheckpointManager
    gates.need_parameters(manager._local_ckpt_path_from_id, "ckpt_id is_dirty")
    gates.need_parameters(manager._save, "state_dict ckpt_id")
    gates.need_words(manager.find_latest, "globally_available_ids")


BASE_MANAGER = Patch(_base_gate)
LOCAL_MANAGER = Patch(_local_gate)


@wraps("BaseCheckpointManager.save", BASE_MANAGER, parameters="state_dict iteration is_async")
def save(call: Call) -> object:
    """Give the call its ticket, and take it over if its manager is one that we know."""
    # Each rank has a directory of its own, so only the iteration tells two saves apart.
    return numbered(None, lambda: ("", dict(call.arguments)), functools.partial(_save, call))


def _save(call: Call, ticket: Ticket) -> object:
    manager, given = call.instance, call.arguments
    is_known = hasattr(manager, "local_ckpt_dir") and not changed(manager, "_save_fn")
    if not (is_known and catalog.ENGINE.is_applied(catalog.LOCAL)):
        ticket.leave_to_stock()
        return _save_as_upstream(call, is_async=given["is_async"])
    state, folder = given["state_dict"], locate(manager.local_ckpt_dir)
    request = Request(
        folder, folder, layout.LOCAL, blocking=not given["is_async"],
        subgroups=_subgroups(manager), errors=_errors(),
        discard=functools.partial(manager._cleanup_failed_save, given["iteration"]),
    )  # fmt: skip
    own, write_file = Save(request, ticket), functools.partial(_write_file, manager)
    job_id = vars(manager).setdefault("_nemo_ckpt_fix_job_id", uuid.uuid4().hex)

    def blocking(attempt: Attempt) -> object:
        def write_all(states: local_save.States) -> None:
            own.plan(local_save.make_job(folder, write_file, states, seal))
            own.write(attempt)

        seal = local_save.agree_on_seal(job_id, own.nan_search, attempt)
        with overriding(manager, _save_fn=write_all), context.within(is_saving_locally=True):
            return call.run()

    def in_the_background(attempt: Attempt) -> object:
        seal = local_save.agree_on_seal(job_id, own.nan_search, attempt)
        live = {each.data_ptr() for each in state.tensors if each.is_cpu}
        theirs = call.run()
        (states,) = theirs.async_fn_args
        own.plan(local_save.make_job(folder, write_file, states, seal, live))
        finalizers = functools.partial(_run_finalizers, list(theirs.finalize_fns))
        finalize = functools.partial(own.finalize, finalizers)
        return theirs._replace(async_fn=run_job, async_fn_args=(own.job,), finalize_fns=[finalize])

    shutdown.register()
    searched = state_for_nan_check(getattr(state, "sharded_state_dict", None))
    return own.run(searched, blocking if request.blocking else in_the_background)


def _save_as_upstream(call: Call, *, is_async: bool) -> object:
    """Wait for the GPU before nvrx copies the tensors, and again before it writes the copies."""

    def write_once_copied(write_all: Call) -> object:
        buffers.wait_for_gpus()
        return write_all.run()

    buffers.wait_for_gpus()
    if is_async:  # That waits by itself, and pickles the method for its worker.
        return call.run()
    with overriding(call.instance, _save_fn=wrap(call.instance._save_fn, write_once_copied)):
        return call.run()


def _run_finalizers(finalizers: Sequence[Callable[[], object]]) -> None:
    with context.within(is_saving_locally=True):
        for finalizer in finalizers:
            finalizer()


def _write_file(manager: Any, state: object, name: object, sealer: Sealer) -> None:
    # What a killed save or a failed try has left would make upstream refuse this one.
    locate(manager._local_ckpt_path_from_id(name, True)).delete()
    with context.within(sealer=sealer):
        manager._save(state, name)


@replaces("torch", LOCAL_MANAGER)
class SealingTorch(wrapt.ObjectProxy):  # type: ignore[misc]
    """Seals each file that the manager saves, and checks each that it loads."""

    def save(self, state: object, stream: IO[bytes], *args: Any, **kwargs: Any) -> None:
        if (sealer := context.get().sealer) is None:
            torch.save(state, stream, *args, **kwargs)
            return
        with sealer.sealing(stream, locate(stream.name).name.replace(".dirty", "")) as sealed:
            torch.save(state, sealed, *args, **kwargs)

    def load(self, path: str, *args: Any, **kwargs: Any) -> object:
        local_load.refuse_if_damaged(locate(path))
        return torch.load(path, *args, **kwargs)


@wraps("LocalCheckpointManager._my_ckpt_ids", LOCAL_MANAGER)
def my_ckpt_ids(call: Call) -> list[object]:
    """Hide from the manager the files that have been rejected."""
    return [name for name in call.run() if not local_load.is_rejected(_file(call.instance, name))]


@wraps("LocalCheckpointManager.find_latest", LOCAL_MANAGER)
def find_latest(call: Call) -> int:
    """Find the latest step whose files are whole on all ranks."""
    manager = call.instance
    if context.get().is_saving_locally or manager.latest_iteration != -1:
        return int(call.run())

    def newest() -> local_load.Candidate:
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

    latest = local_load.newest_valid(
        locate(manager.local_ckpt_dir), newest, _errors(), context.get().resume
    )
    manager.latest_iteration = latest
    return latest


@wraps("LocalCheckpointManager.load", LOCAL_MANAGER)
def load(call: Call) -> object:
    """Exchange replicas only once every rank has read its files, or a peer would wait for ever."""
    manager, strategy = call.instance, call.instance.repl_strategy
    if strategy is None:  # Upstream makes no collective.
        return call.run()

    def body(attempt: Attempt) -> object:
        def once_all_have_read(exchange: Call) -> object:
            attempt.round("read")
            return exchange.run()

        waiting = wrap(strategy.retrieve_execute, once_all_have_read)
        with overriding(strategy, retrieve_execute=waiting):
            return call.run()

    what = f"loading {str(manager.local_ckpt_dir)!r}"
    return LockStep(what, subgroups=_subgroups(manager), errors=_errors()).run(body)


def _file(manager: Any, name: object) -> StoragePath:
    return locate(manager._local_ckpt_path_from_id(name))


def _subgroups(manager: Any) -> list[dist.ProcessGroup]:
    """List the group within which this rank's files are replicated."""
    strategy = getattr(manager.repl_strategy, "replication_strategy", manager.repl_strategy)
    group = getattr(getattr(strategy, "local_group", None), "group", None)
    return [] if group is None else [group]


def _errors() -> list[type]:
    module = sys.modules["nvidia_resiliency_ext.checkpointing.local.ckpt_managers.base_manager"]
    return [module.CheckpointingException]
