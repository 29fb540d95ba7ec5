"""Reads the inside of an uncompressed tar, such as a .nemo file, in place."""

import errno
import functools
import io
import os
import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

from ..errors import Damage, Unknown
from .paths import Source, Status, StoragePath, Stream

_GZIP = b"\x1f\x8b"
_MAX_MEMBERS, _MAX_NAME, _MAX_DEPTH = 200_000, 4096, 64
_MAX_HEADER_BYTES, _MAX_BYTES_OF_HEADERS = 1 << 20, 384 << 20


@dataclass(frozen=True, order=True)
class ArchivePath(StoragePath):
    archive: StoragePath
    creates_exclusively = False

    @classmethod
    def root_of(cls, archive: StoragePath) -> "ArchivePath":
        """Open an archive.

        Raises Damage if it is cut short, and Unknown if it is not a plain tar.
        """
        _contents(archive)
        return cls(archive.path, archive)

    def __truediv__(self, name: str) -> StoragePath:
        return replace(self, path=posixpath.join(self.path, name))

    @property
    def parent(self) -> StoragePath:
        if self.path == self.archive.path:
            return self.archive.parent
        return replace(self, path=posixpath.dirname(self.path))

    def _member(self) -> tarfile.TarInfo:
        if (found := _contents(self.archive).members.get(self.path)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.path)
        return found

    def stat(self) -> Status:
        member = self._member()
        changed = int(member.mtime * 1e9)
        return Status(member.size, changed, changed, member.isdir())

    def listdir(self) -> list[str]:
        return list(_contents(self.archive).names.get(self.path, ()))

    def open_source(self) -> Source:
        return _Source(self.archive.source(), self._member())

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), self.path)

    create = move = delete = mkdir = rmdir = _refuse


class _Contents(NamedTuple):
    """An archive's members and the names in each of its folders, as if it were a folder itself."""

    members: dict[str, tarfile.TarInfo]
    names: dict[str, list[str]]


class _Headers(io.BufferedReader):
    """Limits what tarfile reads, which is a header at a time, of whatever size that claims."""

    total = 0

    def read(self, size: int | None = -1) -> bytes:
        self.total += size or 0
        if not 0 <= (size or 0) <= _MAX_HEADER_BYTES or self.total > _MAX_BYTES_OF_HEADERS:
            raise Unknown(
                f"it has a header of more than {_MAX_HEADER_BYTES >> 20} MiB, or more than"
                f" {_MAX_BYTES_OF_HEADERS >> 20} MiB of them"
            )
        return super().read(size)


@functools.lru_cache(1)
def _contents(archive: StoragePath) -> _Contents:
    (folder := tarfile.TarInfo()).type = tarfile.DIRTYPE
    members, names = {archive.path: folder}, defaultdict(list)
    for member in _list(archive):
        parts = [name for name in member.name.split("/") if name not in ("", ".")]
        if len(member.name) > _MAX_NAME or len(parts) > _MAX_DEPTH:
            raise Unknown(
                f"a name in it has more than {_MAX_NAME} characters, or {_MAX_DEPTH} folders"
            )
        path = archive.path
        for name in parts:
            parent, path = path, posixpath.join(path, name)
            if path not in members:
                members[path] = folder
                names[parent].append(name)
        if len(members) > _MAX_MEMBERS:
            raise Unknown(f"it has more than {_MAX_MEMBERS:,} files and folders")
        if parts:
            members[path] = member
    return _Contents(members, dict(names))


def _list(archive: StoragePath) -> Iterator[tarfile.TarInfo]:
    if archive.source().read(0, 2) == _GZIP:
        raise Unknown("it is compressed, and so cannot be checked without unpacking it")
    with _Headers(Stream(archive.source())) as stream:
        try:
            tar = tarfile.TarFile(fileobj=stream)
        except (tarfile.ReadError, ValueError, RecursionError) as error:
            raise Unknown(f"it is not a tar file ({error})") from None
        try:
            yield from tar
        except (tarfile.ReadError, ValueError, RecursionError) as error:
            raise Damage(f"it is cut short or corrupt ({error})") from None


class _Source(Source):
    def __init__(self, archive: Source, member: tarfile.TarInfo) -> None:
        self._archive, self._start, self.size = archive, member.offset_data, member.size

    def fill(self, offset: int, views: Sequence[memoryview]) -> int:
        count = self._archive.fill(self._start + offset, views)
        return max(min(count, self.size - offset), 0)
