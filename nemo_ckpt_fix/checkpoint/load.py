"""Reads that see one checkpoint, even while a save replaces it.

The marker leaves before any file changes, and never comes back as it was. So whatever is read
between two looks that find the same marker belongs to one checkpoint.
"""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from .. import log, settings
from ..distributed.failures import interruption
from ..errors import CheckpointError, Retryable
from ..format.layout import MARKER
from ..stock_errors import combine
from ..storage import commit
from .calls import is_remote, shown

T = TypeVar("T")
Fingerprint = tuple[int, ...] | None

_MOST_LOOKS = 100


class Replaced(Retryable):
    def __str__(self) -> str:
        return "the checkpoint was replaced while it was being read, so what was read may be a mix"


def fingerprint(path: Any) -> Fingerprint:
    """Tells one checkpoint at this path from the next, once any commit has ended. None if none."""
    if not path or is_remote(path):
        return None
    with suppress(OSError):  # It cannot be read, and upstream will say so in its own way.
        for _ in range(_MOST_LOOKS):
            # Opened, because NFS answers a bare stat from its cache.
            with suppress(FileNotFoundError), open(Path(path, MARKER), "rb") as marker:
                found = os.fstat(marker.fileno())
                # Not the inode's number, which some mounts make up anew.
                return found.st_size, found.st_mtime_ns, found.st_ctime_ns
            if not commit.settle(Path(path), defer=log.rank() != 0):
                break
    return None


@contextmanager
def unchanged(path: Any) -> Iterator[Fingerprint]:
    """Raises Replaced, also in place of the error that a half-replaced checkpoint has caused."""
    before = fingerprint(path)
    try:
        yield before
    except BaseException as error:  # torch's CheckpointException is no Exception.
        if interruption(error, log.rank()) or fingerprint(path) == before:
            raise
        raise Replaced from None
    if fingerprint(path) != before:
        raise Replaced


def read_alone(path: Any, read: Callable[[Fingerprint], T], error: Sequence[type]) -> T:
    """For a read that needs no other rank."""
    for retry in itertools.count():
        try:
            with unchanged(path) as found:
                return read(found)
        except Replaced as replaced:
            if retry >= settings.current().retries:
                raise combine(f"reading {shown(path)} failed: {replaced}", (), error) from None
        except CheckpointError as own:
            raise combine(str(own), own.ranks, [own, *error]) from own.__cause__
    raise AssertionError("unreachable")
