"""Connects the ranks of a process group, without the GPU, and gives the group its channel.

The channel is made on first use, and is forgotten with the group. Its links go through the
rendezvous store at first, and over gloo once the ranks have found an address that all can reach.
"""

import ctypes
import hashlib
import ipaddress
import itertools
import os
import socket
import stat
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from .. import log, settings
from ..deadlines import DEFAULT_TIMEOUT, within
from ..version import __version__
from .channel import BRIEFLY, Channel, ChannelClosed, CloseReason, Generation, name_ranks

#: gloo connects every pair of a group, which thousands of ranks cannot afford. Each edge of the
#: binomial tree lies in one group of at most 2**_LEVEL_BITS ranks, and only those are connected.
_LEVEL_BITS = 4
_FRAME = 256
_LENGTH = 8
_NEVER_SENT = 1
#: Under the 8 MiB that the store's libuv server accepts in one value.
_STORE_VALUE = 4 << 20


def blocks(rank: int, size: int) -> dict[int, range]:
    """Return the small groups that a rank belongs to, by level."""
    found = {}
    for level in itertools.count():
        stride = 1 << (level * _LEVEL_BITS)
        if stride >= size or rank % stride:
            break
        first = rank - rank % (stride << _LEVEL_BITS)
        members = range(first, min(first + (stride << _LEVEL_BITS), size), stride)
        if len(members) > 1:
            found[level] = members
    return found


def _left(deadline: float) -> timedelta:
    return timedelta(seconds=max(deadline - time.monotonic(), 0.01))


class GlooLink:
    """Passes bytes over bare gloo backends, which torch's numbering of groups knows nothing of.

    A group's own CPU backend is never borrowed: a time-out closes all of its connections.
    """

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: float, address: str | None
    ) -> None:
        """Connect to the neighbours.

        With no address, torch goes by GLOO_SOCKET_IFNAME or the host's name.
        """
        self._rank = rank
        self._blocks = blocks(rank, size)
        self._groups = {
            level: self._connect(
                dist.PrefixStore(f"gloo/{level}/{members[0]}", store),
                members.index(rank), len(members), timeout, address,
            )
            for level, members in self._blocks.items()
        }  # fmt: skip

    @staticmethod
    def _connect(
        store: dist.Store, rank: int, size: int, timeout: float, address: str | None
    ) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        if address is None:
            return gloo(store, rank, size, timedelta(seconds=timeout))
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=address)]
        options._timeout = timedelta(seconds=timeout)
        return gloo(store, rank, size, options)

    @classmethod
    def probe(cls, address: str | None = None) -> str:
        """Return why gloo cannot listen on this machine, or "" if it can."""
        try:
            cls._connect(dist.HashStore(), 0, 1, 10, address)
        except Exception as error:
            return str(error).strip().partition("\n")[0]
        return ""

    def greet(self, deadline: float) -> None:
        """Use every group once: with TORCH_GLOO_LAZY_INIT, nothing has connected until then."""
        for level in self._groups:
            self._groups[level].barrier().wait(_left(deadline))

    def send(self, peer: int, data: bytes, deadline: float) -> None:
        message = bytearray(len(data).to_bytes(_LENGTH, "little"))
        message += data
        message += bytes(max(_FRAME - len(message), 0))
        self._move("send", peer, memoryview(message)[:_FRAME], deadline)
        if len(message) > _FRAME:
            self._move("send", peer, memoryview(message)[_FRAME:], deadline)

    def receive(self, peer: int, deadline: float) -> bytearray:
        frame = bytearray(_FRAME)
        self._move("recv", peer, memoryview(frame), deadline)
        length = int.from_bytes(frame[:_LENGTH], "little")
        inline = min(length, _FRAME - _LENGTH)
        data = bytearray(length)
        data[:inline] = frame[_LENGTH : _LENGTH + inline]
        if length > inline:
            self._move("recv", peer, memoryview(data)[inline:], deadline)
        return data

    def _move(self, verb: str, peer: int, buffer: memoryview, deadline: float) -> None:
        level = (abs(peer - self._rank).bit_length() - 1) // _LEVEL_BITS
        tensor = torch.frombuffer(buffer, dtype=torch.uint8)
        index = self._blocks[level].index(peer)
        if level not in self._groups:
            raise ConnectionError("the link is closed")
        # The group is never held in a local: a traceback would keep its sockets open.
        getattr(self._groups[level], verb)([tensor], index, 0).wait(_left(deadline))

    def close(self) -> None:
        groups, self._groups = self._groups, {}
        for level, group in groups.items():
            for index, member in enumerate(self._blocks[level]):
                # Only a time-out makes gloo close connections on which another thread waits.
                with suppress(RuntimeError):
                    if member != self._rank:
                        nothing = torch.zeros(1, dtype=torch.uint8, device="cpu")
                        group.recv([nothing], index, _NEVER_SENT).wait(_left(0))


