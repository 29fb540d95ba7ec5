"""Tells slow storage from dead storage, and the user how far a long call has come."""

import time

from .log import logger, rank

#: Bytes a second. One system call shows no progress, so it gets the time that this rate needs.
_SLOWEST = 1 << 20
_SECONDS_BETWEEN_LINES = 30.0


class Progress:
    def __init__(self) -> None:
        #: Until when the work is known, or taken, to go on. By time.monotonic().
        self.until = 0.0

    def note(self, next_bytes: int = 0) -> None:
        """A step has ended, and the next moves that many bytes."""
        self.until = time.monotonic() + next_bytes / _SLOWEST


class Ticker:
    def __init__(self, what: str) -> None:
        self._what, self._last = what, time.monotonic()

    def tick(self, done: int, total: int) -> None:
        if time.monotonic() - self._last > _SECONDS_BETWEEN_LINES and rank() == 0:
            self._last = time.monotonic()
            logger.info("%s %.1f of %.1f GB", self._what, done / 1e9, total / 1e9)


#: Of the reads and commits that this process's peers may be waiting for.
STORAGE = Progress()
