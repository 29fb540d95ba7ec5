"""A file that several threads read at once."""

import os
import weakref
from collections.abc import Sequence
from contextlib import suppress

from . import durable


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
                    got := os.preadv(descriptor.number, left[: durable.MOST_BUFFERS], offset + done)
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

    def drop_cache(self, offset: int, length: int) -> None:
        """So that a second look is one at the storage."""
        if descriptor := self._descriptor:
            with suppress(OSError, OverflowError):
                os.posix_fadvise(descriptor.number, offset, length, os.POSIX_FADV_DONTNEED)
