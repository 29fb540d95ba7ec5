"""Reaches a bucket through multi-storage-client. Every request has a deadline."""

import errno
import functools
import io
import os
import posixpath
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import multistorageclient as msc

from .. import deadlines
from ..deadlines import STORAGE
from .local import LocalPath
from .paths import Buffer, Sink, Source, Status, StoragePath, with_retries

T = TypeVar("T")

_PART = 16 << 20
_PARTS_IN_FLIGHT = 2
#: A zip's headers take a dozen small reads, which a block at each end of it serves.
_BLOCK = 64 << 10
#: For the requests that follow one that has timed out, so that cleaning up is no second wait.
_TIMEOUT_WHEN_STALLED = 5.0

_is_stalled = False


class BucketPath(StoragePath):
    creates_exclusively = False

    @classmethod
    def of(cls, path: str) -> "BucketPath | None":
        """Return None if the client would use the file system for this path."""
        client, key = msc.resolve_storage_client(path)
        if client.is_default_profile():
            return None
        return cls("msc://" + posixpath.normpath(f"{client.profile}/{key}"))

    @property
    def parent(self) -> StoragePath:
        return self if self.path.count("/") == 2 else super().parent

    def has_replicas(self) -> bool:
        client, _ = msc.resolve_storage_client(self.path)
        return bool(getattr(client, "replicas", None))

    def request(self, call: Callable[[Any, str], T], size: int = 0) -> T:
        """Make one request, given the client and the key, that moves that many bytes."""
        global _is_stalled
        client, key = msc.resolve_storage_client(self.path)
        seconds = deadlines.timeout()
        if _is_stalled:
            seconds = min(seconds, _TIMEOUT_WHEN_STALLED)
        STORAGE.note(size)
        try:
            result = deadlines.within(seconds + size / deadlines.SLOWEST, lambda: call(client, key))
        except TimeoutError as error:
            _is_stalled = True
            raise TimeoutError(f"{self.path!r}: {error}") from None
        except FileNotFoundError:
            _is_stalled = False
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.path) from None
        except (RuntimeError, msc.types.RetryableError) as error:
            # The client's own retries are spent, or it has none for a connection that dropped.
            raise OSError(errno.EIO, str(error), self.path) from error
        finally:
            STORAGE.note()
        _is_stalled = False
        return result

    def _ask(self, call: Callable[[Any, str], T], size: int = 0) -> T:
        return with_retries(lambda: self.request(call, size), self)

    def with_timeout(self, call: Callable[[], T]) -> T:
        return self._ask(lambda *_: call())

    def stat(self) -> Status:
        found = self._ask(lambda client, key: client.info(key))
        if found.type == "directory":
            return Status(0, 0, 0, True)
        changed = int(found.last_modified.timestamp() * 1e9)
        return Status(found.content_length, changed, changed, False)

    def listdir(self) -> list[str]:
        def names(client: Any, key: str) -> list[str]:
            found = client.list(posixpath.join(key, ""), include_directories=True)
            keys = (each.key.rstrip("/") for each in found)
            return [posixpath.basename(each) for each in keys if each != key]

        return self._ask(names)

    def open_source(self) -> Source:
        return _Source(self)

    def create(self, *, exclusive: bool = False, size: int = 0) -> Sink:
        return _Sink(self, size)

    def move(self, target: StoragePath) -> bool:
        _, target_key = msc.resolve_storage_client(target.path)
        try:
            size = self.stat().size
            self._ask(lambda client, key: client.copy(key, target_key), size)
            self._ask(lambda client, _: _remove_from_replicas(client, target_key))
        except FileNotFoundError:
            return False
        self.delete()
        return True

    def delete(self) -> bool:
        try:
            self._ask(lambda client, key: client.delete(key))
        except FileNotFoundError:
            return False
        except ValueError as error:
            raise IsADirectoryError(errno.EISDIR, str(error), self.path) from None
        return True

    def mkdir(self, *, parents: bool = False) -> None:
        """Do nothing, since a bucket's folder is only what the names in it begin with."""

    def rmdir(self) -> None:
        client, key = msc.resolve_storage_client(self.path)
        # A profile of type `file` has real folders, which the client leaves behind.
        if hasattr(client, "get_posix_path") and (folder := client.get_posix_path(key)):
            LocalPath(folder).rmdir()


