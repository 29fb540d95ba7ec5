"""The async saves of Megatron and of nvidia-resiliency-ext (nvrx), which are built on torch's.

Each has a plan, a writer and a queue. Upstream still plans and makes the index. A job of ours
writes, on threads, and the queue is polled and finalized in lock-step. A request that is not ours
may rely on fork for its snapshot, so it goes upstream's way. Megatron's sync saves use these too.
"""

import dataclasses
import functools
import sys
import time
import traceback
import weakref
from collections.abc import Collection
from contextlib import nullcontext, suppress
from types import ModuleType
from typing import Any

import wrapt

from ... import log
from ...checkpoint import writer as writers
from ...checkpoint.save import Request, Save, have_all_ended
from ...distributed import calls
from ...distributed.attempt import Attempt, current_attempt
from ...distributed.calls import Poll, Ticket
from ...distributed.connect import has_note
from ...distributed.failures import original
from ...distributed.lockstep import LockStep
from ...errors import CheckpointError, NotRetryable
from ...format import layout
from ...patching import gates
from ...patching.patch import Patch, replaces, wraps
from ...patching.wrappers import Call
from ...transfer.job import Job, Slot
from ...undo import Finally, overriding
from .. import context
from ..megatron.common import need_pytorch, own_errors, state_for_nan_check
from . import known, save, shutdown, third_party
from .known import Owner, folder_of, plan_and_planner
from .third_party import ThirdPartyJob

_POLLING = "finalizing an async save"


def _writer_gate(module: ModuleType) -> None:
    gates.need_words(module.FileSystemWriterAsync.prepare_write_data, "resolve_data storage_data")
    save.gate(module)


def _queue_gate(module: ModuleType) -> None:
    queue, active = module.AsyncCallsQueue, module._ActiveAsyncRequest
    gates.need(module.AsyncRequest._fields, "async_fn async_fn_args finalize_fns", "AsyncRequest")
    gates.need(active._fields, "idx async_caller async_request", active.__name__)
    gates.need_parameters(queue.schedule_async_request, "async_request")
    gates.need_words(queue.maybe_finalize_async_calls, "async_calls is_current_async_call_done")


PLANNING = Patch()
WRITER = Patch(_writer_gate)
SCHEDULING = Patch(_queue_gate)
POLLING = Patch(_queue_gate)
HOST_FLAGS = Patch(need_pytorch)


# The plan


@wraps(
    "save_state_dict_async_plan", PLANNING,
    parameters="state_dict storage_writer process_group coordinator_rank planner",
)  # fmt: skip
def async_plan(call: Call) -> object:
    """Plan within the save that Megatron has begun, or else begin a save of our own."""
    given = call.arguments
    writer, state, group = given["storage_writer"], given["state_dict"], given["process_group"]

    def plan_within(own: Save | None) -> object:
        if own is None or not own.staging.is_in_use:
            return call.run()
        with (
            # The writer's own wrapper may be switched off, or passed by.
            overriding(writer, prepare_write_data=save.with_tag(own, writer.prepare_write_data)),
            save.skipping_index_lookup_on_followers(own, writer),
        ):
            return call.run()

    def take_over(ticket: Ticket) -> object:
        folder, default = (
            folder_of(writer),
            getattr(call.module, "_checkpoint_metadata_cache", None),
        )
        request = Request(
            folder, folder, layout.TORCH, blocking=False, group=group,
            leader=given["coordinator_rank"], hint=getattr(writer, "separation_hint", None) or "",
            parts=context.get().parts,
            reset=functools.partial(save.forget_plans, given.get("metadata_cache") or default),
        )  # fmt: skip
        own = writer._nemo_ckpt_fix_save = Save(request, ticket)

        def upstream(_: Attempt) -> object:
            with context.saving(own):
                return plan_within(own)

        return own.run(state_for_nan_check(state), upstream)

    if known.owner_of(call, is_async_plan=True) is Owner.US:
        return calls.numbered(group, lambda: (folder_of(writer), state), take_over)
    return plan_within(save.save_of(writer))


