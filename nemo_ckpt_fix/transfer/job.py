"""Runs one rank's share of one save, as work in the background that has a deadline."""

import os
import pickle
import queue
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from .. import deadlines
from ..deadlines import STORAGE, Progress, Stopwatch
from ..errors import NotRetryable
from ..format.seal import SealedFile
from ..storage.paths import StoragePath
from . import buffers

_EMPTY = object()
_slots: "weakref.WeakValueDictionary[str, Slot]" = weakref.WeakValueDictionary()
#: Those that have been started, or that hold a snapshot.
ACTIVE: "weakref.WeakSet[Job]" = weakref.WeakSet()


class Location(NamedTuple):
    """Where an item's record lies."""

    key: object
    file: str
    offset: int
    length: int


class Written(NamedTuple):
    #: None if its writer has not said what it wrote.
    files: list[SealedFile] | None
    #: Only from our own writer.
    locations: list[Location]
    #: How many files had to be written again.
    rewrites: int = 0


class Job:
    """Runs a function that writes, on a thread. It may be started in another process."""

    def __init__(
        self, folder: StoragePath, size: int, function: Callable[[], Written] | None = None
    ) -> None:
        self.folder, self.size, self.function = folder, size, function
        self.progress = Progress(f"saving {str(folder)!r}: the ranks have written")
        #: Of its save, if that is an async one of all ranks, which has to be finalized by all.
        self.save_id = ""
        #: Of its save. It runs whenever the caller is waiting for this job.
        self.pause = Stopwatch()
        self._slot = Slot()
        self._gpu = buffers.current_gpu()
        self._is_started = False
        self._leader: threading.Thread | None = None
        self._wrapper: threading.Thread | None = None
        self._stopped: BaseException | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_leader": None, "_wrapper": None, "_gpu": None}

    def _write(self) -> Written:
        assert self.function is not None
        return self.function()

    def _release(self) -> None:
        """Let go of the data, once nothing more will be written."""
        self.function = None

    def start(self) -> None:
        if self._is_started or self._stopped:
            return
        self._is_started = True
        self.progress.note()
        self._leader = _start(self._lead)
        ACTIVE.add(self)

    def _lead(self) -> None:
        try:
            written = self._write()
            self._slot.put(self._stopped or written)
        except BaseException as error:
            self._stop(error)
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

        self.progress.note()
        self._wrapper = _start(run)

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

    def wait(self, seconds: float, timeout: float | None = None) -> None:
        """Wait that long at most. A job that has written nothing for the timeout fails."""
        if self.running and (thread := self._awaited()):
            thread.join(seconds)
        timeout = timeout or deadlines.timeout()
        if self.running and time.monotonic() > self.progress.until + timeout:
            self._stop(TimeoutError(f"nothing written to {str(self.folder)!r} for {timeout:g} s"))

    def finish(self, timeout: float | None = None) -> None:
        while self.running:
            self.wait(1, timeout)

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
        """Wait for a function, which cannot be stopped, so that its files can be deleted."""
        while leader.is_alive() and time.monotonic() < self.progress.deadline():
            STORAGE.note()
            leader.join(0.1)

    def _outcome(self) -> Written | BaseException | None:
        with suppress(queue.Empty):
            return self._stopped or self._slot.get_nowait()
        return None

    def _stop(self, error: BaseException) -> None:
        self._stopped = self._stopped or error


def _start(target: Callable[[], object]) -> threading.Thread | None:
    """Run a function on a daemon thread, or here and now if Python is exiting and starts none."""

    def run() -> None:
        buffers.ignore_graph_captures()
        target()

    if (thread := deadlines.try_to_start(run, "write")) is None:
        target()
    return thread


class Slot:
    """Carries one save's results from whoever writes it to whoever finalizes it.

    It has what upstream uses of a queue, but reading does not empty it, so a retry can read again.
    A writer that a caller has forked or spawned leaves a temporary file, which holds any size,
    outlasts that writer, and needs no helper process.
    """

    def __init__(self) -> None:
        self._path, self._owner = "", os.getpid()
        self._value: Any = _EMPTY
        with suppress(FileNotFoundError):  # Our own threads need no temporary directory.
            self._path = os.path.join(tempfile.gettempdir(), f"ckpt-results-{uuid.uuid4().hex}")
            _slots[self._path] = self
            weakref.finalize(self, _remove, self._path, self._owner)

    def put(self, value: Any) -> None:
        if os.getpid() == self._owner:
            self._value = value
            return
        with tempfile.NamedTemporaryFile(dir=os.path.dirname(self._path), delete=False) as stream:
            pickle.dump(value, stream)
        os.replace(stream.name, self._path)

    def get_nowait(self) -> Any:
        if self._value is _EMPTY:
            try:
                with open(self._path, "rb") as stream:
                    self._value = pickle.load(stream)
            except FileNotFoundError:
                raise queue.Empty from None
            _remove(self._path, self._owner)
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self._path, self._owner)


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            os.unlink(path)


def _find(path: str, owner: int) -> Slot:
    slot = _slots.get(path)
    if slot is None:
        slot = Slot.__new__(Slot)
        slot._path, slot._owner, slot._value = path, owner, _EMPTY
    return slot
