"""Puts this process's checkpoint calls in a line, so that they run in the order of the program.

A call takes its place on the caller's thread, also if another thread is to run it. It then waits
for the earlier calls on its group, whose rounds would mix with its own, and for the earlier saves
in the background that use the same directory, writer or planner. No lock is involved, so an
interrupt cannot leave one held.
"""

import os
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch.distributed as dist

from .. import progress
from ..progress import STORAGE
from ..stock_errors import combine
from ..undo import Finally
from . import connect
from .channel import Channel

_POLL = 0.01

_line: list["Turn"] = []
os.register_at_fork(after_in_child=_line.clear)


class Turn:
    """One call's place in the line."""

    def __init__(self, group: dist.ProcessGroup | None, *, in_background: bool = False) -> None:
        #: The group on which it makes rounds, if any.
        self.group = group
        self.in_background = in_background
        #: The group that a background save needs until it has ended, whoever makes its rounds.
        self.saves_on: dist.ProcessGroup | None = None
        #: If stock runs this call, the group whose collectives it uses. It has to wait for the
        #: background saves on that group, which may be using the same collectives.
        self.stock_group: dist.ProcessGroup | None = None
        #: What it cannot share with a save in the background.
        self.resources: set[Hashable] = set()
        self._runner = {} if in_background else {"thread": threading.get_ident()}
        #: Where its progress can be seen.
        self.channel: Channel | None = None
        #: It is waiting for the other ranks to begin the same call.
        self.awaits_peers = False

    @property
    def thread(self) -> int | None:
        """The thread that runs it. None until that of a background save has started."""
        return self._runner.get("thread")

    def claim(self) -> bool:
        """Make it this thread's, in one step, unless it is another's."""
        own = threading.get_ident()
        return self._runner.setdefault("thread", own) == own

    def join(self) -> None:
        _line.append(self)

    def leave(self) -> None:
        with suppress(ValueError):
            _line.remove(self)

    def wait(self, what: str, errors: Sequence[type] = (), timeout: float | None = None) -> None:
        """Wait until no earlier call is in the way, for as long as the calls make progress."""
        clock = _StallClock()
        while self._is_held_up():
            usual = connect.timeout_of(self.group) if self.group else progress.timeout()
            limit = min(timeout or usual, usual)
            if clock.seconds() > limit:
                why = f"another thread's checkpoint call has stood still for {limit:g} s"
                kinds = [TimeoutError, dist.DistBackendError, *errors]
                raise combine(f"{what} failed: {why}", (), kinds)
            time.sleep(_POLL)

    def _is_held_up(self) -> bool:
        # A call within a call cannot wait for the outer one, nor for any that waits for that.
        behind_this_thread: list[Turn] = []
        for earlier in list(_line):
            if earlier is self:
                break
            if earlier.thread == self.thread or any(map(earlier._follows, behind_this_thread)):
                behind_this_thread.append(earlier)
            elif self._follows(earlier):
                return True
        return False

    def _follows(self, earlier: "Turn") -> bool:
        if self.group is not None and self.group is earlier.group:
            return True
        if self.stock_group is not None and self.stock_group is earlier.saves_on:
            return True
        return earlier.in_background and not self.resources.isdisjoint(earlier.resources)


class _StallClock:
    """Measures for how long no call in the line has made progress."""

    def __init__(self) -> None:
        self._seen: object = None
        self._since = 0.0

    def seconds(self) -> float:
        channels = [each.channel for each in list(_line)]
        seen = [each and (each.rounds, each.monitor.heard_at) for each in channels]
        if seen != self._seen:
            self._seen, self._since = seen, time.monotonic()
        return time.monotonic() - max(self._since, STORAGE.until)


@contextmanager
def turn(
    group: dist.ProcessGroup | None, what: str, errors: Sequence[type], timeout: float | None = None
) -> Iterator[Turn]:
    """Take the last place in the line, and wait for the earlier calls on that group."""
    own = Turn(group)
    with Finally(own.leave):
        own.join()
        own.wait(what, errors, timeout)
        yield own


def is_held() -> bool:
    """Say whether the calling thread has a place in the line."""
    return any(each.thread == threading.get_ident() for each in list(_line))


def wait_for_background(group: dist.ProcessGroup | None, arrival_timeout: float) -> bool:
    """Wait for the background saves on one group, or on all. Returns whether they have ended.

    `arrival_timeout` is how long the other ranks get to begin a save that this one has begun.
    """
    clock = _StallClock()
    while saves := [
        each
        for each in list(_line)
        if each.in_background
        and each.thread != threading.get_ident()
        and (group is None or each.saves_on is group)
    ]:
        limit = progress.timeout()
        if any(each.awaits_peers for each in saves):
            limit = min(limit, arrival_timeout)
        if clock.seconds() > limit:
            return False
        time.sleep(_POLL)
    return True
