"""One attempt at a call that all ranks make together, and the rounds that it is made of."""

import functools
import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch.distributed as dist

from ..log import logger
from ..threads import Pool
from ..undo import overriding
from . import headroom
from .channel import Channel, Merge, Split, whichever
from .failures import FailureReport, InsideCollective

T = TypeVar("T")

_local = threading.local()


class Aborted(BaseException):
    """Some rank failed, so this one leaves too. Not an Exception, which upstream might swallow."""


def current() -> "Attempt | None":
    """The attempt that the calling thread is in."""
    return getattr(_local, "attempt", None)


class Attempt:
    def __init__(self, group: Any, root: Channel, number: int, retry: bool = False) -> None:
        self.root = root
        #: Whether another attempt may follow a transient error. All ranks change it together.
        self.retry = retry
        #: Upstream is known not to mind if a gather gives a rank its own object, and no copy.
        self.shares_objects = False
        #: 0 for the first try.
        self.number = number
        outer = current()
        #: The attempt that this one is a part of, if the same ranks are in both.
        self.outer = outer if outer is not None and outer.root is root else None
        self.depth: int = self.outer.depth + 1 if self.outer else 0
        #: Which save or load it is, once the ranks have agreed on that. Every round carries it.
        self.identity = ""
        #: The groups whose collectives are in lock-step. Those of any other pass untouched.
        self.channels: dict[Any, Channel] = {group: root}
        self.report: FailureReport | None = None
        #: This rank's own.
        self.error: BaseException | None = None
        self._received_on: Channel | None = None
        #: Whether any round of it has reached all ranks.
        self.has_met = False
        self._tried_on: set[Channel] = set()
        self._has_room: dict[tuple[Channel, str], bool] = {}

    @contextmanager
    def entered(self) -> Iterator[None]:
        with overriding(_local, attempt=self):
            yield

    def channel(self, group: Any) -> Channel | None:
        return self.channels.get(dist.group.WORLD if group is None else group)

    def round(
        self,
        step: str,
        value: Any = None,
        merge: Merge = whichever,
        split: Split | None = None,
        channel: Channel | None = None,
    ) -> Any:
        """A round that returns only if no rank has failed. With no value it is a barrier."""
        channel = channel or self.root
        if self.report is None:
            # A signal's handler starts its call wherever it finds this rank, and its peers.
            patient = self.outer is not None and channel not in self._tried_on
            self._tried_on.add(channel)
            value, report = channel.exchange(
                step, value, merge, split, patient=patient, identity=self.identity
            )
            self.has_met = True
            if self.outer:
                self.outer.has_met = True
            if report is None:
                return value
            self.record(report, channel)
        raise Aborted

    def fail(self, error: BaseException) -> None:
        """This rank has failed. Its next round raises Aborted, even if `error` is swallowed."""
        if self.report is None:
            self.error = error
            self.record(FailureReport.of(error, self.root.rank, self.depth))

    def record(self, report: FailureReport, channel: Channel | None = None) -> None:
        """Keep the first failure report: from a round on `channel`, or this rank's own."""
        if self.report is None:
            self.report, self._received_on = report, channel

    def propagate(self) -> FailureReport:
        """Bring the report to each channel that has not had it. Returns what all ranks hold.

        Peers may be waiting on any of the channels, so all are answered at once.
        """
        assert self.report is not None
        # Each member of a subgroup relays its report, which must not be counted again.
        relayed = replace(self.report, transient=False) if self.report.inside else self.report
        outgoing = relayed if self._received_on else self.report
        untold = [each for each in set(self.channels.values()) if each is not self._received_on]
        sides = [each for each in untold if each is not self.root]
        verdict: FailureReport | None = self.report
        with Pool("propagate", len(sides)) as pool:
            for side in sides:
                pool.submit(functools.partial(side.exchange, "", report=outgoing))
            if self.root in untold:
                _, verdict = self.root.exchange("", report=outgoing)
            pool.results()
        assert verdict is not None
        return verdict

    def vote_for_device(self, step: str, channel: Channel, nbytes: int = 0) -> bool:
        """Whether bulk data may go over NCCL: every rank has room, and no attempt has failed."""
        if (channel, step) not in self._has_room:
            needed = nbytes + headroom.for_nccl(warm=step in channel.warm)
            short = [] if headroom.make_room(needed) else [channel.rank]
            short = self.round(f"room for {step}", short, _first_few, channel=channel)
            on_device = not channel.on_host or not (short or self.number)
            if not on_device and channel.index == 0:
                cause = f"rank {short[0]} has no room for NCCL" if short else "an attempt failed"
                logger.warning("rank %d: %s; %s goes over gloo", channel.rank, cause, step)
            self._has_room[channel, step] = on_device
        return self._has_room[channel, step]

    def on_device(self, step: str, channel: Channel, collective: Callable[[], T]) -> T:
        """Run a collective of the group itself, once every rank is known to be about to."""
        self.round(step, channel=channel)
        try:
            result = collective()
        except Exception as error:
            raise InsideCollective from error
        channel.warm.add(step)
        return result

    def all_gather(self, step: str, value: Any, channel: Channel | None = None) -> list[Any]:
        gathered: list[Any] = self.round(step, [value], operator.add, channel=channel)
        return gathered


def _first_few(first: list[int], second: list[int]) -> list[int]:
    return (first + second)[:4]
