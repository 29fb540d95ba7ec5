"""Numbers the saves and loads of a group, so that its ranks can prove that they are in one call.

Every rank makes the same calls in the same order, and so counts alike. An interrupt breaks that:

- A rank that is interrupted inside a call goes on to the next. Its peers then have a lower number
  than it has, and raise (arrival.py). It also leaves a note in the store, in case it never comes.
- A rank that is interrupted just before a call has not counted it. From then on its numbers are
  too low, although it makes the same calls as its peers. The traits of the calls show that.
"""

import os
import sys
import threading
import traceback
import uuid
import weakref
import zlib
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch.distributed import distributed_c10d

from ..undo import Finally
from . import connect
from .turns import Turn

#: In place of a group, for a call that upstream lets a single rank make.
ALONE = object()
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
        self.calls: deque[Call] = deque(maxlen=_REMEMBERED)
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


def resolved(group: Any) -> dist.ProcessGroup | None:
    """Return the group that an argument means, or None if no other process can be in it.

    torch's fake backend, for dry runs, only pretends that there are.
    """
    found: Any = dist.group.WORLD if group is None else group
    if found is None or found is ALONE or isinstance(found, int):  # This rank is no member.
        return None
    backend, _ = distributed_c10d._world.pg_map.get(found, ("", None))
    return None if backend == "fake" else found


def shared_group(group: Any) -> dist.ProcessGroup | None:
    """Return the group that an argument means, or None if this rank has no peers in it."""
    found = resolved(group)
    return found if found is not None and found.size() > 1 else None


def log_of(group: Any) -> CallLog:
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


class Call:
    """A save or a load, from the moment that the program makes it."""

    def __init__(self, group: Any, subject: Subject, *, in_background: bool = False) -> None:
        """`group` is None for the world, or ALONE."""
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

    def begin(self) -> None:
        """Give it its number and its place in the line. On the caller's thread."""
        self._enter_in_log()
        self.turn.join()

    def _enter_in_log(self) -> None:
        """Count and describe it, unless that has been done. It takes up what was cut short."""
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
        """What a rank that is in the same call also calls it, unless their traits differ."""
        return f"{self.number}/{hash(self.traits):x}"

    @property
    def note(self) -> str:
        """The name of the note that a rank leaves in the store when it gives this call up."""
        return f"{self.log.id}/{self.name}"

    def leave_to_stock(self) -> None:
        """Note that it makes no rounds, but may use its group's own collectives."""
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


def numbered(group: Any, subject: Subject, run: Callable[[Call], T]) -> T:
    """Number a call, and run it on this thread."""
    call = Call(group, subject)
    with Finally(call.end):
        call.begin()
        return run(call)
