"""The two ways into a save through torch.distributed.checkpoint: torch's own, and the async plan.

Each joins the transaction that its caller has begun, as Megatron's save does, or begins its own.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import SavePlanner
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.futures import Future

from ...checkpoint import left_to_stock, writing
from ...checkpoint import writer as writers
from ...checkpoint.save import Save
from ...checkpoint.transaction import Request, Transaction, writing_to
from ...distributed.attempt import Aborted, Attempt, current
from ...distributed.calls import ALONE, NumberedCall, numbered
from ...distributed.channel import ChannelClosed
from ...distributed.failures import original
from ...format.layout import INDEX
from ...patching import gates
from ...patching.patch import Patch, wraps
from ...patching.wrappers import Call, changed
from ...transfer.feeder import Feeder
from ...transfer.writer import WriteJob
from ...undo import overriding
from .. import catalog
from ..megatron.calls import to_search
from . import known, ordering
from .clauses import as_torch_raises, noting_unwrapped
from .known import Owner, folder_of, plan_and_planner
from .third_party import CopyingPlanner, ThirdPartyJob, run_write_data

T = TypeVar("T")

#: By their writers, from the async plan until it is finalized.
_planned: "weakref.WeakKeyDictionary[Any, Save]" = weakref.WeakKeyDictionary()


def _gate(module: ModuleType) -> None:
    saver = sys.modules["torch.distributed.checkpoint.state_dict_saver"]
    wanted = "state_dict storage_writer process_group coordinator_rank no_dist planner"
    gates.need_parameters(saver._save_state_dict, wanted)
    gates.need_parameters(_StorageInfo, "relative_path offset length")
    gates.need(dir(torch), "_foreach_copy_", "torch")
    gates.need(dir(dist.distributed_c10d._world), "pg_map", "torch's registry of groups")


def _plan_gate(module: ModuleType) -> None:
    wanted = "state_dict storage_writer process_group coordinator_rank planner"
    gates.need_parameters(module.save_state_dict_async_plan, wanted)


SAVING, IN_MEGATRON, PLANNING = Patch(_gate), Patch(_gate), Patch(_plan_gate)


@wraps("state_dict_saver._save_state_dict", SAVING)
@wraps("checkpoint.state_dict_saver._save_state_dict", IN_MEGATRON)
def save_state_dict(call: Call) -> object:
    given = call.arguments
    ticket, planner = ordering.call_of(given["planner"])
    call = call.replacing(given["planner"], planner)
    given["planner"], writer = planner, given["storage_writer"]
    upstream = call.run
    owner = known.owner_of(call)
    if ticket and owner is not Owner.US:
        ticket.leave_to_stock()
        # It has waited once already, but not for the earlier saves that stock is running.
        ordering.wait_for_turn(ticket)
    if owner is Owner.US:
        group = ALONE if given["no_dist"] else given["process_group"]
        run = functools.partial(_take_over, group, given, upstream)
        with as_torch_raises():
            return run(ticket) if ticket else numbered(group, lambda: _path_and_state(given), run)
    if not given.get("use_collectives", True):
        return _save_an_index_for_each_rank(writer, upstream)
    if outer := _transaction_of(writer):
        return _write_within(outer, writer, upstream)
    return upstream()


def _transaction_of(writer: Any) -> Transaction | None:
    return writing_to(folder_of(writer)) if known.writes_records(writer) else None


def _path_and_state(given: dict[str, Any]) -> tuple[object, object]:
    return folder_of(given["storage_writer"]), given["state_dict"]


def _take_over(
    group: Any, given: dict[str, Any], upstream: Callable[[], T], ticket: NumberedCall
) -> T:
    writer = given["storage_writer"]
    folder, leader = folder_of(writer), 0 if given["no_dist"] else given["coordinator_rank"]
    request = Request(folder, True, in_background=ticket.turn.in_background, leader=leader)
    state = to_search(given["state_dict"])
    save = Save(request, folder, ticket, group, reset=_forget_plans, state=state)

    def write(transaction: Transaction, _: Attempt) -> T:
        with noting_unwrapped():
            if save.unsupported_reason:
                return upstream()
            return _write_within(transaction, writer, upstream)

    index = save.run(write)
    if save.has_renamed_files:
        writers.rename_files_in(index)
    return index


def _save_an_index_for_each_rank(writer: Any, upstream: Callable[[], T]) -> T:
    result = upstream()
    if known.writes_records(writer):
        left_to_stock.remove_outdated_index(folder_of(writer), getattr(writer, "rank", 0) or 0)
    return result


def _write_within(transaction: Transaction, writer: Any, upstream: Callable[[], T]) -> T:
    """Run torch's save, with the data files and the index as a part of that transaction."""
    is_megatrons = transaction.request.has_marker
    if is_megatrons and catalog.ASYNC not in catalog.ENGINE.chosen:
        write = writer.write_data
    elif is_megatrons and known.writes_its_own_way(writer):
        write = functools.partial(_write_their_way, transaction, writer, writer.write_data)
    else:
        write = functools.partial(_write_data, transaction, writer)
    tagged = functools.partial(_with_tag, transaction, write)
    with _drafting_index(transaction, writer), _sparing_caches(transaction, writer):
        finish = writer.finish
        if is_megatrons and not transaction.has_third_party:
            finish = functools.partial(_finish_and_drop, finish)
        with overriding(writer, write_data=tagged, finish=finish):
            return upstream()


