"""Tells slow storage from dead storage, and the user how far a long call has come."""

import threading
import time

from . import settings
from .log import logger, rank

#: Bytes a second. One system call shows no progress, so it gets the time that this rate needs.
SLOWEST = 1 << 20
#: The longest of torch's defaults for a process group.
DEFAULT_TIMEOUT = 1800.0
_SECONDS_BETWEEN_LINES = 30.0

_group_timeout = DEFAULT_TIMEOUT


def timeout() -> float:
    """Return for how many seconds work may stand still: the deadline of the latest call."""
    return settings.current().timeout or _group_timeout


def set_timeout(seconds: float) -> None:
    global _group_timeout
    _group_timeout = seconds


class Progress:
    def __init__(self, what: str = "") -> None:
        self._what = what
        self._noted_at = 0.0
        self._logged_at = time.monotonic()
        #: By thread, when the step that it is in should have ended.
        self._steps: dict[int, float] = {}

    def note(self, next_bytes: int = 0) -> None:
        """Note that this thread has ended a step, and that its next moves that many bytes."""
        self._noted_at = time.monotonic()
        if next_bytes:
            self._steps[threading.get_ident()] = self._noted_at + next_bytes / SLOWEST
        else:
            self._steps.pop(threading.get_ident(), None)

    @property
    def until(self) -> float:
        """Until when the work is known, or taken, to go on. By time.monotonic()."""
        return max([self._noted_at, *self._steps.copy().values()])

    def deadline(self) -> float:
        return self.until + timeout()

    def log(self, done: int, total: int) -> None:
        if time.monotonic() - self._logged_at > _SECONDS_BETWEEN_LINES and rank() == 0:
            self._logged_at = time.monotonic()
            logger.info("%s %.1f of %.1f GB", self._what, done / 1e9, total / 1e9)


#: Of the reads and commits that this process's peers may be waiting for.
STORAGE = Progress()
