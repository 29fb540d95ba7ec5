"""Commits the saves in flight when a job leaves: at exit, as its group ends, or on SIGTERM."""

import atexit
import multiprocessing.util
import os
import weakref
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist

from ... import deadlines, settings, sigterm
from ...distributed import calls
from ...distributed.attempt import current
from ...log import logger, rank
from ...patching.patch import Patch, wraps
from ...patching.wrappers import Call
from ...transfer import buffers
from ...transfer.job import ACTIVE
from ...undo import interruptible, setting
from .. import catalog

#: How long the other ranks get to arrive. After that it takes as long as the writing goes on.
_ARRIVAL_TIMEOUT = 20.0
_STALL_TIMEOUT = 60.0

_queues: "weakref.WeakSet[Any]" = weakref.WeakSet()
#: A queue that closes itself when it is dropped needs no help to be remembered.
_kept: list[Any] = []
_watching_in = 0
_gpu: int | None = None
_timeout: ContextVar[float | None] = ContextVar("timeout", default=None)
timeout = _timeout.get


TORCH, BRIDGE = Patch(), Patch()


def register() -> None:
    """See to it that this process does not exit in the middle of its writing."""
    global _watching_in
    if _watching_in != os.getpid():
        _watching_in = os.getpid()
        _queues.clear()
        atexit.register(_at_exit)
        # A child of multiprocessing ends without running atexit's handlers.
        multiprocessing.util.Finalize(None, _at_exit, exitpriority=100)


def _at_exit() -> None:
    finish()
    # Finished rather than stopped: a later exit handler may still finalize the save.
    for job in list(ACTIVE):
        if job.running:
            logger.warning("rank %d: exiting with a save in flight; waiting for its files", rank())
        job.finish(min(deadlines.timeout(), _STALL_TIMEOUT))


def watch(queue: Any = None) -> None:
    """Note that a save is being scheduled on a queue, or else on a thread of torch's."""
    global _gpu
    register()
    if not catalog.ENGINE.is_applied("finish_at_exit"):
        return
    _gpu = buffers.current_gpu()
    if queue is not None:
        _queues.add(queue)
        busy = [each for each in _queues if each.async_calls or each is queue]
        _kept[:] = [each for each in busy if not hasattr(each, "__del__")]
    if seconds := settings.current().sigterm:
        sigterm.before(
            _finish_on_a_thread, seconds, may_wait=lambda: not (current() or calls.is_held())
        )


def _wait_for_threads(group: dist.ProcessGroup | None) -> None:
    """Wait for the saves of torch's async_save: those on one group, or else all."""
    if not calls.is_held() and not calls.wait_for_background(group, _ARRIVAL_TIMEOUT):
        logger.error("rank %d: gave up waiting for async_save, which stands still", rank())


@interruptible
def finish() -> None:
    """Commit the saves in flight. Never raises: the job's exit code is its own."""
    _wait_for_threads(None)
    busy = [queue for queue in _queues if queue.async_calls]
    if not busy or _watching_in != os.getpid() or not dist.is_initialized() or current():
        return
    if rank() == 0:
        logger.info("the job is ending with a save in flight; finishing it")
    try:
        # In the order of their saves, which is the same on all ranks.
        for queue in sorted(busy, key=lambda each: _scheduled(each.async_calls)):
            with setting(_timeout, _ARRIVAL_TIMEOUT):
                queue.maybe_finalize_async_calls(blocking=True)
    except Exception as error:
        logger.error("rank %d: gave up on the saves in flight: %s", rank(), error)
        for queue in busy:
            _abandon(queue)


def _scheduled(calls: Any) -> float:
    return float(min((getattr(call.async_caller, "since", 0) for call in list(calls)), default=0))


def _abandon(queue: Any) -> None:
    while queue.async_calls:
        if job := getattr(queue.async_calls.popleft().async_caller, "job", None):
            job.stop("the job has ended")
            calls.give_up_async_save(job.save_id)


def _finish_on_a_thread() -> None:
    if _gpu is not None:
        torch.cuda.set_device(_gpu)
    finish()


@wraps("state_dict_saver.dist.destroy_process_group", TORCH)
def destroy_process_group(call: Call) -> object:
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
