"""Two threads' rounds would mix, so their calls on one group take turns."""

import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch.distributed as dist

from ..progress import STORAGE
from ..stock_errors import combine
from . import connect

#: An exception that another thread raises in this one arrives only between waits.
_POLL = 0.1

_locks: "weakref.WeakKeyDictionary[dist.ProcessGroup, threading.RLock]" = (
    weakref.WeakKeyDictionary()
)

_is_held: ContextVar[bool] = ContextVar("has a turn", default=False)
#: Whether the calling thread has a turn.
is_held = _is_held.get


@contextmanager
def turn(
    group: dist.ProcessGroup, what: str, errors: Sequence[type], timeout: float | None = None
) -> Iterator[None]:
    """Wait for the group's turn, for as long as the thread that has it makes progress.

    It is the only lock that is held across a call, so there is no order to get wrong.
    """
    lock = _locks.setdefault(group, threading.RLock())
    since, rounds = time.monotonic(), None
    while not lock.acquire(timeout=_POLL):
        usual = connect.timeout_of(group)
        limit = min(timeout or usual, usual)
        if channel := connect.existing_channel(group):
            since = max(since, channel.monitor.heard_at)
            if rounds not in (None, channel.rounds):
                since = time.monotonic()
            rounds = channel.rounds
        if time.monotonic() > max(since, STORAGE.until) + limit:
            text = (
                f"{what} failed: another thread's checkpoint call has stood still for {limit:g} s"
            )
            raise combine(text, (), [TimeoutError, dist.DistBackendError, *errors])
    token = _is_held.set(True)
    try:
        yield
    finally:
        _is_held.reset(token)
        lock.release()
