"""Rounds among the ranks of a group, over a binomial tree on the host.

A round goes up the tree and comes back down. It carries a value, the name of the step that each
rank believes it is at, and any failure, so a rank that failed can answer whichever round is next.
"""

import operator
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial, reduce
from queue import SimpleQueue
from typing import Any, NamedTuple

from .failures import Failure, FailureReport
from .links import Link
from .monitor import Monitor, Wait, try_to_start, within

Merge = Callable[[Any, Any], Any]
Split = Callable[[Any, range], Any]

#: Links wait this much past the deadline, so that the monitor has named the missing by then.
_GRACE = 1.0
_PAUSE_AFTER_VOID = 0.01


class ChannelClosed(BaseException):
    """A peer is dead, late or unlike us. Not an Exception, which upstream might swallow."""


class _Message(NamedTuple):
    #: None if the round is void.
    step: str | None
    value: Any
    report: FailureReport | None
    patient: bool


_Outcome = SimpleQueue[_Message | BaseException]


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
        self, ranks: Sequence[int], rank: int, timeout: float, link: Link, monitor: Monitor
    ) -> None:
        self.ranks, self.rank, self.timeout = ranks, rank, timeout
        self.index, self.size = ranks.index(rank), len(ranks)
        self.link, self.monitor = link, monitor
        #: "local" for one rank, "gloo", or "nccl" if only the rounds themselves avoid the GPU.
        self.transport = "local"
        #: Why the channel is closed, or "".
        self.closed = ""
        self.rounds = 0
        self.bytes_sent = 0
        #: The device collectives that this group has completed, so their buffers exist.
        self.warm: set[str] = set()
        self._below = subtrees(self.index, self.size)
        self._queue: deque[tuple[Callable[[], _Message], _Outcome]] = deque()
        self._turn = threading.Lock()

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
    ) -> tuple[Any, FailureReport | None]:
        """Merge every rank's value in rank order, and give each the result or the failure report.

        `split` cuts the result down to what a range of ranks needs. Ranks at different steps are a
        failure, unless one of them is `patient`: then the round is void, and all make it again.
        """
        give_up = time.monotonic() + self.timeout
        while True:
            if self.closed:
                raise ChannelClosed(self.closed)
            own = _Message(step, value, report, patient and time.monotonic() < give_up)
            try:
                result = self._interruptibly(partial(self._round, own, merge, split))
            except BaseException as error:
                # Half a round cannot be resumed, whatever interrupted it.
                self.close(str(error) or type(error).__name__)
                raise
            if result.report or result.step is not None:
                return result.value, result.report
            time.sleep(_PAUSE_AFTER_VOID)

    def _interruptibly(self, round_: Callable[[], _Message]) -> _Message:
        """Python runs no signal handler while its main thread waits in gloo, and the peers may be
        in theirs, waiting for this rank to join a save. So the main thread waits for another.
        """
        if self.size == 1 or threading.current_thread() is not threading.main_thread():
            return round_()
        outcome: _Outcome = SimpleQueue()  # Unlike a Future, it has no lock for a handler to hold.
        self._queue.append((round_, outcome))
        if not try_to_start(threading.Thread(target=self._drain, name="ckpt-round", daemon=True)):
            self._drain()
        if isinstance(result := outcome.get(), BaseException):
            raise result
        return result

    def _drain(self) -> None:
        """In order, so that a handler's round follows the one that it has interrupted."""
        with self._turn:
            while self._queue:
                round_, outcome = self._queue.popleft()
                try:
                    outcome.put(round_())
                except BaseException as error:
                    outcome.put(error)

    def _round(self, message: _Message, merge: Merge, split: Split | None) -> _Message:
        self.rounds += 1
        wait = self.monitor.wait = Wait(self.rounds, str(message.step), time.monotonic())
        try:
            for child in self._below:
                message = self._join(message, self._receive(child[0], wait), child[0], merge)
            if self.index:
                parent = self.index & (self.index - 1)
                self._send(parent, message, wait)
                message = self._receive(parent, wait)
            for child in reversed(self._below):
                if split and message.step is not None and not message.report:
                    self._send(child[0], message._replace(value=split(message.value, child)), wait)
                else:
                    self._send(child[0], message, wait)
        finally:
            self.monitor.wait = None
        return message

    def _join(self, own: _Message, other: _Message, peer: int, merge: Merge) -> _Message:
        patient = own.patient or other.patient
        reports = [each.report for each in (own, other) if each.report]
        if reports:
            return _Message(own.step, None, reduce(operator.or_, reports), patient)
        if own.step == other.step and own.step is not None:
            return _Message(own.step, merge(own.value, other.value), None, patient)
        if patient:
            return _Message(None, None, None, patient)
        text = f"is at {other.step!r} while rank {self.rank} is at {own.step!r}"
        return _Message(own.step, None, FailureReport((Failure(self.ranks[peer], text),)), patient)

    def close(self, why: str) -> None:
        if not self.closed:
            self.closed = why
            within(3, self.link.close)

    def _send(self, peer: int, message: _Message, wait: Wait) -> None:
        data = pickle.dumps(tuple(message), pickle.HIGHEST_PROTOCOL)
        self.bytes_sent += len(data)
        self._talk(peer, wait, lambda deadline: self.link.send(peer, data, deadline))

    def _receive(self, peer: int, wait: Wait) -> _Message:
        data = self._talk(peer, wait, lambda deadline: self.link.receive(peer, deadline))
        return _Message(*pickle.loads(data))

    def _talk(self, peer: int, wait: Wait, call: Callable[[float], Any]) -> Any:
        try:
            return call(wait.since + self.timeout + _GRACE)
        except (RuntimeError, OSError) as error:
            detail = str(error).strip().partition("\n")[0][:200]
        own = f"rank {self.ranks[peer]} died or stopped answering at {wait.step!r} ({detail})"
        raise ChannelClosed(self.monitor.verdict(wait, own))
