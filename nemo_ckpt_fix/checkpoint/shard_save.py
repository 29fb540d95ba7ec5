"""Seals the files of sharded safetensors while upstream writes them, in place and in its own way.

all ranks   "shards"   the first file of each rank, any NaN, and the save's lineage
each rank              upstream writes its files, each through a SealingStream
"""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import IO, NamedTuple

from .. import log
from ..deadlines import STORAGE
from ..distributed.attempt import Attempt
from ..errors import Damage, Unknown
from ..format import safetensors
from ..format.layout import NOTE, STAGE_PREFIX
from ..format.records import crc32
from ..format.seal import Lineage, Seal
from ..runs.history import HISTORY
from ..storage.paths import StoragePath, locate
from . import nan
from .save import Save

#: Upstream's way to open a file, given its path and a mode.
CreateStream = Callable[[object, str], AbstractContextManager[IO[bytes]]]
#: Returns a header with the seal in it, or only with room for that if it is given no CRCs.
SealHeader = Callable[[safetensors.Header, list[int] | None], bytes]


class _Known(NamedTuple):
    """What some ranks know about a save before they write."""

    first_files: list[str]
    search: nan.Search
    lineage: Lineage | None

    def join(self, other: "_Known") -> "_Known":
        return _Known(
            self.first_files + other.first_files,
            self.search.join(other.search),
            self.lineage or other.lineage,
        )


class Sealer:
    """This rank's files in one save."""

    def __init__(self, save: Save, names: Sequence[str], attempt: Attempt) -> None:
        """Agree on what the seals say, given the files that this rank writes. A collective."""
        self._folder, lineage = save.destination, None
        if attempt.root.index == save.request.leader:
            lineage = save.request.lineage or HISTORY.next_save(save.request.folder)
            with suppress(OSError):
                (self._folder / NOTE).delete()
        known: _Known = attempt.round(
            "shards", _Known(list(names[:1]), save.nan_search, lineage), _Known.join
        )
        assert known.lineage is not None
        self._seal = Seal(
            save.id, time.time(), attempt.root.size, known.lineage, {}, {}, known.search.proved
        )
        ring = known.first_files
        after_own = [ring[(ring.index(name) + 1) % len(ring)] for name in names[:1]]
        #: For each of this rank's files, the next one of the save.
        self._next = dict(itertools.pairwise([*names, *after_own]))
        self._streams: dict[str, SealingStream] = {}

    @contextmanager
    def create_stream(self, create: CreateStream, path: object, mode: str) -> Iterator[object]:
        """Open a file in upstream's way, and seal it if it is one of this save's."""
        name = locate(path).name
        with create(path, mode) as stream:
            if name not in self._next or mode != "wb":
                yield stream
                return
            seal_header = partial(self._sealed_header, name)
            self._streams[name] = SealingStream(stream, seal_header)
            yield self._streams[name]

    def _sealed_header(
        self, name: str, header: safetensors.Header, crcs: list[int] | None
    ) -> bytes:
        if crcs is None and not _can_write_out_of_order(self._folder, f"{self._seal.id}.{name}"):
            raise Unknown("its storage takes a file only from start to end")
        return safetensors.sealed_header(header, self._seal, name, self._next[name], crcs)

    def finish(self) -> int:
        """Return how many bytes were written. Raises if upstream has lost an error on a thread."""
        for name, stream in self._streams.items():
            if stream.is_cut_short:
                raise OSError(f"{str(self._folder / name)!r} was not written to its end")
        if absent := [name for name in self._next if self._streams and name not in self._streams]:
            raise OSError(f"{str(self._folder / absent[0])!r} was not written")
        return sum(stream.size for stream in self._streams.values())


def _can_write_out_of_order(folder: StoragePath, name: str) -> bool:
    """Try it on a file of our own. A mount of a bucket may drop a file for such a write."""
    probe = folder / f"{STAGE_PREFIX}{name}.probe"
    try:
        with open(probe.path, "wb", buffering=0) as file:
            file.write(b"ab")
            file.seek(0)
            file.write(b"c")
    except OSError:
        return False
    finally:
        with suppress(OSError):
            probe.delete()
    return True


class SealingStream:
    """Passes a safetensors file on, and puts the checksums of its tensors into its header.

    torch hands over a whole file at once, which is then written in order. Automodel hands it over
    piece by piece, so the header gets room for the seal, and is written again at the end.
    """

    def __init__(self, stream: IO[bytes], seal_header: SealHeader) -> None:
        self._stream, self._seal_header = stream, seal_header
        #: How many bytes upstream has handed over.
        self.size = 0
        #: The start of the file, which is held back until all of the header has come.
        self._start = bytearray()
        self._header: safetensors.Header | None = None
        self._is_unsealed = self._has_ended = False
        #: The CRCs of the tensors that have begun, and how much of each tensor is still to come.
        self._crcs: list[int] = []
        self._left: list[int] = []
        self._current = 0

    @property
    def is_cut_short(self) -> bool:
        return not (self._has_ended or self._is_unsealed)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def tell(self) -> int:
        return self.size

    def write(self, data: bytes | memoryview) -> int:
        whole = memoryview(data)
        view = whole.cast("B") if whole.nbytes else memoryview(b"")
        STORAGE.note(len(view))
        self.size += len(view)
        if self._header is None and not self._is_unsealed:
            self._write_start(view)
        else:
            self._stream.write(view)
            if self._header and not self.is_sealed and self._add(view):
                self._stream.seek(0)
                self._stream.write(self._seal_header(self._header, self._crcs))
                self._stream.seek(0, 2)
        if self._header and self.size >= self._header.file_size:
            self._stream.flush()  # Upstream syncs without a flush.
            self._has_ended = True
        return whole.nbytes

    @property
    def is_sealed(self) -> bool:
        return self._current == len(self._left)

    def _write_start(self, view: memoryview) -> None:
        """Hold bytes back until the header is complete, and then write it and what follows."""
        while missing := safetensors.header_size(bytes(self._start[:8])) - len(self._start):
            if not view:
                return
            count = missing if len(self._start) >= safetensors.PREFIX_BYTES else 1
            self._start += view[:count]
            view = view[count:]
        start = bytes(self._start)
        try:
            header = safetensors.parse_header(start)
            self._left = header.lengths
            self._crcs = [0] * len(self._left)
            start = self._seal_header(header, self._crcs if self._add(view) else None)
            self._header = header
        except (Damage, Unknown) as why:
            self._is_unsealed = True
            log.warn_once("sharded safetensors are saved, but not sealed: %s", why)
        self._stream.write(start)
        self._stream.write(view)

    def _add(self, view: memoryview) -> bool:
        """Add data to the tensors' CRCs. Returns whether all of the file's data has now come."""
        while view and not self.is_sealed:
            part = view[: self._left[self._current]]
            self._crcs[self._current] = crc32(part, self._crcs[self._current])
            self._left[self._current] -= len(part)
            self._current += not self._left[self._current]
            view = view[len(part) :]
        return self.is_sealed
