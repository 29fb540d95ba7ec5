"""What a job's saves have cost it, and what they left at risk. Rank 0 logs that at exit."""

import atexit
import os
import time

from .log import logger, rank


class Summary:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._began = self._safe_until = time.monotonic()
        self._saves, self._pause, self._longest, self._rank = 0, 0.0, 0.0, 0

    def note_load(self) -> None:
        """Starting up is no work that a failure would lose."""
        if not self._saves:
            self._safe_until = time.monotonic()

    def note_save(self, pause: float, total: float) -> None:
        """Count a save that has just been committed, and was called for `total` seconds ago."""
        import multiprocessing.util

        if not self._saves:  # A child of multiprocessing ends without running atexit's handlers.
            multiprocessing.util.Finalize(None, self.log, exitpriority=99)
        now = time.monotonic()
        self._longest = max(self._longest, now - self._safe_until)
        self._safe_until = max(self._safe_until, now - total)
        self._saves, self._pause, self._rank = self._saves + 1, self._pause + pause, rank()

    def log(self) -> None:
        now = time.monotonic()
        job, longest = now - self._began, max(self._longest, now - self._safe_until)
        if self._saves and self._rank == 0:
            logger.info(
                "summary: saves=%d pause=%.2fs job=%.0fs share=%.2f%% longest_unsaved=%.0fs",
                self._saves, self._pause, job, 100 * self._pause / job, longest,
            )  # fmt: skip
        self.reset()


SUMMARY = Summary()
# Registered at import, so that it runs after the handler that commits the saves in flight.
atexit.register(SUMMARY.log)
os.register_at_fork(after_in_child=SUMMARY.reset)
