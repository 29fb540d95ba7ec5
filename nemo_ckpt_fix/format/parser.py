"""Reads and checks torch.save records, whoever wrote them, in bounded memory."""

import io
import math
import struct
import sys
import zipfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from ..errors import Damage, Unknown
from . import pickles
from .records import DTYPES, checksum, framing, record_crc

#: Returns that many bytes from that offset, or fewer at the end. Its OSErrors pass through.
Read = Callable[[int, int], bytes]

WRONG_CRC = "its data is corrupt (wrong CRC)"
NOT_AS_SEALED = "another record was saved there (wrong CRC): the file may be another save's"
_CHUNK = 4 << 20
#: Only a zip's directory is read whole. This is room for half a million tensors.
_MAX_DIRECTORY = 64 << 20
_MAX_PICKLE = 64 << 10
_MAX_AXES = 64
#: How torch.save begins when it is told not to make a zip.
_LEGACY = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20"
_STORAGES = {f"torch.{storage}Storage": dtype for dtype, (storage, _) in DTYPES.items() if storage}


def past_the_end(end: int, size: int) -> str:
    return f"ends at byte {end}, past the end of the file ({size} bytes)"


class Readable(Protocol):
    """A file, or memory."""

    @property
    def size(self) -> int: ...

    def read(self, offset: int, size: int) -> bytes: ...

    def crc(self, offset: int, size: int) -> int: ...


class Memory(NamedTuple):
    view: memoryview | bytes

    @property
    def size(self) -> int:
        return len(self.view)

    def read(self, offset: int, size: int) -> bytes:
        return bytes(self.view[offset : offset + size])

    def crc(self, offset: int, size: int) -> int:
        return checksum(self.view[offset : offset + size])


def check_record(
    source: Readable, offset: int, length: int, sealed: int | None = None,
    layout: "Layout | None" = None, *, data_crc: int | None = None, skip_data: bool = False,
    is_bare: bool = False,
) -> bool:  # fmt: skip
    """Check a record against its sealed CRC, or else its own. False if it has neither.

    A `layout` spares parsing it. With that, `data_crc` stands for data that the caller has read.
    With `is_bare`, the record is a tensor's bytes and nothing else, as in a safetensors file.
    Raises Damage, or Unknown if it is unsealed and no record of torch.save's.
    """
    if layout and data_crc is not None:
        passes = is_consistent = layout.crc in (None, data_crc)
        if sealed is not None:
            end = len(layout.head) + layout.size
            tail = source.read(offset + end, length - end)
            passes = record_crc(layout.head, layout.size, data_crc, tail) == sealed
        if not passes:
            raise Damage(NOT_AS_SEALED if is_consistent else WRONG_CRC)
        return (sealed, layout.crc) != (None, None)
    if sealed is not None:
        if source.crc(offset, length) == sealed:
            return True
        if is_bare:
            raise Damage(WRONG_CRC)
        with suppress(Unknown):  # Its own CRCs tell corruption from a record in the wrong place.
            check_record(source, offset, length)
        raise Damage(NOT_AS_SEALED)
    if layout and layout.crc is None:
        return False
    if layout and source.crc(offset + len(layout.head), layout.size) == layout.crc:
        return True
    with ZipRecord(source.read, offset, length) as record:
        return record.check(skip="data/" if skip_data else "")


class Layout(NamedTuple):
    """Describes a record that holds one contiguous tensor and nothing else."""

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
        if size > _MAX_DIRECTORY:
            raise ValueError(f"a header claims {size} bytes")
        try:
            data = self._read(self._offset + self._at, size) if size else b""
        except OSError as error:
            self.error = error
            raise
        self._at += len(data)
        return data


