"""torch.distributed.checkpoint's save and async_save, and its writers within any save of ours.

A call gets its ticket on the caller's thread. async_save gives each call a thread of its own, and
those start in any order, so the ticket reaches that thread with the planner, which torch passes on
untouched. Further down, where torch has made the writer, we decide whose call it is.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import wrapt
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan, SavePlanner
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from ...checkpoint import divergent, left_to_stock
from ...checkpoint import writer as writers
from ...checkpoint.save import Request, Save, write_together
from ...checkpoint.staging import WriteInto
from ...deadlines import Stopwatch
from ...distributed import calls
from ...distributed.attempt import Aborted, Attempt, current_attempt
from ...distributed.calls import ALONE, Ticket
from ...distributed.channel import ChannelClosed
from ...distributed.failures import original
from ...errors import combine
from ...format import layout
from ...patching import gates
from ...patching.patch import Patch, wraps
from ...patching.wrappers import Call, changed, wrap
from ...storage.paths import locate
from ...transfer import buffers
from ...transfer.feeder import Feeder
from ...transfer.job import Job
from ...transfer.writer import WriteJob
from ...undo import Finally, overriding
from .. import catalog, context
from . import handover, known, shards, shutdown, stager
from .clauses import as_torch_raises, noting_unwrapped
from .known import Owner, folder_of, plan_and_planner
from .stager import Stager
from .third_party import CopyingPlanner, ThirdPartyJob

T = TypeVar("T")


def gate(_: ModuleType) -> None:
    """Check what our writer needs of torch."""
    saver = sys.modules["torch.distributed.checkpoint.state_dict_saver"]
    wanted = "state_dict storage_writer process_group coordinator_rank no_dist planner"
    gates.need_parameters(saver._save_state_dict, wanted)
    gates.need_parameters(_StorageInfo, "relative_path offset length")
    gates.need(dir(torch), "_foreach_copy_", "torch")
    known.need_registry_of_groups()


ORDERING = Patch()
SAVING = Patch(gate)
IN_MEGATRON = Patch(gate)
_PARAMETERS = "state_dict checkpoint_id planner process_group"


class _Carrier(wrapt.ObjectProxy):  # type: ignore[misc]
    """The caller's planner, which also carries the ticket of the call that it was given to."""

    def __init__(self, planner: object, ticket: Ticket, stager: Stager | None = None) -> None:
        super().__init__(DefaultSavePlanner() if planner is None else planner)
        self._self_ticket, self._self_stager = ticket, stager


@wraps("async_save", ORDERING)
@wraps("state_dict_saver.async_save", ORDERING, parameters=_PARAMETERS)
def async_save(call: Call) -> object:
    """Give the call its ticket, which it keeps until its thread or process has ended."""
    options = call.kwargs
    is_on_a_thread = getattr(options.get("async_checkpointer_type"), "value", "thread") == "thread"
    # A process has a group of its own, and its planner has to be pickled.
    group = known.group_of(options) if is_on_a_thread else ALONE
    ticket = Ticket(group, functools.partial(_path_and_state, call), in_background=True)
    has_started = False

    def end_unless_started() -> None:
        if not has_started and ticket.turn.claim():
            ticket.end()

    with Finally(end_unless_started), ticket.pause.running():
        ticket.begin()
        ticket.turn.saves_on = calls.resolved(group)
        _note_shared_objects(ticket, call)
        shutdown.watch()
        # Here, because torch's thread must not wait for the kernels of later steps.
        if options.get("async_stager") is None:
            buffers.wait_for_gpus()
        if is_on_a_thread and stager.is_wanted(call):
            own = Stager(options.get("storage_writer"), locate(_path_and_state(call)[0]))
            result = _with_ticket(call.with_keywords(async_stager=own), ticket, own).run()
        elif is_on_a_thread:
            result = _with_ticket(call, ticket).run()
        else:
            planner = handover.Departing(options.get("planner"), _path_and_state(call)[0], ticket)
            result = call.with_keywords(planner=planner).run()
        # The thread may never reach save(), as when the staging fails.
        future: Any = getattr(result, "upload_completion", result)
        future.add_done_callback(lambda _: ticket.end())
        has_started = True
        if not is_on_a_thread:
            future.add_done_callback(functools.partial(handover.count_in_summary, ticket))
        for each in {future, getattr(result, "staging_completion", future)}:
            ticket.pause.time_waits_for(each)
    return result


