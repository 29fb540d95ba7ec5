"""Reaches a file system, of this host or mounted from others."""

import ctypes
import errno
import mmap
import os
import shutil
import stat
import uuid
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..format.layout import Refused
from .paths import Buffer, Sink, Source, Status, StoragePath, name_file, with_retries

#: In one call to readv() or writev().
_MAX_BUFFERS = os.sysconf("SC_IOV_MAX")
#: From a mount without rename, a bind-mounted file, or a folder that takes no new file.
_CANNOT_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EBUSY, errno.EXDEV, errno.EPERM, errno.EACCES)
#: The kernel caches a file in pieces of up to this size.
_LARGEST_FOLIO = 2 << 20

_libc = ctypes.CDLL(None)
_SYNC_FILE_RANGE_WRITE = 2
_AT_FDCWD, _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS, _STATX_BYTES = -100, 0x2000, 0x7FF, 256


class LocalPath(StoragePath):
    creates_exclusively = True

    def absolute(self) -> StoragePath:
        return LocalPath(os.path.abspath(self.path))

    def resolve(self) -> StoragePath:
        return LocalPath(os.path.realpath(self.path))

    def stat(self) -> Status:
        found = with_retries(lambda: os.stat(self.path), self)
        is_dir = stat.S_ISDIR(found.st_mode)
        return Status(found.st_size, found.st_mtime_ns, found.st_ctime_ns, is_dir)

    def listdir(self) -> list[str]:
        return with_retries(lambda: os.listdir(self.path), self)

    def open_source(self) -> Source:
        return _Source(self.path)

    def create(self, *, exclusive: bool = False, size: int = 0) -> Sink:
        return _Sink(self.path, exclusive)

    def move(self, target: StoragePath) -> bool:
        return self._unless_absent(lambda: os.replace(self.path, target.path))

    def delete(self) -> bool:
        return self._unless_absent(lambda: os.unlink(self.path))

    def link(self, target: StoragePath) -> None:
        with_retries(lambda: os.link(self.path, target.path), self)

    def _unless_absent(self, operation: Callable[[], None]) -> bool:
        try:
            with_retries(operation, self)
        except FileNotFoundError:  # NFS may also have lost the reply to a first try that worked.
            return False
        return True

    def mkdir(self, *, parents: bool = False) -> None:
        with suppress(FileExistsError):
            with_retries(lambda: (os.makedirs if parents else os.mkdir)(self.path), self)

    def rmdir(self) -> None:
        try:
            self._unless_absent(lambda: os.rmdir(self.path))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise

    def sync(self) -> None:
        def once() -> None:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                _fsync(descriptor, self.path)
            finally:
                os.close(descriptor)

        # A file's dirty pages are gone after a failure, and a second fsync would report success.
        if os.path.isdir(self.path):
            with_retries(once, self)
        else:
            once()

    def refresh(self) -> None:
        with suppress(OSError, ValueError):
            # NFS remembers that a name was absent until its directory is opened again.
            os.close(os.open(self.parent.path, os.O_RDONLY))
            descriptor = _Descriptor(self.path)
            os.posix_fadvise(descriptor.number, 0, 0, os.POSIX_FADV_DONTNEED)

    def put(self, data: bytes) -> None:
        self.replace(lambda path: Path(path).write_bytes(data))

    def replace(self, make: Callable[[str], object], suffix: str = "") -> None:
        """Have `make` write this file under another name, so that it appears whole.

        An error of its own is raised, and leaves the old file.
        """
        target = self.resolve()
        draft = target.parent / f".{uuid.uuid4().hex[:8]}.{target.name}{suffix}"

        def write_draft() -> None:
            make(draft.path)
            with suppress(OSError):
                shutil.copymode(target.path, draft.path)
            draft.sync()

        try:
            with_retries(write_draft, target)
        except OSError as error:
            if error.errno not in _CANNOT_RENAME or _can_create(draft):
                raise
            make(target.path)
        else:
            _put_in_place(draft, target)
        finally:
            with suppress(OSError):
                os.unlink(draft.path)


def _can_create(file: StoragePath) -> bool:
    """Say whether a folder takes a new file. One that does not may still let an old one change."""
    try:
        Path(file.path).touch()
    except OSError as error:
        return error.errno not in _CANNOT_RENAME
    return True


def _put_in_place(draft: StoragePath, target: StoragePath) -> None:
    try:
        with_retries(lambda: os.replace(draft.path, target.path), target)
    except OSError as error:
        if error.errno not in _CANNOT_RENAME:
            raise
        shutil.copyfile(draft.path, target.path)
    else:
        target.parent.sync()


class _Descriptor:
    """An open file, which is closed once the last thread lets go.

    One that is stuck in a read never does.
    """

    def __init__(self, path: str) -> None:
        _stat_past_the_cache(path)
        # Opening a FIFO would wait for a writer.
        self.number = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self.number).atexit = False
        status = os.fstat(self.number)
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            raise Refused(errno.EINVAL, "it is no regular file", path)
        os.set_blocking(self.number, True)
        self.size = status.st_size


