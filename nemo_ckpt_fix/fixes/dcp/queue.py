"""AsyncCallsQueue: our requests run on threads, and polling and finalizers are in lock-step.

A request that is not ours may rely on fork for its snapshot, so it goes upstream's way.
"""

import sys
import time
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from types import ModuleType
from typing import Any, TypeVar

from ... import log
from ...checkpoint import transaction, writing
from ...distributed import calls
from ...distributed.attempt import Attempt, current
from ...distributed.calls import Poll, turn
from ...distributed.connect import has_note
from ...distributed.lockstep import LockStep
from ...errors import CheckpointError
from ...log import logger, rank, recording_failure
from ...patching import gates
from ...patching.patch import Patch, wraps
from ...patching.wrappers import Call
from ...transfer.job import Job
from ...undo import Finally, overriding
from ..megatron.calls import own_errors
from . import shutdown

T = TypeVar("T")
_POLLING = "finalizing an async save"


def _gate(module: ModuleType) -> None:
    queue = module.AsyncCallsQueue
    gates.need(module.AsyncRequest._fields, "async_fn async_fn_args finalize_fns", "AsyncRequest")
    gates.need(
        module._ActiveAsyncRequest._fields, "idx async_caller async_request", "_ActiveAsyncRequest"
    )
    gates.need_parameters(queue.schedule_async_request, "async_request")
    polling = gates.words(queue.maybe_finalize_async_calls)
    gates.need(polling, "async_calls is_current_async_call_done", queue.__name__)


SCHEDULING, POLLING = Patch(_gate), Patch(_gate)


class ThreadCaller:
    """Takes the place of upstream's forking and persistent callers for one request."""

    def __init__(self, job: Job, queue: Any) -> None:
        self.job, self.since, self._queue = job, time.monotonic(), weakref.ref(queue)

    def schedule_async_call(self, *args: Any, **kwargs: Any) -> None:
        """Upstream is handed the request without its function, so there is nothing to do."""

    def is_current_async_call_done(
        self, blocking: bool = False, no_dist: bool = False, *_: Any, **__: Any
    ) -> bool:
        if no_dist:
            if blocking:
                self.job.finish()
            return not self.job.running
        if attempt := current():
            return self._has_ended(attempt, blocking)
        polling = LockStep("waiting for an async save", error=own_errors())
        return polling.run(lambda own: self._has_ended(own, blocking))

    def _has_ended(self, attempt: Attempt, blocking: bool) -> bool:
        with overriding(attempt, identity=f"save {self.job.save_id}"):
            has_ended = writing.all_ended(self.job, attempt, blocking=blocking)
            if has_ended:
                _align_indexes(self._queue(), attempt)
        return has_ended


def _align_indexes(queue: Any, attempt: Attempt) -> None:
    """Make the ranks count a queue's calls alike, as upstream insists. A collective.

    They differ once a rank has been interrupted before it could schedule a save.
    """
    own = queue.async_calls[0].idx if queue and queue.async_calls else None
    highest = attempt.round("call index", own or 0, max)
    if own is not None and own < highest:
        queue.call_idx += highest - own
        for place, call in enumerate(list(queue.async_calls)):
            queue.async_calls[place] = call._replace(idx=call.idx + highest - own)


def _job_of(request: Any) -> Job | None:
    """Return the job of an AsyncRequest, if it is one of ours."""
    return next((each for each in request.async_fn_args if isinstance(each, Job)), None)


@wraps("AsyncCallsQueue.schedule_async_request", SCHEDULING)
def schedule_async_request(call: Call) -> object:
    queue = call.instance
    request = call.first_argument
    if (job := _job_of(request)) is None:
        return call.run()
    if (outer := transaction.current()) and outer.awaits(job):
        # From 0.8 to 0.14 a sync save passes through a global queue. A failed attempt would leave
        # its request there on some ranks, and the queue's count of calls out of step.
        return request.execute_sync()
    caller = ThreadCaller(job, queue)
    call = call.replacing(request, request._replace(async_fn=None))
    shutdown.watch(queue)
    # Merely constructing a persistent caller starts multiprocessing's resource tracker.
    with overriding(queue, _get_async_caller=lambda: caller):
        index = call.run()
    queue.async_calls[-1] = queue.async_calls[-1]._replace(async_caller=caller)
    if request.async_fn is writing.write:
        job.start()
    else:
        job.run_through(lambda: request.async_fn(*request.async_fn_args, **_keywords(request)))
    # Last, so that after an interrupt in any of this the next poll drops the save on all ranks.
    calls.log_of(None).note_scheduled(job.save_id)
    return index


