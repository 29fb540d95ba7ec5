"""Reads and writes the seal, which a save records about itself after the pickle in its index.

Stock ignores these bytes, they move with the index, and whoever rewrites the index drops them, so
a seal is never stale. docs/formats.md gives the layout.
"""

import io
import itertools
import json
import os
import re
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from ..errors import Damage, Unknown
from .parser import Readable
from .records import crc32

#: Release 0.3.0 kept a time stamp among the ancestors, under this name.
_NOT_A_BRANCH = "unsealed"


class Lineage(NamedTuple):
    """A save's place in the history of its run.

    A branch is a row of saves by one job, each of which descends from the one before. A job starts
    a new branch when it resumes or goes back.
    """

    branch: str
    #: Counted from 1.
    number: int
    #: For each other branch that it knows, the last save that it descends from, or 0 for none.
    ancestors: dict[str, int]
    #: Its ancestors are all from its own run. Release 0.3.0 also listed what else a job had loaded.
    within_run: bool = False
    #: The step with NaN from which the run last went back, or 0.
    nan_at: int = 0

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> "Lineage":
        ancestors = {branch: int(number) for branch, number in fields["ancestors"].items()}
        ancestors.pop(_NOT_A_BRANCH, None)
        within_run, nan_at = bool(fields.get("within_run")), int(fields.get("nan_at", 0))
        return cls(str(fields["branch"]), int(fields["number"]), ancestors, within_run, nan_at)

    @property
    def past(self) -> set[str]:
        """Return the branches that lead to this save, its own included."""
        return {self.branch} | {branch for branch, number in self.ancestors.items() if number}

    def descends_from(self, other: "Lineage") -> bool:
        if other.branch == self.branch:
            return other.number < self.number
        return other.number <= self.ancestors.get(other.branch, 0)

    def is_later_than(self, other: "Lineage") -> bool:
        """Say whether this save descends from the other, or has gone back from it."""
        return self.descends_from(other) or other.branch in self.ancestors


VERSION = 1
MAGIC = b"NCF-SEAL"
MAX_BYTES = 256 << 20
MAX_HEADER_BYTES = 256 << 10
MAX_FILES = 1 << 18

#: The magic, the CRC of the rest of the head and of the body, the version, the body's length.
_HEAD = struct.Struct("<8sIIQ")
_CRC_COVERS_FROM = 12
#: Where in the file the head is, and the magic again.
_TAIL = struct.Struct("<Q8s")
#: The length of a data file's name, its size, its number of spans, and the bytes in each length.
_FILE = struct.Struct("<HQIB")
_LENGTH_CODES = {4: "I", 8: "Q"}

_YEAR_9000 = 221_845_392_000
_PART = re.compile(r"\w[\w.-]{0,254}", re.ASCII)

_MAX_COMMENT = 0xFFFF
_STAMP = b"nemo_ckpt_fix save "
_ID_DIGITS = 32
STAMP_BYTES = len(_STAMP) + _ID_DIGITS


class Checksum(NamedTuple):
    size: int
    crc: int

    @classmethod
    def of(cls, *parts: bytes) -> "Checksum":
        crc = 0
        for part in parts:
            crc = crc32(part, crc)
        return cls(sum(map(len, parts)), crc)


class Span(NamedTuple):
    """A record, or the bytes between two."""

    offset: int
    length: int
    crc: int


class SealedFile(NamedTuple):
    """A data file. Its spans stay packed, since a rank reads few of a large job's files."""

    name: str
    size: int
    width: int
    lengths: bytes
    crcs: bytes

    @classmethod
    def of(cls, name: str, lengths: Sequence[int], crcs: Sequence[int]) -> "SealedFile":
        width = 4 if max(lengths, default=0) < 1 << 32 else 8
        packed = struct.pack(f"<{len(lengths)}{_LENGTH_CODES[width]}", *lengths)
        return cls(name, sum(lengths), width, packed, struct.pack(f"<{len(crcs)}I", *crcs))

    def spans(self) -> Iterator[Span]:
        offset = 0
        lengths = struct.iter_unpack(f"<{_LENGTH_CODES[self.width]}", self.lengths)
        for (length,), (crc,) in zip(lengths, struct.iter_unpack("<I", self.crcs), strict=True):
            yield Span(offset, length, crc)
            offset += length