@wraps("save_state_dict_async_finalize", PLANNING)
def async_finalize(call: Call) -> None:
    """Write the index into the stage, and end the save if async_plan() has begun it."""
    writer = getattr(call.first_argument, "storage_writer", call.first_argument)
    own: Save | None = getattr(writer, "_nemo_ckpt_fix_save", None)

    def upstream() -> None:
        with context.saving(own) if own else nullcontext():
            found = save.save_of(writer)
            with save.drafting_index(found, writer) if found else nullcontext():
                call.run()

    if own:
        own.finalize(upstream)
    else:
        upstream()


# The writer

replaces("mp", WRITER, optional=True)(third_party.Multiprocessing)


@wraps("_get_write_results_queue", WRITER, optional=True)
@wraps("get_write_results_queue", WRITER, optional=True)
def results_queue(_: Call) -> Slot:
    """Spare upstream its Manager, for a writer that is left to it and for callers that warm up."""
    return Slot()


@wraps("FileSystemWriterAsync.prepare_write_data", WRITER, parameters="plan planner")
def prepare_write_data(call: Call) -> None:
    """Make this rank's job, and take its snapshot unless the caller waits for it."""
    writer, (plan, planner) = call.instance, plan_and_planner(call)
    own = context.save_to(folder_of(writer))
    if not (own and own.request.blocking):
        shutdown.register()
    job: Job
    if known.writes_its_own_way(writer):
        third_party.prepare_write_data(call, planner)
        job = ThirdPartyJob(own.destination if own else folder_of(writer), plan)
        if own:
            own.plan(job)
    else:
        known.warn_of_wrappers(writer, call.function)
        # With no items, upstream sets its attributes, but copies no tensor and starts no Manager.
        call.replacing(plan, dataclasses.replace(plan, items=[])).run()
        job = save.plan_job(own, writer, plan, planner)
        if not (own and own.awaits(job)):
            job.snapshot()
    writer._nemo_ckpt_fix_job = job


@wraps("FileSystemWriterAsync.get_save_function_and_args", WRITER)
def get_save_function_and_args(call: Call) -> object:
    """Put the job into the request, in place of upstream's function."""
    theirs = call.run()
    if (job := getattr(call.instance, "_nemo_ckpt_fix_job", None)) is None:
        return theirs
    # Later releases have a preload function in the middle. Our request needs none.
    function, *preload, arguments = theirs
    if isinstance(job, ThirdPartyJob):
        job.use_save_function(call.instance, function, next(iter(preload), None), arguments)
    return (save.run_job, None, [job]) if preload else (save.run_job, (job,))


@wraps("FileSystemWriterAsync.retrieve_write_results", WRITER)
def retrieve_write_results(call: Call) -> object:
    """Wait for the job, and tell upstream where the records lie."""
    if (job := getattr(call.instance, "_nemo_ckpt_fix_job", None)) is None:
        return call.run()
    try:
        ours = writers.results(job)
    except NotRetryable as error:
        if current_attempt() is not None:
            raise
        # This is the form in which torch carries a rank's failure to the coordinator.
        return original(error), traceback.StackSummary()
    theirs = call.run()
    return theirs if isinstance(job, ThirdPartyJob) else ours


# The queue


class ThreadCaller:
    """Takes the place of upstream's forking and persistent callers for one request."""

    def __init__(self, job: Job, queue: object) -> None:
        self.job, self.since, self._queue = job, time.monotonic(), weakref.ref(queue)

    def schedule_async_call(self, *args: object, **kwargs: object) -> None:
        """Do nothing, since upstream is handed the request without its function."""

    def is_current_async_call_done(
        self, blocking: bool = False, no_dist: bool = False, *_: object, **__: object
    ) -> bool:
        with self.job.pause.running():
            if no_dist:
                if blocking:
                    self.job.finish()
                return not self.job.running
            if attempt := current_attempt():
                return self._has_ended(attempt, blocking)
            polling = LockStep("waiting for an async save", errors=own_errors())
            return polling.run(lambda own: self._has_ended(own, blocking))

    def _has_ended(self, attempt: Attempt, blocking: bool) -> bool:
        with overriding(attempt, identity=f"save {self.job.save_id}"):
            has_ended = have_all_ended(self.job, attempt, blocking=blocking)
            if has_ended:
                _align_indexes(self._queue(), attempt)
        return has_ended


