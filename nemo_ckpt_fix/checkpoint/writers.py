"""Waits for the write jobs of all ranks."""

from .. import settings
from ..distributed.attempt import Attempt, current
from ..distributed.channel import add_up
from ..transfer.writer import WriteJob

_STALL_WITHOUT_A_GROUP = 1800.0


def stall_limit() -> float:
    """For how many seconds a job may write nothing."""
    attempt = current()
    limit = attempt.root.timeout if attempt else settings.current().timeout
    return limit or _STALL_WITHOUT_A_GROUP


def all_ended(job: WriteJob | None, attempt: Attempt, *, blocking: bool) -> bool:
    """Whether every rank has finished writing, or any has failed.

    Short rounds keep a slow writer from looking like a missing rank.
    """
    while True:
        if job:
            job.wait(min(0.5, attempt.root.timeout / 8) if blocking else 0, attempt.root.timeout)
        own = (job.running, job.failed, job.written, job.size) if job else (0, 0, 0, 0)
        running, failed, written, size = attempt.round("writing", own, add_up)
        if job:
            job.ticker.tick(written, size)
        if failed or not running or not blocking:
            return bool(failed or not running)


def confirm(job: WriteJob | None, attempt: Attempt) -> None:
    """Return once every rank's files are on storage."""
    all_ended(job, attempt, blocking=True)
    if job and not job.running:
        job.result()
    attempt.round("written")


def run(job: WriteJob, attempt: Attempt) -> None:
    # With cached plans, nothing else keeps a rank from writing while rank 0 still checks.
    attempt.round("planned")
    job.start()
    confirm(job, attempt)
