"""The inside of an uncompressed tar, such as a .nemo file. Read in place, and never written."""

import errno
import functools
import os
import posixpath
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from ..errors import Damage, Unknown
from .paths import Source, Status, StoragePath

_GZIP = b"\x1f\x8b"


@dataclass(frozen=True, order=True)
class ArchivePath(StoragePath):
    archive: StoragePath
    creates_exclusively = False

    @classmethod
    def root_of(cls, archive: StoragePath) -> "ArchivePath":
        """Raises Damage if it is cut short, and Unknown if it is not a plain tar."""
        _members(archive)
        return cls(archive.path, archive)

    def __truediv__(self, name: str) -> StoragePath:
        return replace(self, path=posixpath.join(self.path, name))

    @property
    def parent(self) -> StoragePath:
        if self.path == self.archive.path:
            return self.archive.parent
        return replace(self, path=posixpath.dirname(self.path))

    def _member(self) -> tarfile.TarInfo:
        if (found := _members(self.archive).get(self.path)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.path)
        return found

    def stat(self) -> Status:
        member = self._member()
        changed = int(member.mtime * 1e9)
        return Status(member.size, changed, changed, member.isdir())

    def listdir(self) -> list[str]:
        inside = (posixpath.split(path) for path in _members(self.archive))
        return [name for folder, name in inside if folder == self.path]

    def source(self) -> Source:
        return _Source(self.archive.source(), self._member())

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), self.path)

    create = move = delete = mkdir = rmdir = _refuse


@functools.lru_cache(1)
def _members(archive: StoragePath) -> dict[str, tarfile.TarInfo]:
    """List them by their paths, as if the archive were a folder."""
    if archive.source().read(0, 2) == _GZIP:
        raise Unknown("it is compressed, and so cannot be checked without unpacking it")
    with archive.open() as stream:
        try:
            tar = tarfile.TarFile(fileobj=stream)
        except tarfile.ReadError as error:
            raise Unknown(f"it is not a tar file ({error})") from None
        try:
            listed = tar.getmembers()
        except tarfile.ReadError as error:
            raise Damage(f"it is cut short or corrupt ({error})") from None
    (folder := tarfile.TarInfo()).type = tarfile.DIRTYPE
    found = {archive.path: folder}
    for member in listed:
        path = archive.path
        for name in member.name.split("/"):
            if name not in ("", "."):
                found.setdefault(path, folder)
                path = posixpath.join(path, name)
        found[path] = member
    return found


class _Source(Source):
    def __init__(self, archive: Source, member: tarfile.TarInfo) -> None:
        self._archive, self._start, self.size = archive, member.offset_data, member.size

    def fill(self, offset: int, views: Sequence[memoryview]) -> int:
        count = self._archive.fill(self._start + offset, views)
        return max(min(count, self.size - offset), 0)