def _align_indexes(queue: Any, attempt: Attempt) -> None:
    """Make the ranks count a queue's calls alike, as upstream insists. This is a collective.

    They differ once a rank has been interrupted before it could schedule a save.
    """
    own = queue.async_calls[0].idx if queue and queue.async_calls else None
    highest = attempt.round("call index", own or 0, max)
    if own is not None and own < highest:
        queue.call_idx += highest - own
        for place, queued in enumerate(list(queue.async_calls)):
            queue.async_calls[place] = queued._replace(idx=queued.idx + highest - own)


def _job_of(request: Any) -> Job | None:
    """Return the job of an AsyncRequest, if it is one of ours."""
    return next((each for each in request.async_fn_args if isinstance(each, Job)), None)


@wraps("AsyncCallsQueue.schedule_async_request", SCHEDULING)
def schedule_async_request(call: Call) -> object:
    """Queue a request of ours, and start its job on a thread."""
    queue, request = call.instance, call.first_argument
    if (job := _job_of(request)) is None:
        return call.run()
    if (own := context.get().save) and own.awaits(job):
        # From 0.8 to 0.14 a sync save passes through a global queue. A failed attempt would leave
        # its request there on some ranks, and the queue's count of calls out of step.
        return request.execute_sync()
    caller = ThreadCaller(job, queue)
    shutdown.watch(queue)
    # Merely constructing a persistent caller starts multiprocessing's resource tracker.
    with overriding(queue, _get_async_caller=lambda: caller):
        index = call.replacing(request, request._replace(async_fn=None)).run()
    queue.async_calls[-1] = queue.async_calls[-1]._replace(async_caller=caller)
    if request.async_fn is save.run_job:
        job.start()
    else:
        keywords = getattr(request, "async_fn_kwargs", None) or {}
        job.run_through(lambda: request.async_fn(*request.async_fn_args, **keywords))
    # Last, so that after an interrupt in any of this the next poll drops the save on all ranks.
    calls.log_of(None).note_scheduled(job.save_id)
    return index


@wraps("AsyncCallsQueue.warmup_persistent_caller", SCHEDULING, optional=True)
def warmup_persistent_caller(_: Call) -> None:
    """Start no worker. Upstream still starts one on demand, for a request that is not ours."""


@wraps("AsyncCallsQueue.close", SCHEDULING)
def close(call: Call) -> object:
    """Finalize or abort our requests in a queue that is being closed."""
    queue = call.instance
    queued = getattr(queue, "async_calls", [])
    ours = [each for each in queued if isinstance(each.async_caller, ThreadCaller)]
    if ours and call.argument(0, "abort"):
        for each in ours:
            job = each.async_caller.job
            if log.rank() == 0:
                log.logger.error("the job has aborted its save to %r", str(job.folder))
            job.close("the save was aborted")
            queued.remove(each)
    elif ours and not sys.is_finalizing():
        # nvidia-resiliency-ext would skip this, having never started its worker.
        queue.maybe_finalize_async_calls(blocking=True)
    if queued:
        return call.run()
    # The collector closes queues at another moment on each rank, so this poll must make no round.
    with overriding(queue, maybe_finalize_async_calls=lambda *_, **__: []):
        return call.run()


