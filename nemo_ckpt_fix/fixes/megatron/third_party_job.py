"""Runs a writer that another tool has changed: upstream's own code, with threads for processes."""

import itertools
import multiprocessing.dummy
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import wrapt

from ...checkpoint import writers
from ...distributed.failures import os_error_behind
from ...progress import STORAGE, Progress
from ...storage import durable, sealing
from ...storage.sealing import Folder
from ...transfer import gpu
from ...transfer.job import Job, Written
from .. import catalog


class _Threads:
    """What upstream gets in place of a context of multiprocessing's, under the same names."""

    Queue = queue.Queue
    Manager = staticmethod(multiprocessing.dummy.Manager)

    def __init__(self) -> None:
        #: What has been raised, of which upstream may pass on only the text, or nothing.
        self.errors: list[BaseException] = []
        self.workers: list[threading.Thread] = []

    def Process(
        self, target: Callable[..., object], args: Iterable[Any] = (), kwargs: Any = None, **_: Any
    ) -> threading.Thread:
        def run() -> None:
            try:
                target(*args, **kwargs or {})
            except BaseException as error:
                self.errors.append(error)

        self.workers.append(threading.Thread(target=run, name="ckpt-write", daemon=True))
        return self.workers[-1]

    def JoinableQueue(self) -> SimpleNamespace:
        """Upstream counts its workers with it, and would wait for ever for one that has raised."""
        counts: queue.Queue[object] = queue.Queue()
        return SimpleNamespace(
            put=counts.put, get=counts.get, task_done=counts.task_done, join=self._join_workers
        )

    def first_error(self) -> BaseException | None:
        """Wait for the workers, which may report to upstream before they do to us."""
        for worker in self.workers:
            if worker.is_alive() and worker is not threading.current_thread():
                worker.join()
        return next(iter(self.errors), None)

    def _join_workers(self) -> None:
        if error := self.first_error():
            raise error


_context: ContextVar[_Threads | None] = ContextVar("context", default=None)
#: By the folder that they write in. Upstream's own threads do not have our context.
_writing: "weakref.WeakValueDictionary[Path, _Threads]" = weakref.WeakValueDictionary()


@contextmanager
def without_processes() -> Iterator[_Threads]:
    token = _context.set(context := _Threads())
    try:
        yield context
    finally:
        _context.reset(token)


class Multiprocessing(wrapt.ObjectProxy):  # type: ignore[misc]
    """For the name `mp` in the writer's module."""

    def get_context(self, *args: Any, **kwargs: Any) -> Any:
        return _context.get() or self.__wrapped__.get_context(*args, **kwargs)


def keep_errors(writer: Any) -> None:
    """Watch the function that writes one file, whoever's it is by now.

    Upstream's writers that use threads pass on only the text of its error, or only the type.
    """
    for kind in type(writer).__mro__:
        if "write_preloaded_data" in vars(kind):
            catalog.ENGINE.wrap(kind, "write_preloaded_data", _write_preloaded_data)


def _write_preloaded_data(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    bucket = kwargs.get("write_bucket")
    if not bucket or (threads := _writing.get(Path(bucket[0]).parent)) is None:
        return wrapped(*args, **kwargs)
    threads.workers.append(threading.current_thread())
    result = wrapped(*args, **kwargs)
    if isinstance(result, tuple) and isinstance(result[-1], Exception):
        threads.errors.append(result[-1])
    return result


class CopyingPlanner(wrapt.ObjectProxy):  # type: ignore[misc]
    """A planner that gives copies of host tensors. Upstream leaves that to its fork."""

    def resolve_data(self, *args: Any, **kwargs: Any) -> Any:
        data = self.__wrapped__.resolve_data(*args, **kwargs)
        if isinstance(data, torch.Tensor) and data.is_cpu:
            return data.detach().clone()
        return data


class ThirdPartyJob(Job):
    """`write` does all the writing. It returns torch's WriteResults, or None if it cannot say."""

    def __init__(self, folder: Folder, plan: Any, write: Callable[[], list[Any] | None]) -> None:
        super().__init__(folder.path, sum(map(planned_bytes, plan.items)))
        self._storage, self._count = folder, len(plan.items)
        self._function: Callable[[], list[Any] | None] | None = write
        self._progress = Progress()
        self._stall = writers.stall_limit()
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        gpu.wait_for_all()  # Upstream has started its copies to the host.

    def _active_until(self) -> float:
        return max(self._progress_at, self._progress.until)

    def _write(self) -> Written:
        for retry in itertools.count():
            with without_processes() as threads:
                _writing[Path(self.folder)] = threads
                try:
                    return self._write_once(retry)
                except Exception as error:
                    first = threads.first_error() or error
            cause = durable.name_file(os_error_behind(first) or first, self.folder)
            if self._stopped or not durable.should_retry(cause, retry, "writing its files again"):
                raise cause
        raise AssertionError("unreachable")

    def _write_once(self, rewrites: int) -> Written:
        assert self._function is not None
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)
        self._progress.note(self.size)  # It tells us nothing until it has ended.
        results = self._function()
        if results is None:
            return Written(None, [], rewrites)
        if len(results) < self._count:
            raise RuntimeError(
                f"{len(results)} of {self._count} records were written: a writer has failed"
                " without saying so"
            )
        self._progress.note(self.size)
        files = [sealing.read_back(self._storage, *each) for each in _by_file(results).items()]
        if not self._storage.open_remote:  # Upstream syncs without a flush.
            for file in files:
                durable.sync(f"{self.folder}/{file.name}")
        return Written(files, [], rewrites)

    def _join(self, leader: threading.Thread) -> None:
        """It cannot be stopped, and must not write among the files of the next attempt."""
        while leader.is_alive() and time.monotonic() < self._active_until() + self._stall:
            STORAGE.note()
            leader.join(0.1)

    def _release(self) -> None:
        self._function = None


def planned_bytes(item: Any) -> int:
    """Return the size of a WriteItem's tensor, or 0 for an object."""
    tensor = item.tensor_data
    return int(tensor.chunk.sizes.numel() * tensor.properties.dtype.itemsize) if tensor else 0


def _by_file(results: list[Any]) -> dict[str, list[tuple[int, int]]]:
    records: dict[str, list[tuple[int, int]]] = {}
    for result in results:
        place = result.storage_data
        records.setdefault(place.relative_path, []).append((place.offset, place.length))
    return records