class StoreLink:
    """Passes bytes through the rendezvous store.

    That is slow, but works before gloo does, and without it.
    """

    def __init__(self, store: Any, rank: int) -> None:
        self._store, self._rank = store, rank
        self._counts: dict[tuple[int, int], int] = defaultdict(int)

    def _key(self, sender: int, receiver: int) -> str:
        self._counts[sender, receiver] += 1
        return f"mail/{sender}/{receiver}/{self._counts[sender, receiver]}"

    def send(self, peer: int, data: bytes, deadline: float) -> None:
        for start in range(0, len(data), _STORE_VALUE):
            more = start + _STORE_VALUE < len(data)
            part = bytes([more]) + data[start : start + _STORE_VALUE]
            self._store.set(self._key(self._rank, peer), part)

    def receive(self, peer: int, deadline: float) -> bytes:
        part = self._take(peer, deadline)
        return part[1:] + (self.receive(peer, deadline) if part[0] else b"")

    def _take(self, peer: int, deadline: float) -> bytes:
        key = self._key(peer, self._rank)
        began = time.monotonic()
        # Polled, because store.wait() holds the client's lock and so would stop the monitor.
        while not self._store.check([key]):
            waited = time.monotonic() - began
            if time.monotonic() > deadline:
                raise TimeoutError("no answer through the rendezvous store")
            if waited > 0.5 and self._store.check(["over"]):
                raise ConnectionError("it gave up")
            time.sleep(min(0.0005 + waited / 10, 0.5))
        value: bytes = self._store.get(key)
        with suppress(RuntimeError):  # etcd's store cannot.
            self._store.delete_key(key)
        return value

    def close(self) -> None:
        """Do nothing, since the ranks that wait here see that the generation is over."""


#: Descriptor and inode of each socket that a link has opened.
_sockets: set[tuple[int, int]] = set()


def route_to(host: str | None) -> str | None:
    """Return this machine's address on the way to that host, unless that is loopback.

    Sends nothing.
    """
    with suppress(OSError, ValueError):
        family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            own = str(probe.getsockname()[0])
        return None if ipaddress.ip_address(own).is_loopback else own
    return None


def named_address() -> str | None:
    """Return the address that torch would choose, unless that serves this machine only."""
    return route_to(socket.gethostname())


def host_of(store: dist.Store) -> str | None:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None)


@contextmanager
def kept_from_children() -> Iterator[None]:
    """Keep the connections that are made meanwhile out of forked children.

    A data loader's copy of one would hide this rank's death.
    """
    before = _open_sockets()
    yield
    now = _open_sockets()
    _sockets.intersection_update(now)
    for descriptor, inode in now - before:
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as copy:
            # Another thread may have made a socket meanwhile, such as a pipe for a child.
            if copy.family != socket.AF_UNIX and copy.getpeername():
                _sockets.add((descriptor, inode))


