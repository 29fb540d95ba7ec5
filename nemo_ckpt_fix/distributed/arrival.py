"""The first round of a save, a load or a poll, in which the ranks prove that they are in one call.

If their numbers differ, those with the highest wait. Each of the others either finds that it has
missed a call and corrects its count, or is in a call that its peers have left, and raises. A poll
of the async saves has no number, and gives way to any call that has.
"""

import time
from collections.abc import Collection
from typing import NamedTuple

from .attempt import Attempt
from .calls import Call, CallLog, Traits
from .channel import ChannelClosed

_POLL = 0


class LeftBehind(BaseException):
    """Other ranks have gone on to a later call. Not an Exception: it is told to no peer."""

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


def meet(attempt: Attempt, call: Call | Poll) -> None:
    """Return once all ranks are in this call, or raise LeftBehind. A collective."""
    if isinstance(call, Poll):
        seen = _arrive(attempt, call.log, _POLL, call.save_ids)
        call.lost = seen.polled & seen.unqueued
        if seen.highest != _POLL:
            attempt.round("earlier calls")
            raise LeftBehind
        call.has_met = True
        return
    seen = _arrive(attempt, call.log, call.number, stack=call.traits.stack)
    while seen.lowest != seen.highest:
        _catch_up(attempt, call, seen.highest)
        seen = _arrive_again(attempt, call, seen.lowest)
    call.is_from_other_lines = seen.stack is None
    attempt.identity = f"call {call.number}"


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


def _catch_up(attempt: Attempt, call: Call, highest: int) -> None:
    """Find which of the foremost rank's calls this one is. Raises LeftBehind unless the latest."""
    own = None
    if call.number == highest:
        own = {each.number: each.traits for each in list(call.log.calls) if each.number <= highest}
    theirs: dict[int, Traits] = attempt.round("earlier calls", own)
    candidates = [number for number in sorted(theirs) if number >= call.number]
    # Of those that are equally alike, the first counts: without evidence, the numbers are right.
    number = max(candidates, key=lambda each: _likeness(call.traits, theirs[each]), default=highest)
    call.log.missed += number - call.number
    if number != highest:
        raise LeftBehind


def _likeness(own: Traits, other: Traits) -> int:
    """Count the traits that two calls share."""
    return sum(mine == theirs for mine, theirs in zip(own, other, strict=True))


def _arrive_again(attempt: Attempt, call: Call, lowest: int) -> _Arrival:
    began = time.monotonic()
    try:
        return _arrive(attempt, call.log, call.number, stack=call.traits.stack)
    except ChannelClosed:
        # The ranks that were left behind have not come, so it was this very call that they made.
        if lowest != _POLL and time.monotonic() - began > attempt.root.timeout / 2:
            call.log.missed -= call.number - lowest
        raise
