"""The index, .metadata: which records a checkpoint has, and where each lies."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from . import unpickler
from .layout import INDEX, writer_of


class Inconsistent(ValueError):
    """No save writes such an index."""

    def __init__(self, key: str | None, message: str) -> None:
        super().__init__(message)
        self.key = key


class Entry(NamedTuple):
    key: str | None
    #: Where in its tensor this chunk begins. None for an object.
    at: tuple[int, ...] | None
    #: Empty if the index lists the record without giving it a place.
    file: str = ""
    offset: int = 0
    length: int = 0
    shape: tuple[int, ...] | None = None
    dtype: str = ""
    #: Written through a stream extension, so not readable as a zip archive.
    opaque: bool = False


def read(folder: Path) -> Iterator[Entry]:
    """A damaged index can raise anything."""
    index = load(folder)
    check(index, _mapping(index.state_dict_metadata))
    for key, value, chunk, place in _records(index):
        at = chunk and chunk.offsets
        if place is None:
            yield Entry(key, at)
            continue
        yield Entry(
            key, at, str(place.relative_path), int(place.offset), int(place.length),
            chunk and tuple(chunk.sizes), _dtype(value),
            bool(getattr(place, "transform_descriptors", None)),
        )  # fmt: skip


def file_sizes(index: Any) -> dict[str, int]:
    """The least size that each file must have for every record to lie within it."""
    sizes: dict[str, int] = {}
    for key, _, chunk, place in _records(index):
        if place is None:
            raise ValueError(
                f"the index lists {key!r}, but no file holds its part at"
                f" {chunk.offsets if chunk else 'all'}: a writer has failed without saying so"
            )
        if (end := place.offset + place.length) > sizes.get(place.relative_path, -1):
            sizes[place.relative_path] = end
    return sizes


def holds_common_state(entries: Iterable[Entry]) -> bool:
    """Later releases keep among the records what earlier ones put in common.pt."""
    return any((entry.key or "").startswith("common_state/") for entry in entries)


def check(index: Any, keys: Iterable[str]) -> list[str]:
    """What can be known without a checksum. Returns the keys that a lone rank saved only part of.

    torch refuses to save chunks that overlap or stick out. It takes torch's Metadata or our stubs.
    """
    places, described = _mapping(index.storage_data).values(), _mapping(index.state_dict_metadata)
    if len({(place.relative_path, place.offset) for place in places}) < len(places):
        raise Inconsistent(None, "it puts two records in one place")
    partial = [key for key in keys if not _is_tiled(key, described.get(key))]
    if partial and any(map(writer_of, {place.relative_path for place in places})):
        raise Inconsistent(partial[0], "its chunks leave a gap")
    return partial


def _is_tiled(key: str, tensor: Any) -> bool:
    if not hasattr(tensor, "chunks") and not hasattr(tensor, "size"):
        return True
    # Chunks that tile a tensor have its centre of mass, which a chunk that has moved would shift.
    volume, moments = 0, [0] * len(tensor.size)
    for chunk in tensor.chunks:
        volume += (own := math.prod(chunk.sizes))
        spans = zip(chunk.offsets, chunk.sizes, tensor.size, strict=False)
        for axis, (start, length, whole) in enumerate(spans):
            if start + length > whole:
                raise Inconsistent(key, "a chunk lies outside the tensor")
            moments[axis] += own * (2 * start + length - whole)
    if volume >= math.prod(tensor.size) and (any(moments) or volume > math.prod(tensor.size)):
        raise Inconsistent(key, "its chunks overlap")
    return volume == math.prod(tensor.size)


def load(folder: Path) -> Any:
    """The index as stubs."""
    with open(folder / INDEX, "rb") as stream:
        return unpickler.load(stream)


def _dtype(tensor: Any) -> str:
    """torch's name for a tensor's dtype, or "" if the index does not give it as we know it."""
    with suppress(AttributeError, TypeError, LookupError):
        properties = tensor.properties
        dtype = properties.state[0] if properties.state else properties.dtype
        return str(dtype.name).removeprefix("torch.")
    return ""


def _records(index: Any) -> Iterator[tuple[str, Any, Any, Any]]:
    """Each record's key, what the index says of that key, its chunk if any, and its place."""
    stored = _mapping(index.storage_data).items()
    places = {(k.fqn, getattr(k, "offset", None)): v for k, v in stored}
    for key, value in _mapping(index.state_dict_metadata).items():
        for chunk in getattr(value, "chunks", (None,)):
            yield key, value, chunk, places.get((key, chunk and chunk.offsets))


def _mapping(mapping: Any) -> Any:
    return mapping.entries or {} if isinstance(mapping, unpickler.Stub) else mapping
