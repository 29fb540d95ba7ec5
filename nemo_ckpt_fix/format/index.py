"""The index, .metadata: which records a checkpoint has, and where each lies."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from . import unpickler
from .layout import INDEX

#: An index has several of these for each record, and every save reads its index once.
_DATACLASSES = (
    "Metadata", "MetadataIndex", "_StorageInfo", "TensorStorageMetadata", "ChunkStorageMetadata",
    "WriteItem", "TensorWriteData",
)  # fmt: skip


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
    for key, value, chunk, place in _records(folder):
        at = chunk and chunk.offsets
        if place is None:
            yield Entry(key, at)
            continue
        yield Entry(
            key, at, str(place.relative_path), int(place.offset), int(place.length),
            chunk and tuple(chunk.sizes), _dtype(value.properties) if chunk else "",
            bool(getattr(place, "transform_descriptors", None)),
        )  # fmt: skip


def file_sizes(folder: Path) -> dict[str, int]:
    """The least size that each file must have for every record to lie within it."""
    sizes: dict[str, int] = {}
    for key, _, chunk, place in _records(folder):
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


def _records(folder: Path) -> Iterator[tuple[str, Any, Any, Any]]:
    """Each record's key, what the index says of that key, its chunk if any, and its place."""
    with open(folder / INDEX, "rb") as stream:
        index = unpickler.load(stream, _DATACLASSES)
    places = {(k.fqn, getattr(k, "offset", None)): v for k, v in _items(index.storage_data)}
    for key, value in _items(index.state_dict_metadata):
        for chunk in getattr(value, "chunks", (None,)):
            yield key, value, chunk, places.get((key, chunk and chunk.offsets))


def _items(mapping: Any) -> Any:
    return (mapping.entries or {} if isinstance(mapping, unpickler.Stub) else mapping).items()


def _dtype(properties: Any) -> str:
    state = properties.state
    return str((state["dtype"] if isinstance(state, dict) else state[0]).name).rpartition(".")[2]
