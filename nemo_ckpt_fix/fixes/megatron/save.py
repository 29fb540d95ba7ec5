"""dist_checkpointing.save(), as a transaction."""

import dataclasses
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from ...checkpoint.save import Save
from ...checkpoint.transaction import State, Transaction, writing_to
from ...distributed.attempt import Attempt
from ...errors import Retryable
from ...patching import gates
from ...transfer import buffers
from . import calls, plans


def gate(module: ModuleType) -> None:
    wanted = "sharded_state_dict checkpoint_dir sharded_strategy async_sharded_save"
    gates.need_parameters(module.save, wanted)
    gates.need(gates.words(module.save), "save_config finalize_fns", "save()")
    gates.need_parameters(module.save_config, "config checkpoint_dir")
    gates.need(dir(dist.distributed_c10d._world), "pg_map", "torch's registry of groups")


def package_gate(package: ModuleType) -> None:
    gate(package.serialization)


def strategy_gate(module: ModuleType) -> None:
    gates.need(dir(module), "checkpoint", module.__name__)


def save(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    if not dist.is_initialized():
        return wrapped(*args, **kwargs)
    call = gates.bind(wrapped, args, kwargs)
    given = dict(call.arguments)
    path, strategy = given["checkpoint_dir"], given["sharded_strategy"]
    outer = writing_to(path)
    if outer and outer.state is State.OPEN and wrapped not in outer.entry_points:
        # save is bound in two modules, so we may be on both sides of another tool's wrapper.
        outer.entry_points.append(wrapped)
        return wrapped(*args, **kwargs)

    def upstream(transaction: Transaction, attempt: Attempt) -> Any:
        transaction.entry_points.append(wrapped)
        state = calls.fresh_copy(
            given["sharded_state_dict"], _off_the_gpu if attempt.number else None
        )
        call.arguments.update(sharded_state_dict=state, checkpoint_dir=transaction.folder)
        plans.forget_if_stale(strategy, state, attempt)
        try:
            with _raced_check_retried():
                return wrapped(*call.args, **call.kwargs)
        finally:
            # Freed now, the copy is not there for the cycle collector to walk when it resumes.
            call.arguments["sharded_state_dict"] = None

    hints = (getattr(layer, "separation_hint", None) for layer in calls.layers(strategy))
    whole = Save(
        path,
        blocking=not given["async_sharded_save"],
        unstaged=_why_unstaged(path, strategy),
        open_remote=calls.remote_opener(path),
        # The manifest lists one folder, which has to hold the marker too.
        always_stage=bool(given.get("verify_integrity")),
        hint=next(filter(None, hints), ""),
        subgroups=calls.subgroups(strategy),
        reset=functools.partial(plans.forget, strategy),
        error=calls.own_errors(),
    )
    request = whole.run(upstream)
    if not whole.blocking and request is not None:
        # The request's first finalizer, so that the caller's own run after the commit.
        request.finalize_fns[:] = [functools.partial(whole.finalize, list(request.finalize_fns))]
    return request


def save_config(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    """Upstream writes the marker in place. It is held back in the stage until the commit."""
    call = gates.bind(wrapped, args, kwargs)
    if transaction := writing_to(call.arguments["checkpoint_dir"]):
        transaction.marked = True
        if transaction.stage:
            transaction.stage.create()
            call.arguments["checkpoint_dir"] = transaction.stage.new
    return wrapped(*call.args, **call.kwargs)


def save_integrity_manifest(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    """Put off Megatron's hashes of every file until the index has its seal."""
    transaction = writing_to(gates.first_argument(wrapped, args, kwargs))
    if transaction is None:
        return wrapped(*args, **kwargs)
    # One is enough, if this step of the save is repeated.
    transaction.once_sealed[:] = [functools.partial(wrapped, *args, **kwargs)]
    return None


def storage_meta(wrapped: Any, writer: Any, args: Any, kwargs: Any) -> Any:
    """The index says where it was saved. That is the caller's path, not the stage."""
    meta = wrapped(*args, **kwargs)
    transaction = meta and writing_to(meta.checkpoint_id)
    if not transaction:
        return meta
    # As text: Megatron's own unpickler refuses the Path of Python 3.13.
    return dataclasses.replace(meta, checkpoint_id=str(transaction.path))


def _why_unstaged(path: Any, strategy: Any) -> str:
    backend = strategy[0] if isinstance(strategy, tuple) else getattr(strategy, "backend", None)
    if calls.goes_to_remote_storage(path):
        return "remote storage cannot rename"
    return "" if backend in (None, "torch_dist") else f"the {backend} format has its own writer"


def _off_the_gpu(sharded: Any) -> None:
    """Upstream makes a strided tensor contiguous where it lies, which a full GPU refuses."""
    data = sharded.data
    if isinstance(data, torch.Tensor) and data.is_cuda and not data.is_contiguous():
        sharded.data = buffers.to_host(data)


@contextmanager
def _raced_check_retried() -> Iterator[None]:
    """Someone wrote into the destination between our look and upstream's. A retry stages."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ == "CheckpointingException" and "is not empty" in str(error):
            raise Retryable from error
        raise