def _open_sockets() -> set[tuple[int, int]]:
    found = set()
    with suppress(OSError):
        for descriptor in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                    found.add((descriptor, status.st_ino))
    return found


def _let_go() -> None:
    while _sockets:
        descriptor, inode = _sockets.pop()
        with suppress(OSError), open(os.devnull, "rb") as nothing:
            if os.fstat(descriptor).st_ino == inode:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)


os.register_at_fork(after_in_child=_let_go)


#: All ranks have arrived when gloo connects, so only an unreachable address takes this long.
_CONNECT_TIMEOUT = 8.0


@dataclass
class _Connection:
    """What this rank has set up for one process group."""

    channel: Channel | None = None
    #: MPI needs no rendezvous, so torch gives its groups only a placeholder for a store.
    mpi_store: dist.Store | None = None


_connections: "weakref.WeakKeyDictionary[object, _Connection]" = weakref.WeakKeyDictionary()
Census = dict[tuple[str, str, bool], list[int]]


def _new_channel(
    ranks: Sequence[int], rank: int, timeout: float, generation: Generation
) -> Channel:
    """Make a channel whose rounds go through the store, until gloo has connected."""
    return Channel(ranks, rank, timeout, generation, StoreLink(generation.store, ranks.index(rank)))


def alone(timeout: float | None = None) -> Channel:
    """Return a channel of this rank only. Its rounds send nothing."""
    rank, timeout = log.rank(), timeout or settings.current().timeout or DEFAULT_TIMEOUT
    return _new_channel([rank], rank, timeout, Generation(dist.HashStore(), 0, rank))


def channel_of(
    group: dist.ProcessGroup, timeout: float | None = None, call: str = "", awaited: str = ""
) -> Channel:
    """Return a group's channel. The first call, and the first after a break, is a collective.

    `timeout` shortens the deadline until the end of the next round. The other two arguments
    become the channel's attributes of the same names.
    """
    known: Any = distributed_c10d._world.pg_map
    for destroyed in [each for each in _connections if each not in known]:
        del _connections[destroyed]
    usual = timeout_of(group)
    timeout = min(usual, timeout or usual)
    connection = _connections.setdefault(group, _Connection())
    channel = connection.channel
    if channel and channel.closed:
        channel.close(ChannelClosed(channel.closed))
        lost = channel.closed.lost
        if lost is not None and not channel.generation.has_left(lost):
            raise ChannelClosed(channel.closed)
    if channel is None or channel.closed:
        ranks = dist.get_process_group_ranks(group)
        if len(ranks) > 1 and dist.get_backend() == "mpi":
            connection.mpi_store = connection.mpi_store or _start_store(group, ranks, timeout)
            store = connection.mpi_store
        else:
            # Another tool's stand-in for a group has no store of its own.
            store = known[group if group in known else dist.group.WORLD][1]
        channel = _open(connection, ranks, store, timeout, call, awaited)
    channel.timeout, channel.later_timeout = timeout, usual
    channel.call, channel.awaited = call, awaited
    return channel


def _existing_channel(group: dist.ProcessGroup | None) -> Channel | None:
    connection = None if group is None else _connections.get(group)
    return connection.channel if connection else None


def leave_note(group: dist.ProcessGroup | None, name: str) -> None:
    """Tell the ranks that wait for this one in a call, or for an async save, to stop waiting."""
    if channel := _existing_channel(group):
        channel.generation.leave_note(name)


def has_note(group: dist.ProcessGroup | None, name: str) -> bool:
    channel = _existing_channel(group)
    return channel is not None and channel.generation.has_note(name)


def subgroup_of(root: Channel, group: dist.ProcessGroup) -> Channel | None:
    """Return a smaller group's channel, or None unless it has this rank and lies within `root`."""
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
            channel = _new_channel(ranks, root.rank, root.timeout, generation)
            keep = partial(root.subgroups.__setitem__, ranks, channel)
            _set_up(channel, host_of(generation.store), keep)
    root.subgroups[ranks].timeout = root.timeout
    return root.subgroups[ranks]