def _keywords(request: Any) -> dict[str, Any]:
    return getattr(request, "async_fn_kwargs", None) or {}


@wraps("AsyncCallsQueue.warmup_persistent_caller", SCHEDULING, optional=True)
def warmup_persistent_caller(call: Call) -> None:
    """No worker is needed. Upstream still starts one on demand for a request that is not ours."""


@wraps("AsyncCallsQueue.close", SCHEDULING)
def close(call: Call) -> object:
    queue = call.instance
    queued = getattr(queue, "async_calls", [])
    ours = [each for each in queued if isinstance(each.async_caller, ThreadCaller)]
    if ours and call.argument(0, "abort"):
        for each in ours:
            job = each.async_caller.job
            if rank() == 0:
                logger.error("the job has aborted its save to %r", str(job.folder))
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
    queue = call.instance
    world, log = calls.resolved(None), calls.log_of(None)
    # Upstream takes a call off its queue before the finalizers run, which others must wait for.
    is_busy = queue.async_calls or vars(queue).get("_nemo_ckpt_fix_is_finalizing")
    # A job polls at each step, and must not wait for another thread's save when it has none.
    if world is None or not (is_busy or log.expected()):
        return call.run()
    is_collective = not call.argument(1, "no_dist")
    with (
        turn(world, _POLLING, own_errors(), shutdown.timeout()),
        overriding(queue, _nemo_ckpt_fix_is_finalizing=True),
    ):
        while is_collective and (queue.async_calls or log.expected()):
            with suppress(_SaveLost):
                return _poll(queue, log, call.run)
        return call.run()


class _SaveLost(Exception):
    """A poll has failed, but only for a save that is now out of the queue."""


def _poll(queue: Any, log: calls.CallLog, upstream: Callable[[], T]) -> T:
    """Finalize the saves that every rank has in its queue, and drop the others. A collective."""
    group, jobs = calls.shared_group(None), _jobs_in(queue)
    poll = Poll(log, jobs, next(iter(jobs), log.expected()))
    step = LockStep(_POLLING, error=own_errors(), timeout=shutdown.timeout(), call=poll)

    def body(_: Attempt) -> T:
        _drop(queue, poll.lost)
        return upstream()

    def give_up_unfinished() -> None:
        for save_id in jobs.keys() - _jobs_in(queue).keys():
            if not poll.is_settled:
                jobs[save_id].close()
                calls.give_up_async_save(save_id)

    with recording_failure("save_failed", next((job.folder for job in jobs.values()), "")):
        try:
            with Finally(give_up_unfinished):
                return step.run(body)
        except CheckpointError:
            if poll.has_met:
                raise
            lost = poll.lost | ({poll.name} if has_note(group, poll.name) else set())
            if poll.name not in lost:
                raise
    _drop(queue, lost)
    log.stop_expecting(poll.name)
    raise _SaveLost


def _jobs_in(queue: Any) -> dict[str, Job]:
    """Return the jobs of a queue's saves by the saves' ids, oldest first."""
    jobs = (_job_of(call.async_request) for call in list(queue.async_calls))
    return {job.save_id: job for job in jobs if job and job.save_id}


def _drop(queue: Any, save_ids: Collection[str]) -> None:
    """Take saves off a queue without finalizing them."""
    for call in list(queue.async_calls):
        job = _job_of(call.async_request)
        if job and job.save_id in save_ids:
            why = "a rank was interrupted, and has not scheduled or has left this save"
            logger.error("rank %d: the save to %r is given up: %s", rank(), str(job.folder), why)
            log.emit("save_failed", job.folder, error=why, ranks=[], save_id=job.save_id)
            job.close(why)
            calls.give_up_async_save(job.save_id)
            queue.async_calls.remove(call)


@wraps("AsyncRequest.execute_sync", POLLING)
def execute_sync(call: Call) -> object:
    if current() is not None:
        return call.run()
    return LockStep("running a save", error=own_errors()).run(lambda _: call.run())
