"""One rank's share of one save, as work in the background that has a deadline."""

import atexit
import queue
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from .. import settings
from ..errors import NotRetryable
from ..format.seal import SealedFile
from ..log import logger, rank
from ..progress import Ticker
from . import gpu
from .datafile import Location
from .results import Slot

_TIMEOUT_AT_EXIT = 60.0


class Written(NamedTuple):
    #: None if its writer has not said what it wrote.
    files: list[SealedFile] | None
    #: Only from our own writer.
    locations: list[Location]
    #: How many files had to be written again.
    rewrites: int


class Job:
    """A subclass says how to write, in `_write`. It may be started in another process."""

    def __init__(self, folder: str, size: int) -> None:
        self.folder, self.size = folder, size
        self.ticker = Ticker(f"saving {folder!r}: the ranks have written")
        self._slot = Slot()
        self._leader: threading.Thread | None = None
        self._wrapper: threading.Thread | None = None
        self._stopped: BaseException | None = None
        self._progress_at = time.monotonic()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_leader": None, "_wrapper": None}

    def _prepare(self) -> None:
        """Do what has to be done on the caller's thread."""

    def _write(self) -> Written:
        raise NotImplementedError

    def _release(self) -> None:
        """Let go of the data, once nothing more will be written."""

    def _active_until(self) -> float:
        """Return until when the work is known, or taken, to go on."""
        return self._progress_at

    def start(self) -> None:
        if self._leader or self._stopped:
            return
        self._prepare()
        self._progress_at = time.monotonic()
        self._leader = spawn(self._lead)
        _running.add(self)

    def _lead(self) -> None:
        try:
            written = self._write()
            self._slot.put(self._stopped or written)
        except BaseException as error:
            self._slot.put(error)
        finally:
            self._release()

    def run_through(self, wrapper: Callable[[], object]) -> None:
        """Start by way of a caller's function, which wraps one that starts and finishes the job."""

        def run() -> None:
            try:
                wrapper()
            except BaseException as error:
                self._stop(error)

        self._wrapper = spawn(run)

    def _awaited(self) -> threading.Thread | None:
        if self._wrapper and self._wrapper is not threading.current_thread():
            return self._wrapper
        return self._leader

    @property
    def running(self) -> bool:
        thread = self._awaited()
        return thread is not None and thread.is_alive() and not self._stopped

    @property
    def written(self) -> int:
        return 0 if self.running else self.size

    def wait(self, seconds: float, stall: float) -> None:
        """Wait that long at most. A job that has written nothing for `stall` seconds fails."""
        if self.running and (thread := self._awaited()):
            thread.join(seconds)
        if self.running and time.monotonic() - self._active_until() > stall:
            self._stop(TimeoutError(f"nothing written to {self.folder!r} for {stall:g} s"))

    def finish(self, stall: float) -> None:
        while self.running:
            self.wait(1, stall)

    @property
    def failed(self) -> bool:
        return isinstance(self._outcome(), BaseException)

    def result(self) -> Written:
        outcome = self._outcome()
        if outcome is None:
            raise NotRetryable from RuntimeError("the writer never ran, or its process died")
        if isinstance(outcome, BaseException):
            raise NotRetryable from outcome
        return outcome

    def stop(self, why: str) -> None:
        if self._outcome() is None:
            self._stop(InterruptedError(why))

    def close(self, why: str = "the save was abandoned") -> None:
        """Stop writing, and give up the snapshot. A finished job keeps its result."""
        self.stop(why)
        if self._leader:
            self._join(self._leader)
        else:
            self._release()

    def _join(self, leader: threading.Thread) -> None:
        """Wait for a job that has been stopped to touch no more files."""
        raise NotImplementedError

    def _outcome(self) -> Written | BaseException | None:
        with suppress(queue.Empty):
            return self._stopped or self._slot.get_nowait()
        return None

    def _stop(self, error: BaseException) -> None:
        self._stopped = self._stopped or error


def spawn(target: Callable[[], object]) -> threading.Thread:
    def run() -> None:
        gpu.ignore_graph_captures()
        target()

    # A daemon, so that dead storage cannot keep the process from ending.
    thread = threading.Thread(target=run, name="ckpt-write", daemon=True)
    thread.start()
    return thread


_running: "weakref.WeakSet[Job]" = weakref.WeakSet()


@atexit.register
def _finish_at_exit() -> None:
    """Finished rather than stopped: another exit handler may still finalize the save."""
    for job in list(_running):
        if job.running:
            logger.warning("rank %d: exiting with a save in flight; waiting for its files", rank())
            job.finish(min(settings.current().timeout or _TIMEOUT_AT_EXIT, _TIMEOUT_AT_EXIT))
