"""Writes one rank's share of one save, on threads."""

import atexit
import functools
import itertools
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from .. import settings, threads
from ..errors import NotRetryable, is_transient_io_error
from ..log import logger, rank
from ..progress import Ticker
from ..storage import durable
from . import buffers, gpu
from .buffers import POOL, Slab
from .datafile import DataFile, Location
from .drain import Drain
from .results import Slot
from .segments import Segment, batches

_Task = tuple[DataFile, int, list[Segment], bool]

#: How long to wait for a thread that is stuck in a system call before leaving it behind.
_PATIENCE = 10.0
_PATIENCE_AT_EXIT = 60.0


def open_new(path: str) -> Any:
    """For a place that must be empty: never truncate a file that some other save put there."""
    return open(path, "xb", buffering=0)


def open_over(path: str) -> Any:
    return open(path, "wb", buffering=0)


class WriteJob:
    """Until snapshot() is called, it reads the caller's tensors as they are when it runs."""

    def __init__(
        self, folder: str, files: dict[str, list[Segment]], opener: Callable[[str], Any]
    ) -> None:
        self.slot = Slot()
        self.folder, self._files, self._opener = folder, files, opener
        self._is_snapshot = False
        self._set_up()

    def _set_up(self) -> None:
        self._slabs: list[Slab] = []
        self._drain = Drain(0)
        self._leader: threading.Thread | None = None
        self._wrapper: threading.Thread | None = None
        self._open: list[DataFile] = []
        self._stopped: BaseException | None = None
        # A new thread is on GPU 0, and would make a context there.
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._progress_at = time.monotonic()
        self._thread_count = buffers.ring_size()
        self.size = sum(segment.size for segment in self._segments())
        self.ticker = Ticker(f"saving {self.folder!r}: the ranks have written")

    def __getstate__(self) -> tuple[Any, ...]:
        self._drain.finish()
        return self.slot, self.folder, self._files, self._opener, self._is_snapshot

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.slot, self.folder, self._files, self._opener, self._is_snapshot = state
        self._set_up()

    def snapshot(self) -> None:
        """Copy every value to memory that only this job can see."""
        segments = self._segments()
        gpus = {segment.gpu for segment in segments if segment.gpu}
        gpu.wait_for_all()
        slabs = POOL.take(sum(each.size > 0 for each in segments), next(iter(gpus), None))
        unused, drain = iter(slabs), Drain(sum(each.gpu is not None for each in segments))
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

    def start(self) -> None:
        if self._leader or self._stopped:
            return
        segments = self._segments()
        count = max(min(self._thread_count, len(segments)), 1)
        ring = []
        if not self._is_snapshot:
            on_gpus = [segment for segment in segments if segment.gpu]
            for segment in on_gpus:
                segment.flatten()  # Here, where no thread has to wait for the GIL.
            gpu.wait_for_all()
            ring = POOL.take(count, on_gpus[0].gpu if on_gpus else None)
        self._slabs += ring
        self._progress_at = time.monotonic()
        tasks = self._plan(list(self._files))
        self._leader = _spawn(self._lead, tasks, ring or [None] * count)
        _running.add(self)

    def run_through(self, wrapper: Callable[[], object]) -> None:
        """Start by way of a caller's function, which wraps one that starts and finishes the job."""

        def run() -> None:
            try:
                wrapper()
            except BaseException as error:
                self._stop(error)

        self._wrapper = _spawn(run)

    def _awaited(self) -> threading.Thread | None:
        if self._wrapper and self._wrapper is not threading.current_thread():
            return self._wrapper
        return self._leader

    @property
    def running(self) -> bool:
        thread = self._awaited()
        return thread is not None and thread.is_alive() and not self._stopped

    @property
    def written(self) -> int:
        return sum(file.size for file in self._open) if self.running else self.size

    def wait(self, seconds: float, stall: float) -> None:
        """Wait that long at most. A job that has written nothing for `stall` seconds fails."""
        if self.running and (thread := self._awaited()):
            thread.join(seconds)
        latest = max([self._progress_at, *(file.progress.until for file in self._open)])
        if self.running and time.monotonic() - latest > stall:
            self._stop(TimeoutError(f"nothing written to {self.folder!r} for {stall:g} s"))

    def finish(self, stall: float) -> None:
        while self.running:
            self.wait(1, stall)

    @property
    def failed(self) -> bool:
        return isinstance(self._outcome(), BaseException)

    def result(self) -> tuple[list[Location], int]:
        """Where each record lies, and how many files had to be written again."""
        outcome = self._outcome()
        if outcome is None:
            raise NotRetryable from RuntimeError("the writer never ran, or its process died")
        if isinstance(outcome, BaseException):
            raise NotRetryable from outcome
        locations, rewrites = outcome
        return locations, rewrites

    def stop(self, why: str) -> None:
        if self._outcome() is None:
            self._stop(InterruptedError(why))

    def close(self, why: str = "the save was abandoned") -> None:
        """Stop writing, and give up the snapshot. A finished job keeps its result."""
        self.stop(why)
        if self._leader:
            self._leader.join(_PATIENCE)
        else:
            self._release()

    def _outcome(self) -> Any:
        with suppress(queue.Empty):
            return self._stopped or self.slot.get_nowait()
        return None

    def _segments(self) -> list[Segment]:
        return [segment for segments in self._files.values() for segment in segments]

    def _stop(self, error: BaseException) -> None:
        self._stopped = self._stopped or error
        for file in self._open:
            file.fail(error)

    def _release(self) -> None:
        slabs, self._slabs, self._files = self._slabs, [], {}
        # After a failure a copy from the GPU, or a forked writer, may still be using them.
        if isinstance(self._outcome(), tuple):
            POOL.give(slabs)

    def _plan(self, names: list[str]) -> deque[_Task]:
        """Each file's segments in order, so that a thread only ever waits for a running one."""
        self._open = [DataFile(self.folder, name, self._opener) for name in names]
        columns = []
        for file in self._open:
            writes = batches(self._files[file.name])
            columns.append([(file, i, each, i == len(writes) - 1) for i, each in enumerate(writes)])
        return deque(task for row in itertools.zip_longest(*columns) for task in row if task)

    def _work(self, tasks: deque[_Task], slab: Slab | None) -> None:
        while not self._stopped:
            try:
                file, index, batch, last = tasks.popleft()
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

    def _lead(self, tasks: deque[_Task], slabs: list[Slab | None]) -> None:
        locations: list[Location] = []
        rewrites = 0
        try:
            # From here, so that training does not wait for them to start.
            work = (functools.partial(self._work, tasks, slab) for slab in slabs[1:])
            helpers = [threads.try_to_start(each, "write") for each in work]
            for retry in itertools.count():
                self._work(tasks, slabs[0])
                for helper in filter(None, helpers):
                    helper.join()
                failed = [file for file in self._open if file.error]
                whole = [file for file in self._open if not file.error]
                locations += [each for file in whole for each in file.locations]
                if not failed or self._stopped:
                    break
                rewrites += len(failed)
                tasks = self._plan_again(failed, retry)
            self.slot.put(self._stopped or (locations, rewrites))
        except BaseException as error:
            self.slot.put(error)
        finally:
            for file in self._open:
                file.abandon()
            self._open = []
            self._release()

    def _plan_again(self, failed: list[DataFile], retry: int) -> deque[_Task]:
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
        return self._plan([file.name for file in failed])


def _spawn(target: Callable[..., None], *arguments: object) -> threading.Thread:
    # A daemon, so that dead storage cannot keep the process from ending.
    thread = threading.Thread(target=target, args=arguments, name="ckpt-write", daemon=True)
    thread.start()
    return thread


_running: "weakref.WeakSet[WriteJob]" = weakref.WeakSet()


@atexit.register
def _finish_at_exit() -> None:
    """Finished rather than stopped: another exit handler may still finalize the save."""
    for job in list(_running):
        if job.running:
            logger.warning("rank %d: exiting with a save in flight; waiting for its files", rank())
            job.finish(min(settings.current().timeout or _PATIENCE_AT_EXIT, _PATIENCE_AT_EXIT))
