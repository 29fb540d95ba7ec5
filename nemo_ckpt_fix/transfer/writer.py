"""Writes one rank's share of one save, on threads."""

import functools
import itertools
import threading
from typing import Any

import torch

from ..deadlines import Progress
from ..format import records
from ..format.records import join_crcs
from ..format.seal import SealedFile
from ..storage.commit import DataFiles
from ..storage.paths import Buffer, Sink, StoragePath, is_transient, name_file, with_retries
from . import buffers
from .buffers import POOL, Pipeline, Slab
from .drain import Drain, snapshot_of
from .feeder import Feeder
from .job import ACTIVE, Job, Location, Written
from .segments import Prepared, Segment, batches

#: How long to wait for a thread that is stuck in a system call before leaving it behind.
_JOIN_TIMEOUT = 10.0
_MAX_OPEN_FILES = 64
_MIN_TO_OVERLAP = 4 * buffers.SLAB
#: For the one file of torch's async_save. More would finish no sooner, and would slow training.
_THREADS_FOR_COPIED = 4


class DataFile:
    """One data file being written. Its segments arrive from several threads, and go in in order."""

    def __init__(
        self, path: StoragePath, segments: list[Segment], *, exclusive: bool, overlaps: bool
    ) -> None:
        """Describe a file.

        With `overlaps`, it has so many threads that their writes should not take turns.
        """
        self._overlaps, self._ended = overlaps, itertools.count(1)
        self.path, self.batches, self._exclusive = path, batches(segments), exclusive
        self.locations: list[Location] = []
        self.error: BaseException | None = None
        self.sink: Sink | None = None
        self.size = 0
        self._planned_size = sum(piece.size for segment in segments for piece in segment.pieces)
        self._record_crcs: list[int] = []
        self._turn = threading.Condition()
        self._next = self._record_start = self._crc = self._data_size = 0

    def append(self, index: int, pieces: list[Prepared], progress: Progress) -> None:
        with self._turn:
            self._turn.wait_for(lambda: self._next == index or self.error is not None)
            if self.error is not None:
                return
        if self.sink is None:
            self.sink = self._create()
        parts = self._frame(pieces)
        progress.note(sum(map(len, parts)))
        rest = None
        if self._overlaps:
            rest = self.sink.begin_write(parts)
        else:
            self.sink.write(parts)
        with self._turn:
            self._next += 1
            self._turn.notify_all()
        if rest:
            rest()
        if next(self._ended) == len(self.batches):
            progress.note(self.size)
            self.sink.finish()
        progress.note()

    def _create(self) -> Sink:
        try:
            return self.path.create(exclusive=self._exclusive, size=self._planned_size)
        except FileExistsError as error:
            why = f"{error.strerror} (has another job saved there meanwhile?)"
            raise FileExistsError(error.errno, why, error.filename) from None

    def fail(self, error: BaseException) -> None:
        with self._turn:
            self.error = self.error or name_file(error, self.path)
            self._turn.notify_all()

    def sealed(self) -> SealedFile:
        lengths = [each.length for each in self.locations]
        return SealedFile.of(self.path.name, lengths, self._record_crcs)

    def _frame(self, pieces: list[Prepared]) -> list[Buffer]:
        parts: list[Buffer] = []
        name = self.path.name
        for piece, data, crc in pieces:
            framing = piece.framing
            if piece.first:
                self._record_start, self._crc, self._data_size = self.size, crc, len(data)
            else:
                self._crc = join_crcs(self._crc, crc, len(data))
                self._data_size += len(data)
            head = framing.head if framing and piece.first else b""
            tail = framing.close(self._crc) if framing and piece.last else b""
            parts += (head, data, tail)
            self.size += len(head) + len(data) + len(tail)
            if piece.last:
                length = self.size - self._record_start
                self.locations.append(Location(piece.key, name, self._record_start, length))
                if framing:
                    crc = records.record_crc(framing.head, self._data_size, self._crc, tail)
                self._record_crcs.append(crc)
        return parts


