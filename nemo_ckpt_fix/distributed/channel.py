"""Rounds among the ranks of a group, over a binomial tree on the host.

A round goes up the tree and comes back down. It carries a value, the name of the step that each
rank believes it is at, and any failure, so a rank that failed can answer whichever round is next.
"""

import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

from .failures import Failure, FailureReport
from .links import Link
from .monitor import Monitor, Wait, within

Merge = Callable[[Any, Any], Any]
Split = Callable[[Any, range], Any]

#: Links wait this much past the deadline, so that the monitor has named the missing by then.
_GRACE = 1.0


class ChannelClosed(BaseException):
    """A peer is dead, late or unlike us. Not an Exception, which upstream might swallow."""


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
    ) -> tuple[Any, FailureReport | None]:
        """Merge every rank's value in rank order, and give each the result or the failure report.

        `split` cuts the result down to what a range of ranks needs.
        """
        if self.closed:
            raise ChannelClosed(self.closed)
        self.rounds += 1
        wait = self.monitor.wait = Wait(self.rounds, step, time.monotonic())
        try:
            for child in self._below:
                its_step, its_value, its_report = self._receive(child[0], wait)
                if its_report:
                    report = report | its_report if report else its_report
                elif not report and its_step != step:
                    text = f"is at {its_step!r} while rank {self.rank} is at {step!r}"
                    report = FailureReport((Failure(self.ranks[child[0]], text),))
                value = None if report else merge(value, its_value)
            if self.index:
                parent = self.index & (self.index - 1)
                self._send(parent, (step, value, report), wait)
                value, report = self._receive(parent, wait)
            for child in reversed(self._below):
                share = split(value, child) if split and not report else value
                self._send(child[0], (share, report), wait)
        except BaseException as error:
            # Half a round cannot be resumed, whatever interrupted it.
            self.close(str(error) or type(error).__name__)
            raise
        finally:
            self.monitor.wait = None
        return value, report

    def close(self, why: str) -> None:
        if not self.closed:
            self.closed = why
            within(3, self.link.close)

    def _send(self, peer: int, message: object, wait: Wait) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.bytes_sent += len(data)
        self._talk(peer, wait, lambda deadline: self.link.send(peer, data, deadline))

    def _receive(self, peer: int, wait: Wait) -> Any:
        return pickle.loads(self._talk(peer, wait, lambda end: self.link.receive(peer, end)))

    def _talk(self, peer: int, wait: Wait, call: Callable[[float], Any]) -> Any:
        try:
            return call(wait.since + self.timeout + _GRACE)
        except (RuntimeError, OSError) as error:
            detail = str(error).strip().partition("\n")[0][:200]
        own = f"rank {self.ranks[peer]} died or stopped answering at {wait.step!r} ({detail})"
        raise ChannelClosed(self.monitor.verdict(wait, own))
