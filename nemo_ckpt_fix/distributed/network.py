"""Which address gloo listens on, and keeping its sockets out of forked children."""

import ipaddress
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

#: Descriptor and inode of each socket that a link has opened.
_sockets: set[tuple[int, int]] = set()


def route_to(host: str | None) -> str | None:
    """This machine's address on the way to that host, unless that is loopback. Sends nothing."""
    with suppress(OSError, ValueError):
        family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            own = str(probe.getsockname()[0])
        return None if ipaddress.ip_address(own).is_loopback else own
    return None


def named_address() -> str | None:
    """The address that torch would choose, unless that serves this machine only."""
    return route_to(socket.gethostname())


def host_of(store: Any) -> str | None:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None)


@contextmanager
def kept_from_children() -> Iterator[None]:
    """For connections made meanwhile. A data loader's copy of one would hide this rank's death."""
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
