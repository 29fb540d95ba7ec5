"""Puts the saves and loads of a job in order, and proves that all ranks are in the same one.

Within a process, each call takes a place in a line, on the caller's thread, even if another thread
is to run it. It then waits for the earlier calls on its group, whose rounds would mix with its own,
and for the earlier saves in the background that use the same directory, writer or planner. No lock
is involved, so an interrupt cannot leave one held.

Across ranks, each call has a number. Every rank makes the same calls in the same order, and so
counts alike. An interrupt breaks that in one of two ways:

- A rank that is interrupted inside a call goes on to the next. Its peers then have a lower number
  than it has, and raise. It also leaves a note in the store, in case it never comes.
- A rank that is interrupted just before a call has not counted it. From then on its numbers are
  too low, although it makes the same calls as its peers. The traits of the calls show that.

The ranks compare their numbers in a call's first round. If they differ, those with the highest
wait. Each of the others either finds that it has missed a call and corrects its count, or is in a
call that its peers have left, and raises. A poll of the async saves has no number, and gives way to
any call that has one.
"""

import os
import sys
import threading
import time
import traceback
import uuid
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Final, Literal, NamedTuple, TypeVar

import torch.distributed as dist
from torch.distributed import distributed_c10d

from .. import deadlines
from ..deadlines import STORAGE, Stopwatch
from ..errors import combine
from ..undo import Finally
from . import connect
from .attempt import Attempt
from .channel import Channel, ChannelClosed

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
        """Return the thread that runs it. None until that of a background save has started."""
        return self._runner.get("thread")

    def claim(self) -> bool:
        """Make the turn this thread's, in one step, unless it is another's."""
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
            usual = connect.timeout_of(self.group) if self.group else deadlines.timeout()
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


def is_in_line() -> bool:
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
        limit = deadlines.timeout()
        if any(each.awaits_peers for each in saves):
            limit = min(limit, arrival_timeout)
        if clock.seconds() > limit:
            return False
        time.sleep(_POLL)
    return True


#: In place of a group, for a call that upstream lets a single rank make.
ALONE: Final = "alone"
#: A process group, None for the world, or ALONE.
Group = dist.ProcessGroup | Literal["alone"] | None
_REMEMBERED = 16
#: The frames that depend on where within a call its traits are taken.
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep

T = TypeVar("T")
#: Returns a call's path and its state dict.
Subject = Callable[[], tuple[object, object]]


class Traits(NamedTuple):
    """Checksums of what usually differs from one call to the next, and not from rank to rank."""

    path: int
    #: The lines of the program through which the call was made.
    stack: int
    #: The integers at the top level of the state, such as the step.
    integers: int

    @classmethod
    def of(cls, path: object, state: object) -> "Traits":
        frames = traceback.walk_stack(sys._getframe())
        lines = [line for frame, line in frames if not frame.f_code.co_filename.startswith(_OURS)]
        values = state.values() if type(state) is dict else ()
        integers = [hash(each) for each in values if type(each) is int]
        return cls(*(zlib.crc32(ascii(each).encode()) for each in (str(path), lines, integers)))


class CallLog:
    """What this rank knows of the calls on one group."""

    def __init__(self) -> None:
        #: The ranks adopt the first one's. It keeps an earlier job's notes from counting.
        self.id = uuid.uuid4().hex
        #: The latest calls, oldest first.
        self.calls: deque[Ticket] = deque(maxlen=_REMEMBERED)
        #: How many calls this rank has missed, and not counted.
        self.missed = 0
        #: The ids of the async saves that this rank has planned, but does not have in a queue.
        self.unqueued: deque[str] = deque(maxlen=_REMEMBERED)
        #: The one that was planned last, if it has yet to be scheduled, and the planning thread.
        self.unscheduled: tuple[str, int] | None = None

    def note_planned(self, save_id: str) -> None:
        self.unqueued.append(save_id)
        self.unscheduled = save_id, threading.get_ident()

    def note_scheduled(self, save_id: str) -> None:
        self.stop_expecting(save_id)
        if save_id in self.unqueued:
            self.unqueued.remove(save_id)

    def expected(self) -> str:
        """Return the id of a save that this thread has just planned and not scheduled, or "".

        If an interrupt is why, the other ranks may be polling for it.
        """
        save_id, thread = self.unscheduled or ("", 0)
        return save_id if thread == threading.get_ident() else ""

    def stop_expecting(self, save_id: str) -> None:
        """Note that this rank's polls no longer have to ask whether its peers have that save."""
        if self.unscheduled and self.unscheduled[0] == save_id:
            self.unscheduled = None


