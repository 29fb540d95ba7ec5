"""Seals what a save has written, whoever wrote it."""

import itertools
import os
import pickle
import time
import uuid
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from ..errors import Unknown
from ..format import index, seal
from ..format.layout import COMMON, INDEX, MARKER
from ..format.seal import Checksum, Lineage, Seal, SealedFile
from ..progress import STORAGE
from . import durable

_CHUNK = 4 << 20

#: Takes a path and a mode, as open() does.
Opener = Callable[[str, str], IO[bytes]]


class Folder(NamedTuple):
    """Where a save has written."""

    path: str
    #: Set for remote storage, where writing a file replaces it at once.
    open_remote: Opener | None = None
    #: It is marked complete already, so that no file there may be seen in part.
    is_live: bool = False

    def open(self, name: str) -> IO[bytes]:
        return (self.open_remote or open)(os.path.join(self.path, name), "rb")

    def read(self, name: str) -> bytes:
        def once() -> bytes:
            with self.open(name) as stream:
                return stream.read()

        return durable.with_retries(once, os.path.join(self.path, name))

    def rewrite(self, name: str, data: bytes, more: bytes = b"") -> None:
        """Write a file anew. Some mounts can neither append to a file nor change a part of it."""
        path = os.path.join(self.path, name)
        STORAGE.note(len(data))
        if self.open_remote:
            with self.open_remote(path, "wb") as stream:
                stream.write(data + more)
        elif self.is_live:
            durable.replace(path, lambda draft: Path(draft).write_bytes(data + more))
        else:
            durable.write(path, lambda stream: stream.writelines((data, more)))


def read_back(folder: Folder, name: str, records: Iterable[tuple[int, int]]) -> SealedFile:
    """Measure a file that another writer has written, given each record's offset and length."""
    cuts = {0}
    for offset, length in records:
        cuts |= {offset, offset + length}

    def once() -> SealedFile:
        with folder.open(name) as stream:
            if (size := stream.seek(0, os.SEEK_END)) < max(cuts):
                raise EOFError(f"{path!r} has {size} bytes, but the index needs {max(cuts)}")
            stream.seek(0)
            lengths = [end - start for start, end in itertools.pairwise(sorted({*cuts, size}))]
            return SealedFile.of(name, lengths, [_crc(stream, each) for each in lengths])

    path = os.path.join(folder.path, name)
    return durable.with_retries(once, path)


def _crc(stream: IO[bytes], length: int) -> int:
    crc = 0
    for at in range(0, length, _CHUNK):
        STORAGE.note(_CHUNK)
        crc = zlib.crc32(stream.read(min(_CHUNK, length - at)), crc)
    return crc


def seal_index(
    folder: Folder, marker: bytes, files: Iterable[SealedFile], ranks: int, lineage: Lineage
) -> None:
    """Put the seal after the index, and the save's id into common.pt, or raise Unknown."""
    pickled = folder.read(INDEX)
    # Only a pickle is known to be read no further than its end.
    if not (pickled.startswith(pickle.PROTO) and pickled.endswith(pickle.STOP)):
        raise Unknown("its index is not one pickle")
    save_id, common = uuid.uuid4().hex, None
    small = {INDEX: Checksum.of(pickled), MARKER: Checksum.of(marker)}
    # Where the index has the common state, a common.pt is what an earlier save has left.
    if index.COMMON_KEY not in pickled:
        with suppress(FileNotFoundError):
            common = seal.stamped(folder.read(COMMON), save_id)
            small[COMMON] = Checksum.of(common)
    whole = Seal(save_id, time.time(), ranks, lineage, small, seal.by_name(files))
    ending = whole.encode(len(pickled))
    if common:
        folder.rewrite(COMMON, common)
    folder.rewrite(INDEX, pickled, ending)