@wraps("save", ORDERING)
@wraps("state_dict_saver.save", ORDERING, parameters=_PARAMETERS)
def save(call: Call) -> object:
    """Wait for the call's turn before torch resets the writer, which a save may be using still."""

    def run(ticket: Ticket) -> object:
        _note_shared_objects(ticket, call)
        _wait_for_turn(ticket)
        return _with_ticket(call, ticket).run()

    planner = call.kwargs.get("planner")
    if type(planner) is handover.Arrived:
        with context.within(handover=planner._self_handover):
            return save(call.with_keywords(planner=planner.__wrapped__))
    if type(planner) is _Carrier and planner._self_ticket.turn.in_background:
        index = _run_in_background(planner._self_ticket, call)
        if planner._self_stager:  # Now, since the next save may begin as soon as this one returns.
            planner._self_stager.release()
        return index
    # It has a ticket if another tool's wrapper lies between two of ours, or Megatron is calling.
    if type(planner) is _Carrier or context.get().save:
        return call.run()
    return calls.numbered(known.group_of(call.kwargs), lambda: _path_and_state(call), run)


def _with_ticket(call: Call, ticket: Ticket, own: Stager | None = None) -> Call:
    return call.with_keywords(planner=_Carrier(call.kwargs.get("planner"), ticket, own))


def _path_and_state(call: Call) -> tuple[object, object]:
    writer = call.kwargs.get("storage_writer")
    path = call.kwargs.get("checkpoint_id") or getattr(writer, "__dict__", {}).get("path")
    return path, call.argument(0, "state_dict")


def _note_shared_objects(ticket: Ticket, call: Call) -> None:
    """Keep two saves from using a writer or a planner at once. Each holds one save's state."""
    objects = call.kwargs.get("storage_writer"), call.kwargs.get("planner")
    ticket.turn.resources.update(id(each) for each in objects if each is not None)


def _run_in_background(ticket: Ticket, call: Call) -> object:
    with as_torch_raises():
        if not ticket.turn.claim():
            raise combine("async_save was interrupted before it returned")
    with Finally(ticket.end):
        _wait_for_turn(ticket)
        with as_torch_raises():
            # torch would take this rank for the whole job, and save its share as if it were all.
            if ticket.turn.group is not None and not dist.is_initialized():
                why = "the process group was destroyed before async_save had begun to write"
                raise combine(why, (), [dist.DistBackendError])
        return call.run()


def _wait_for_turn(ticket: Ticket) -> None:
    with as_torch_raises():
        ticket.turn.wait("waiting for an earlier save")


@wraps("state_dict_saver._save_state_dict", SAVING)
@wraps("checkpoint.state_dict_saver._save_state_dict", IN_MEGATRON)
def save_state_dict(call: Call) -> object:
    """Take the save over, make it a part of Megatron's, or leave it to stock."""
    given, ticket, staged_by = call.arguments, None, None
    writer, planner = given["storage_writer"], given["planner"]
    if type(planner) is _Carrier:
        call, ticket = call.replacing(planner, planner.__wrapped__), planner._self_ticket
        staged_by = planner._self_stager
    if known.owner_of(call) is Owner.US:
        take_over = functools.partial(_take_over, call, staged_by)
        subject = folder_of(writer), given["state_dict"]
        with as_torch_raises():
            if ticket:
                return take_over(ticket)
            return calls.numbered(known.group_of(given), lambda: subject, take_over)
    if ticket:
        ticket.leave_to_stock()
        _wait_for_turn(ticket)  # This time also for the earlier saves that stock is running.
    has_one_index = given.get("use_collectives", True)
    if has_one_index and (outer := save_of(writer)):
        return _write_within(outer, writer, call)
    result = call.run()
    if not has_one_index and known.writes_records(writer):
        left_to_stock.remove_outdated_index(folder_of(writer), getattr(writer, "rank", 0) or 0)
    return result


