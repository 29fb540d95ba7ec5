"""CRC-32, by zlib-ng where that is installed: it is the same function, and many times as fast."""

import functools
from collections.abc import Callable

try:
    from zlib_ng import zlib_ng as zlib
except ImportError:
    import zlib

crc32: Callable[..., int] = zlib.crc32
LIBRARY = "zlib" if zlib.__name__ == "zlib" else "zlib-ng"

#: Up to this size a CRC takes about as long as passing the GIL between two threads.
_QUICK = 128 << 10
_ZLIB_KEEPS_THE_GIL = 5 << 10


def checksum(data: memoryview | bytes) -> int:
    """Keeps the GIL for small data: handing it back and forth would cost training more."""
    if len(data) > _QUICK:
        return crc32(data)
    value = 0
    for start in range(0, len(data), _ZLIB_KEEPS_THE_GIL):
        value = crc32(data[start : start + _ZLIB_KEEPS_THE_GIL], value)
    return value


def _times(a: int, b: int) -> int:
    """The product of two polynomials modulo CRC-32's, whose bits run from the top."""
    product = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            product ^= b
        b = b >> 1 ^ (0xEDB88320 if b & 1 else 0)
    return product


@functools.cache
def _shift(bit: int) -> int:
    """x to the power of 8 * 2**bit, which moves a CRC past 2**bit bytes."""
    return _times(_shift(bit - 1), _shift(bit - 1)) if bit else 1 << 23


def join_crcs(first: int, second: int, second_length: int) -> int:
    """The CRC of two pieces end to end, so that threads can each take a piece."""
    for bit in range(second_length.bit_length()):
        if second_length >> bit & 1:
            first = _times(_shift(bit), first)
    return first ^ second
