"""Has a job's values made on the caller's thread, one by one and in order, as they are needed."""

import functools
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

import torch

from ..deadlines import STORAGE, Outcome, collect
from . import buffers
from .segments import Deferred

Value = torch.Tensor | bytes
_POLL = 0.005


def copy_of(value: Value) -> Value:
    """Copy a value to the host, so that whoever made it may reuse its memory."""
    return value if isinstance(value, bytes) else buffers.to_host(value)


class Feeder:
    """Makes values for a job's threads.

    It has to be created on the thread that will call serve().
    """

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._makers: list[Callable[[], Value]] = []
        self._requests: SimpleQueue[tuple[int, Outcome]] = SimpleQueue()
        #: Those that were made out of need for a later one, and have yet to be taken.
        self._waiting: dict[int, Value] = {}
        self._next = 0
        self._deadline = math.inf

    def add(self, make: Callable[[], Value], size: int) -> Deferred:
        """Return the item that stands for the next value."""
        self._makers.append(make)
        return Deferred(functools.partial(self._take, len(self._makers) - 1), size, is_copy=True)

    def serve(self, is_needed: Callable[[], bool]) -> None:
        """Make values for the job's threads, for as long as it runs."""
        try:
            while is_needed():
                with suppress(Empty):
                    self._answer(*self._requests.get(timeout=_POLL))
        finally:
            self.close()

    def close(self) -> None:
        """Make the threads that wait for a value give up."""
        self._deadline = 0

    def _answer(self, number: int, outcome: Outcome) -> None:
        STORAGE.note()
        try:
            outcome.put(self._make(number))
        except Exception as error:
            outcome.put(error)

    def _take(self, number: int) -> Value:
        if threading.get_ident() == self._thread:  # Python is exiting, and starts no thread.
            return self._make(number)
        self._requests.put((number, outcome := Outcome()))
        value: Value = collect(outcome, lambda: self._deadline)
        return value

    def _make(self, number: int) -> Value:
        while self._next <= number:
            self._waiting[self._next] = copy_of(self._makers[self._next]())
            self._next += 1
        if number in self._waiting:
            return self._waiting.pop(number)
        return copy_of(self._makers[number]())  # Its file is being written again.