def save_of(writer: object) -> Save | None:
    """Return the save that this thread is within, if that writer is writing for it."""
    return context.save_to(folder_of(writer)) if known.writes_records(writer) else None


def _take_over(call: Call, staged_by: Stager | None, ticket: Ticket) -> object:
    given, told = call.arguments, context.get().handover
    writer, state = given["storage_writer"], given["state_dict"]
    folder, has_shards = folder_of(writer), known.is_for_shards(writer)
    if told:
        ticket.began, ticket.pause = told.began, Stopwatch(told.pause)
    request = Request(
        folder, folder, layout.SHARDS if has_shards else layout.TORCH, blocking=True,
        in_background=ticket.turn.in_background or bool(told), is_in_helper=bool(told),
        lineage=told.lineage if told else None, group=known.group_of(given),
        leader=0 if given["no_dist"] else given["coordinator_rank"], parts=context.get().parts,
        reset=forget_plans,
    )  # fmt: skip
    own = Save(request, ticket)
    differing: list[str] = []

    def upstream(attempt: Attempt) -> Any:
        with context.saving(own), noting_unwrapped():
            if has_shards:
                index = shards.write_within(own, writer, call, attempt)
            else:
                index = _write_within(own, writer, call) if own.staging.is_in_use else call.run()
        if attempt.root.size > 1:
            differing[:] = divergent.find(known.values_of(given["planner"]), index, attempt)
        return index

    index = own.run(staged_by.search if staged_by else stager.searchable(state, folder), upstream)
    if differing:
        divergent.report(folder, differing)
    if own.staging.has_renamed_files:
        writers.rename_files_in(index)
    return index


def forget_plans(nvrx_cache: object = None) -> None:
    """Empty the caches of plans, which a failed attempt may have filled on only some ranks."""
    if nvrx_cache is not None:
        vars(nvrx_cache).update(vars(type(nvrx_cache)()))
    for name, cache in vars(SavePlanner).items():
        if name.startswith("_cached_") and isinstance(cache, dict):
            cache.clear()


def _write_within(own: Save, writer: Any, call: Call) -> object:
    """Run torch's save, with the data files and the index as a part of that save of ours."""
    is_megatrons, write_data = own.request.format.has_marker, writer.write_data
    if not is_megatrons or catalog.ASYNC in catalog.ENGINE.chosen:
        is_theirs = is_megatrons and known.writes_its_own_way(writer)
        write = functools.partial(_write_their_way if is_theirs else _write_our_way, own, writer)
        write_data = wrap(write_data, functools.partial(_as_future, write))
    has_third_party = own.request.has_third_party or changed(writer, "finish", "_finish")
    with drafting_index(own, writer), skipping_index_lookup_on_followers(own, writer):
        finish = writer.finish
        if is_megatrons and not has_third_party:
            finish = wrap(finish, _finish_and_drop)
        with overriding(writer, write_data=with_tag(own, write_data), finish=finish):
            return call.run()


def drafting_index(own: Save, writer: object) -> AbstractContextManager[None]:
    """Make a writer put its index into the save's stage."""
    is_third_partys = bool(changed(writer, "finish", "_finish"))

    def draft(index: object, write: WriteInto) -> None:
        own.staging.note_gap(writers.gap_in_index(index))
        own.staging.draft(layout.INDEX, write, is_third_partys=is_third_partys)

    # As text: Megatron's own unpickler refuses the Path of Python 3.13.
    return writers.drafting_index(writer, draft, path_as_text=own.request.format.has_marker)