def was_given_up_earlier(channel: Channel, waited: float) -> bool:
    """Say whether the peers have hung up in an earlier call, which this rank has missed.

    If so they will open a new channel for this one. If this rank is merely late, they have left.
    """
    reason, limit = channel.closed, channel.timeout / 2
    if reason is None or reason.lost is not None or waited > limit:
        return False
    return reason.call != channel.call or channel.generation.has_successor(min(limit, 10))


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


def _start_store(group: dist.ProcessGroup, ranks: list[int], timeout: float) -> Any:
    """Start a store on the first rank, and connect the others to it. This is a collective."""
    # Distributions that build torch with MPI may leave libuv out.
    connect = partial(dist.TCPStore, timeout=timedelta(seconds=timeout), use_libuv=False)
    own = connect("localhost", 0, is_master=True) if dist.get_rank() == ranks[0] else None
    address: list[Any] = [socket.gethostname(), own and own.port]
    try:
        within(timeout, lambda: dist.broadcast_object_list(address, ranks[0], group))
    except TimeoutError as error:
        raise ChannelClosed(CloseReason(f"waiting for the address of a store: {error}")) from None
    return own or connect(*address)


def _open(
    connection: _Connection,
    ranks: list[int],
    store: dist.Store,
    timeout: float,
    call: str,
    awaited: str,
) -> Channel:
    if len(ranks) == 1:
        connection.channel = connection.channel or alone(timeout)
        return connection.channel
    shared, rank = dist.PrefixStore(f"nemo_ckpt_fix/{_digest(ranks)}", store), log.rank()
    while True:
        try:
            generation = within(timeout, lambda: Generation.join(shared, rank))
        except (RuntimeError, OSError) as error:
            text = f"the rendezvous store does not answer, so its host died or hangs ({error})"
            raise ChannelClosed(CloseReason(text)) from None
        channel = _new_channel(ranks, rank, timeout, generation)
        channel.call, channel.awaited = call, awaited
        try:
            _set_up(channel, host_of(store), partial(setattr, connection, "channel", channel))
        except ChannelClosed as error:
            if not generation.is_stale():
                raise ChannelClosed(channel.closed or error.reason) from None
        else:
            return channel


def _set_up(channel: Channel, store_host: str | None, keep: Callable[[], object]) -> None:
    """Connect the ranks, or hang up. `keep` stores the channel, whose links close with it."""
    named = routed = None
    if not os.environ.get("GLOO_SOCKET_IFNAME"):
        with suppress(TimeoutError):  # A name server may not answer.
            routed = within(BRIEFLY, lambda: route_to(store_host))
            named = within(BRIEFLY, named_address)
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
            routed = routed or (offered and route_to(offered))
            addresses: list[str | None] = []
            if not offered or not nameless:
                addresses.append(None)  # torch goes by GLOO_SOCKET_IFNAME or the host's name.
            if offered:
                addresses.append(None if os.environ.get("GLOO_SOCKET_IFNAME") else routed)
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
            raise ChannelClosed(CloseReason(difference))
        if channel.index == 0:
            log.logger.warning("%s", difference)


def _connect_gloo(channel: Channel, addresses: list[str | None]) -> None:
    timeout = min(channel.timeout / 2, _CONNECT_TIMEOUT + channel.size / 100)

    def vote(problem: str) -> str | None:
        own = f"rank {channel.rank}: {problem}" if problem else None
        reason: str | None = channel.exchange("connect gloo", own)[0]
        return reason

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
            with kept_from_children():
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
    """Leak the connections in a forked child.

    To destroy one, gloo would wait for threads that the child lacks.
    """
    for connection in _connections.values():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))
    _connections.clear()


os.register_at_fork(after_in_child=_disown)
