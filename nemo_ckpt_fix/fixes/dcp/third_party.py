"""Runs a writer that another tool has changed: upstream's own code, with threads for processes."""

import itertools
import multiprocessing.dummy
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import wrapt
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.storage import WriteResult

from ...checkpoint.sealing import read_back
from ...checkpoint.writer import planned_bytes
from ...distributed.failures import os_error_behind
from ...patching.wrappers import Call
from ...storage.paths import StoragePath, name_file, should_retry
from ...transfer.job import Job, Written
from ...undo import overriding, setting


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
    context = _Threads()
    with setting(_context, context):
        yield context


class Multiprocessing(wrapt.ObjectProxy):  # type: ignore[misc]
    """For the name `mp` in the writer's module."""

    def get_context(self, *args: Any, **kwargs: Any) -> Any:
        return _context.get() or self.__wrapped__.get_context(*args, **kwargs)


def keeping_errors(call: Call) -> object:
    """Wrap the function that writes one file. Upstream passes on only its error's text or type."""
    bucket = call.kwargs.get("write_bucket")
    if not bucket or (threads := _writing.get(Path(bucket[0]).parent.resolve())) is None:
        return call.run()
    threads.workers.append(threading.current_thread())
    result = call.run()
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
    """Its `write` does all the writing, and returns torch's WriteResults, or None if it cannot."""

    def __init__(self, folder: StoragePath, plan: SavePlan) -> None:
        super().__init__(folder, sum(map(planned_bytes, plan.items)))
        self.write: Callable[[], list[WriteResult] | None] | None = None
        self.results: list[WriteResult] = []
        self._count = len(plan.items)

    def _write(self) -> Written:
        for retry in itertools.count():
            with without_processes() as threads:
                _writing[Path(self.folder.path).resolve()] = threads
                try:
                    return self._write_once(retry)
                except Exception as error:
                    first = threads.first_error() or error
            cause = name_file(os_error_behind(first) or first, self.folder)
            if self._stopped or not should_retry(cause, retry, "writing its files again"):
                raise cause
        raise AssertionError("unreachable")

    def _write_once(self, rewrites: int) -> Written:
        assert self.write is not None
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)
        self.progress.note(self.size)  # It tells us nothing until it has ended.
        results = self.write()
        if results is None:
            return Written(None, [], rewrites)
        if len(results) < self._count:
            raise RuntimeError(
                f"{len(results)} of {self._count} records were written: a writer has failed"
                " without saying so"
            )
        self.progress.note(self.size)
        self.results = results
        by_file: dict[str, list[tuple[int, int]]] = {}
        for place in (result.storage_data for result in results):
            by_file.setdefault(place.relative_path, []).append((place.offset, place.length))
        files = [read_back(self.folder / name, records) for name, records in by_file.items()]
        return Written(files, [], rewrites)

    def _release(self) -> None:
        self.write = None


def run_write_data(writer: Any, write_data: Callable[[], Any]) -> list[WriteResult]:
    """Call torch's own kind of writer, which loses the errors of all threads but the caller's."""
    threads, create_stream = _context.get(), writer.fs.create_stream
    assert threads is not None

    @contextmanager
    def keeping_errors(*args: Any, **kwargs: Any) -> Iterator[Any]:
        try:
            with create_stream(*args, **kwargs) as stream:
                yield stream
        except Exception as error:
            threads.errors.append(error)
            raise

    with overriding(writer.fs, create_stream=keeping_errors):
        results: list[WriteResult] = write_data().wait()
    if error := threads.first_error():
        raise error
    return results
