"""File operations that survive a power cut, and are repeated if storage fails in passing."""

import ctypes
import errno
import itertools
import os
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, TypeVar

from .. import log, metrics, settings
from ..errors import is_transient_io_error
from ..progress import STORAGE

T = TypeVar("T")
StrPath = str | os.PathLike[str]

#: In one call to readv() or writev().
MAX_BUFFERS = os.sysconf("SC_IOV_MAX")

_libc = ctypes.CDLL(None)
_SYNC_FILE_RANGE_WRITE = 2
#: From a mount without rename, a bind-mounted file, or a folder that takes no new file.
_CANNOT_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EBUSY, errno.EXDEV, errno.EPERM, errno.EACCES)
#: The kernel caches a file in pieces of up to this size.
_LARGEST_FOLIO = 2 << 20


def name_file(error: BaseException, path: StrPath) -> BaseException:
    """write() and fsync() do not say which file failed."""
    if isinstance(error, OSError) and error.errno and not error.filename:
        error.filename = os.fspath(path)
    return error


def should_retry(error: BaseException, retry: int, action: str) -> bool:
    """Whether to try again. If so, says so and waits first."""
    config = settings.current()
    if not is_transient_io_error(error) or retry >= config.retries:
        return False
    log.logger.warning(
        "rank %d: %s; %s, retry %d of %d", log.rank(), error, action, retry + 1, config.retries
    )
    metrics.emit("retry", getattr(error, "filename", None) or "", error=str(error), retry=retry + 1)
    time.sleep(config.pause(retry))
    return True


def with_retries(operation: Callable[[], T], path: StrPath) -> T:
    for retry in itertools.count():
        try:
            STORAGE.note()
            return operation()
        except OSError as error:
            if not should_retry(name_file(error, path), retry, "doing it again"):
                raise
    raise AssertionError("unreachable")


def after(parts: list[Any], done: int) -> list[Any]:
    """What remains of these buffers once a vectored read or write has moved that many bytes."""
    for index, part in enumerate(parts):
        if len(part) > done:
            return [memoryview(part)[done:], *parts[index + 1 :]]
        done -= len(part)
    return []


def start_writeback(descriptor: int, size: int) -> None:
    """Get the disk going, so that fsync finds little left. Errors are for fsync to report."""
    # Not the unfinished end of the file, which the next write would make dirty again.
    if whole := size - size % _LARGEST_FOLIO:
        start, length = ctypes.c_int64(0), ctypes.c_int64(whole)
        _libc.sync_file_range(descriptor, start, length, _SYNC_FILE_RANGE_WRITE)


def fsync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems have nothing to sync, for directories above all.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise


def sync(path: StrPath) -> None:
    """Sync a file or a directory.

    Only a directory is synced again after a failure: a file's dirty pages are gone by then, and
    the second fsync would report success.
    """

    def once() -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            fsync(descriptor)
        except OSError as error:
            name_file(error, path)
            raise
        finally:
            os.close(descriptor)

    if os.path.isdir(path):
        with_retries(once, path)
    else:
        once()


def write(path: StrPath, fill: Callable[[IO[bytes]], object]) -> None:
    def once() -> None:
        with open(path, "wb") as stream:
            fill(stream)
            stream.flush()
            fsync(stream.fileno())

    with_retries(once, path)


def replace(path: StrPath, make: Callable[[str], object]) -> None:
    """The file appears whole or not at all. `make` writes it, at the path that it is given."""
    path = os.path.realpath(path)
    folder, name = os.path.split(path)
    temporary = os.path.join(folder, f".{uuid.uuid4().hex[:8]}.{name}")

    def once() -> None:
        make(temporary)
        with suppress(OSError):
            shutil.copymode(path, temporary)
        sync(temporary)
        os.replace(temporary, path)

    try:
        with_retries(once, path)
    except OSError as error:
        if error.errno not in _CANNOT_RENAME:
            raise
        make(path)
    else:
        sync(folder)
    finally:
        with suppress(OSError):
            os.unlink(temporary)
