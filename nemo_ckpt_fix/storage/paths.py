"""All that we ask of storage. An operation that fails in passing is repeated."""

import errno
import io
import mmap
import os
import posixpath
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, ClassVar, NamedTuple, TypeVar

from .. import log, settings
from ..deadlines import STORAGE
from ..errors import TRANSIENT_ERRNOS
from ..format import layout
from ..format.records import crc32

T = TypeVar("T")
Buffer = memoryview | bytes

_CHUNK = 4 << 20


class Status(NamedTuple):
    size: int
    mtime_ns: int
    ctime_ns: int
    is_dir: bool


class Source(ABC):
    """A file that several threads read at once."""

    size: int
    #: Called with the length of each piece whose CRC has been computed.
    on_progress: Callable[[int], None] | None = None

    @abstractmethod
    def fill(self, offset: int, views: Sequence[memoryview]) -> int:
        """Read into them in turn. Returns how many bytes came: too few only at the file's end."""

    def read(self, offset: int, size: int) -> bytes:
        data = memoryview(bytearray(size))
        return bytes(data[: self.fill(offset, [data])])

    def crc(self, offset: int, size: int) -> int:
        """Compute the CRC of a stretch. Unlike read(), it copies nothing while holding the GIL."""
        buffer = memoryview(mmap.mmap(-1, _CHUNK) if size > _CHUNK else bytearray(size))
        crc = 0
        for at in range(0, size, _CHUNK):
            chunk = buffer[: self.fill(offset + at, [buffer[: size - at]])]
            crc = crc32(chunk, crc)
            if self.on_progress:
                self.on_progress(len(chunk))
        return crc


class Sink(ABC):
    """A file being written, strictly in order, which is what network storage does best."""

    @abstractmethod
    def write(self, parts: Sequence[Buffer]) -> None:
        """Append the parts to the file. The caller may reuse their memory afterwards."""

    def begin_write(self, parts: Sequence[Buffer]) -> Callable[[], object]:
        """Append the parts to the file by the time that the returned function has run.

        The next may be begun meanwhile, which some storage can turn into speed.
        """
        self.write(parts)
        return lambda: None

    @abstractmethod
    def finish(self) -> None:
        """Close the file. Once this returns, its content survives a power cut."""

    @abstractmethod
    def abandon(self) -> None:
        """Close the file if it is still open, and never raise."""


@dataclass(frozen=True, order=True)
class StoragePath(ABC):
    """A file or a folder. Every error is an OSError."""

    path: str
    #: Whether create() can refuse to replace a file.
    creates_exclusively: ClassVar[bool]

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> "StoragePath":
        return type(self)(name if self.path == "." else posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "StoragePath":
        return type(self)(posixpath.dirname(self.path) or ".")

    @abstractmethod
    def stat(self) -> Status: ...

    @abstractmethod
    def listdir(self) -> list[str]: ...

    @abstractmethod
    def open_source(self) -> Source:
        """Open a file for reading. Raises Refused if it is no regular file."""

    @abstractmethod
    def create(self, *, exclusive: bool = False, size: int = 0) -> Sink:
        """Begin a file of about that size."""

    @abstractmethod
    def move(self, target: "StoragePath") -> bool:
        """Put this file in place of another, at once. False if it, or the folder, is not there."""

    @abstractmethod
    def delete(self) -> bool:
        """Delete a file. False if it is not there."""

    @abstractmethod
    def mkdir(self, *, parents: bool = False) -> None:
        """Make a folder, unless it is there."""

    @abstractmethod
    def rmdir(self) -> None:
        """Remove a folder, if it is there and empty."""

    def link(self, target: "StoragePath") -> None:
        """Give this file a second name, which must be free. Not all storage can."""
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP), self.path)

    def sync(self) -> None:  # noqa: B027
        """Make a file's content, or a folder's entries, survive a power cut."""

    def refresh(self) -> None:  # noqa: B027
        """Make this host forget what it has cached of a file, so that a look is at storage."""

    def has_replicas(self) -> bool:
        """Say whether reads go to other copies of this storage first."""
        return False

    def absolute(self) -> "StoragePath":
        return self

    def resolve(self) -> "StoragePath":
        """Return the absolute path, past any link."""
        return self

    def with_timeout(self, call: Callable[[], T]) -> T:
        """Run upstream's own code for a small file here, within our deadline if storage allows."""
        return call()

    def exists(self) -> bool:
        """Say whether the path is there. Unlike os.path.exists, this raises if storage fails."""
        return self.find() is not None

    def is_dir(self) -> bool:
        return (found := self.find()) is not None and found.is_dir

    def find(self) -> Status | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return self.stat()
        return None

    def source(self) -> Source:
        """Open a file for reading, unless it is past the limit for its name."""
        source = self.open_source()
        layout.check_size_limit(self.path, source.size)
        return source

    def open(self) -> IO[bytes]:
        return io.BufferedReader(Stream(self.source()), 1 << 20)

    def read(self) -> bytes:
        source = self.source()
        return source.read(0, source.size)

    def write(self, *parts: Buffer) -> None:
        """Write a whole file, and sync it."""

        def once() -> None:
            sink = self.create(size=sum(map(len, parts)))
            try:
                sink.write(parts)
                sink.finish()
            finally:
                sink.abandon()

        with_retries(once, self)

    def put(self, data: bytes) -> None:
        """Write a small file, which appears whole or not at all."""
        self.write(data)

    def remove_tree(self) -> None:
        """Delete a file or a folder, which others may be deleting too."""
        try:
            self.delete()
        except IsADirectoryError:
            with suppress(FileNotFoundError):
                for name in self.listdir():
                    (self / name).remove_tree()
            self.rmdir()


def locate(path: object, *, through_client: bool = False) -> StoragePath:
    """Find the storage behind a path. multi-storage-client can map any path to a bucket."""
    from .local import LocalPath

    if isinstance(path, StoragePath):
        return path
    if through_client:
        from .bucket import BucketPath

        if found := BucketPath.of(str(path)):
            return found
    return LocalPath(str(Path(str(path).removeprefix("file://") if through_client else str(path))))


class Stream(io.RawIOBase):
    """A source, read as a file is."""

    def __init__(self, source: Source) -> None:
        self._source, self._at = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = 0) -> int:
        self._at = position + (0, self._at, self._source.size)[whence]
        return self._at

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        count = self._source.fill(self._at, [memoryview(buffer).cast("B")])
        self._at += count
        return count

    def readall(self) -> bytes:
        return self.read(max(self._source.size - self._at, 0)) or b""


def name_file(error: BaseException, path: object) -> BaseException:
    """Add the path to an error: write() and fsync() do not say which file failed."""
    if isinstance(error, OSError) and error.errno and not error.filename:
        error.filename = str(path)
    return error


def is_transient(error: BaseException) -> bool:
    """Say whether storage may recover from an error."""
    return isinstance(error, OSError) and error.errno in TRANSIENT_ERRNOS


def with_retries(operation: Callable[[], T], path: object, action: str = "doing it again") -> T:
    """Run an operation on that file or folder, and again after each error that may pass."""
    config, retry = settings.current(), 0
    while True:
        try:
            STORAGE.note()
            return operation()
        except OSError as error:
            if not is_transient(name_file(error, path)) or retry >= config.retries:
                raise
            retry += 1
            log.logger.warning(
                "rank %d: %s; %s, retry %d of %d", log.rank(), error, action, retry, config.retries
            )
            log.emit("retry", error.filename or "", error=str(error), retry=retry)
        time.sleep(config.pause(retry - 1))