@wraps("AsyncCallsQueue.maybe_finalize_async_calls", POLLING)
def maybe_finalize_async_calls(call: Call) -> object:
    """Poll a queue in lock-step, without the saves that some rank does not have."""
    queue, world, call_log = call.instance, calls.resolved(None), calls.log_of(None)
    # Upstream takes a call off its queue before the finalizers run, which others must wait for.
    is_busy = queue.async_calls or vars(queue).get("_nemo_ckpt_fix_is_finalizing")
    # A job polls at each step, and must not wait for another thread's save when it has none.
    if world is None or not (is_busy or call_log.expected()):
        return call.run()
    with (
        calls.turn(world, _POLLING, own_errors(), context.get().arrival_timeout),
        overriding(queue, _nemo_ckpt_fix_is_finalizing=True),
    ):
        while not call.argument(1, "no_dist") and (queue.async_calls or call_log.expected()):
            with suppress(_SaveLost):
                return _poll(call, call_log)
        return call.run()


class _SaveLost(Exception):
    """A poll has failed, but only for a save that is now out of the queue."""


def _poll(call: Call, call_log: calls.CallLog) -> object:
    """Finalize the saves that every rank has in its queue, and drop the others.

    This is a collective.
    """
    queue, timeout = call.instance, context.get().arrival_timeout
    group, jobs = calls.shared_group(None), _jobs_in(queue)
    poll = Poll(call_log, jobs, next(iter(jobs), call_log.expected()))

    def body(_: Attempt) -> object:
        _drop(queue, poll.lost)
        return call.run()

    def give_up_unfinished() -> None:
        for save_id in jobs.keys() - _jobs_in(queue).keys():
            if not poll.is_settled:
                jobs[save_id].close()
                calls.give_up_async_save(save_id)

    with log.recording_failure("save_failed", next((job.folder for job in jobs.values()), "")):
        try:
            with Finally(give_up_unfinished):
                return LockStep(_POLLING, errors=own_errors(), timeout=timeout, ticket=poll).run(
                    body
                )
        except CheckpointError:
            if poll.has_met:
                raise
            lost = poll.lost | ({poll.name} if has_note(group, poll.name) else set())
            if poll.name not in lost:
                raise
    _drop(queue, lost)
    call_log.stop_expecting(poll.name)
    raise _SaveLost


def _jobs_in(queue: Any) -> dict[str, Job]:
    """Return the jobs of a queue's saves by the saves' ids, oldest first."""
    jobs = (_job_of(each.async_request) for each in list(queue.async_calls))
    return {job.save_id: job for job in jobs if job and job.save_id}


def _drop(queue: Any, save_ids: Collection[str]) -> None:
    """Take saves off a queue without finalizing them."""
    for queued in list(queue.async_calls):
        job = _job_of(queued.async_request)
        if job and job.save_id in save_ids:
            why = "a rank was interrupted, and has not scheduled or has left this save"
            log.logger.error(
                "rank %d: the save to %r is given up: %s", log.rank(), str(job.folder), why
            )
            log.emit("save_failed", job.folder, error=why, ranks=[], save_id=job.save_id)
            job.close(why)
            calls.give_up_async_save(job.save_id)
            queue.async_calls.remove(queued)


@wraps("AsyncRequest.execute_sync", POLLING)
def execute_sync(call: Call) -> object:
    """Run a request in lock-step, unless it is a part of a call that is in lock-step already."""
    if current_attempt() is not None:
        return call.run()
    return LockStep("running a save", errors=own_errors()).run(lambda _: call.run())


# The flags that all of these exchange


def _is_on_host() -> bool:
    attempt = current_attempt()
    return attempt is not None and attempt.root.on_host


class _HostCuda(wrapt.ObjectProxy):  # type: ignore[misc]
    def current_device(self) -> object:
        return "cpu" if _is_on_host() else self.__wrapped__.current_device()


@replaces("torch", HOST_FLAGS, optional=True)
class HostFlags(wrapt.ObjectProxy):  # type: ignore[misc]
    """Keeps flags on the host. Upstream puts them on the GPU, which a full card refuses."""

    @property
    def cuda(self) -> object:
        return _HostCuda(self.__wrapped__.cuda)

    def tensor(self, *args: object, **kwargs: object) -> object:
        if _is_on_host():
            kwargs["device"] = "cpu"
        return self.__wrapped__.tensor(*args, **kwargs)
