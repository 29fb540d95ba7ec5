"""Cleans up after a call, even if an interrupt arrives in the middle of the cleaning up.

KeyboardInterrupt can be raised between any two instructions, so it can skip a `finally` clause or
the end of a `with` block. Each change that a call has to take back is therefore registered here
before it is made, and the function through which the call came in runs whatever is left.
"""

import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.pending: list[Finally] = []


_thread = _Thread()


class Finally:
    """Runs a function at the end of a `with` block. It may run twice, and must not raise."""

    def __init__(self, undo: Callable[[], object]) -> None:
        self.undo = undo

    def __enter__(self) -> None:
        _thread.pending.append(self)

    def __exit__(self, *_: object) -> None:
        if self in _thread.pending:
            _unwind(_thread.pending.index(self))


def _unwind(depth: int) -> None:
    pending = _thread.pending
    while len(pending) > depth:
        pending[-1].undo()
        pending.pop()


def interruptible(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function run each Finally that an interrupt has skipped within it."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        depth = len(_thread.pending)
        # Twice, because one interrupt can cut only one of the two short.
        try:
            try:
                return function(*args, **kwargs)
            finally:
                _unwind(depth)
        finally:
            _unwind(depth)

    return run


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give a context variable a value for the length of a `with` block."""
    with Finally(functools.partial(variable.set, variable.get())):
        variable.set(value)
        yield


@contextmanager
def holding(lock: Any) -> Iterator[None]:
    """Hold an RLock for the length of a `with` block."""
    if lock._is_owned():  # A signal's handler has found it so.
        yield
        return
    with Finally(lambda: lock._is_owned() and lock.release()):
        lock.acquire()
        yield


@contextmanager
def overriding(instance: object, **attributes: object) -> Iterator[None]:
    """Set attributes on one object, and put back afterwards what it had."""
    own = vars(instance)
    before = {name: own[name] for name in attributes if name in own}

    def restore() -> None:
        own.update(before)
        for name in attributes.keys() - before.keys():
            own.pop(name, None)

    with Finally(restore):
        own.update(attributes)
        yield


_has_paused: ContextVar[bool] = ContextVar("has paused the collector", default=False)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the cycle collector. Planning makes so many objects that it would take much time."""
    if not gc.isenabled():
        yield
        return
    with Finally(gc.enable), setting(_has_paused, True):
        gc.disable()
        yield


@contextmanager
def collector_running() -> Iterator[None]:
    """Lift our pause while data moves through code that may leave tensors in reference cycles."""
    if gc.isenabled() or not _has_paused.get():
        yield
        return
    with Finally(gc.disable):
        gc.enable()
        yield
