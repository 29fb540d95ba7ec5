"""Rounds among the ranks of a group, over a binomial tree on the host.

A round goes up the tree and comes back down. It carries a value, the name of the step that each
rank believes it is at, and any failure, so a rank that failed can answer whichever round is next.
"""

import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

from .failures import Failure, Trouble
from .links import Link
from .rollcall import RollCall, Wait, within

Merge = Callable[[Any, Any], Any]
Deal = Callable[[Any, range], Any]

#: Links wait this much past the deadline, so that the roll call has named the missing by then.
_GRACE = 1.0


class Broken(BaseException):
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
        self, ranks: Sequence[int], rank: int, timeout: float, link: Link, roll_call: RollCall
    ) -> None:
        self.ranks, self.rank, self.timeout = ranks, rank, timeout
        self.index, self.size = ranks.index(rank), len(ranks)
        self.link, self.roll_call = link, roll_call
        #: "local" for one rank, "gloo", or "nccl" if only the rounds themselves avoid the GPU.
        self.transport = "local"
        #: Why the channel is closed, or "".
        self.broken = ""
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
        deal: Deal | None = None,
        trouble: Trouble | None = None,
    ) -> tuple[Any, Trouble | None]:
        """Merge every rank's value in rank order, and give each the result or the trouble.

        `deal` cuts the result down to what a range of ranks needs.
        """
        if self.broken:
            raise Broken(self.broken)
        self.rounds += 1
        wait = self.roll_call.wait = Wait(self.rounds, step, time.monotonic())
        try:
            for child in self._below:
                its_step, its_value, its_trouble = self._receive(child[0], wait)
                if its_trouble:
                    trouble = trouble | its_trouble if trouble else its_trouble
                elif not trouble and its_step != step:
                    text = f"is at {its_step!r} while rank {self.rank} is at {step!r}"
                    trouble = Trouble((Failure(self.ranks[child[0]], text),))
                value = None if trouble else merge(value, its_value)
            if self.index:
                parent = self.index & (self.index - 1)
                self._send(parent, (step, value, trouble), wait)
                value, trouble = self._receive(parent, wait)
            for child in reversed(self._below):
                share = deal(value, child) if deal and not trouble else value
                self._send(child[0], (share, trouble), wait)
        except BaseException as error:
            # Half a round cannot be resumed, whatever interrupted it.
            self.close(str(error) or type(error).__name__)
            raise
        finally:
            self.roll_call.wait = None
        return value, trouble

    def close(self, why: str) -> None:
        if not self.broken:
            self.broken = why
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
        raise Broken(self.roll_call.verdict(wait, own))