class _Source(Source):
    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: _Descriptor | None = with_retries(lambda: _Descriptor(path), path)
        self.size = self._descriptor.size

    def fill(self, offset: int, views: Sequence[memoryview]) -> int:
        def once() -> int:
            descriptor = self._descriptor = self._descriptor or _Descriptor(self._path)
            left, done = list(views), 0
            try:
                while left and (
                    got := os.preadv(descriptor.number, left[:_MAX_BUFFERS], offset + done)
                ):
                    done += got
                    left = _after(left, got)
            except OSError:
                self._descriptor = None  # A stale handle stays stale.
                raise
            return done

        return with_retries(once, self._path)


class _Sink(Sink):
    def __init__(self, path: str, exclusive: bool) -> None:
        self._path, self._size = path, 0
        self._stream = open(path, "xb" if exclusive else "wb", buffering=0)  # noqa: SIM115

    def write(self, parts: Sequence[Buffer]) -> None:
        left, descriptor = list(parts), self._stream.fileno()
        while left:
            written = os.writev(descriptor, left[:_MAX_BUFFERS])
            self._size += written
            left = _after(left, written)
        # Get the disk going, so that fsync finds little left. Errors are for fsync to report.
        # Not the unfinished end of the file, which the next write would make dirty again.
        if filled := self._size - self._size % _LARGEST_FOLIO:
            start, length = ctypes.c_int64(0), ctypes.c_int64(filled)
            _libc.sync_file_range(descriptor, start, length, _SYNC_FILE_RANGE_WRITE)

    def begin_write(self, parts: Sequence[Buffer]) -> Callable[[], object]:
        descriptor, offset = self._stream.fileno(), self._size
        if not is_in_memory(descriptor):
            return super().begin_write(parts)
        self._size += sum(map(len, parts))
        os.ftruncate(descriptor, self._size)

        def fill() -> None:
            if copy_into(descriptor, offset, parts):
                return
            left, at = list(parts), offset  # This also finds out what the matter is.
            while left := _after(left, 0):
                written = os.pwritev(descriptor, left[:_MAX_BUFFERS], at)
                left, at = _after(left, written), at + written

        return fill

    def finish(self) -> None:
        _fsync(self._stream.fileno(), self._path)
        self._stream.close()  # NFS reports errors here, and a bucket's mount uploads here.

    def abandon(self) -> None:
        with suppress(OSError):
            self._stream.close()


def _stat_past_the_cache(path: str) -> None:
    """Make a network or FUSE mount look again at which file has that name, and at its size."""
    # GlusterFS's client answers even a forced stat from its own cache, but asks its server for an
    # attribute. If the file has been replaced, the error makes the kernel look the name up again.
    with suppress(OSError):
        os.getxattr(path, "user.nemo_ckpt_fix")
    if hasattr(_libc, "statx"):
        status = ctypes.create_string_buffer(_STATX_BYTES)
        _libc.statx(_AT_FDCWD, os.fsencode(path), _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS, status)


def _fsync(descriptor: int, path: str) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems have nothing to sync, for directories above all.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            name_file(error, path)
            raise


def _after(parts: list[Any], done: int) -> list[Any]:
    """Return what remains of these buffers once that many bytes have been moved."""
    for index, part in enumerate(parts):
        if len(part) > done:
            return [memoryview(part)[done:], *parts[index + 1 :]]
        done -= len(part)
    return []


_TMPFS = 0x01021994
_STATFS_WORDS = 32


def is_in_memory(descriptor: int) -> bool:
    """Say whether a file is on a file system in memory, such as /dev/shm."""
    status = (ctypes.c_long * _STATFS_WORDS)()  # The first is the type of the file system.
    return _libc.fstatfs(descriptor, status) == 0 and bool(status[0] == _TMPFS)


def copy_into(descriptor: int, offset: int, parts: Sequence[Buffer]) -> bool:
    """Copy data to an offset of a file that is long enough already. Returns whether it worked.

    In memory a write is a copy, and the kernel lets only one write to a file run at a time. Copies
    into a mapping of the file can overlap. The kernel makes those too, so that a full file system
    or a file that someone has cut short is an error, and not a SIGBUS.
    """
    start = offset - offset % mmap.PAGESIZE
    try:
        # A mapping needs the right to read.
        with open(f"/proc/self/fd/{descriptor}", "r+b", buffering=0) as file:
            mapping = mmap.mmap(file.fileno(), offset - start + sum(map(len, parts)), offset=start)
    except (OSError, ValueError):
        return False
    with mapping:
        target = _address(memoryview(mapping)) + offset - start
        for first in range(0, len(parts), _MAX_BUFFERS):
            some = [part for part in parts[first : first + _MAX_BUFFERS] if len(part)]
            if not _copy(some, target):
                return False
            target += sum(map(len, some))
    return True


def _copy(parts: Sequence[Buffer], target: int) -> bool:
    size, word = sum(map(len, parts)), ctypes.c_size_t
    sources = [each for part in parts for each in (_address(part), len(part))]
    # Each is an array of struct iovec, and its length.
    local = (word * len(sources))(*sources), word(len(parts))
    remote = (word * 2)(target, size), word(1)
    return bool(_libc.process_vm_writev(os.getpid(), *local, *remote, word(0)) == size)


def _address(part: Buffer) -> int:
    if isinstance(part, bytes):
        return ctypes.cast(ctypes.c_char_p(part), ctypes.c_void_p).value or 0
    return ctypes.addressof(ctypes.c_char.from_buffer(part))
