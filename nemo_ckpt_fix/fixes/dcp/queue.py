"""AsyncCallsQueue: our requests run on threads, and polling and finalizers are in lock-step.

A request that is not ours may rely on fork for its snapshot, so it goes upstream's way.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch.distributed as dist

from ...checkpoint import save, transaction
from ...checkpoint.calls import recording_failure
from ...distributed.attempt import current
from ...distributed.lockstep import LockStep
from ...distributed.turns import turn
from ...log import logger, rank
from ...patching import gates
from ...transfer.job import Job
from ..megatron.calls import own_errors
from . import shutdown

_finalizing: list[Any] = []


def gate(module: ModuleType) -> None:
    queue = module.AsyncCallsQueue
    gates.need(module.AsyncRequest._fields, "async_fn async_fn_args finalize_fns", "AsyncRequest")
    gates.need(module._ActiveAsyncRequest._fields, "async_caller", "_ActiveAsyncRequest")
    gates.need_parameters(queue.schedule_async_request, "async_request")
    polling = gates.words(queue.maybe_finalize_async_calls)
    gates.need(polling, "async_calls is_current_async_call_done", queue.__name__)


class ThreadCaller:
    """Takes the place of upstream's forking and persistent callers for one request."""

    def __init__(self, job: Job) -> None:
        self.job, self.since = job, time.monotonic()

    def schedule_async_call(self, *args: Any, **kwargs: Any) -> None:
        """Upstream is handed the request without its function, so there is nothing to do."""

    def is_current_async_call_done(
        self, blocking: bool = False, no_dist: bool = False, *_: Any, **__: Any
    ) -> bool:
        if no_dist:
            if blocking:
                self.job.finish()
            return not self.job.running
        attempt = current()
        if attempt is not None:
            return save.all_ended(self.job, attempt, blocking=blocking)
        polling = LockStep("waiting for an async save", error=own_errors())
        return polling.run(lambda own: save.all_ended(self.job, own, blocking=blocking))


def schedule_async_request(wrapped: Any, queue: Any, args: Any, kwargs: Any) -> Any:
    request = gates.first_argument(wrapped, args, kwargs)
    job = next((each for each in request.async_fn_args if isinstance(each, Job)), None)
    if job is None:
        return wrapped(*args, **kwargs)
    if (outer := transaction.current()) and outer.awaits(job):
        # From 0.8 to 0.14 a sync save passes through a global queue. A failed attempt would leave
        # its request there on some ranks, and the queue's count of calls out of step.
        return request.execute_sync()
    caller = ThreadCaller(job)
    # Merely constructing a persistent caller starts multiprocessing's resource tracker.
    queue._get_async_caller = lambda: caller
    args, kwargs = gates.substitute(args, kwargs, request, request._replace(async_fn=None))
    try:
        index = wrapped(*args, **kwargs)
    finally:
        del queue._get_async_caller
    queue.async_calls[-1] = queue.async_calls[-1]._replace(async_caller=caller)
    shutdown.watch(queue)
    if request.async_fn is save.write:
        job.start()
    else:
        job.run_through(lambda: request.async_fn(*request.async_fn_args, **_keywords(request)))
    return index


def _keywords(request: Any) -> dict[str, Any]:
    return getattr(request, "async_fn_kwargs", None) or {}


def warmup_persistent_caller(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> None:
    """No worker is needed. Upstream still starts one on demand for a request that is not ours."""


def close(wrapped: Any, queue: Any, args: Any, kwargs: Any) -> Any:
    calls = getattr(queue, "async_calls", [])
    ours = [call for call in calls if isinstance(call.async_caller, ThreadCaller)]
    if ours and any((*args[:1], kwargs.get("abort"))):
        for call in ours:
            job = call.async_caller.job
            if rank() == 0:
                logger.error("the job has aborted its save to %r", str(job.folder))
            job.close("the save was aborted")
            calls.remove(call)
    elif ours and not sys.is_finalizing():
        # nvidia-resiliency-ext would skip this, having never started its worker.
        queue.maybe_finalize_async_calls(blocking=True)
    return wrapped(*args, **kwargs)


def maybe_finalize_async_calls(wrapped: Any, queue: Any, args: Any, kwargs: Any) -> Any:
    # A job polls at each step, and must not wait for another thread's save when it has none.
    world = dist.group.WORLD
    if world is None or not (queue.async_calls or queue in _finalizing):
        return wrapped(*args, **kwargs)
    what, errors = "finalizing an async save", own_errors()
    with turn(world, what, errors, shutdown.timeout()), _being_finalized(queue):
        if not queue.async_calls or any((*args[1:2], kwargs.get("no_dist"))):
            return wrapped(*args, **kwargs)
        job = getattr(queue.async_calls[0].async_caller, "job", None)
        step = LockStep(what, error=errors, timeout=shutdown.timeout())
        with recording_failure("save_failed", job.folder if job else ""):
            return step.run(lambda _: wrapped(*args, **kwargs))


@contextmanager
def _being_finalized(queue: Any) -> Iterator[None]:
    """Upstream takes a call off its queue before the finalizers run, which others must wait for."""
    _finalizing.append(queue)
    try:
        yield
    finally:
        _finalizing.remove(queue)


def execute_sync(wrapped: Any, request: Any, args: Any, kwargs: Any) -> Any:
    if current() is not None:
        return wrapped(*args, **kwargs)
    return LockStep("running a save", error=own_errors()).run(lambda _: wrapped(*args, **kwargs))
