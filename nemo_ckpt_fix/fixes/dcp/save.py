"""The two ways into a save through torch.distributed.checkpoint: torch's own, and the async plan.

Each joins the transaction that its caller has begun, as Megatron's save does, or begins its own.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter, SavePlanner
from torch.distributed.checkpoint.filesystem import FileSystem, _StorageInfo
from torch.futures import Future

from ...checkpoint import save as saves
from ...checkpoint.save import Save
from ...checkpoint.transaction import Request, Transaction, writing_to
from ...dcp import writer as writers
from ...dcp.common import folder_of, is_clients, overriding, plan_and_planner
from ...dcp.third_party import CopyingPlanner, ThirdPartyJob, run_write_data
from ...distributed.attempt import Aborted, Attempt, current
from ...distributed.channel import ChannelClosed
from ...distributed.failures import original
from ...distributed.lockstep import ALONE
from ...format.layout import INDEX
from ...patching import gates
from ...transfer import gpu
from ...transfer.writer import WriteJob
from .. import catalog
from ..megatron.calls import to_search
from . import third_party

#: The planners of async_save's calls, whose tensors torch has copied to the host.
_in_background: "weakref.WeakSet[Any]" = weakref.WeakSet()
#: By their writers, from the async plan until it is finalized.
_planned: "weakref.WeakKeyDictionary[Any, Save]" = weakref.WeakKeyDictionary()


def gate(module: ModuleType) -> None:
    saver = sys.modules["torch.distributed.checkpoint.state_dict_saver"]
    wanted = "state_dict storage_writer process_group coordinator_rank no_dist planner"
    gates.need_parameters(saver._save_state_dict, wanted)
    gates.need_parameters(_StorageInfo, "relative_path offset length")
    gates.need(dir(torch), "_foreach_copy_", "torch")
    gates.need(dir(dist.distributed_c10d._world), "pg_map", "torch's registry of groups")


def plan_gate(module: ModuleType) -> None:
    wanted = "state_dict storage_writer process_group coordinator_rank planner"
    gates.need_parameters(module.save_state_dict_async_plan, wanted)


def async_save(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    """Mark the save that torch's thread will make: that must not wait for training's kernels."""
    if kwargs.get("async_stager") is None:
        gpu.wait_for_all()
    planner = kwargs.get("planner") or DefaultSavePlanner()
    _in_background.add(planner)
    return wrapped(*args, **kwargs | {"planner": planner})


def save_state_dict(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    given = gates.bind(wrapped, args, kwargs).arguments
    writer, planner = given["storage_writer"], given["planner"]
    in_background = planner in _in_background
    if in_background:
        _in_background.discard(planner)
    if not _writes_records(writer) or not given.get("use_collectives", True):
        return wrapped(*args, **kwargs)

    def upstream(transaction: Transaction, _: Attempt | None = None) -> Any:
        is_ours = not transaction.request.has_marker or catalog.is_chosen(catalog.ASYNC)
        if not is_ours:
            write = writer.write_data
        elif third_party.writes_its_own_way(writer):
            write = functools.partial(_write_their_way, transaction, writer, writer.write_data)
        else:
            write = functools.partial(_write_data, transaction, writer)
        tagged = functools.partial(_with_tag, transaction, write)
        with _drafting_index(transaction, writer), _sparing_caches(transaction, writer):
            finish = writer.finish
            if transaction.request.has_marker and not transaction.has_third_party:
                finish = functools.partial(_finish_and_drop, finish)
            with overriding(writer, write_data=tagged, finish=finish):
                return wrapped(*args, **kwargs)

    if outer := writing_to(folder_of(writer)):
        return upstream(outer)
    if not (_is_for_us(planner) and (type(writer) is FileSystemWriter or is_clients(writer))):
        return wrapped(*args, **kwargs)
    group = ALONE if given["no_dist"] else given["process_group"]
    leader = 0 if given["no_dist"] else given["coordinator_rank"]
    request = Request(folder_of(writer), True, in_background=in_background, leader=leader)
    state = to_search(given["state_dict"])
    save = Save(request, request.folder, group, reset=_forget_plans, state=state)
    return save.run(_unless_unsupported(save, upstream, lambda: wrapped(*args, **kwargs)))


def async_plan(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    given = gates.bind(wrapped, args, kwargs).arguments
    writer = given["storage_writer"]
    if not _writes_records(writer):
        return wrapped(*args, **kwargs)

    def upstream(transaction: Transaction, _: Attempt | None = None) -> Any:
        # The writer's own wrapper may be switched off, or passed by.
        tagged = functools.partial(_with_tag, transaction, writer.prepare_write_data)
        with overriding(writer, prepare_write_data=tagged), _sparing_caches(transaction, writer):
            return wrapped(*args, **kwargs)

    if outer := writing_to(folder_of(writer)):
        return upstream(outer)
    if not _is_for_us(given["planner"]):
        return wrapped(*args, **kwargs)
    hint = getattr(writer, "separation_hint", None) or ""
    request = Request(folder_of(writer), False, hint=hint, leader=given["coordinator_rank"])
    module = sys.modules[gates.innermost(wrapped).__module__]
    cache = given.get("metadata_cache") or getattr(module, "_checkpoint_metadata_cache", None)
    reset = functools.partial(_forget_plans, cache)
    group, state = given["process_group"], to_search(given["state_dict"])
    save = _planned[writer] = Save(request, request.folder, group, reset=reset, state=state)
    return save.run(_unless_unsupported(save, upstream, lambda: wrapped(*args, **kwargs)))


def async_finalize(wrapped: Any, instance: None, args: Any, kwargs: Any) -> None:
    first = gates.first_argument(wrapped, args, kwargs)
    writer = getattr(first, "storage_writer", first)

    def upstream() -> None:
        transaction = writing_to(folder_of(writer)) if _writes_records(writer) else None
        if transaction is None:
            wrapped(*args, **kwargs)
            return
        with _drafting_index(transaction, writer):
            wrapped(*args, **kwargs)

    if save := _planned.get(writer):
        save.finalize([upstream])
    else:
        upstream()


def _is_for_us(planner: object) -> bool:
    """Whether a save outside any transaction gets its own. Megatron's are another fix's."""
    is_megatrons = type(planner).__module__.startswith("megatron.core.dist_checkpointing.")
    return catalog.is_chosen(catalog.DCP) and not is_megatrons


def _writes_records(writer: Any) -> bool:
    """Whether it writes torch.save records and an index, to storage that we know."""
    files = getattr(writer, "fs", None)
    form = getattr(getattr(writer, "serialization_format", None), "value", "torch_save")
    is_known = isinstance(files, FileSystem) or is_clients(files)
    return isinstance(writer, FileSystemWriter) and is_known and form == "torch_save"


def _unless_unsupported(
    save: Save, upstream: Callable[[Transaction], Any], as_on_stock: Callable[[], Any]
) -> Callable[[Transaction, Attempt], Any]:
    return lambda own, _: as_on_stock() if save.unsupported_reason else upstream(own)


def _forget_plans(nvrx_cache: object = None) -> None:
    """Empty the caches of plans, which a failed attempt may have filled on only some ranks."""
    if nvrx_cache is not None:
        vars(nvrx_cache).update(vars(type(nvrx_cache)()))
    for name, cache in vars(SavePlanner).items():
        if name.startswith("_cached_") and isinstance(cache, dict):
            cache.clear()


def _drafting_index(transaction: Transaction, writer: Any) -> AbstractContextManager[None]:
    transaction.has_third_party |= bool(gates.changed(writer, "finish", "_finish"))
    draft = functools.partial(transaction.draft, INDEX)
    # As text: Megatron's own unpickler refuses the Path of Python 3.13.
    return writers.drafting_index(writer, draft, path_as_text=transaction.request.has_marker)


def _sparing_caches(transaction: Transaction, writer: Any) -> AbstractContextManager[None]:
    """Let only the leader look for an old index. Other hosts would remember that there is none."""
    return nullcontext() if transaction.commit else overriding(writer.fs, exists=lambda _: False)


def _finish_and_drop(finish: Any, metadata: Any, *args: Any, **kwargs: Any) -> None:
    """Write the index and empty it: torch sends it to every rank, and Megatron ignores it."""
    finish(metadata, *args, **kwargs)
    vars(metadata).clear()


def _with_tag(transaction: Transaction, write: Any, *args: Any, **kwargs: Any) -> Any:
    plan, _ = plan_and_planner(*args, **kwargs)
    args, kwargs = gates.substitute(args, kwargs, plan, writers.with_tag(plan, transaction.tag))
    return write(*args, **kwargs)


def plan_job(transaction: Transaction | None, writer: Any, plan: Any, planner: Any) -> WriteJob:
    """Make a job of a plan. It joins the transaction, or else writes over what is there."""
    hint = getattr(writer, "separation_hint", None) or ""
    if transaction is None:
        resolved = writers.resolve(planner, plan.items, lambda _: False)
        return writers.make_job(folder_of(writer), plan, resolved, hint=hint, exclusive=False)
    is_first = transaction.job is None
    streams = is_first and transaction.request.blocking
    may_copy_any = not hasattr(planner, "lookup_object") or bool(
        gates.changed(planner, "resolve_data", "transform_object")
    )
    resolved = writers.resolve(
        planner,
        plan.items,
        lambda item: streams and (may_copy_any or writers.is_subclass(planner, item)),
        is_stock=not may_copy_any,
    )
    job = writers.make_job(
        transaction.destination, writers.with_tag(plan, transaction.tag),
        transaction.complete_items(resolved), hint=hint, exclusive=is_first,
    )  # fmt: skip
    transaction.plan(job)
    return job


def _write_data(transaction: Transaction, writer: Any, *args: Any, **kwargs: Any) -> Future[Any]:
    def write() -> list[Any]:
        job = plan_job(transaction, writer, *plan_and_planner(*args, **kwargs))
        saves.write(job)
        return writers.results(job)

    return _as_future(write)


def _write_their_way(
    transaction: Transaction, writer: Any, theirs: Any, *args: Any, **kwargs: Any
) -> Future[Any]:
    plan, planner = plan_and_planner(*args, **kwargs)
    args, kwargs = gates.substitute(args, kwargs, planner, CopyingPlanner(planner))

    def write() -> list[Any]:
        job = ThirdPartyJob(transaction.destination, plan)
        job.write = lambda: run_write_data(writer, lambda: theirs(*args, **kwargs))
        transaction.plan(job)
        saves.write(job)
        return job.results

    return _as_future(write)


def _as_future(write: Callable[[], list[Any]]) -> Future[Any]:
    done: Future[Any] = Future()
    try:
        done.set_result(write())
    except (Aborted, ChannelClosed):
        raise
    except BaseException as error:
        # torch pickles whatever is raised here, which loses the cause and our markings.
        if attempt := current():
            attempt.fail(error)
        raise original(error) from None
    return done