_logs: "weakref.WeakKeyDictionary[dist.ProcessGroup, CallLog]" = weakref.WeakKeyDictionary()


def resolved(group: Group) -> dist.ProcessGroup | None:
    """Return the group that an argument means, or None if no other process can be in it.

    torch's fake backend, for dry runs, only pretends that there are.
    """
    found: Any = dist.group.WORLD if group is None else group
    if found is None or found is ALONE or isinstance(found, int):  # This rank is no member.
        return None
    backend, _ = distributed_c10d._world.pg_map.get(found, ("", None))
    return None if backend == "fake" else found


def shared_group(group: Group) -> dist.ProcessGroup | None:
    """Return the group that an argument means, or None if this rank has no peers in it."""
    found = resolved(group)
    return found if found is not None and found.size() > 1 else None


def log_of(group: Group) -> CallLog:
    """Return a group's log. A call that a rank makes alone is the first in a log of its own."""
    found = resolved(group)
    if found is None:
        return CallLog()
    return _logs.get(found) or _logs.setdefault(found, CallLog())


def give_up_async_save(save_id: str) -> None:
    """Tell the other ranks, whether or not they hear from this one again, not to wait for it."""
    log = log_of(None)
    log.stop_expecting(save_id)
    if save_id not in log.unqueued:
        log.unqueued.append(save_id)
    connect.leave_note(shared_group(None), save_id)


class Ticket:
    """A save's or a load's number and place in line, which it gets when it is called."""

    def __init__(self, group: Group, subject: Subject, *, in_background: bool = False) -> None:
        """Make a ticket for a call on that group. `subject` gives the call's path and state."""
        self._group = group
        self.log: CallLog
        self._subject: Subject | None = subject
        self.turn = Turn(None, in_background=in_background)
        self.traits = Traits(0, 0, 0)
        #: No rank can be left waiting for this one: all have ended the call, or it is stock's.
        self.is_settled = False
        #: Some rank has made its call of this number elsewhere in the program. It may be another.
        self.is_from_other_lines = False
        self._count = 0
        self.began = time.monotonic()
        #: Runs whenever the caller is waiting for this call.
        self.pause = Stopwatch()

    def begin(self) -> None:
        """Give the call its number and its place in the line. The caller's thread does this."""
        self._enter_in_log()
        self.turn.join()

    def _enter_in_log(self) -> None:
        """Count and describe the call, or finish doing so after an interrupt."""
        if self._subject is None:
            return
        self.log, self.turn.group = log_of(self._group), shared_group(self._group)
        if self not in self.log.calls:
            self._count = self.log.calls[-1]._count + 1 if self.log.calls else 1
            self.log.calls.append(self)
        with suppress(TypeError, LookupError):  # Upstream will complain of its arguments.
            path, state = self._subject()
            self.traits = Traits.of(path, state)
            self.turn.resources.add(os.path.realpath(str(path)))
        self._subject = None

    @property
    def number(self) -> int:
        return self._count + self.log.missed

    @property
    def name(self) -> str:
        """Return what a rank that is in the same call also calls it, unless their traits differ."""
        return f"{self.number}/{hash(self.traits):x}"

    @property
    def note(self) -> str:
        """Name the note that a rank leaves in the store when it gives this call up."""
        return f"{self.log.id}/{self.name}"

    def leave_to_stock(self) -> None:
        """Note that the call makes no rounds, but may use its group's own collectives."""
        self.turn.stock_group = self.turn.group
        self.is_settled, self.turn.group = True, None

    def end(self) -> None:
        self._enter_in_log()  # The peers have counted it, however early it was interrupted here.
        self.turn.leave()
        if not self.is_settled:
            connect.leave_note(self.turn.group, self.note)
        self.is_settled = True
        # The log remembers its calls, and must not keep a destroyed group alive.
        self._group = self.turn.channel = None
        self.turn.group = self.turn.saves_on = self.turn.stock_group = None


def numbered(group: Group, subject: Subject, run: Callable[[Ticket], T]) -> T:
    """Number a call, and run it on this thread."""
    ticket = Ticket(group, subject)
    with Finally(ticket.end), ticket.pause.running():
        ticket.begin()
        return run(ticket)


