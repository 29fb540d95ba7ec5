"""Writes one rank's share of one save, on threads."""

import functools
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from .. import threads
from ..errors import is_transient_io_error
from ..storage import durable
from . import buffers, gpu
from .buffers import POOL, Slab
from .datafile import DataFile
from .drain import Drain
from .job import Job, Written
from .segments import Segment, batches

_Task = tuple[DataFile, int, list[Segment], bool]

#: How long to wait for a thread that is stuck in a system call before leaving it behind.
_JOIN_TIMEOUT = 10.0


def open_new(path: str) -> Any:
    """For a place that must be empty: never truncate a file that some other save put there."""
    return open(path, "xb", buffering=0)


def open_over(path: str) -> Any:
    return open(path, "wb", buffering=0)


class WriteJob(Job):
    """Until snapshot() is called, it reads the caller's tensors as they are when it runs."""

    def __init__(
        self, folder: str, files: dict[str, list[Segment]], opener: Callable[[str], Any]
    ) -> None:
        self._files, self._opener = files, opener
        super().__init__(folder, sum(segment.size for segment in self._segments()))
        self._is_snapshot = False
        self._slabs: list[Slab] = []
        self._drain = Drain(0)
        self._open: list[DataFile] = []
        self._tasks: deque[_Task] = deque()
        # A new thread is on GPU 0, and would make a context there.
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._thread_count = buffers.ring_size()

    def __getstate__(self) -> dict[str, Any]:
        self._drain.finish()
        return super().__getstate__() | {"_slabs": [], "_drain": Drain(0), "_gpu": None}

    def snapshot(self) -> None:
        """Copy every value to memory that only this job can see."""
        segments = self._segments()
        on_gpus = [segment for segment in segments if segment.gpu]
        gpu.wait_for_all()
        count = sum(each.size > 0 for each in segments)
        slabs = POOL.take(count, on_gpus[0].gpu if on_gpus else None)
        unused, drain = iter(slabs), Drain(len(on_gpus))
        try:
            for segment in segments:
                segment.snapshot(next(unused) if segment.size else None, drain.copy)
            drain.send()
        finally:
            gpu.wait_for_all()
        drain.start()
        self._slabs, self._drain, self._is_snapshot = slabs, drain, True
        # In the background, more threads than files would only take cores from training.
        self._thread_count = min(buffers.thread_count(), len(self._files))

    def _prepare(self) -> None:
        segments = self._segments()
        self._thread_count = max(min(self._thread_count, len(segments)), 1)
        if not self._is_snapshot:
            on_gpus = [segment for segment in segments if segment.gpu]
            for segment in on_gpus:
                segment.flatten()  # Here, where no thread has to wait for the GIL.
            gpu.wait_for_all()
            self._slabs = POOL.take(self._thread_count, on_gpus[0].gpu if on_gpus else None)
        self._plan(list(self._files))

    @property
    def written(self) -> int:
        return sum(file.size for file in self._open) if self.running else self.size

    def _active_until(self) -> float:
        return max([self._progress_at, *(file.progress.until for file in self._open)])

    def _join(self, leader: threading.Thread) -> None:
        leader.join(_JOIN_TIMEOUT)

    def _segments(self) -> list[Segment]:
        return [segment for segments in self._files.values() for segment in segments]

    def _stop(self, error: BaseException) -> None:
        super()._stop(error)
        for file in self._open:
            file.fail(error)

    def _release(self) -> None:
        for file in self._open:
            file.abandon()
        slabs, self._slabs, self._files, self._open = self._slabs, [], {}, []
        self._tasks.clear()
        # After a failure a copy from the GPU, or a forked writer, may still be using them.
        if isinstance(self._outcome(), Written):
            POOL.give(slabs)

    def _plan(self, names: list[str]) -> None:
        """Queue each file's segments in order, so that a thread only waits for a running one."""
        self._open = [DataFile(self.folder, name, self._opener) for name in names]
        columns = []
        for file in self._open:
            writes = batches(self._files[file.name])
            columns.append([(file, i, each, i == len(writes) - 1) for i, each in enumerate(writes)])
        self._tasks = deque(task for row in itertools.zip_longest(*columns) for task in row if task)

    def _work(self, number: int) -> None:
        slab = None if self._is_snapshot else self._slabs[number]
        while not self._stopped:
            try:
                file, index, batch, last = self._tasks.popleft()
            except IndexError:
                return
            try:
                self._drain.finish()
                if self._gpu is not None and any(each.needs_gpu for each in batch):
                    torch.cuda.set_device(self._gpu)
                if file.error is None:
                    file.append(index, [p for each in batch for p in each.prepare(slab)], last)
                    self._progress_at = time.monotonic()
            except BaseException as error:
                file.fail(error)
                if not is_transient_io_error(error):
                    self._stop(error)

    def _write(self) -> Written:
        # From here, so that training does not wait for them to start.
        work = (functools.partial(self._work, number) for number in range(1, self._thread_count))
        helpers = [threads.try_to_start(each, "write") for each in work]
        whole: list[DataFile] = []
        rewrites = 0
        for retry in itertools.count():
            self._work(0)
            for helper in filter(None, helpers):
                helper.join()
            failed = [file for file in self._open if file.error]
            whole += [file for file in self._open if not file.error]
            if not failed or self._stopped:
                break
            rewrites += len(failed)
            self._plan_again(failed, retry)
        locations = [location for file in whole for location in file.locations]
        return Written([file.sealed() for file in whole], locations, rewrites)

    def _plan_again(self, failed: list[DataFile], retry: int) -> None:
        """From the first byte, in a new file: what a failed write left cannot be trusted."""
        error = failed[0].error
        assert error is not None
        if not durable.should_retry(error, retry, "writing the file again"):
            raise error
        for file in failed:
            file.abandon()
            if file.created and not self._stopped:
                with suppress(FileNotFoundError):
                    os.unlink(file.path)
        self._progress_at = time.monotonic()
        self._plan([file.name for file in failed])
