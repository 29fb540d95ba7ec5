"""Gives each process group its channel: made on first use, and forgotten with the group."""

import ctypes
import hashlib
import os
import socket
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from .. import log, settings
from ..progress import DEFAULT_TIMEOUT
from ..threads import within
from ..version import __version__
from . import network
from .channel import Channel, ChannelClosed
from .generation import BRIEFLY, Generation, Verdict
from .links import GlooLink
from .monitor import name_ranks

#: All ranks have arrived when gloo connects, so only an unreachable address takes this long.
_CONNECT_TIMEOUT = 8.0

_channels: "weakref.WeakKeyDictionary[Any, Channel]" = weakref.WeakKeyDictionary()
_stores: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()

Census = dict[tuple[str, str, bool], list[int]]


def alone(timeout: float | None = None) -> Channel:
    """A channel of this rank only. Its rounds send nothing."""
    rank, timeout = log.rank(), timeout or settings.current().timeout or DEFAULT_TIMEOUT
    return Channel([rank], rank, timeout, Generation(dist.HashStore(), 0, rank))


def channel_of(
    group: Any, timeout: float | None = None, call: str = "", awaited: str = ""
) -> Channel:
    """Return a group's channel. The first call, and the first after a break, is a collective.

    `timeout` shortens the deadline until the end of the next round. The other two arguments
    become the channel's attributes of the same names.
    """
    known: Any = distributed_c10d._world.pg_map
    for destroyed in [each for each in _channels if each not in known]:
        del _channels[destroyed]
    usual = timeout_of(group)
    timeout = min(usual, timeout or usual)
    channel = _channels.get(group)
    if channel and channel.closed:
        channel.close(ChannelClosed(channel.closed))
        lost = channel.closed.lost
        if lost is not None and not channel.generation.has_left(lost):
            raise ChannelClosed(channel.closed)
    if channel is None or channel.closed:
        ranks = dist.get_process_group_ranks(group)
        if len(ranks) > 1 and dist.get_backend() == "mpi":
            store = _stores[group] = _stores.get(group) or _start_store(group, ranks, timeout)
        else:
            # Another tool's stand-in for a group has no store of its own.
            store = known[group if group in known else dist.group.WORLD][1]
        channel = _open(group, ranks, store, timeout, call, awaited)
    channel.timeout, channel.later_timeout = timeout, usual
    channel.call, channel.awaited = call, awaited
    return channel


def leave_note(group: Any, name: str) -> None:
    """Tell the ranks that wait for this one in a call, or for an async save, to stop waiting."""
    if group is not None and (channel := _channels.get(group)):
        channel.generation.leave_note(name)


def has_note(group: Any, name: str) -> bool:
    channel = None if group is None else _channels.get(group)
    return channel is not None and channel.generation.has_note(name)


def subgroup_of(root: Channel, group: Any) -> Channel | None:
    """None unless this rank is a member, and all of its members are in `root`."""
    if dist.get_rank(group) < 0:
        return None
    ranks = tuple(dist.get_process_group_ranks(group))
    if ranks not in root.subgroups:
        if not set(ranks) <= set(root.ranks):
            return None
        if len(ranks) == 1:
            root.subgroups[ranks] = alone(root.timeout)
        else:
            generation = Generation(root.generation.store, _digest(ranks), root.rank)
            channel = Channel(ranks, root.rank, root.timeout, generation)
            keep = partial(root.subgroups.__setitem__, ranks, channel)
            _set_up(channel, network.host_of(generation.store), keep)
    root.subgroups[ranks].timeout = root.timeout
    return root.subgroups[ranks]


def was_given_up_earlier(channel: Channel, waited: float) -> bool:
    """After a call's first round has failed: did the peers hang up in a call that this rank missed?

    If so they will open a new channel for this one. If this rank is merely late, they have left.
    """
    verdict, limit = channel.closed, channel.timeout / 2
    if verdict is None or verdict.lost is not None or waited > limit:
        return False
    return verdict.call != channel.call or channel.generation.has_successor(min(limit, 10))


def _digest(ranks: Sequence[int]) -> str:
    return hashlib.sha256(repr(tuple(ranks)).encode()).hexdigest()[:16]


def timeout_of(group: Any) -> float:
    """Return a group's deadline as it is now: Megatron changes it during a run."""
    if timeout := settings.current().timeout:
        return timeout
    if group not in distributed_c10d._world.pg_map:
        group = dist.group.WORLD
    # torch has no public way to ask.
    found = []
    for device in getattr(group, "_device_types", ()):
        with suppress(AttributeError, RuntimeError):
            found.append(group._get_backend(device).options._timeout.total_seconds())
    return float(max(found, default=DEFAULT_TIMEOUT))


