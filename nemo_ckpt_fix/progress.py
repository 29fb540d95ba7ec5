"""Tells slow storage from dead storage."""

import time

#: Bytes a second. One system call shows no progress, so it gets the time that this rate needs.
_SLOWEST = 1 << 20


class Progress:
    def __init__(self) -> None:
        #: Until when the work is known, or taken, to go on. By time.monotonic().
        self.until = 0.0

    def note(self, next_bytes: int = 0) -> None:
        """A step has ended, and the next moves that many bytes."""
        self.until = time.monotonic() + next_bytes / _SLOWEST


#: Of the reads and commits that this process's peers may be waiting for.
STORAGE = Progress()
