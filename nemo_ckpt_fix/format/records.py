"""Frames a tensor's data as a torch.save record, and computes its CRC.

A record is a zip archive without compression. Its data's CRC comes after the data, so a tensor
can be streamed into the file piece by piece, and the rest depends on dtype and shape alone.
torch.save builds the same for each tensor while holding the GIL, which stalls training.
"""

import functools
import math
import pickle
import struct
import sys
from collections.abc import Callable
from typing import NamedTuple

# zlib-ng computes the same CRC-32 as zlib, many times as fast.
try:
    from zlib_ng import zlib_ng as zlib
except ImportError:
    import zlib

crc32: Callable[..., int] = zlib.crc32
CRC_LIBRARY = "zlib" if zlib.__name__ == "zlib" else "zlib-ng"

#: Up to this size a CRC takes about as long as passing the GIL between two threads.
_QUICK = 128 << 10
_ZLIB_KEEPS_THE_GIL = 5 << 10


def checksum(data: memoryview | bytes) -> int:
    """Compute a CRC.

    For small data it keeps the GIL, since handing that over would cost training more.
    """
    if len(data) > _QUICK:
        return crc32(data)
    value = 0
    for start in range(0, len(data), _ZLIB_KEEPS_THE_GIL):
        value = crc32(data[start : start + _ZLIB_KEEPS_THE_GIL], value)
    return value


def _times(a: int, b: int) -> int:
    """Return the product of two polynomials modulo CRC-32's, whose bits run from the top."""
    product = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            product ^= b
        b = b >> 1 ^ (0xEDB88320 if b & 1 else 0)
    return product


@functools.cache
def _shift(bit: int) -> int:
    """Return x to the power of 8 * 2**bit, which moves a CRC past 2**bit bytes."""
    return _times(_shift(bit - 1), _shift(bit - 1)) if bit else 1 << 23


def join_crcs(first: int, second: int, second_length: int) -> int:
    """Return the CRC of two pieces end to end, so that threads can each take a piece."""
    for bit in range(second_length.bit_length()):
        if second_length >> bit & 1:
            first = _times(_shift(bit), first)
    return first ^ second


#: For each dtype that can be framed: torch's name for its storage, and its size in bytes. The
#: newer ones have no storage of their own.
DTYPES = {
    "float64": ("Double", 8), "float32": ("Float", 4), "float16": ("Half", 2),
    "bfloat16": ("BFloat16", 2), "int64": ("Long", 8), "int32": ("Int", 4), "int16": ("Short", 2),
    "int8": ("Char", 1), "uint8": ("Byte", 1), "bool": ("Bool", 1),
    "complex64": ("ComplexFloat", 8), "complex128": ("ComplexDouble", 16),
    "float8_e4m3fn": ("", 1), "float8_e5m2": ("", 1),
    "float8_e4m3fnuz": ("", 1), "float8_e5m2fnuz": ("", 1),
}  # fmt: skip
_ALIGNMENT = 64
#: From this size on, a record needs zip's 64-bit fields.
_ZIP64_FROM = 0xFFFF0000
_OVERFLOW = 0xFFFFFFFF
_CRC_FOLLOWS = 0x08
_DATA = b"archive/data/0"


class Framing(NamedTuple):
    head: bytes
    #: The tail, cut at the two places that hold the data's CRC.
    tail: tuple[bytes, bytes, bytes]

    def close(self, crc: int) -> bytes:
        return crc.to_bytes(4, "little").join(self.tail)


@functools.lru_cache(maxsize=4096)
def strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _pickled(dtype: str, shape: tuple[int, ...]) -> bytes:
    def values(*items: object) -> bytes:
        return b"".join(pickle.dumps(item, 2)[2:-1] for item in items)

    def as_tuple(body: bytes) -> bytes:
        return pickle.MARK + body + pickle.TUPLE

    def named(module: str, name: str) -> bytes:
        return pickle.GLOBAL + f"{module}\n{name}\n".encode()

    if typed := DTYPES[dtype][0]:
        kind, version, last = named("torch", f"{typed}Storage"), 2, b""
    else:
        kind, version, last = named("torch.storage", "UntypedStorage"), 3, named("torch", dtype)
    storage = as_tuple(values("storage") + kind + values("0", "cpu", math.prod(shape)))
    hooks = named("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    view = values(0, tuple(shape), strides(shape), False)
    arguments = storage + pickle.BINPERSID + view + hooks + last
    rebuild = named("torch._utils", f"_rebuild_tensor_v{version}")
    return pickle.PROTO + b"\x02" + rebuild + as_tuple(arguments) + pickle.REDUCE + pickle.STOP


def _fields(name: bytes, flags: int, crc: int, size: int, extra: bytes) -> bytes:
    """Return what the local and the central header of an entry have in common."""
    return struct.pack("<5H3I2H", 45, flags, 0, 0, 33, crc, size, size, len(name), len(extra))


def _local(name: bytes, flags: int, crc: int, size: int, extra: bytes = b"") -> bytes:
    return b"PK\x03\x04" + _fields(name, flags, crc, size, extra) + name + extra


def _central(name: bytes, flags: int, crc: int, size: int, at: int, extra: bytes = b"") -> bytes:
    fields = _fields(name, flags, crc, size, extra)
    return b"PK\x01\x02\x2d\x00" + fields + struct.pack("<3H2I", 0, 0, 0, 0, at) + name + extra


@functools.lru_cache(maxsize=4096)
def framing(dtype: str, shape: tuple[int, ...]) -> Framing:
    size = math.prod(shape) * DTYPES[dtype][1]
    head = directory = b""
    small = {
        b"archive/data.pkl": _pickled(dtype, shape),
        b"archive/byteorder": sys.byteorder.encode(),
        b"archive/version": b"3\n",
    }
    for name, content in small.items():
        directory += _central(name, 0, crc32(content), len(content), len(head))
        head += _local(name, 0, crc32(content), len(content)) + content

    wide = size >= _ZIP64_FROM
    sizes = struct.pack("<2Q" if wide else "<2I", size, size)
    extra = struct.pack("<2H", 1, len(sizes)) + sizes if wide else b""
    entry = _central(_DATA, _CRC_FOLLOWS, 0, _OVERFLOW if wide else size, len(head), extra)
    gap = -(len(head) + len(_local(_DATA, 0, 0, 0, extra)) + 4) % _ALIGNMENT
    padding = b"FB" + struct.pack("<H", gap) + b"Z" * gap
    head += _local(_DATA, _CRC_FOLLOWS, 0, _OVERFLOW if wide else 0, extra + padding)

    count, length = len(small) + 1, len(directory) + len(entry)
    start = len(head) + size + 8 + len(sizes)
    end = b""
    if wide:
        end += struct.pack(
            "<4sQ2H2I4Q", b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, length, start
        )
        end += struct.pack("<4sIQI", b"PK\x06\x07", 0, start + length, 1)
    end += struct.pack(
        "<4s4H2IH", b"PK\x05\x06", 0, 0, count, count, length, _OVERFLOW if wide else start, 0
    )
    return Framing(head, (b"PK\x07\x08", sizes + directory + entry[:16], entry[20:] + end))


def record_crc(head: bytes, size: int, data_crc: int, tail: bytes) -> int:
    """Return the CRC of a whole record from that of its data, with no second pass over those."""
    return crc32(tail, _past_the_data(head, size) ^ data_crc)


@functools.lru_cache(maxsize=4096)
def _past_the_data(head: bytes, size: int) -> int:
    return join_crcs(crc32(head), 0, size)