def _start_store(group: Any, ranks: list[int], timeout: float) -> Any:
    """A collective. MPI needs no rendezvous, so torch gives its groups only a placeholder."""
    # Distributions that build torch with MPI may leave libuv out.
    connect = partial(dist.TCPStore, timeout=timedelta(seconds=timeout), use_libuv=False)
    own = connect("localhost", 0, is_master=True) if dist.get_rank() == ranks[0] else None
    address: list[Any] = [socket.gethostname(), own and own.port]
    try:
        within(timeout, lambda: dist.broadcast_object_list(address, ranks[0], group))
    except TimeoutError as error:
        raise ChannelClosed(Verdict(f"waiting for the address of a store: {error}")) from None
    return own or connect(*address)


def _open(
    group: Any, ranks: list[int], store: Any, timeout: float, call: str, awaited: str
) -> Channel:
    if len(ranks) == 1:
        return _channels.setdefault(group, alone(timeout))
    shared, rank = dist.PrefixStore(f"nemo_ckpt_fix/{_digest(ranks)}", store), log.rank()
    while True:
        try:
            generation = within(timeout, lambda: Generation.join(shared, rank))
        except (RuntimeError, OSError) as error:
            text = f"the rendezvous store does not answer, so its host died or hangs ({error})"
            raise ChannelClosed(Verdict(text)) from None
        channel = Channel(ranks, rank, timeout, generation)
        channel.call, channel.awaited = call, awaited
        try:
            _set_up(channel, network.host_of(store), partial(_channels.__setitem__, group, channel))
        except ChannelClosed as error:
            if not generation.is_stale():
                raise ChannelClosed(channel.closed or error.verdict) from None
        else:
            return channel


def _set_up(channel: Channel, store_host: str | None, keep: Callable[[], object]) -> None:
    """Connect the ranks, or hang up. `keep` stores the channel, whose links close with it."""
    named = routed = None
    if not os.environ.get("GLOO_SOCKET_IFNAME"):
        with suppress(TimeoutError):  # A name server may not answer.
            routed = within(BRIEFLY, lambda: network.route_to(store_host))
            named = within(BRIEFLY, network.named_address)
    try:
        with channel.monitor.watching(channel.timeout):
            # What an earlier job left in this generation can reach this round, and no later one.
            channel.exchange("first checkpoint call")
            _compare_settings(channel)
            own = routed or named, named is None
            offered, nameless = channel.exchange(
                "find a network", own, lambda a, b: (a[0] or b[0], a[1] or b[1])
            )[0]
            # The store's host may know itself only by loopback, but has a route to its peers.
            routed = routed or (offered and network.route_to(offered))
            addresses = [None] * (not offered or not nameless) + [routed] * bool(offered)
            if os.environ.get("GLOO_SOCKET_IFNAME"):
                addresses = [None] * len(addresses)
            _connect_gloo(channel, addresses)
        keep()
    except BaseException as error:
        channel.close(error)
        raise


def _compare_settings(channel: Channel) -> None:
    def merge(first: Census, second: Census) -> Census:
        return {key: (first.get(key, []) + second.get(key, []))[:32] for key in first | second}

    listed = [("version", __version__, False), *settings.current().listed()]
    own = {(name, repr(value), local): [channel.rank] for name, value, local in listed}
    census, _ = channel.exchange("compare settings", own, merge)
    for name, _, local in listed:
        values = [f"{key[1]} on {name_ranks(on)}" for key, on in census.items() if key[0] == name]
        if len(values) == 1:
            continue
        difference = f"ranks differ in {name}: {'; '.join(values)}"
        if not local:
            raise ChannelClosed(Verdict(difference))
        if channel.index == 0:
            log.logger.warning("%s", difference)


def _connect_gloo(channel: Channel, addresses: list[str | None]) -> None:
    timeout = min(channel.timeout / 2, _CONNECT_TIMEOUT + channel.size / 100)

    def vote(problem: str) -> str | None:
        own = f"rank {channel.rank}: {problem}" if problem else None
        verdict: str | None = channel.exchange("connect gloo", own)[0]
        return verdict

    def connect() -> GlooLink:
        store = dist.PrefixStore(str(number), channel.generation.store)
        link = GlooLink(store, channel.index, channel.size, timeout, address)
        link.greet(time.monotonic() + timeout)
        return link

    for number, address in enumerate(addresses):  # noqa: B007
        # Asked first because a rank with no usable interface would leave its peers waiting.
        if problem := vote(GlooLink.probe(address)):
            continue
        try:
            with network.kept_from_children():
                link = within(timeout + 1, connect)
        except (RuntimeError, OSError) as error:
            problem = str(error).strip().partition("\n")[0]
        if not (problem := vote(problem or "")):
            channel.link, channel.transport = link, "gloo"
            return
    channel.transport = "nccl"
    if channel.index == 0:
        log.logger.warning(
            "gloo cannot connect (%s); checkpoint metadata stays on NCCL, which a full GPU can"
            " stop. Set GLOO_SOCKET_IFNAME to an interface that all nodes share.", problem,
        )  # fmt: skip


def _disown() -> None:
    """A forked child must never destroy a link: gloo would wait for threads that it lacks."""
    for channel in _channels.values():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(channel))
    _channels.clear()


os.register_at_fork(after_in_child=_disown)