def _remove_from_replicas(client: Any, key: str) -> None:
    """Drop the copies of a file that has been replaced. Upstream would go on reading them."""
    if getattr(client, "replicas", None):
        for replica in _implementation(client).writable_replicas:
            with suppress(FileNotFoundError):
                replica.delete(key)


def _read(wanted: Any, client: Any, key: str) -> Any:
    """Read a range. Through a replica the client would fetch, and copy on, the whole file."""
    if getattr(client, "replicas", None):
        return _implementation(client)._storage_provider.get_object(key, wanted)
    return client.read(key, wanted)


def _implementation(client: Any) -> Any:
    return getattr(client, "_delegate", client)


class _Source(Source):
    def __init__(self, path: BucketPath) -> None:
        self._path, self.size = path, path.stat().size
        self._block = functools.lru_cache(4)(functools.partial(_read_block, path, self.size))

    def fill(self, offset: int, views: Sequence[memoryview]) -> int:
        data = io.BytesIO(_read_range(self._path, self.size, offset, sum(map(len, views))))
        return sum(data.readinto(view) for view in views)

    def read(self, offset: int, size: int) -> bytes:
        block, start = divmod(offset, _BLOCK)
        if start + size > _BLOCK:
            return _read_range(self._path, self.size, offset, size)
        return self._block(block)[start : start + size]


def _read_block(path: BucketPath, file_size: int, block: int) -> bytes:
    return _read_range(path, file_size, block * _BLOCK, _BLOCK)


def _read_range(path: BucketPath, file_size: int, offset: int, size: int) -> bytes:
    if (size := min(size, file_size - offset)) <= 0:
        return b""
    wanted = msc.types.Range(offset, size)
    return bytes(path._ask(functools.partial(_read, wanted), size))


def _open_stream(size: int, client: Any, key: str) -> Any:
    """Return None if the client takes only whole files, as it does without its Rust part."""
    if hasattr(msc.types, "StreamingWriterOptions"):
        options = msc.types.StreamingWriterOptions(_PART, _PARTS_IN_FLIGHT, 2 * size)
        with suppress(NotImplementedError):
            return client.open(key, "wb", writer_options=options)
    return None


class _Sink(Sink):
    """An upload. Nothing appears in the bucket before finish()."""

    def __init__(self, path: BucketPath, size: int) -> None:
        self._path = path
        self._buffer = io.BytesIO()
        self._stream: Any = None
        if size > _PART:
            self._stream = path.request(functools.partial(_open_stream, size))

    def write(self, parts: Sequence[Buffer]) -> None:
        for part in parts:
            self._buffer.write(part)
            if self._stream is not None and self._buffer.tell() >= _PART:
                self._send()

    def _send(self) -> None:
        # From our own copy: a request that has timed out outlasts our hold on a slab.
        data, self._buffer = self._buffer.getvalue(), io.BytesIO()
        self._path.request(lambda *_: self._stream.write(data), len(data))

    def finish(self) -> None:
        if self._stream is None:
            size = self._buffer.tell()
            self._buffer.seek(0)
            self._path.request(lambda client, key: client.upload_file(key, self._buffer), size)
        else:
            self._send()
            self._path.request(lambda *_: self._stream.close(), _PART * (_PARTS_IN_FLIGHT + 1))
        self._stream, self._buffer = None, io.BytesIO()

    def abandon(self) -> None:
        stream, self._stream, self._buffer = self._stream, None, io.BytesIO()
        if stream is not None:
            deadlines.try_to_start(
                lambda: deadlines.deliver(deadlines.Outcome(), stream.discard), "abort"
            )
