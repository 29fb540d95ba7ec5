"""Rounds among the ranks of a group, over a binomial tree on the host.

A round goes up the tree and comes back down. It carries a value, the call and the step that each
rank believes it is at, and any failure, so a rank that failed can answer whichever round is next.
"""

import operator
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, reduce
from queue import Empty
from typing import Any, NamedTuple

from ..threads import Outcome, collect, deliver, try_to_start, within
from .failures import Failure, FailureReport
from .generation import BRIEFLY, Generation, Verdict
from .links import Link, StoreLink
from .monitor import Monitor, Wait

Merge = Callable[[Any, Any], Any]
Split = Callable[[Any, range], Any]

#: The caller keeps the deadline, which can move, and closes the link when it has passed.
_UNTIL_CLOSED = 1e7
_PAUSE_AFTER_VOID = 0.01
#: After this long, a rank that waits for its peers to arrive looks for their note in the store.
_FIRST_LOOK = 1.0
#: The step whose round climbs the tree once more, so that the first rank is the last to leave it.
LAST = "last"


class ChannelClosed(BaseException):
    """A peer is dead, late or unlike us. Not an Exception, which upstream might swallow."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict)
        self.verdict = verdict

    def __str__(self) -> str:
        return self.verdict.text


class _Message(NamedTuple):
    #: None if the round is void.
    step: str | None
    value: Any
    report: FailureReport | None
    patient: bool
    #: Which save or load the step belongs to.
    identity: str = ""

    def place(self, *, in_full: bool) -> str:
        return f"{self.step!r} of {self.identity or 'no save'}" if in_full else repr(self.step)


def add_up(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(a + b for a, b in zip(first, second, strict=True))


def whichever(first: Any, second: Any) -> Any:
    return second if first is None else first


def subtrees(index: int, size: int) -> list[range]:
    """The ranks under each child of a rank, nearest first. Each range starts with the child."""
    found = []
    step = 1
    while not index & step and index + step < size:
        found.append(range(index + step, min(index + 2 * step, size)))
        step *= 2
    return found


class Channel:
    def __init__(
        self, ranks: Sequence[int], rank: int, timeout: float, generation: Generation
    ) -> None:
        self.ranks, self.rank, self.timeout, self.generation = ranks, rank, timeout, generation
        self.index, self.size = ranks.index(rank), len(ranks)
        self.link: Link = StoreLink(generation.store, self.index)
        self.monitor = Monitor(generation.store, ranks, rank)
        #: "local" for one rank, "gloo", or "nccl" if only the rounds themselves avoid the GPU.
        self.transport = "local"
        self.closed: Verdict | None = None
        #: What the ranks are doing, such as "saving '/a/b'".
        self.call = ""
        #: While the ranks arrive: the name of the note by which one says that it will not come.
        self.awaited = ""
        self.later_timeout: float | None = None
        self.rounds = 0
        self.bytes_sent = 0
        #: The device collectives that this group has completed, so their buffers exist.
        self.warm: set[str] = set()
        #: The channels of smaller groups, by their ranks. They last as long as this one.
        self.subgroups: dict[tuple[int, ...], Channel] = {}
        self._below = subtrees(self.index, self.size)
        self._queue: deque[tuple[Callable[[float], _Message], Outcome]] = deque()
        self._turn = threading.Lock()
        self._has_hung_up = False

    @property
    def on_host(self) -> bool:
        return self.transport != "nccl"

    def exchange(
        self,
        step: str,
        value: Any = None,
        merge: Merge = whichever,
        split: Split | None = None,
        report: FailureReport | None = None,
        patient: bool = False,
        identity: str = "",
    ) -> tuple[Any, FailureReport | None]:
        """Merge every rank's value in rank order, and give each the result or the failure report.

        `split` cuts the result down to what a range of ranks needs. Ranks at different steps are a
        failure, unless one of them is `patient`: then the round is void, and all make it again.
        """
        give_up = time.monotonic() + self.timeout
        while True:
            if self.closed:
                raise ChannelClosed(self.closed)
            own = _Message(step, value, report, patient and time.monotonic() < give_up, identity)
            try:
                result = self._await(partial(self._round, own, merge, split), step)
            except ChannelClosed as error:
                raise ChannelClosed(self.close(error)) from None
            except BaseException as error:
                self.close(error)  # Half a round cannot be resumed, whatever interrupted it.
                raise
            if result.report or result.step is not None:
                self.timeout = self.later_timeout or self.timeout
                return result.value, result.report
            time.sleep(_PAUSE_AFTER_VOID)

    def _await(self, round_: Callable[[float], _Message], step: str) -> _Message:
        """On another thread. Neither gloo nor the store can be interrupted, and the peers may be
        in a signal's handler, waiting for this rank to run its own.
        """
        if self.size == 1:
            return round_(0)
        outcome, wait = Outcome(), Wait(self.rounds + 1, step, time.monotonic())
        self._queue.append((round_, outcome))
        if not try_to_start(lambda: self._drain(_UNTIL_CLOSED), "round"):
            self._drain(self.timeout)
        look_after = _FIRST_LOOK

        def deadline() -> float:
            nonlocal look_after
            if self.awaited and time.monotonic() > wait.since + look_after:
                look_after *= 2  # Thousands of ranks may be waiting.
                if self.generation.has_note(self.awaited):
                    raise ChannelClosed(Verdict("another rank has given it up", is_abandoned=True))
            return max(wait.since, self.monitor.heard_at) + self.timeout

        try:
            result: _Message = collect(outcome, deadline)
        except Empty:
            text = f"gave up after {self.timeout:g} s {self.monitor.describe(wait)}"
            raise ChannelClosed(Verdict(text)) from None
        return result

    def _drain(self, limit: float) -> None:
        """In order, so that a handler's round follows the one that it has interrupted."""
        if not self._turn.acquire(timeout=limit):
            return
        try:
            while self._queue:
                round_, outcome = self._queue.popleft()
                deliver(outcome, partial(round_, time.monotonic() + limit))
        finally:
            self._turn.release()

    def _round(
        self, message: _Message, merge: Merge, split: Split | None, deadline: float
    ) -> _Message:
        self.rounds += 1
        wait = self.monitor.wait = Wait(self.rounds, str(message.step), time.monotonic())

        def talk(verb: Callable[..., Any], peer: int, *data: bytes) -> Any:
            try:
                return verb(peer, *data, deadline)
            except (RuntimeError, OSError) as error:
                detail = str(error).strip().partition("\n")[0][:200]
            text = f"rank {self.ranks[peer]} died or stopped answering at {wait.step!r} ({detail})"
            raise ChannelClosed(Verdict(text, lost=self.ranks[peer]))

        def send(peer: int, message: _Message) -> None:
            data = pickle.dumps(tuple(message), pickle.HIGHEST_PROTOCOL)
            self.bytes_sent += len(data)
            talk(self.link.send, peer, data)

        def receive(peer: int) -> _Message:
            return _Message(*pickle.loads(talk(self.link.receive, peer)))

        parent = self.index & (self.index - 1)
        try:
            for child in self._below:
                message = self._join(message, receive(child[0]), child[0], merge)
            if self.index:
                send(parent, message)
                message = receive(parent)
            for child in reversed(self._below):
                if split and message.step is not None and not message.report:
                    send(child[0], message._replace(value=split(message.value, child)))
                else:
                    send(child[0], message)
            if message.step == LAST and not message.report:
                self._part(parent, deadline)
        finally:
            self.monitor.wait = None
        return message

    def _part(self, parent: int, deadline: float) -> None:
        """The round has succeeded, so a peer that is lost now fails only the next one."""
        for child in self._below:
            with suppress(RuntimeError, OSError):
                self.link.receive(child[0], deadline)
        if self.index:
            with suppress(RuntimeError, OSError):
                self.link.send(parent, b".", deadline)

    def _join(self, own: _Message, other: _Message, peer: int, merge: Merge) -> _Message:
        patient = own.patient or other.patient
        reports = [each.report for each in (own, other) if each.report]
        if reports:
            return _Message(own.step, None, reduce(operator.or_, reports), patient)
        if (own.step, own.identity) == (other.step, other.identity) and own.step is not None:
            return own._replace(value=merge(own.value, other.value), patient=patient)
        if patient:
            return _Message(None, None, None, patient)
        theirs, ours = (each.place(in_full=own.identity != other.identity) for each in (other, own))
        text = f"is at {theirs} while rank {self.rank} is at {ours}"
        return _Message(own.step, None, FailureReport((Failure(self.ranks[peer], text),)), patient)

    def close(self, error: BaseException) -> Verdict:
        """Hang up, so that no peer waits for this rank. Returns what all ranks will say."""
        text = f"rank {self.rank} was interrupted by {type(error).__name__}"
        own = Verdict(text, is_abandoned=True)
        own = (error.verdict if isinstance(error, ChannelClosed) else own)._replace(call=self.call)
        # Not by `closed`: an interrupt may have cut an earlier try short.
        if self.size > 1 and not self._has_hung_up:
            self.closed = self.closed or own
            self.closed = self.generation.end(self.closed)
            with suppress(TimeoutError):
                within(BRIEFLY, self.link.close)
            for each in self.subgroups.values():
                each.close(ChannelClosed(self.closed))
            self._has_hung_up = True
        return self.closed or own
