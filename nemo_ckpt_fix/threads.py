"""Calls that may never return, such as those to a store whose host has stopped."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
#: Unlike a Future, it has no lock for a signal's handler to find held.
Outcome = SimpleQueue[Any]

#: An exception that another thread raises in this one arrives only between waits.
_POLL = 0.1


def try_to_start(target: Callable[[], object], name: str) -> threading.Thread | None:
    """A save may be finalized while Python exits, when starting a thread fails or hangs."""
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
    """What was delivered. Raises Empty once the deadline, which may move, has passed."""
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
    """Raises TimeoutError if it takes longer, and leaves it running."""
    outcome, deadline = Outcome(), time.monotonic() + seconds
    if not try_to_start(lambda: deliver(outcome, call), "ask"):
        return call()
    try:
        result: T = collect(outcome, lambda: deadline)
    except Empty:
        raise TimeoutError(f"no answer in {seconds:g} s") from None
    return result


@contextmanager
def pool(size: int, name: str) -> Iterator[Callable[[Callable[[], object]], Outcome]]:
    """Yields a function that submits a call. Unlike an executor, it never waits for a stuck one."""
    calls: SimpleQueue[Any] = SimpleQueue()

    def serve() -> None:
        while call := calls.get():
            deliver(*call)

    def submit(call: Callable[[], object]) -> Outcome:
        outcome = Outcome()
        if started:
            calls.put((outcome, call))
        else:
            deliver(outcome, call)
        return outcome

    try:
        # All before any work: on busy cores, starting a thread takes a millisecond.
        started = [thread for _ in range(size) if (thread := try_to_start(serve, name))]
        yield submit
    finally:
        for _ in range(size):
            calls.put(None)
