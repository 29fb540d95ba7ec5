"""One attempt at a call that all ranks make together, and the rounds that it is made of."""

import operator
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch.distributed as dist

from ..log import logger
from . import headroom
from .channel import Channel, Deal, Merge, whichever
from .failures import InsideCollective, Trouble

T = TypeVar("T")

_local = threading.local()


class Aborted(BaseException):
    """Some rank failed, so this one leaves too. Not an Exception, which upstream might swallow."""


def current() -> "Attempt | None":
    """The attempt that the calling thread is in."""
    return getattr(_local, "attempt", None)


class Attempt:
    def __init__(self, group: Any, root: Channel, number: int) -> None:
        self.root = root
        #: 0 for the first try.
        self.number = number
        outer = current()
        #: The attempt that this one is a part of, if the same ranks are in both.
        self.outer = outer if outer is not None and outer.root is root else None
        self.depth: int = self.outer.depth + 1 if self.outer else 0
        #: The groups whose collectives are in lock-step. Those of any other pass untouched.
        self.channels: dict[Any, Channel] = {group: root}
        self.trouble: Trouble | None = None
        self._heard_on: Channel | None = None
        self._has_room: dict[tuple[Channel, str], bool] = {}

    @contextmanager
    def entered(self) -> Iterator[None]:
        outer, _local.attempt = current(), self
        try:
            yield
        finally:
            _local.attempt = outer

    def channel(self, group: Any) -> Channel | None:
        return self.channels.get(dist.group.WORLD if group is None else group)

    def round(
        self,
        step: str,
        value: Any = None,
        merge: Merge = whichever,
        deal: Deal | None = None,
        channel: Channel | None = None,
    ) -> Any:
        """A round that returns only if no rank has failed. With no value it is a barrier."""
        channel = channel or self.root
        if self.trouble is None:
            value, trouble = channel.exchange(step, value, merge, deal)
            if trouble is None:
                return value
            self.hear(trouble, channel)
        raise Aborted

    def hear(self, trouble: Trouble, channel: Channel | None = None) -> None:
        """Note the first trouble: from a round on `channel`, or this rank's own."""
        if self.trouble is None:
            self.trouble, self._heard_on = trouble, channel

    def spread(self) -> Trouble:
        """Bring the trouble to each channel that has not had it. Returns what all ranks hold.

        Peers may be waiting on any of the channels, so all are answered at once.
        """
        assert self.trouble is not None
        # Trouble heard in a subgroup is repeated by each member, and must not be counted again.
        relayed = replace(self.trouble, transient=False) if self.trouble.inside else self.trouble
        news = relayed if self._heard_on else self.trouble
        unaware = [each for each in self.channels.values() if each is not self._heard_on]
        sides = [each for each in unaware if each is not self.root]
        verdict: Trouble | None = self.trouble
        with ThreadPoolExecutor(len(sides) + 1, "ckpt-spread") as pool:
            told = [pool.submit(side.exchange, "", trouble=news) for side in sides]
            if self.root in unaware:
                _, verdict = self.root.exchange("", trouble=news)
            for each in told:
                each.result()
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
