"""Gives each process group its channel: made on first use, and forgotten with the group."""

import os
import time
import weakref
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from .. import log, settings
from ..version import __version__
from .channel import Channel, ChannelClosed
from .links import GlooLink, StoreLink
from .monitor import Monitor, name_ranks

_DEFAULT_TIMEOUT = 600.0
#: All ranks have arrived when gloo connects, so only an unreachable interface takes this long.
_CONNECT_TIMEOUT = 60.0

_channels: "weakref.WeakKeyDictionary[Any, Channel]" = weakref.WeakKeyDictionary()

Census = dict[tuple[str, str, bool], list[int]]


def alone() -> Channel:
    """A channel of this rank only. Its rounds send nothing."""
    return _make(None, [log.rank()], settings.current().timeout or _DEFAULT_TIMEOUT)


def channel_of(group: Any) -> Channel:
    """The first call for a group, and the first after a break, is a collective."""
    for destroyed in [each for each in _channels if each not in distributed_c10d._world.pg_map]:
        del _channels[destroyed]
    channel = _channels.get(group)
    if channel is None or channel.closed:
        channel = _channels[group] = _open(group)
    return channel


def _make(store: Any, ranks: list[int], timeout: float) -> Channel:
    rank = log.rank()
    link = StoreLink(store, ranks.index(rank))
    return Channel(ranks, rank, timeout, link, Monitor(store, ranks, rank, timeout))


def _timeout(group: Any) -> float:
    for device in group._device_types:
        options = getattr(group._get_backend(device), "options", None)
        if options is not None:
            return float(options._timeout.total_seconds())
    return _DEFAULT_TIMEOUT


def _open(group: Any) -> Channel:
    ranks = dist.get_process_group_ranks(group)
    timeout = settings.current().timeout or _timeout(group)
    if len(ranks) == 1:
        return _make(None, ranks, timeout)
    # torchrun's store outlives both a restart and a destroyed group, so keys need a generation.
    prefix = f"nemo_ckpt_fix/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    shared = distributed_c10d._get_process_group_store(group)
    try:
        generation = shared.add(f"{prefix}/opened/{log.rank()}", 1)
    except RuntimeError as error:
        raise ChannelClosed(f"the rendezvous store is gone, so its host died ({error})") from None
    store = dist.PrefixStore(f"{prefix}/{generation}", shared)
    channel = _make(store, ranks, timeout)
    with channel.monitor.watching():
        _compare_settings(channel)
        _connect_gloo(channel, store)
    return channel


def _compare_settings(channel: Channel) -> None:
    def merge(first: Census, second: Census) -> Census:
        return {key: (first.get(key, []) + second.get(key, []))[:32] for key in first | second}

    listed = [("version", __version__, False), *settings.current().listed()]
    own = {(name, repr(value), local): [channel.rank] for name, value, local in listed}
    census, _ = channel.exchange("first checkpoint call", own, merge)
    for name, _, local in listed:
        values = [f"{key[1]} on {name_ranks(on)}" for key, on in census.items() if key[0] == name]
        if len(values) == 1:
            continue
        difference = f"ranks differ in {name}: {'; '.join(values)}"
        if not local:
            raise ChannelClosed(difference)
        if channel.index == 0:
            log.logger.warning("%s", difference)


def _connect_gloo(channel: Channel, store: Any) -> None:
    def vote(problem: str) -> str | None:
        own = f"rank {channel.rank}: {problem}" if problem else None
        verdict: str | None = channel.exchange("connect gloo", own)[0]
        return verdict

    # Asked first because a rank with no usable interface would leave its peers waiting.
    problem = vote(GlooLink.probe())
    if problem is None:
        timeout = min(channel.timeout / 2, _CONNECT_TIMEOUT)
        try:
            link = GlooLink(store, channel.index, channel.size, timeout)
            link.greet(time.monotonic() + timeout)
        except RuntimeError as error:
            problem = str(error).strip().partition("\n")[0]
        problem = vote(problem or "")
    if problem is None:
        channel.link, channel.transport = link, "gloo"
        return
    channel.transport = "nccl"
    if channel.index == 0:
        log.logger.warning(
            "gloo cannot connect (%s); checkpoint metadata stays on NCCL, which a full GPU can"
            " stop. Set GLOO_SOCKET_IFNAME to an interface that all nodes share.", problem,
        )  # fmt: skip
