"""Reads and checks torch.save records, whoever wrote them, in bounded memory."""

import io
import math
import struct
import sys
import zipfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from . import unpickler
from .records import DTYPES, framing

#: Returns that many bytes from that offset, or fewer at the end. Its OSErrors pass through.
Read = Callable[[int, int], bytes]

WRONG_CRC = "its data is corrupt (wrong CRC)"
_CHUNK = 4 << 20
#: Only a zip's directory is read whole. This is room for half a million tensors.
_MOST_DIRECTORY = 64 << 20
_MOST_PICKLE = 64 << 10
_MOST_AXES = 64
#: How torch.save begins when it is told not to make a zip.
_LEGACY = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20"
_STORAGES = {f"torch.{storage}Storage": dtype for dtype, (storage, _) in DTYPES.items()}


class Damage(Exception):
    """These bytes are not a whole record."""


class Layout(NamedTuple):
    """Of a record that holds one contiguous tensor and nothing else."""

    #: All that comes before the data. It is the same in every record of this dtype and shape.
    head: bytes
    dtype: str
    shape: tuple[int, ...]
    size: int
    #: Of the data. None if it was saved without.
    crc: int | None


class _Slice(io.RawIOBase):
    """Part of a file, as if it were all of it."""

    def __init__(self, read: Read, offset: int, length: int) -> None:
        self._read, self._offset, self._length, self._at = read, offset, length, 0
        #: zipfile takes an OSError for a sign of damage, and swallows it.
        self.error: OSError | None = None

    def seekable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = 0) -> int:
        position += (0, self._at, self._length)[whence]
        if position < 0:
            raise OSError("seek before the start of the record")
        self._at = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(self._length - self._at, 0)
        size = left if size < 0 else min(size, left)
        if size > _MOST_DIRECTORY:
            raise ValueError(f"a header claims {size} bytes")
        try:
            data = self._read(self._offset + self._at, size) if size else b""
        except OSError as error:
            self.error = error
            raise
        self._at += len(data)
        return data