@dataclass
class Seal:
    id: str
    #: Seconds since the epoch.
    time: float
    ranks: int
    lineage: Lineage
    #: Of the index's pickle, the marker and the common state, by file name.
    small_files: dict[str, Checksum]
    data_files: dict[str, SealedFile]
    #: A parameter that held NaN, "" if none did, or None if that is not known.
    nan: str | None = None
    #: The files that its framework adds and reads, and whether it needs each. None if not known.
    parts: dict[str, bool] | None = None
    _crcs: dict[str, dict[tuple[int, int], int]] = field(
        default_factory=dict, compare=False, repr=False
    )

    def crc_of(self, file: str, offset: int, length: int) -> int | None:
        """Look up a record's CRC. None if the seal does not know the record."""
        if file not in self._crcs:
            spans = self.data_files[file].spans() if file in self.data_files else ()
            self._crcs[file] = {(each.offset, each.length): each.crc for each in spans}
        return self._crcs[file].get((offset, length))

    def encode(self, start: int) -> bytes:
        """Return the bytes that follow a pickle of `start` bytes. Raises Unknown past a limit."""
        fields = {
            "id": self.id,
            "time": self.time,
            "ranks": self.ranks,
            "lineage": self.lineage._asdict(),
            "small_files": self.small_files,
            "nan": self.nan,
            "parts": self.parts,
        }
        header = json.dumps(fields, separators=(",", ":")).encode()
        parts = [len(header).to_bytes(4, "little"), header]
        for file in self.data_files.values():
            name = os.fsencode(file.name)
            entry = _FILE.pack(len(name), file.size, len(file.crcs) // 4, file.width)
            parts += (entry, name, file.lengths, file.crcs)
        body = b"".join(parts)
        _check_limits(len(body), len(header), len(self.data_files))
        return enclose(body, start)


def enclose(body: bytes, start: int, version: int = VERSION) -> bytes:
    """Put the head and the tail around a body. These two are the same in every version."""
    crc = _crc(_HEAD.pack(MAGIC, 0, version, len(body)), body)
    return _HEAD.pack(MAGIC, crc, version, len(body)) + body + _TAIL.pack(start, MAGIC)


def _crc(head: bytes, body: bytes) -> int:
    return crc32(body, crc32(head[_CRC_COVERS_FROM:]))


def _check_limits(size: int, header_size: int = 0, files: int = 0) -> None:
    if size > MAX_BYTES or header_size > MAX_HEADER_BYTES or files > MAX_FILES:
        raise Unknown(
            f"its seal is past a limit: {MAX_BYTES >> 20} MiB, a header of"
            f" {MAX_HEADER_BYTES >> 10} KiB, or {MAX_FILES} files"
        )


def read(index: IO[bytes]) -> Seal | None:
    """Read the seal that an index's last bytes point at, if they do."""
    size = index.seek(0, os.SEEK_END)
    index.seek(max(size - _TAIL.size, 0))
    start, magic = _TAIL.unpack(index.read(_TAIL.size).ljust(_TAIL.size))
    return read_at(index, start) if magic == MAGIC and start < size else None


def read_header(index: Readable) -> tuple[str, int] | None:
    """Return what tells a sealed index from any other, and its number of ranks. Checks nothing.

    The id is not enough: a save's index is switched once more when its files take stock's names.
    """
    size = index.size
    start, magic = _TAIL.unpack(index.read(max(size - _TAIL.size, 0), _TAIL.size).ljust(_TAIL.size))
    if magic != MAGIC or start >= size:
        return None
    length = int.from_bytes(index.read(start + _HEAD.size, 4), "little")
    with suppress(ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
        fields = json.loads(index.read(start + _HEAD.size + 4, min(length, MAX_HEADER_BYTES)))
        return f"{fields['id']} {fields['small_files']}", int(fields["ranks"])
    return None


def read_at(index: IO[bytes], start: int) -> Seal | None:
    """Read the seal that begins at that byte, if one does. Raises Damage or Unknown."""
    room = index.seek(0, os.SEEK_END) - start - _HEAD.size
    index.seek(start)
    head = index.read(_HEAD.size)
    magic, crc, version, length = _HEAD.unpack(head.ljust(_HEAD.size))
    if magic != MAGIC:
        # The CRC does not cover the magic, and so shows that these bytes were a seal.
        if 0 < length <= min(room, MAX_BYTES) and _crc(head, index.read(length)) == crc:
            raise Damage("its seal is corrupt (wrong magic)")
        return None
    if length > room:
        raise Damage("its seal is cut short")
    _check_limits(length)
    body = index.read(length)
    if _crc(head, body) != crc:
        raise Damage("its seal is corrupt (wrong CRC)")
    if version != VERSION:
        raise Unknown(f"its seal has version {version}, which needs a newer nemo_ckpt_fix")
    try:
        return _decode(body)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError,
            struct.error) as error:  # fmt: skip
        raise Unknown(f"its seal is whole, but not understood ({error!r:.200})") from None


def _decode(body: bytes) -> Seal:
    header_size = int.from_bytes(body[:4], "little")
    _check_limits(len(body), header_size)
    fields = json.loads(body[4 : 4 + header_size])
    files = list(itertools.islice(_decode_files(body, 4 + header_size), MAX_FILES + 1))
    _check_limits(len(body), header_size, len(files))
    small, nan, parts = fields["small_files"], fields.get("nan"), fields.get("parts")
    seal = Seal(
        id=str(fields["id"]),
        time=float(fields["time"]),
        ranks=int(fields["ranks"]),
        lineage=Lineage.parse(fields["lineage"]),
        small_files={name: Checksum(int(size), int(crc)) for name, (size, crc) in small.items()},
        data_files=by_name(files),
        nan=None if nan is None else str(nan),
        parts=None if parts is None else {name: bool(needed) for name, needed in parts.items()},
    )
    _check_fields(seal)
    return seal


def _check_fields(seal: Seal) -> None:
    """Raise ValueError for a value that no save would have written."""
    if not 0 <= seal.time < _YEAR_9000:
        raise ValueError(f"its time is {seal.time}")
    if not 0 < seal.ranks < 1 << 32:
        raise ValueError("its number of ranks is absurd")
    if not all(0 <= each.size < 1 << 63 for each in seal.small_files.values()):
        raise ValueError("the size of a small file is absurd")
    if not all(map(_PART.fullmatch, seal.parts or ())):
        raise ValueError("one of its parts is no file's name")


def _decode_files(body: bytes, at: int) -> Iterator[SealedFile]:
    while at < len(body):
        name_size, size, count, width = _FILE.unpack_from(body, at)
        name = at + _FILE.size
        lengths = name + name_size
        crcs = lengths + count * width
        at = crcs + count * 4
        if width not in _LENGTH_CODES or at > len(body):
            raise ValueError("a file's spans do not fit")
        yield SealedFile(
            os.fsdecode(body[name:lengths]), size, width, body[lengths:crcs], body[crcs:at]
        )


def by_name(files: Iterable[SealedFile]) -> dict[str, SealedFile]:
    return {file.name: file for file in files}


def stamped(archive: bytes, save_id: str) -> bytes:
    """Put a save's id into a zip's comment, which torch.load ignores and torch.save drops."""
    has_no_comment = archive[-22:-18] == b"PK\x05\x06" and archive.endswith(b"\0\0")
    if not has_no_comment:
        return archive
    return archive[:-2] + STAMP_BYTES.to_bytes(2, "little") + _STAMP + save_id.encode()


def stamp_in(ending: bytes) -> str | None:
    """Return the save's id that a file's last STAMP_BYTES bytes carry, if any."""
    return ending.removeprefix(_STAMP).decode("latin-1") if ending.startswith(_STAMP) else None


def as_comment(seal: Seal) -> bytes:
    """Return the ending of a zip that has a seal as its comment. Raises Unknown past a limit."""
    # As hex digits, which cannot look like the zip's own last record.
    comment = seal.encode(0).hex().encode()
    if len(comment) > _MAX_COMMENT:
        raise Unknown("its seal is too long for a zip's comment")
    return len(comment).to_bytes(2, "little") + comment


def from_comment(archive: Readable) -> Seal | None:
    """Read the seal in a zip's comment, if it has one. Raises Damage or Unknown."""
    ending = archive.read(max(archive.size - _MAX_COMMENT - 2, 0), _MAX_COMMENT + 2)
    start = ending.rfind(MAGIC.hex().encode(), 0, -2 * len(MAGIC))
    # Anything before the zip's own last record is data, which may look like anything.
    if start < 22 or ending[start - 22 : start - 18] != b"PK\x05\x06":
        return None
    try:
        if int.from_bytes(ending[start - 2 : start], "little") != len(ending) - start:
            raise ValueError("wrong length")
        return read_at(io.BytesIO(bytes.fromhex(ending[start:].decode())), 0)
    except ValueError as error:
        raise Damage(f"its seal is corrupt ({error})") from None