@wraps("save_state_dict_async_plan", PLANNING)
def async_plan(call: Call) -> object:
    given = call.arguments
    writer, group = given["storage_writer"], given["process_group"]

    def plan_within(transaction: Transaction) -> Any:
        # The writer's own wrapper may be switched off, or passed by.
        tagged = functools.partial(_with_tag, transaction, writer.prepare_write_data)
        with overriding(writer, prepare_write_data=tagged), _sparing_caches(transaction, writer):
            return call.run()

    def take_over(ticket: NumberedCall) -> Any:
        folder, hint = folder_of(writer), getattr(writer, "separation_hint", None) or ""
        request = Request(folder, False, hint=hint, leader=given["coordinator_rank"])
        module = call.module
        cache = given.get("metadata_cache") or getattr(module, "_checkpoint_metadata_cache", None)
        reset, state = functools.partial(_forget_plans, cache), to_search(given["state_dict"])
        save = _planned[writer] = Save(request, folder, ticket, group, reset=reset, state=state)
        return save.run(lambda own, _: call.run() if save.unsupported_reason else plan_within(own))

    if known.owner_of(call, is_async_plan=True) is Owner.US:
        return numbered(group, lambda: _path_and_state(given), take_over)
    outer = _transaction_of(writer)
    return plan_within(outer) if outer else call.run()


@wraps("save_state_dict_async_finalize", PLANNING)
def async_finalize(call: Call) -> None:
    first = call.first_argument
    writer = getattr(first, "storage_writer", first)

    def upstream() -> None:
        transaction = _transaction_of(writer)
        if transaction is None:
            call.run()
            return
        with _drafting_index(transaction, writer):
            call.run()

    if save := _planned.get(writer):
        save.finalize([upstream])
    else:
        upstream()


def _forget_plans(nvrx_cache: object = None) -> None:
    """Empty the caches of plans, which a failed attempt may have filled on only some ranks."""
    if nvrx_cache is not None:
        vars(nvrx_cache).update(vars(type(nvrx_cache)()))
    for name, cache in vars(SavePlanner).items():
        if name.startswith("_cached_") and isinstance(cache, dict):
            cache.clear()


def _drafting_index(transaction: Transaction, writer: Any) -> AbstractContextManager[None]:
    transaction.has_third_party |= bool(changed(writer, "finish", "_finish"))

    def draft(index: object, write: Callable[[str], object]) -> None:
        transaction.tensor_with_gap = transaction.tensor_with_gap or writers.gap_in_index(index)
        transaction.draft(INDEX, write)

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
    call = Call(write, None, args, kwargs)
    plan, _ = plan_and_planner(call)
    return call.replacing(plan, writers.with_tag(plan, transaction.tag)).run()


def plan_job(
    transaction: Transaction | None, writer: Any, plan: Any, planner: Any,
    file_count: int | None = None,
) -> WriteJob:  # fmt: skip
    """Make a job of a plan. It joins the transaction, or else writes over what is there."""
    hint = getattr(writer, "separation_hint", None) or ""
    is_first = transaction is not None and transaction.job is None
    streams = transaction is not None and is_first and transaction.request.blocking
    feeder = None
    if known.has_stocks_values(planner):
        resolved = writers.resolve(
            planner, plan.items, lambda item: streams and writers.is_subclass(planner, item)
        )
    else:
        feeder = Feeder() if streams else None
        resolved = writers.resolve_as_stock(planner, plan.items, feeder)
    if transaction is None:
        return writers.make_job(folder_of(writer), plan, resolved, hint=hint, exclusive=False)
    resolved = transaction.complete_items(resolved)
    # torch looks for gaps only among several ranks, and this writer's index does not show them.
    if hasattr(writer, "_finish") and (attempt := current()) and attempt.root.size == 1:
        transaction.tensor_with_gap = writers.gap_in_items(item for item, _, _ in resolved)
    job = writers.make_job(
        transaction.destination, writers.with_tag(plan, transaction.tag), resolved, hint=hint,
        exclusive=is_first, file_count=file_count, feeder=feeder, data_files=transaction.files,
    )  # fmt: skip
    transaction.plan(job)
    return job


def _write_data(transaction: Transaction, writer: Any, *args: Any, **kwargs: Any) -> Future[Any]:
    call = Call(writer.write_data, writer, args, kwargs)
    plan, planner = plan_and_planner(call)
    # Megatron's thread_count is about speed. The callers of torch's own save count on their files.
    is_ours_to_choose = transaction.request.has_marker and writer.single_file_per_rank
    file_count = None if is_ours_to_choose else writers.file_count_of(writer, plan)

    def write() -> list[Any]:
        job = plan_job(transaction, writer, plan, planner, file_count)
        writing.write(job)
        return writers.results(job)

    return _as_future(write)


def _write_their_way(
    transaction: Transaction, writer: Any, theirs: Any, *args: Any, **kwargs: Any
) -> Future[Any]:
    call = Call(theirs, writer, args, kwargs)
    plan, planner = plan_and_planner(call)
    call = call.replacing(planner, CopyingPlanner(planner))

    def write() -> list[Any]:
        job = ThirdPartyJob(transaction.destination, plan)
        job.write = lambda: run_write_data(writer, call.run)
        transaction.plan(job)
        writing.write(job)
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
