"""Times our waits, and gives each a deadline that tells slow work from work that has stopped.

A deadline counts from the last progress. A call that may never return, such as one to storage that
has stopped, runs on a thread, so that its caller can give up.
"""

import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from . import settings
from .log import logger, rank
from .undo import Finally, interruptible

if TYPE_CHECKING:
    from concurrent.futures import Future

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
        """Return until when the work is known or assumed to go on, by time.monotonic()."""
        return max([self._noted_at, *self._steps.copy().values()])

    def deadline(self) -> float:
        return self.until + timeout()

    def log(self, done: int, total: int) -> None:
        if time.monotonic() - self._logged_at > _SECONDS_BETWEEN_LINES and rank() == 0:
            self._logged_at = time.monotonic()
            logger.info("%s %.1f of %.1f GB", self._what, done / 1e9, total / 1e9)


#: Of the reads and commits that this process's peers may be waiting for.
STORAGE = Progress()


T = TypeVar("T")
P = TypeVar("P", bound="Pool")
#: Unlike a Future, it has no lock for a signal's handler to find held.
Outcome = SimpleQueue[Any]

#: An exception that another thread raises in this one arrives only between waits.
_POLL = 0.1


def try_to_start(target: Callable[[], object], name: str) -> threading.Thread | None:
    """Start a daemon thread, or return None if Python is exiting.

    A save may be finalized at exit, when starting a thread fails or hangs.
    """
    thread = threading.Thread(target=target, name=f"ckpt-{name}", daemon=True)
    if not sys.is_finalizing():
        with suppress(RuntimeError):
            thread.start()
    return thread if thread.ident else None


def deliver(outcome: Outcome, call: Callable[[], object]) -> None:
    try:
        outcome.put(call())
    except BaseException as error:
        outcome.put(error)


def collect(outcome: Outcome, deadline: Callable[[], float]) -> Any:
    """Wait for a call's result. Raises Empty once the deadline, which may move, has passed."""
    while True:
        try:
            result = outcome.get(timeout=_POLL)
        except Empty:
            if time.monotonic() > deadline():
                raise
        else:
            if isinstance(result, BaseException):
                raise result
            return result


def within(seconds: float, call: Callable[[], T]) -> T:
    """Make a call on a thread. If it takes too long, leave it running and raise TimeoutError."""
    outcome, deadline = Outcome(), time.monotonic() + seconds
    if not try_to_start(lambda: deliver(outcome, call), "ask"):
        return call()
    try:
        result: T = collect(outcome, lambda: deadline)
    except Empty:
        raise TimeoutError(f"no answer in {seconds:g} s") from None
    return result


class Pool:
    """Runs calls on threads. Unlike an executor it works at exit, and leaves a stuck one behind."""

    def __init__(self, name: str, size: int, deadline: Callable[[], float] = lambda: math.inf):
        self._deadline = deadline
        self._calls: SimpleQueue[tuple[Outcome, Callable[[], object]] | None] = SimpleQueue()
        self._outcomes: deque[Outcome] = deque()
        # All before any work: on busy cores, starting a thread takes a millisecond.
        self._size = sum(try_to_start(self._serve, name) is not None for _ in range(size))

    def _serve(self) -> None:
        while task := self._calls.get():
            deliver(*task)
            del task  # It may hold memory that is wanted back.

    def submit(self, call: Callable[[], object]) -> None:
        self._outcomes.append(outcome := Outcome())
        if self._size:
            self._calls.put((outcome, call))
        else:
            deliver(outcome, call)

    @property
    def pending(self) -> int:
        """Return how many results have not been taken."""
        return len(self._outcomes)

    def next_result(self) -> Any:
        """Wait for the oldest call. Raises its error, or Empty once the deadline has passed."""
        return collect(self._outcomes.popleft(), self._deadline)

    def results(self) -> list[Any]:
        return [self.next_result() for _ in range(self.pending)]

    def close(self) -> None:
        """Let the threads end, once they have made the calls that they have been given."""
        for _ in range(self._size):
            self._calls.put(None)
        self._size = 0

    def __enter__(self: P) -> P:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def run_all(name: str, calls: Sequence[Callable[[], T]], size: int) -> list[T]:
    """Make the calls on up to that many threads, and return their results."""
    with Pool(name, min(size, len(calls))) as pool:
        for call in calls:
            pool.submit(call)
        return pool.results()


class Stopwatch:
    """Adds up how long a save has kept its caller waiting. Any thread may read it.

    The caller's waits lie within `running` blocks, which may be nested.
    """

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
