"""Finds the entries of a checkpoint that a load has left behind, although it has read their like.

A *part* of a state is what lies under one of its top-level keys, such as an optimizer. A load that
reads nothing of a part means to do without it. One that reads only some of it may have been given
too little to fill: a fresh Adam asks for no moments.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .. import log

_MOST_PREFIXES = 100


class Reads(NamedTuple):
    """Which entries of an index some ranks have read."""

    #: Tells one index from another. None if the ranks have not all read from the same.
    source: object
    #: One byte for each entry, in the index's order, as a number.
    flags: int = 0

    def join(self, other: "Reads") -> "Reads":
        return Reads(self.source if self.source == other.source else None, self.flags | other.flags)


def reads_of(index: Any, keys: set[str], source: object) -> Reads:
    """Describe what this rank has read, given torch's Metadata."""
    flags = bytes(map(keys.__contains__, index.state_dict_metadata))
    return Reads((source, len(flags)), int.from_bytes(flags, "big"))


def left_behind(index: Any, reads: Reads) -> dict[str, int]:
    """Count, by prefix, the entries that no rank has read within the parts that some rank has."""
    entries = index.state_dict_metadata
    flags = reads.flags.to_bytes(len(entries), "big") if reads.source else b""
    if all(flags):
        return {}
    read: set[str] = set()
    unread: set[str] = set()
    for (key, entry), is_read in zip(entries.items(), flags, strict=True):
        if is_read or math.prod(getattr(entry, "size", ())):  # An empty tensor takes no read.
            (read if is_read else unread).add(key)
    # Megatron saves each rank's share of an object under a key of its own.
    read, unread = ({key.partition("/shard_")[0] for key in keys} for keys in (read, unread))
    paths = index.planner_data if isinstance(index.planner_data, dict) else {}
    containers = _containers(paths.values())
    # ModelOpt reads only the modules' extra state at first, and the rest by a later load.
    touched = {prefix for key in read if "_extra_state" not in key for prefix in _prefixes(key)}
    found: Counter[str] = Counter()
    for key in unread - read:
        prefix = next((each for each in _prefixes(key) if each not in touched), key)
        if prefix.rpartition(".")[0] not in containers:
            found[re.sub(r"(?<=\.)\d+(?=\.|$)", "*", prefix)] += 1
    return dict(sorted(found.items(), key=lambda each: (-each[1], each[0]))[:_MOST_PREFIXES])


def _containers(paths: Iterable[Any]) -> set[str]:
    """Return the prefixes whose children are parts: the root, and any dict that has the model."""
    found = {""}
    for path in paths:
        if isinstance(path, tuple) and "model" in path[:-1]:
            found.add(".".join(map(str, path[: path.index("model")])))
    return found


def _prefixes(key: str) -> Iterator[str]:
    """Yield a key up to each of its dots, and then all of it."""
    yield from (key[: dot.start()] for dot in re.finditer(r"\.", key))
    yield key


def report(path: object, counts: dict[str, int]) -> None:
    if log.rank() == 0:
        log.logger.warning(
            "%r: NOT RESTORED, since no rank has asked for them: %s. The state that was given to"
            " the load has no place for these entries, as when an optimizer has not yet taken a"
            " step", str(path), log.listed(f"{key} ({count})" for key, count in counts.items()),
        )  # fmt: skip
    log.emit("unread", path, prefixes=counts)
