"""Measures how long a save has kept its caller waiting."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext

from .undo import Finally, interruptible


class Stopwatch:
    """Adds up the time within its `running` blocks, which may be nested. Any thread may read it."""

    def __init__(self, seconds: float = 0.0) -> None:
        #: The time of the blocks that have ended, and when the one that is running began.
        self._state: tuple[float, float | None] = seconds, None

    @property
    def seconds(self) -> float:
        ended, since = self._state
        return ended if since is None else ended + time.monotonic() - since

    @contextmanager
    def running(self) -> Iterator[None]:
        ended, since = self._state
        if since is not None:
            yield
            return
        with Finally(self._stop):
            self._state = ended, time.monotonic()
            yield

    def _stop(self) -> None:
        self._state = self.seconds, None

    def time_waits_for(self, future: "Future[object]") -> None:
        """Run whenever this thread waits for a future's result."""
        caller, result = threading.get_ident(), future.result

        @interruptible
        def timed_result(timeout: float | None = None) -> object:
            with self.running() if threading.get_ident() == caller else nullcontext():
                return result(timeout)

        vars(future)["result"] = timed_result
        # That is a reference cycle, which must not keep the result or an error's frames alive.
        future.add_done_callback(lambda done: vars(done).pop("result", None))
