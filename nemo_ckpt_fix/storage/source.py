"""A file that several threads read at once."""

import ctypes
import mmap
import os
import weakref
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress

from . import durable

_CHUNK = 4 << 20
_libc = ctypes.CDLL(None)
_AT_EMPTY_PATH, _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS, _STATX_BYTES = 0x1000, 0x2000, 0x7FF, 256


def refresh(path: durable.StrPath) -> None:
    """Make this host forget what it has cached of a file, so that a second look is at storage."""
    with suppress(OSError, ValueError):
        # NFS remembers that a name was absent until its directory is opened again.
        os.close(os.open(os.path.dirname(path) or ".", os.O_RDONLY))
        with open(path, "rb", buffering=0) as stream:
            # Network and FUSE mounts answer a plain stat with the size that they saw last.
            if hasattr(_libc, "statx"):
                flags = _AT_EMPTY_PATH | _AT_STATX_FORCE_SYNC
                status = ctypes.create_string_buffer(_STATX_BYTES)
                _libc.statx(stream.fileno(), b"", flags, _STATX_BASIC_STATS, status)
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class _Descriptor:
    """Closed once the last thread has let go, which one that is stuck in a read never does."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number).atexit = False


class Source:
    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor: _Descriptor | None = durable.with_retries(lambda: _Descriptor(path), path)
        self.size = os.fstat(self._descriptor.number).st_size

    def fill(self, offset: int, views: Sequence[memoryview]) -> int:
        """Read into them in turn. Returns how many bytes came: too few only at the file's end."""

        def once() -> int:
            descriptor = self._descriptor = self._descriptor or _Descriptor(self.path)
            left, done = list(views), 0
            try:
                while left and (
                    got := os.preadv(descriptor.number, left[: durable.MAX_BUFFERS], offset + done)
                ):
                    done += got
                    left = durable.after(left, got)
            except OSError:
                self._descriptor = None  # A stale handle stays stale.
                raise
            return done

        return durable.with_retries(once, self.path)

    def read(self, offset: int, size: int) -> bytes:
        data = memoryview(bytearray(size))
        return bytes(data[: self.fill(offset, [data])])

    def crc(self, offset: int, size: int, tick: Callable[[int], None] = lambda _: None) -> int:
        """Compute the CRC of a stretch. Unlike read(), it copies nothing while holding the GIL."""
        buffer = memoryview(mmap.mmap(-1, _CHUNK) if size > _CHUNK else bytearray(size))
        crc = 0
        for at in range(0, size, _CHUNK):
            chunk = buffer[: self.fill(offset + at, [buffer[: size - at]])]
            crc = zlib.crc32(chunk, crc)
            tick(len(chunk))
        return crc
