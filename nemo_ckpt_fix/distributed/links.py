"""Two ways to pass bytes between neighbours in a tree of ranks, neither of which uses the GPU."""

import itertools
import time
from collections import defaultdict
from contextlib import suppress
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

#: gloo connects every pair of a group, which thousands of ranks cannot afford. Each edge of the
#: binomial tree lies in one group of at most 2**_LEVEL_BITS ranks, and only those are connected.
_LEVEL_BITS = 4
_FRAME = 256
_LENGTH = 8
_NEVER_SENT = 1
#: Under the 8 MiB that the store's libuv server accepts in one value.
_STORE_VALUE = 4 << 20


class Link(Protocol):
    def send(self, peer: int, data: bytes, deadline: float) -> None: ...

    def receive(self, peer: int, deadline: float) -> bytes | bytearray: ...

    def close(self) -> None:
        """Make every peer that waits on this rank fail at once."""


def blocks(rank: int, size: int) -> dict[int, range]:
    """The small groups that a rank belongs to, by level."""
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
    """Built on bare gloo backends, which torch's group numbering knows nothing of.

    A group's own CPU backend is never borrowed: a time-out closes all of its connections.
    """

    def __init__(
        self, store: Any, rank: int, size: int, timeout: float, address: str | None
    ) -> None:
        """With no address, torch goes by GLOO_SOCKET_IFNAME or the host's name."""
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
    def _connect(store: Any, rank: int, size: int, timeout: float, address: str | None) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        if address is None:
            return gloo(store, rank, size, timedelta(seconds=timeout))
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=address)]
        options._timeout = timedelta(seconds=timeout)
        return gloo(store, rank, size, options)

    @classmethod
    def probe(cls, address: str | None = None) -> str:
        """Why gloo cannot listen on this machine, or ""."""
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
    """Mailboxes in the rendezvous store: slow, but there before gloo is, and where it cannot be."""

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
        """All that wait here see that the generation is over."""
