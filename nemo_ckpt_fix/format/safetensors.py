"""Reads the headers of safetensors files, and reads and writes the seal in a shard's header.

The format has no checksum, and allows no bytes after the data. So a seal is one more entry of the
header's `__metadata__`. People keep that when they rewrite a file, but no JSON library keeps the
spaces around a colon. A seal therefore counts only while it has them, and is never stale.
"""

import io
import re
from dataclasses import replace
from typing import NamedTuple

from ..errors import Damage, Unknown
from . import seal as seals
from . import text
from .parser import Readable
from .records import crc32
from .seal import Seal, SealedFile

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
#: The format's own limit.
MAX_HEADER_BYTES = 100_000_000
#: A file begins with its header's length, in this many bytes. The data is aligned to as many.
PREFIX_BYTES = 8

_METADATA = b'"__metadata__":{'
_ENTRY = b'"nemo_ckpt_fix" : "%s",'
_SEAL = re.compile(_ENTRY % b'([^"]*)')


class Header(NamedTuple):
    #: All of the file before its data.
    raw: bytes
    #: By key, where in the file each tensor begins, and its length.
    tensors: dict[str, tuple[int, int]]

    @property
    def file_size(self) -> int:
        return max(map(sum, self.tensors.values()), default=len(self.raw))

    @property
    def lengths(self) -> list[int]:
        """List the lengths of the tensors that are not empty, in the order of the file."""
        return [length for _, length in sorted(self.tensors.values()) if length]


def header_size(start: bytes) -> int:
    """Return how many bytes of a file come before its data, given its first few."""
    return PREFIX_BYTES + int.from_bytes(start[:PREFIX_BYTES], "little")


def parse_header(raw: bytes) -> Header:
    """Parse all of a file before its data. Raises Damage or Unknown."""
    fields, tensors = text.json_object(raw[PREFIX_BYTES:]), {}
    try:
        for key in fields.keys() - {"__metadata__"}:
            start, end = map(int, fields[key]["data_offsets"])
            tensors[key] = len(raw) + start, end - start
    except (LookupError, TypeError, ValueError, ArithmeticError):
        raise Unknown("its header is not one that we know") from None
    return Header(raw, tensors)


def read_header(source: Readable) -> Header:
    """Read a file's header. Raises Damage or Unknown."""
    return parse_header(_raw_header(source))


def _raw_header(source: Readable) -> bytes:
    size = header_size(source.read(0, PREFIX_BYTES))
    if size > min(PREFIX_BYTES + MAX_HEADER_BYTES, source.size):
        raise Damage(f"its header is cut short or garbled, in a file of {source.size} bytes")
    return source.read(0, size)


def check(source: Readable) -> Seal | None:
    """Check a file's header and length, and return its seal. Raises Damage or Unknown.

    The seal's first entry is this file, whose first span is the header. Any second entry names the
    next file of the same save.
    """
    raw = _raw_header(source)
    seal = _checked_seal(raw)  # First, since it tells a garbled header from an unknown one.
    if (size := parse_header(raw).file_size) != source.size:
        raise Damage(f"it has {source.size} bytes, and its header says {size}")
    return seal


def _checked_seal(raw: bytes) -> Seal | None:
    if (found := _SEAL.search(raw)) is None:
        return None
    try:
        seal = seals.read(io.BytesIO(bytes.fromhex(found[1].decode())))
    except ValueError as error:
        raise Damage(f"its seal is corrupt ({error})") from None
    if seal is None:
        raise Damage("its seal is corrupt")
    own, *following = seal.data_files.values() or [SealedFile.of("", [], [])]
    spans = list(own.spans())
    if not spans:
        raise Unknown("its seal is whole, but does not describe it")
    stocks = raw[PREFIX_BYTES : found.start()] + raw[found.end() :]
    if (spans[0].length, spans[0].crc) != (len(raw), crc32(stocks.rstrip(b" "))):
        raise Damage("its header has changed since it was sealed (wrong CRC)")
    # From here on the header is a span like any other, with the CRC of its bytes as they lie.
    crcs = [crc32(raw), *(span.crc for span in spans[1:])]
    own = SealedFile.of(own.name, [span.length for span in spans], crcs)
    return replace(seal, data_files=seals.by_name([own, *following]))


def sealed_header(
    header: Header, seal: Seal, name: str, next_name: str, crcs: list[int] | None
) -> bytes:
    """Put a seal into a file's header. Raises Unknown if the header is not of a form that we know.

    `crcs` go with the header's `lengths`. Without them, spaces keep the room for the seal.
    """
    stocks, lengths = header.raw[PREFIX_BYTES:].rstrip(b" "), header.lengths
    before, found, after = stocks.partition(_METADATA)
    has_no_holes = len(header.raw) + sum(lengths) == header.file_size
    if not (found and after.startswith(b'"') and has_no_holes):
        raise Unknown("its header is not one that we know")

    def entry(header_length: int) -> bytes:
        all_crcs = [crc32(stocks), *(crcs or [0] * len(lengths))]
        own = SealedFile.of(name, [header_length, *lengths], all_crcs)
        following = [SealedFile.of(next_name, [], [])] if next_name != name else []
        files = seals.by_name([own, *following])
        return _ENTRY % replace(seal, data_files=files).encode(0).hex().encode()

    room = len(entry(0))
    length = len(stocks) + room
    length += -length % PREFIX_BYTES
    if length > MAX_HEADER_BYTES:
        raise Unknown("its header has no room for a seal")
    added = b" " * room if crcs is None else entry(PREFIX_BYTES + length)
    return length.to_bytes(PREFIX_BYTES, "little") + (before + found + added + after).ljust(length)


def files_in(index: Readable) -> set[str]:
    """Return the names of the files that an index lists. Raises Damage or Unknown."""
    if index.size > MAX_HEADER_BYTES:
        raise Unknown(f"it has more than {MAX_HEADER_BYTES} bytes")
    places = text.json_object(index.read(0, index.size)).get("weight_map")
    if not isinstance(places, dict):
        raise Unknown("it has no weight_map")
    return {str(name) for name in places.values()}
