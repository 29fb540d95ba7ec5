"""Reads the index, .metadata, which says which records a checkpoint has, and where each lies.

The functions that take an index take torch's Metadata, or the stubs that stand for it.
"""

import math
import os
import pickle
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

from ..errors import Damage, Unknown
from . import layout, pickles

#: Later releases keep under this key, among the records, what earlier ones put in common.pt.
COMMON_KEY = b"common_state/shard_0_1"
_CHUNK = 4 << 20
#: The opcodes of a short string, and in how many bytes each gives its length.
_LENGTH_BYTES = {pickle.SHORT_BINUNICODE: 1, pickle.BINUNICODE: 4}
_MAX_NAME = 255
_OTHER_FORM = "its index does not hold their names in a form that we know"


class Entry(NamedTuple):
    """A record, as the index or the seal lists it."""

    #: Empty if the index lists the record without giving it a place.
    file: str
    offset: int = 0
    length: int = 0
    key: str | None = None
    #: Of all its bytes, if it is sealed.
    crc: int | None = None
    #: None for an object.
    shape: tuple[int, ...] | None = None
    dtype: str = ""
    #: Written through a stream extension or as safetensors, so not readable as a zip archive.
    opaque: bool = False


def entries(index: Any) -> list[Entry]:
    """List an index's records. Raises Unknown if it is not laid out as we know it."""
    try:
        return list(_entries(index))
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise Unknown(f"its layout is not one that we know ({error!r:.200})") from None


def _entries(index: Any) -> Iterator[Entry]:
    stored = _mapping(index.storage_data).items()
    places = {(name.fqn, getattr(name, "offset", None)): place for name, place in stored}
    for key, value in _mapping(index.state_dict_metadata).items():
        for chunk in getattr(value, "chunks", (None,)):
            place = places.get((key, chunk and tuple(chunk.offsets)))
            if place is None:
                yield Entry("", key=str(key))
                continue
            file = str(place.relative_path)
            transformed = bool(getattr(place, "transform_descriptors", None))
            yield Entry(
                file, int(place.offset), int(place.length), str(key),
                shape=chunk and tuple(map(int, chunk.sizes)), dtype=_dtype(value),
                opaque=transformed or file.endswith(".safetensors"),
            )  # fmt: skip


def _dtype(tensor: Any) -> str:
    """Return torch's name for a stub's dtype, or "" if the index does not give it as we know it."""
    with suppress(AttributeError, TypeError, LookupError):
        properties = tensor.properties
        dtype = properties.state[0] if properties.state else properties.dtype
        return str(dtype.name).removeprefix("torch.")
    return ""


def _mapping(mapping: Any) -> Any:
    return mapping.entries or {} if isinstance(mapping, pickles.Stub) else mapping


def is_one_pickle(data: bytes) -> bool:
    """Say whether an index is a pickle from end to end. Only that is known to ignore a seal."""
    return data.startswith(pickle.PROTO) and data.endswith(pickle.STOP)


def holds_common_state(stream: IO[bytes]) -> bool:
    """Say whether an index is known to have COMMON_KEY. Nothing is unpickled."""
    with suppress(Damage, Unknown):
        for at in range(0, pickles.find_end(stream), _CHUNK):
            stream.seek(at)
            if COMMON_KEY in stream.read(_CHUNK + len(COMMON_KEY)):
                return True
    return False


def without_tag(pickled: bytes, tag: str) -> bytes:
    """Take a save's tag out of the file names in an index. Raises Unknown if that cannot be done.

    Unpickling a large index takes seconds. So each name is changed where it lies, and opcodes
    that do nothing fill the gap, which keeps the lengths of the pickle's frames right.
    """
    padding = (pickle.NONE + pickle.POP) * (len(tag) // 2)
    changed = bytearray(pickled)
    for match in re.finditer(rb"_%s\d+\.distcp" % tag.encode(), pickled):
        start, opcode, name = _string_ending_at(pickled, match.end())
        new = os.fsencode(layout.stock_name(os.fsdecode(name)))
        length = len(new).to_bytes(_LENGTH_BYTES[opcode], "little")
        changed[start : match.end()] = padding + opcode + length + new
    if changed == pickled or len(changed) != len(pickled) or tag.encode() in changed:
        raise Unknown(_OTHER_FORM)
    return bytes(changed)


def _string_ending_at(pickled: bytes, end: int) -> tuple[int, bytes, bytes]:
    """Return the start, the opcode and the content of a file's name in a pickle."""
    for size in range(1, min(_MAX_NAME, end) + 1):
        for opcode, width in _LENGTH_BYTES.items():
            head = opcode + size.to_bytes(width, "little")
            if pickled.endswith(head, 0, end - size):
                return end - size - len(head), opcode, pickled[end - size : end]
    raise Unknown(_OTHER_FORM)


def badly_tiled(index: Any, keys: Iterable[str | None]) -> str | None:
    """Return the first of these keys whose chunks overlap, stick out or leave a gap.

    That is a sign of damage, but no proof: a lone rank may save a part of a tensor, and other
    tools switch torch's check of it off.
    """
    with suppress(AttributeError, TypeError):
        for key in keys:
            tensor = index.state_dict_metadata.get(key)
            if hasattr(tensor, "chunks") and not _is_tiled(tensor):
                return key
    return None


def _is_tiled(tensor: Any) -> bool:
    # Chunks that tile a tensor have its centre of mass, which a chunk that has moved would shift.
    volume, moments = 0, [0] * len(tensor.size)
    for chunk in tensor.chunks:
        volume += (own := math.prod(chunk.sizes))
        spans = zip(chunk.offsets, chunk.sizes, tensor.size, strict=False)
        for axis, (start, length, extent) in enumerate(spans):
            moments[axis] += own * (2 * start + length - extent)
    return volume == math.prod(tensor.size) and not any(moments)