class ZipRecord:
    """A record, opened as a zip.

    Within its `with` block, errors of zipfile and pickle become Damage.
    """

    def __init__(self, read: Read, offset: int, length: int) -> None:
        self._stream = _Slice(read, offset, length)
        self._zip: zipfile.ZipFile | None = None
        self._named: dict[str, zipfile.ZipInfo] = {}

    @classmethod
    def of(cls, data: bytes | memoryview) -> "ZipRecord":
        return cls(Memory(data).read, 0, len(data))

    def __enter__(self) -> "ZipRecord":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._stream.error:
            raise self._stream.error
        if isinstance(error, NotImplementedError):
            raise Unknown(f"it is a kind of zip that we cannot read ({error})") from None
        if isinstance(error, Exception) and not isinstance(error, Damage | Unknown | MemoryError):
            if "Bad CRC" in str(error):
                raise Damage(WRONG_CRC) from None
            raise Damage(f"no whole record: damaged, or another save's ({error})") from None

    def _entries(self) -> dict[str, zipfile.ZipInfo]:
        """Return the zip's entries by name, without their common folder.

        A legacy record has none.
        """
        if self._named or self._bytes(0, len(_LEGACY)) == _LEGACY:
            return self._named
        if not self._was_a_zip():
            raise Unknown("it is not in torch.save's format, so it cannot be checked")
        self._zip = zipfile.ZipFile(self._stream)
        entries = self._zip.infolist()
        # A zip is read from its end, so it also opens with other bytes before it.
        if min(entry.header_offset for entry in entries):
            raise Damage("the index points at the wrong bytes: it may belong to another save")
        if any(entry.compress_type not in (0, zipfile.ZIP_DEFLATED) for entry in entries):
            raise NotImplementedError("its compression")
        self._named = {entry.filename.partition("/")[2]: entry for entry in entries}
        return self._named

    def _was_a_zip(self) -> bool:
        """Say whether the record begins or ends as a zip, or is as blank as a lost write."""
        length = self._stream.seek(0, io.SEEK_END)
        start, end = self._bytes(0, 22), self._bytes(max(length - 22, 0), 22)
        is_blank = not (start + end).strip(b"\0")
        return is_blank or start.startswith(b"PK") or end.startswith(b"PK\x05\x06")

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
            return self._bytes(self._start(entry), min(entry.file_size, _MAX_PICKLE))
        with self._open(entry) as content:
            return bytes(content.read(_MAX_PICKLE))

    def has_crcs(self) -> bool:
        return any(entry.CRC for entry in self._entries().values())

    def check(self, skip: str = "") -> bool:
        """Check every header and CRC, but for the data of entries under `skip`.

        Returns False if the record has no CRCs.
        """
        if not self.has_crcs():
            return False
        for name, entry in self._entries().items():
            with self._open(entry) as content:
                while not (skip and name.startswith(skip)) and content.read(_CHUNK):
                    pass
        return True

    def _value(self) -> Any:
        """Return the record's value, as stubs. A long pickle is no bare tensor, and is not read."""
        entry = self._entries().get("data.pkl")
        if entry is None or entry.file_size > _MAX_PICKLE:
            return pickles.Stub()
        data = self._small(entry)
        with suppress(Damage, Unknown):  # The entry's CRC decides that, not our unpickler.
            return pickles.load(io.BytesIO(data))
        return pickles.Stub()

    def layout(self) -> Layout | None:
        """Return the layout of a record of one contiguous tensor, or else None.

        All but the data's CRC is checked.
        """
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
            dtype, start = _dtype_of(tensor), self._start(data[0])
            offset, shape, strides = tensor.args[1:4]
            size = math.prod(shape) * DTYPES[dtype][1]
            dense = all(
                length == 1 or stride == math.prod(shape[axis + 1 :])
                for axis, (length, stride) in enumerate(zip(shape, strides, strict=True))
            )
            plain = dense and not offset
            if plain and size == data[0].file_size and start < _MAX_PICKLE and not start % 16:
                crc = data[0].CRC if has_crcs else None
                return Layout(self._bytes(0, start), dtype, tuple(shape), size, crc)
        return None

    def plain(self, dtype: str, shape: tuple[int, ...]) -> Layout | None:
        """Return the layout, if the record holds such a tensor.

        One that is framed as ours are is not parsed.
        """
        length = self._stream.seek(0, io.SEEK_END)
        size = math.prod(shape) * DTYPES[dtype][1] if dtype in DTYPES else 0
        if 0 < size < length and len(shape) <= _MAX_AXES:
            ours = framing(dtype, shape)
            if len(ours.head) + size + len(ours.close(0)) == length:
                tail = self._bytes(len(ours.head) + size, -1)
                crc = int.from_bytes(tail[4:8], "little")
                if tail == ours.close(crc) and self._bytes(0, len(ours.head)) == ours.head:
                    return Layout(ours.head, dtype, shape, size, crc)
        found = self.layout()
        return found if found and (found.dtype, found.size) == (dtype, size) else None

    def integers(self, *keys: str) -> dict[str, int]:
        """Read some keys from a record of a dict of one-number tensors, as far as it has them."""
        self.check()
        tensors, found = self._value(), {}
        for key in keys:
            with suppress(AttributeError, LookupError, TypeError, ValueError):
                (_, storage, name, *_), offset = tensors[key].args[:2]
                width = DTYPES[_STORAGES[storage.name]][1]
                data = self._small(self._entries()[f"data/{name}"])[offset * width :]
                found[key] = int.from_bytes(data[:width], "little", signed=True)
        return found

    def check_holds(self, dtype: str, expected: tuple[int, ...]) -> None:
        """Raise Unknown if it holds another tensor than the index says. Either may be right."""
        with suppress(AttributeError, TypeError, ValueError):
            (_, storage, *_), _, shape = self._value().args[:3]
            if dtype in DTYPES and _STORAGES.get(storage.name, dtype) != dtype:
                raise Unknown(f"it holds a {storage.name} where the index says {dtype}")
            if math.prod(shape) != math.prod(expected):
                raise Unknown(f"it holds shape {tuple(shape)} where the index says {expected}")


def _dtype_of(tensor: Any) -> str:
    """Return the dtype of a plain tensor's stub. Anything else raises KeyError."""
    # One argument more says that it is conjugated or negated.
    if (tensor.name, len(tensor.args)) == ("torch._utils._rebuild_tensor_v2", 6):
        return _STORAGES[tensor.args[0][1].name]
    if (tensor.name, len(tensor.args)) == ("torch._utils._rebuild_tensor_v3", 7):
        return str(tensor.args[6].name).removeprefix("torch.")
    raise KeyError(tensor.name)


class Layouts:
    """Remembers layouts.

    Parsing a record takes far longer than seeing that it begins as another did.
    """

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
        with ZipRecord.of(record) as parsed:
            found = parsed.layout()
        known[:] = [*known[-7:], found] if found else known
        return found