def skipping_index_lookup_on_followers(own: Save, writer: Any) -> AbstractContextManager[None]:
    """Let only the leader look for an old index. Other hosts would remember that there is none."""
    return nullcontext() if own.staging.is_leader else overriding(writer.fs, exists=lambda _: False)


def with_tag(own: Save, write: Callable[..., object]) -> Callable[..., object]:
    """Wrap a writer's method, so that the files of its plan get the save's tag."""

    def tag_plan(call: Call) -> object:
        plan, _ = plan_and_planner(call)
        return call.replacing(plan, writers.with_tag(plan, own.staging.tag)).run()

    return wrap(write, tag_plan)


def _finish_and_drop(call: Call) -> None:
    """Write the index and empty it: torch sends it to every rank, and Megatron ignores it."""
    call.run()
    vars(call.argument(0, "metadata")).clear()


def plan_job(
    own: Save | None, writer: object, plan: SavePlan, planner: SavePlanner,
    file_count: int | None = None,
) -> WriteJob:  # fmt: skip
    """Make a job of a plan. It joins that save, or without one writes over what is there."""
    hint = getattr(writer, "separation_hint", None) or ""
    is_first = own is not None and own.job is None
    streams = own is not None and is_first and own.request.blocking
    feeder = None
    if known.is_stock_planner(planner):
        resolved = writers.resolve(
            planner, plan.items, lambda item: streams and writers.is_subclass(planner, item)
        )
    else:
        feeder = Feeder() if streams else None
        resolved = writers.resolve_as_stock(planner, plan.items, feeder)
    if own is None:
        return writers.make_job(folder_of(writer), plan, resolved, hint=hint, exclusive=False)
    if planning := context.get().planning:
        resolved = planning.complete(resolved)
    # torch looks for gaps only among several ranks, and this writer's index does not show them.
    if hasattr(writer, "_finish") and (attempt := current_attempt()) and attempt.root.size == 1:
        own.staging.note_gap(writers.gap_in_items(item for item, _, _ in resolved))
    job = writers.make_job(
        own.destination, writers.with_tag(plan, own.staging.tag), resolved, hint=hint,
        exclusive=is_first, file_count=file_count, feeder=feeder, data_files=own.staging.data_files,
    )  # fmt: skip
    own.plan(job)
    return job


def run_job(job: Job) -> None:
    """Run a job and wait for it. This is a request's async_fn, so any thread or process may."""
    attempt, own = current_attempt(), context.get().save
    if attempt is None:
        job.start()
        job.finish()
    elif own and own.awaits(job):
        own.write(attempt)
    else:
        write_together(job, attempt)


def _write_our_way(own: Save, writer: Any, call: Call) -> list[WriteResult]:
    plan, planner = plan_and_planner(call)
    # Megatron's thread_count is about speed. The callers of torch's own save count on their files.
    is_ours_to_choose = own.request.format.has_marker and writer.single_file_per_rank
    file_count = None if is_ours_to_choose else writers.file_count_of(writer, plan)
    job = plan_job(own, writer, plan, planner, file_count)
    run_job(job)
    return writers.results(job)


def _write_their_way(own: Save, writer: object, call: Call) -> list[WriteResult]:
    plan, planner = plan_and_planner(call)
    job = ThirdPartyJob(own.destination, plan)
    job.use_write_data(writer, call.replacing(planner, CopyingPlanner(planner)))
    own.plan(job)
    run_job(job)
    return job.results


def _as_future(write: Callable[[Call], T], call: Call) -> Future[T]:
    done: Future[T] = Future()
    try:
        done.set_result(write(call))
    except (Aborted, ChannelClosed):
        raise
    except BaseException as error:
        # torch pickles whatever is raised here, which loses the cause and our markings.
        if attempt := current_attempt():
            attempt.fail(error)
        raise original(error) from None
    return done
