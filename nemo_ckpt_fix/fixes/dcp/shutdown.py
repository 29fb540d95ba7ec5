"""Commits the saves in flight when a job leaves: at exit, as its group ends, or on SIGTERM."""

import atexit
import multiprocessing.util
import os
import weakref
from typing import Any

import torch
import torch.distributed as dist

from ... import deadlines, settings, sigterm
from ...distributed import calls
from ...distributed.attempt import current_attempt
from ...log import logger, rank
from ...patching.patch import Patch, wraps
from ...patching.wrappers import Call
from ...transfer import buffers
from ...transfer.job import ACTIVE
from ...undo import interruptible
from .. import catalog, context

#: How long the other ranks get to arrive. After that it takes as long as the writing goes on.
_ARRIVAL_TIMEOUT = 20.0
_STALL_TIMEOUT = 60.0

TORCH = Patch()
BRIDGE = Patch()


class _Watch:
    """What one process has to finish before it leaves. A forked child needs a new one."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.queues: weakref.WeakSet[Any] = weakref.WeakSet()
        #: The busy queues that would not close themselves if the job dropped them.
        self.kept_alive: list[object] = []
        self.gpu: int | None = None
        self.handles_sigterm = False

    def finish_on_a_thread(self) -> None:
        if self.gpu is not None:
            torch.cuda.set_device(self.gpu)
        finish()


_watch: _Watch | None = None


def register() -> _Watch:
    """See to it that this process does not exit in the middle of its writing."""
    global _watch
    if _watch is None or _watch.pid != os.getpid():
        _watch = _Watch()
        atexit.register(_at_exit)
        # A child of multiprocessing ends without running atexit's handlers.
        multiprocessing.util.Finalize(None, _at_exit, exitpriority=100)
    return _watch


def watch(queue: object = None) -> None:
    """Note that a save is being scheduled on a queue, or else on a thread of torch's."""
    own = register()
    if not catalog.ENGINE.is_applied(catalog.EXIT):
        return
    own.gpu = buffers.current_gpu()
    if queue is not None:
        own.queues.add(queue)
        busy = [each for each in own.queues if each.async_calls or each is queue]
        own.kept_alive = [each for each in busy if not hasattr(each, "__del__")]
    if (seconds := settings.current().sigterm) and not own.handles_sigterm:
        own.handles_sigterm = True
        sigterm.before(
            own.finish_on_a_thread, seconds, lambda: not (current_attempt() or calls.is_in_line())
        )


def _at_exit() -> None:
    finish()
    # Finished rather than stopped: a later exit handler may still finalize the save.
    for job in list(ACTIVE):
        if job.running:
            logger.warning("rank %d: exiting with a save in flight; waiting for its files", rank())
        job.finish(min(deadlines.timeout(), _STALL_TIMEOUT))


def _wait_for_threads(group: dist.ProcessGroup | None) -> None:
    """Wait for the saves of torch's async_save: those on one group, or else all."""
    if not calls.is_in_line() and not calls.wait_for_background(group, _ARRIVAL_TIMEOUT):
        logger.error("rank %d: gave up waiting for async_save, which stands still", rank())


@interruptible
def finish() -> None:
    """Commit the saves in flight. This never raises: the job's exit code is its own."""
    _wait_for_threads(None)
    queues = _watch.queues if _watch and _watch.pid == os.getpid() else ()
    busy = [queue for queue in queues if queue.async_calls]
    if not busy or not dist.is_initialized() or current_attempt():
        return
    if rank() == 0:
        logger.info("the job is ending with a save in flight; finishing it")
    try:
        # In the order of their saves, which is the same on all ranks.
        for queue in sorted(busy, key=_time_of_oldest_save):
            with context.within(arrival_timeout=_ARRIVAL_TIMEOUT):
                queue.maybe_finalize_async_calls(blocking=True)
    except Exception as error:
        logger.error("rank %d: gave up on the saves in flight: %s", rank(), error)
        for queue in busy:
            _abandon(queue)


def _time_of_oldest_save(queue: Any) -> float:
    times = (getattr(each.async_caller, "since", 0.0) for each in list(queue.async_calls))
    return float(min(times, default=0))


def _abandon(queue: Any) -> None:
    while queue.async_calls:
        if job := getattr(queue.async_calls.popleft().async_caller, "job", None):
            job.stop("the job has ended")
            calls.give_up_async_save(job.save_id)


@wraps("state_dict_saver.dist.destroy_process_group", TORCH)
def destroy_process_group(call: Call) -> object:
    """End the saves that need a group before it is destroyed."""
    group = call.argument(0, "group")
    if group is None or group is dist.group.WORLD:
        finish()
    else:
        _wait_for_threads(group)
    return call.run()


@wraps("_abort_async_checkpoint_worker", BRIDGE, optional=True)
def before_abort(call: Call) -> object:
    """Wrap Bridge's abort of its queue after an error. An in-process restart does not come here."""
    finish()
    return call.run()
