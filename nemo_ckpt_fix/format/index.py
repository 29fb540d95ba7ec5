"""The index, .metadata: which records a checkpoint has, and where each lies."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from . import unpickler
from .layout import INDEX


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
    with open(folder / INDEX, "rb") as stream:
        index = unpickler.load(stream).fields
    places = {
        (key.fields["fqn"], _sizes(key.fields.get("offset"))): place.fields
        for key, place in _items(index["storage_data"])
    }
    for key, value in _items(index["state_dict_metadata"]):
        chunks: list[Any] = [(None, None)]
        dtype = ""
        if "chunks" in value.fields:
            parts = (chunk.fields for chunk in value.fields["chunks"])
            chunks = [(_sizes(each["offsets"]), _sizes(each["sizes"])) for each in parts]
            properties = value.fields["properties"]
            dtype = (properties.fields.get("dtype") or properties.state[0]).name.rpartition(".")[2]
        for at, shape in chunks:
            if (place := places.get((key, at))) is None:
                yield Entry(key, at)
                continue
            yield Entry(
                key, at, str(place["relative_path"]), int(place["offset"]), int(place["length"]),
                shape, dtype, bool(place.get("transform_descriptors")),
            )  # fmt: skip


def file_sizes(folder: Path) -> dict[str, int]:
    """The least size that each file must have for every record to lie within it."""
    sizes: dict[str, int] = {}
    for entry in read(folder):
        if not entry.file:
            raise ValueError(
                f"the index lists {entry.key!r}, but no file holds its part at"
                f" {entry.at or 'all'}: a writer has failed without saying so"
            )
        sizes[entry.file] = max(sizes.get(entry.file, 0), entry.offset + entry.length)
    return sizes


def holds_common_state(entries: Iterable[Entry]) -> bool:
    """Later releases keep among the records what earlier ones put in common.pt."""
    return any((entry.key or "").startswith("common_state/") for entry in entries)


def _items(mapping: Any) -> Any:
    return (mapping.entries or {} if isinstance(mapping, unpickler.Stub) else mapping).items()


def _sizes(value: Any) -> tuple[int, ...] | None:
    return None if value is None else tuple(value.args[0])
