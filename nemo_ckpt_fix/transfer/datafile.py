"""One data file being written: its segments arrive from several threads and go in in order."""

import io
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from ..format import records
from ..format.seal import SealedFile
from ..progress import Progress
from ..storage import durable
from .segments import Prepared


class Location(NamedTuple):
    """Where an item's record lies."""

    key: int
    file: str
    offset: int
    length: int


class DataFile:
    """Strictly sequential, which is what network and object-store mounts do best."""

    def __init__(self, folder: str, name: str, opener: Callable[[str], Any]) -> None:
        self.name, self.path = name, os.path.join(folder, name)
        self.locations: list[Location] = []
        self._record_crcs: list[int] = []
        self.error: BaseException | None = None
        self.created = False
        self.progress = Progress()
        self._opener = opener
        self._stream: Any = None
        self._turn = threading.Condition()
        self._next = 0
        self.size = self._record_start = self._crc = self._data_size = 0

    def append(self, index: int, pieces: list[Prepared], last: bool) -> None:
        with self._turn:
            self._turn.wait_for(lambda: self._next == index or self.error is not None)
            if self.error is not None:
                return
        if not self.created:
            self._stream, self.created = self._opener(self.path), True
        self._write(self._frame(pieces))
        if last:
            self.progress.note(self.size)
            if self._is_local():
                durable.fsync(self._stream.fileno())
            self._stream.close()  # NFS reports errors here, and an object store uploads here.
        elif self._is_local():
            durable.start_writeback(self._stream.fileno(), self.size)
        self.progress.note()
        with self._turn:
            self._next += 1
            self._turn.notify_all()

    def fail(self, error: BaseException) -> None:
        with self._turn:
            self.error = self.error or durable.name_file(error, self.path)
            self._turn.notify_all()

    def abandon(self) -> None:
        """Close the file, once no thread is in append()."""
        with suppress(Exception):
            self._stream.close()

    def _is_local(self) -> bool:
        return isinstance(self._stream, io.FileIO)

    def sealed(self) -> SealedFile:
        return SealedFile.of(self.name, [each.length for each in self.locations], self._record_crcs)

    def _frame(self, pieces: list[Prepared]) -> list[memoryview | bytes]:
        parts: list[memoryview | bytes] = []
        for piece, data, crc in pieces:
            framing = piece.framing
            if piece.first:
                self._record_start, self._crc, self._data_size = self.size, crc, len(data)
            else:
                self._crc = records.join_crcs(self._crc, crc, len(data))
                self._data_size += len(data)
            head = framing.head if framing and piece.first else b""
            tail = framing.close(self._crc) if framing and piece.last else b""
            parts += (head, data, tail)
            self.size += len(head) + len(data) + len(tail)
            if piece.last:
                length = self.size - self._record_start
                self.locations.append(Location(piece.key, self.name, self._record_start, length))
                if framing:
                    crc = records.record_crc(framing.head, self._data_size, self._crc, tail)
                self._record_crcs.append(crc)
        return parts

    def _write(self, parts: list[memoryview | bytes]) -> None:
        if not self._is_local():
            for part in parts:
                self.progress.note(len(part))
                self._stream.write(bytes(part))  # A copy: an upload may outlast our hold on a slab.
            return
        while parts:
            self.progress.note(sum(map(len, parts[: durable.MAX_BUFFERS])))
            written = os.writev(self._stream.fileno(), parts[: durable.MAX_BUFFERS])
            parts = durable.after(parts, written)