class Record:
    """A context in which whatever damage makes zipfile or pickle raise becomes Damage."""

    def __init__(self, read: Read, offset: int, length: int) -> None:
        self._stream = _Slice(read, offset, length)
        self._zip: zipfile.ZipFile | None = None
        self._named: dict[str, zipfile.ZipInfo] = {}

    @classmethod
    def of(cls, data: bytes | memoryview) -> "Record":
        return cls(lambda at, size: bytes(data[at : at + size]), 0, len(data))

    def __enter__(self) -> "Record":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._stream.error:
            raise self._stream.error
        if isinstance(error, Exception) and not isinstance(error, Damage | MemoryError):
            if "Bad CRC" in str(error):
                raise Damage(WRONG_CRC) from None
            raise Damage(f"no whole record: damaged, or another save's ({error})") from None

    def _entries(self) -> dict[str, zipfile.ZipInfo]:
        """By name, without the folder that they are all in. None at all if it is no zip."""
        if self._named or self._bytes(0, len(_LEGACY)) == _LEGACY:
            return self._named
        self._zip = zipfile.ZipFile(self._stream)
        entries = self._zip.infolist()
        # A zip is read from its end, so it also opens with other bytes before it.
        if min(entry.header_offset for entry in entries):
            raise Damage("the index points at the wrong bytes: it may belong to another save")
        if any(entry.compress_type not in (0, zipfile.ZIP_DEFLATED) for entry in entries):
            raise ValueError("unknown compression")
        if any(map(_torch_refuses, entries)) or not self._ends_well(entries):
            raise ValueError("its directory contradicts itself")
        self._named = {entry.filename.partition("/")[2]: entry for entry in entries}
        return self._named

    def _ends_well(self, entries: list[zipfile.ZipInfo]) -> bool:
        """zipfile does without these fields of the last headers, but torch does not."""
        end = self._stream.seek(0, io.SEEK_END) - 22
        signature, *disks, here, total, size, start, comment = struct.unpack(
            "<4s4H2IH", self._bytes(end, 22)
        )
        if signature != b"PK\x05\x06":
            return True  # Other tools may add a comment.
        if end >= 76 and self._bytes(end - 20, 4) == b"PK\x06\x07":
            end -= 76
            wide = struct.unpack("<4sQ2H2I4Q4sIQI", self._bytes(end, 76))
            if (wide[0], wide[1], *wide[-3:]) != (b"PK\x06\x06", 44, 0, end, 1):
                return False
            *disks, here, total, size, start = wide[4:10]
        last = entries[-1]
        name = last.orig_filename.encode("utf-8" if last.flag_bits & 0x800 else "cp437")
        tail = len(name) + len(last.extra) + len(last.comment)
        claimed = sum(struct.unpack("<3H", self._bytes(end - tail - 18, 6)))
        found = any(disks), comment, here, total, start + size, claimed
        return found == (False, 0, len(entries), len(entries), end, tail)

    def _bytes(self, at: int, size: int) -> bytes:
        self._stream.seek(at)
        return self._stream.read(size)

    def _start(self, entry: zipfile.ZipInfo) -> int:
        name, extra = struct.unpack("<2H", self._bytes(entry.header_offset + 26, 4))
        return int(entry.header_offset + 30 + name + extra)

    def _open(self, entry: zipfile.ZipInfo) -> Any:
        assert self._zip is not None
        return self._zip.open(entry)

    def _small(self, entry: zipfile.ZipInfo) -> bytes:
        if not self.has_crcs():
            return self._bytes(self._start(entry), min(entry.file_size, _MOST_PICKLE))
        with self._open(entry) as content:
            return bytes(content.read(_MOST_PICKLE))

    def has_crcs(self) -> bool:
        return any(entry.CRC for entry in self._entries().values())

    def check(self, progress: Callable[[int], None] = lambda _: None, skip: str = "") -> bool:
        """Every header and CRC, but the data of entries under `skip`. False if it has no CRCs."""
        if not self.has_crcs():
            return False
        entries = self._entries()
        if "data.pkl" not in entries or not entries.keys() & {"version", ".data/version"}:
            raise ValueError("an entry is missing")
        for name, entry in entries.items():
            with self._open(entry) as content:
                while not (skip and name.startswith(skip)) and (chunk := content.read(_CHUNK)):
                    progress(len(chunk))
        return True

    def _value(self) -> Any:
        """What it holds, as stubs. A long pickle is no bare tensor, and is not read."""
        entry = self._entries().get("data.pkl")
        if entry is None or entry.file_size > _MOST_PICKLE:
            return unpickler.Stub()
        return unpickler.load(io.BytesIO(self._small(entry)))

    def layout(self) -> Layout | None:
        """None for anything but one contiguous tensor. Checks all but the data's CRC."""
        entries, has_crcs = self._entries(), self.check(skip="data/")
        data = [entry for name, entry in entries.items() if name.startswith("data/")]
        if len(data) != 1 or data[0].compress_type:
            return None
        if self._start(data[0]) + data[0].file_size > self._stream.seek(0, io.SEEK_END):
            raise ValueError("its data reaches past its end")
        described = [entries[name] for name in ("data.pkl", "byteorder") if name in entries]
        if any(entry.header_offset > data[0].header_offset for entry in described):
            return None
        if "byteorder" in entries and self._small(entries["byteorder"]) != sys.byteorder.encode():
            return None
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            tensor = self._value()
            # A seventh argument says that it is conjugated or negated.
            (_, storage, *_), offset, shape, strides, _, _ = tensor.args
            dtype, start = _STORAGES[storage.name], self._start(data[0])
            size = math.prod(shape) * DTYPES[dtype][1]
            dense = all(
                length == 1 or stride == math.prod(shape[axis + 1 :])
                for axis, (length, stride) in enumerate(zip(shape, strides, strict=True))
            )
            plain = tensor.name == "torch._utils._rebuild_tensor_v2" and dense and not offset
            if plain and size == data[0].file_size and start < _MOST_PICKLE and not start % 16:
                crc = data[0].CRC if has_crcs else None
                return Layout(self._bytes(0, start), dtype, tuple(shape), size, crc)
        return None

    def plain(self, dtype: str, shape: tuple[int, ...]) -> Layout | None:
        """layout(), if it holds such a tensor. One that is framed as ours are is not parsed."""
        length = self._stream.seek(0, io.SEEK_END)
        size = math.prod(shape) * DTYPES[dtype][1] if dtype in DTYPES else 0
        if 0 < size < length and len(shape) <= _MOST_AXES:
            ours = framing(dtype, shape)
            if len(ours.head) + size + len(ours.close(0)) == length:
                tail = self._bytes(len(ours.head) + size, -1)
                crc = int.from_bytes(tail[4:8], "little")
                if tail == ours.close(crc) and self._bytes(0, len(ours.head)) == ours.head:
                    return Layout(ours.head, dtype, shape, size, crc)
        found = self.layout()
        return found if found and (found.dtype, found.size) == (dtype, size) else None

    def integers(self, *keys: str) -> dict[str, int]:
        """Read those of the keys that it has, from a record of a dict of one-number tensors."""
        self.check()
        tensors, found = self._value(), {}
        for key in tensors.keys() & keys:
            (_, storage, name, *_), offset = tensors[key].args[:2]
            width = DTYPES[_STORAGES[storage.name]][1]
            data = self._small(self._entries()[f"data/{name}"])[offset * width :]
            found[key] = int.from_bytes(data[:width], "little", signed=True)
        return found

    def mismatch(self, dtype: str, expected: tuple[int, ...]) -> str | None:
        """How the record differs from the tensor that the index promises, if it does."""
        tensor = self._value()
        if not getattr(tensor, "name", "").startswith("torch._utils._rebuild_tensor"):
            return None if isinstance(tensor, unpickler.Stub) else "holds an object, not a tensor"
        (_, storage, *_), _, shape = tensor.args[:3]
        if dtype in DTYPES and _STORAGES.get(storage.name) != dtype:
            return f"holds a {storage.name} where the index says {dtype}"
        if math.prod(shape) != math.prod(expected):
            return f"holds shape {tuple(shape)} where the index says {expected}"
        return None


def _torch_refuses(entry: zipfile.ZipInfo) -> bool:
    folder_or_masked = entry.external_attr & 0x10 or entry.flag_bits & 0x2000
    sizes_differ = not entry.compress_type and entry.compress_size != entry.file_size
    return bool(folder_or_masked or sizes_differ or entry.volume)


class Layouts:
    """Parsing a record takes far longer than seeing that it begins as an earlier one did."""

    def __init__(self) -> None:
        self._by_length: dict[int, list[Layout]] = {}

    def of(self, record: memoryview) -> Layout | None:
        known = self._by_length.setdefault(len(record), [])
        for layout in known:
            if bytes(record[: len(layout.head)]) == layout.head:
                # The CRC follows the data and a signature. A wrong guess only costs a second look.
                at = len(layout.head) + layout.size + 4
                crc = int.from_bytes(record[at : at + 4], "little")
                return layout if layout.crc is None else Layout(*layout[:4], crc)
        with Record.of(record) as parsed:
            found = parsed.layout()
        known[:] = [*known[-7:], found] if found else known
        return found
