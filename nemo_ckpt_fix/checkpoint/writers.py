"""Waits for the write jobs of all ranks."""

import operator
import shutil
from contextlib import suppress

import torch

from .. import settings, threads
from ..distributed.attempt import Attempt, current
from ..distributed.channel import add_up
from ..log import logger
from ..transfer import gpu
from ..transfer.job import Job

_STALL_WITHOUT_A_GROUP = 1800.0


def stall_limit() -> float:
    """For how many seconds a job may write nothing."""
    attempt = current()
    limit = attempt.root.timeout if attempt else settings.current().timeout
    return limit or _STALL_WITHOUT_A_GROUP


def wait_for_gpus() -> None:
    """Wait for the caller's queued work, which may be behind a collective that never ends."""
    if not torch.cuda.is_initialized():
        return
    try:
        threads.within(stall_limit(), gpu.wait_for_all)
    except TimeoutError as error:
        raise TimeoutError(f"the GPU has not finished its queued work: {error}") from None


def all_ended(job: Job | None, attempt: Attempt, *, blocking: bool) -> bool:
    """Whether every rank has finished writing, or any has failed.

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
            job.ticker.tick(written, size)
        if failed or not running or not blocking:
            return bool(failed or not running)


def confirm(job: Job | None, attempt: Attempt) -> None:
    """Return once every rank's files are on storage."""
    all_ended(job, attempt, blocking=True)
    if job and not job.running:
        job.result()
    attempt.round("written")


def announce(job: Job | None, attempt: Attempt) -> None:
    """Only a warning: file systems compress, and some make their figures up."""
    size = attempt.round("planned", job.size if job else 0, operator.add)
    if job and attempt.root.index == 0:
        with suppress(OSError):
            if size > (disk := shutil.disk_usage(job.folder)).free and disk.total:
                logger.warning(
                    "this save needs %.2f GB, but only %.2f GB is free in %r",
                    size / 1e9, disk.free / 1e9, job.folder,
                )  # fmt: skip


def run(job: Job, attempt: Attempt) -> None:
    # With cached plans, nothing else keeps a rank from writing while rank 0 still checks.
    announce(job, attempt)
    job.start()
    confirm(job, attempt)