class WriteJob(Job):
    """Our own writer's job.

    Unless snapshot() is called, it reads the caller's tensors when it runs.
    """

    def __init__(
        self, folder: StoragePath, files: dict[str, list[Segment]], *, exclusive: bool,
        feeder: Feeder | None = None, data_files: DataFiles | None = None,
    ) -> None:  # fmt: skip
        """Describe a job. With `exclusive`, a file that some other save has put there is an error.

        `data_files` is the way to delete a file that has to be written again.
        """
        self._data_files = data_files
        self._files, self._exclusive, self._feeder = files, exclusive, feeder
        super().__init__(folder, sum(segment.size for segment in self._segments()))
        self._snapshot: list[Slab] | None = None
        self._drain: Drain | None = None
        self._open: list[DataFile] = []

    def __getstate__(self) -> dict[str, Any]:
        self._wait_for_drain()
        return super().__getstate__() | {"_snapshot": self._snapshot and [], "_drain": None}

    def snapshot(self) -> None:
        """Copy every value to memory that only this job can see."""
        self._snapshot, self._drain = snapshot_of(self._segments())
        ACTIVE.add(self)

    def start(self) -> None:
        """Start writing. With a feeder, this thread is needed until the writing has ended."""
        feeder = self._feeder
        super().start()
        if feeder:
            feeder.serve(self._is_still_running)

    def _is_still_running(self) -> bool:
        self.wait(0)
        return self.running

    def finish(self, timeout: float | None = None) -> None:
        super().finish(timeout)
        if self._drain and not self._is_started:
            self._drain.wait()

    @property
    def written(self) -> int:
        return sum(file.size for file in self._open) if self.running else self.size

    def _join(self, leader: threading.Thread) -> None:
        leader.join(_JOIN_TIMEOUT)

    def _segments(self) -> list[Segment]:
        return [segment for segments in self._files.values() for segment in segments]

    def _wait_for_drain(self) -> None:
        if self._drain:
            self._drain.finish()

    def _stop(self, error: BaseException) -> None:
        super()._stop(error)
        if feeder := self._feeder:
            feeder.close()
        for file in self._open:
            file.fail(error)

    def _release(self) -> None:
        slabs, self._snapshot, self._files, self._open = self._snapshot, None, {}, []
        self._feeder = None
        # After a failure a copy from the GPU, or a forked writer, may still be using them.
        if slabs and isinstance(self._outcome(), Written):
            POOL.give(slabs)

    def _write(self) -> Written:
        self._wait_for_drain()
        written: dict[StoragePath, DataFile] = {}
        rewrites = 0

        def write_the_rest() -> None:
            nonlocal rewrites
            for file in self._open:
                if file.error:
                    self._delete(file)  # What a failed write has left cannot be trusted.
                    rewrites += 1
            self._write_files([name for name in self._files if (self.folder / name) not in written])
            written.update({file.path: file for file in self._open if not file.error})
            for file in self._open:
                if file.error and not self._stopped:
                    raise file.error

        with_retries(write_the_rest, self.folder, "writing the file again")
        files = list(written.values())
        if files and not self._stopped:
            self.folder.sync()  # Its disk may be this host's own, which no other rank can sync.
        locations = [location for file in files for location in file.locations]
        return Written([file.sealed() for file in files], locations, rewrites)

    def _write_files(self, names: list[str]) -> None:
        threads = self._thread_count(len(names))
        overlaps = threads > 2 * len(self._files) and self.size >= _MIN_TO_OVERLAP
        self._open = [
            DataFile(self.folder / n, self._files[n], exclusive=self._exclusive, overlaps=overlaps)
            for n in names
        ]
        # Each file's batches in order, so that a thread only ever waits for a running one.
        columns = [[(file, index) for index in range(len(file.batches))] for file in self._open]
        tasks = []
        for first in range(0, len(columns), _MAX_OPEN_FILES):
            rows = itertools.zip_longest(*columns[first : first + _MAX_OPEN_FILES])
            tasks += [task for row in rows for task in row if task]
        with self._pipeline(min(threads, len(tasks))) as pipeline:
            for file, index in tasks:
                pipeline.submit(functools.partial(self._write_batch, pipeline, file, index))
            pipeline.results()
            for file in self._open:
                if file.sink:
                    file.sink.abandon()
            if not any(file.error for file in self._open):
                pipeline.finish()

    def _thread_count(self, files: int) -> int:
        """Return how many threads may write that many files."""
        if self._snapshot is not None:
            # In the background, more threads than files would only take cores from training.
            return min(buffers.thread_count(), files)
        # torch's async_save has taken its snapshot before this job was made.
        if any(segment.memory for segment in self._segments()):
            return min(buffers.ring_size(), max(files, _THREADS_FOR_COPIED))
        return buffers.ring_size()

    def _pipeline(self, threads: int) -> Pipeline:
        stalled = f"nothing written to {str(self.folder)!r}"
        to_copy = [segment for segment in self._segments() if segment.needs_slab]
        on_gpus = [segment for segment in to_copy if segment.gpu]
        for segment in on_gpus:
            segment.flatten()  # Here, where no thread has to wait for the GIL.
        slabs, device = min(threads, len(to_copy)), on_gpus[0].gpu if on_gpus else None
        return Pipeline("write", threads, self.progress, stalled, slabs, device)

    def _write_batch(self, pipeline: Pipeline, file: DataFile, index: int) -> None:
        if self._stopped or file.error:
            return
        batch = file.batches[index]
        slab = pipeline.acquire() if any(each.needs_slab for each in batch) else None
        try:
            if self._gpu is not None and any(each.needs_gpu for each in batch):
                torch.cuda.set_device(self._gpu)
            file.append(index, [p for each in batch for p in each.prepare(slab)], self.progress)
        except BaseException as error:
            self.progress.note()
            file.fail(error)
            if not is_transient(error):
                self._stop(error)
        finally:
            if slab:
                pipeline.release(slab)

    def _delete(self, file: DataFile) -> None:
        if not file.sink or self._stopped:
            return
        if self._data_files:
            self._data_files.delete_one(file.path.name)
        else:
            file.path.delete()
