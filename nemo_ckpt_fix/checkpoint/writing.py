"""The rounds in which the ranks start their jobs, and wait until all files are written."""

import operator
import shutil
from contextlib import ExitStack, suppress

from ..distributed.attempt import Attempt, restored
from ..distributed.attempt import current as current_attempt
from ..distributed.calls import NumberedCall, give_up_async_save
from ..distributed.channel import add_up
from ..log import logger
from ..transfer import buffers
from ..transfer.job import Job
from .transaction import State, current


def write(job: Job) -> None:
    """Run a job and wait for it. It is a request's async_fn, so any thread or process may."""
    attempt, transaction = current_attempt(), current()
    if attempt is None:
        job.start()
        job.finish()
        return
    # With cached plans, nothing else keeps a rank from writing while the leader still checks.
    announce(job, attempt)
    if transaction is None or not transaction.awaits(job):
        job.start()
        confirm(job, attempt)
        return
    transaction.move(State.WRITING)
    with ExitStack() as stack:
        if transaction.request.in_background:
            stack.enter_context(restored(attempt))
        else:
            buffers.wait_for_gpus()  # Planning may have queued copies of its own.
        job.start()
        confirm(job, attempt)
    transaction.move(State.WRITTEN)


def announce(job: Job | None, attempt: Attempt) -> None:
    """Warn if the save looks too large: file systems compress, and some make their figures up."""
    size = attempt.round("planned", job.size if job else 0, operator.add)
    if job and attempt.root.index == 0:
        with suppress(OSError):
            if size > (disk := shutil.disk_usage(job.folder.path)).free and disk.total:
                logger.warning(
                    "this save needs %.2f GB, but only %.2f GB is free in %r",
                    size / 1e9, disk.free / 1e9, job.folder.path,
                )  # fmt: skip


def all_ended(job: Job | None, attempt: Attempt, *, blocking: bool) -> bool:
    """Whether every rank has finished writing, or any has failed. A collective.

    Short rounds keep a slow writer from looking like a missing rank.
    """
    while True:
        if job:
            job.wait(min(0.5, attempt.root.timeout / 8) if blocking else 0, attempt.root.timeout)
        own = (job.running, job.failed, job.written, job.size) if job else (0, 0, 0, 0)
        # A rank that is exiting waits, and may meet peers that only meant to poll.
        blocking, running, failed, written, size = attempt.round(
            "writing", (blocking, *own), add_up
        )
        if job:
            job.progress.log(written, size)
        if failed or not running or not blocking:
            return bool(failed or not running)


def confirm(job: Job | None, attempt: Attempt) -> None:
    """Return once every rank's files are on storage. A collective."""
    all_ended(job, attempt, blocking=True)
    if job and not job.running:
        job.result()
    attempt.round("written")


def give_up_if_unsettled(call: NumberedCall, job: Job | None) -> None:
    """Give up an async save whose planning the other ranks may believe to have succeeded."""
    if job and job.save_id and not call.is_settled:
        job.close()
        give_up_async_save(job.save_id)


def resume_async_save(attempt: Attempt, call: NumberedCall, save_id: str) -> None:
    """Prove that all ranks are finalizing this very save. A collective."""
    call.log.note_scheduled(save_id)
    lowest, highest = attempt.round(
        "finalize", (save_id, save_id), lambda a, b: (min(a[0], b[0]), max(a[1], b[1]))
    )
    if lowest != highest:
        raise RuntimeError(f"the ranks are finalizing different saves, {lowest} and {highest}")
    attempt.identity = f"save {save_id}"