_NO_NUMBER = 0


class LeftBehind(BaseException):
    """Says that other ranks have gone on to a later call.

    It is no Exception, so no peer is told of it.
    """

    def __str__(self) -> str:
        return "another rank has left this call, and is in a later one; was it interrupted?"


class _Arrival(NamedTuple):
    lowest: int
    highest: int
    log_id: str
    #: The async saves that some rank is polling for.
    polled: frozenset[str]
    #: Those that some rank has planned, but does not have in a queue.
    unqueued: frozenset[str]
    #: The checksum of the lines that have made the call, or None if the ranks differ in that.
    stack: int | None

    def join(self, other: "_Arrival") -> "_Arrival":
        return _Arrival(
            min(self.lowest, other.lowest),
            max(self.highest, other.highest),
            self.log_id,
            self.polled | other.polled,
            self.unqueued | other.unqueued,
            self.stack if self.stack == other.stack else None,
        )


class Poll:
    """A look at whether the async saves in a queue can be finalized."""

    def __init__(self, log: CallLog, save_ids: Collection[str], awaited: str) -> None:
        self.log, self.save_ids = log, frozenset(save_ids)
        #: The oldest of them. A rank that has given it up may have no reason to poll.
        self.name = self.note = awaited
        #: Those that can never be finalized, because some rank does not have them in its queue.
        self.lost: frozenset[str] = frozenset()
        #: All ranks have come to it.
        self.has_met = False
        #: All ranks have ended it together.
        self.is_settled = False


def meet(attempt: Attempt, ticket: Ticket | Poll) -> None:
    """Return once all ranks are in this call, or raise LeftBehind. This is a collective."""
    if isinstance(ticket, Poll):
        seen = _arrive(attempt, ticket.log, _NO_NUMBER, ticket.save_ids)
        ticket.lost = seen.polled & seen.unqueued
        if seen.highest != _NO_NUMBER:
            attempt.round("earlier calls")
            raise LeftBehind
        ticket.has_met = True
        return
    seen = _arrive(attempt, ticket.log, ticket.number, stack=ticket.traits.stack)
    while seen.lowest != seen.highest:
        _catch_up(attempt, ticket, seen.highest)
        seen = _arrive_again(attempt, ticket, seen.lowest)
    ticket.is_from_other_lines = seen.stack is None
    attempt.identity = f"call {ticket.number}"


def _arrive(
    attempt: Attempt,
    log: CallLog,
    number: int,
    polled: frozenset[str] = frozenset(),
    stack: int = 0,
) -> _Arrival:
    own = _Arrival(number, number, log.id, polled, frozenset(log.unqueued), stack)
    seen: _Arrival = attempt.round("arrive", own, _Arrival.join)
    log.id = seen.log_id
    for save_id in seen.polled & seen.unqueued:
        log.stop_expecting(save_id)
    return seen


def _catch_up(attempt: Attempt, ticket: Ticket, highest: int) -> None:
    """Find which of the foremost rank's calls this one is. Raises LeftBehind unless the latest."""
    own = None
    if ticket.number == highest:
        own = {
            each.number: each.traits for each in list(ticket.log.calls) if each.number <= highest
        }
    theirs: dict[int, Traits] = attempt.round("earlier calls", own)
    candidates = [number for number in sorted(theirs) if number >= ticket.number]
    # Of those that are equally alike, the first counts: without evidence, the numbers are right.
    number = max(
        candidates, key=lambda each: _likeness(ticket.traits, theirs[each]), default=highest
    )
    ticket.log.missed += number - ticket.number
    if number != highest:
        raise LeftBehind


def _likeness(own: Traits, other: Traits) -> int:
    """Count the traits that two calls share."""
    return sum(mine == theirs for mine, theirs in zip(own, other, strict=True))


def _arrive_again(attempt: Attempt, ticket: Ticket, lowest: int) -> _Arrival:
    began = time.monotonic()
    try:
        return _arrive(attempt, ticket.log, ticket.number, stack=ticket.traits.stack)
    except ChannelClosed:
        # The ranks that were left behind have not come, so it was this very call that they made.
        if lowest != _NO_NUMBER and time.monotonic() - began > attempt.root.timeout / 2:
            ticket.log.missed -= ticket.number - lowest
        raise
