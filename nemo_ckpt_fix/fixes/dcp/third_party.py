"""Runs a writer that another tool has changed: upstream's own code, with threads for processes."""

import functools
import multiprocessing.dummy
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import wrapt
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.storage import WriteResult

from ...checkpoint.staging import read_back
from ...checkpoint.writer import planned_bytes
from ...distributed.failures import os_error_behind
from ...patching.wrappers import Call, Function, wrap
from ...storage.paths import StoragePath, name_file, with_retries
from ...transfer import buffers
from ...transfer.job import Job, Slot, Written
from ...undo import overriding
from .. import catalog, context

#: These keep buffers for nvrx's worker, and the next save would write into them meanwhile.
_CACHING_OPTIONS = {"use_cached_data_structure", "use_cpu_shm_for_gpu_tensors"}


class Threads:
    """What upstream gets in place of a context of multiprocessing's, under the same names."""

    Queue = queue.Queue
    Manager = staticmethod(multiprocessing.dummy.Manager)

    def __init__(self) -> None:
        #: What has been raised, of which upstream may pass on only the text, or nothing.
        self.errors: list[BaseException] = []
        self.workers: list[threading.Thread] = []

    def Process(
        self, target: Function, args: Iterable[object] = (),
        kwargs: Mapping[str, object] | None = None, **_: object,
    ) -> threading.Thread:  # fmt: skip
        def run() -> None:
            try:
                target(*args, **kwargs or {})
            except BaseException as error:
                self.errors.append(error)

        self.workers.append(threading.Thread(target=run, name="ckpt-write", daemon=True))
        return self.workers[-1]

    def JoinableQueue(self) -> SimpleNamespace:
        """Count upstream's workers. The real one would wait for ever for a worker that raised."""
        counts: queue.Queue[object] = queue.Queue()
        return SimpleNamespace(
            put=counts.put, get=counts.get, task_done=counts.task_done, join=self.raise_first_error
        )

    def first_error(self) -> BaseException | None:
        """Wait for the workers, which may report to upstream before they do to us."""
        for worker in self.workers:
            if worker.is_alive() and worker is not threading.current_thread():
                worker.join()
        return next(iter(self.errors), None)

    def raise_first_error(self) -> None:
        if error := self.first_error():
            raise error


#: By the folder that they write in. Upstream's own threads do not have our context.
_writing: "weakref.WeakValueDictionary[Path, Threads]" = weakref.WeakValueDictionary()


class Multiprocessing(wrapt.ObjectProxy):  # type: ignore[misc]
    """Takes the place of the name `mp` in the writer's module."""

    def get_context(self, *args: object, **kwargs: object) -> object:
        return context.get().threads or self.__wrapped__.get_context(*args, **kwargs)


class CopyingPlanner(wrapt.ObjectProxy):  # type: ignore[misc]
    """A planner that gives copies of host tensors. Upstream leaves that to its fork."""

    def resolve_data(self, *args: object, **kwargs: object) -> object:
        data = self.__wrapped__.resolve_data(*args, **kwargs)
        if isinstance(data, torch.Tensor) and data.is_cpu:
            return data.detach().clone()
        return data


def prepare_write_data(call: Call, planner: object) -> None:
    """Let an async writer prepare in its own way, but from copies and with no process."""
    options = vars(call.instance)
    options.update(dict.fromkeys(options.keys() & _CACHING_OPTIONS, False))
    for kind in type(call.instance).__mro__:
        if "write_preloaded_data" in vars(kind):  # Whoever's it is by now.
            catalog.ENGINE.wrap(kind, "write_preloaded_data", _keep_error)
    with context.within(threads=Threads()):
        call.replacing(planner, CopyingPlanner(planner)).run()


def _keep_error(call: Call) -> object:
    """Wrap the function that writes one file. Upstream passes on only its error's text or type."""
    bucket = call.kwargs.get("write_bucket")
    if not bucket or (threads := _writing.get(Path(bucket[0]).parent.resolve())) is None:
        return call.run()
    threads.workers.append(threading.current_thread())
    result = call.run()
    if isinstance(result, tuple) and isinstance(result[-1], Exception):
        threads.errors.append(result[-1])
    return result


class ThirdPartyJob(Job):
    """A job whose files upstream's code writes, and which are then read back for the seal."""

    def __init__(self, folder: StoragePath, plan: SavePlan) -> None:
        super().__init__(folder, sum(map(planned_bytes, plan.items)))
        self.results: list[WriteResult] = []
        #: Returns None if the writer does not say what it wrote.
        self._their_write: Callable[[Threads], list[WriteResult] | None] | None = None
        self._item_count, self._tries = len(plan.items), 0

    def use_write_data(self, writer: object, call: Call) -> None:
        """Write by that call to a writer of torch's own kind."""
        self._their_write = functools.partial(_run_write_data, writer, call)

    def use_save_function(
        self, writer: object, function: Function | None, preload: Function | None,
        arguments: Iterable[object],
    ) -> None:  # fmt: skip
        """Write by the function of an async writer, once it has copied the tensors to the host."""
        if self._their_write is not None:
            return
        listed = list(arguments)
        if preload:
            listed[1] = preload()
        buffers.wait_for_gpus()
        # 0.7 collects its results in a dict.
        results = getattr(writer, "results_queue", getattr(writer, "write_results", None))
        self._their_write = functools.partial(_run_save_function, function, listed, results)

    def _write(self) -> Written:
        return with_retries(self._try_to_write, self.folder, "writing its files again")

    def _try_to_write(self) -> Written:
        threads = _writing[Path(self.folder.path).resolve()] = Threads()
        self._tries += 1
        try:
            with context.within(threads=threads):
                return self._write_and_read_back(threads)
        except Exception as error:
            first = threads.first_error() or error
        raise self._stopped or name_file(os_error_behind(first) or first, self.folder)

    def _write_and_read_back(self, threads: Threads) -> Written:
        assert self._their_write is not None
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)
        self.progress.note(self.size)  # It tells us nothing until it has ended.
        results = self._their_write(threads)
        if results is None:
            return Written(None, [], self._tries - 1)
        if len(results) < self._item_count:
            raise RuntimeError(
                f"{len(results)} of {self._item_count} records were written: a writer has failed"
                " without saying so"
            )
        self.progress.note(self.size)
        self.results = results
        by_file: dict[str, list[tuple[int, int]]] = {}
        for place in (result.storage_data for result in results):
            by_file.setdefault(place.relative_path, []).append((place.offset, place.length))
        files = [read_back(self.folder / name, records) for name, records in by_file.items()]
        return Written(files, [], self._tries - 1)

    def _release(self) -> None:
        self._their_write = None


def _run_save_function(
    function: Function | None, arguments: list[object], results: object, _: Threads
) -> list[WriteResult] | None:
    if function is None:  # This rank has nothing to write.
        return []
    function(*arguments)
    by_file = results.get_nowait() if isinstance(results, Slot) else results
    if isinstance(by_file, BaseException):
        raise by_file
    if not isinstance(by_file, dict):
        return None
    return [result for in_file in by_file.values() for result in in_file]


def _run_write_data(writer: Any, call: Call, threads: Threads) -> list[WriteResult]:
    """Call torch's own kind of writer, which loses the errors of all threads but the caller's."""

    @contextmanager
    def keep_error(create_stream: Call) -> Iterator[object]:
        try:
            with create_stream.run() as stream:
                yield stream
        except Exception as error:
            threads.errors.append(error)
            raise

    with overriding(writer.fs, create_stream=wrap(writer.fs.create_stream, keep_error)):
        results: list[WriteResult] = call.run().wait()
    threads.raise_first_error()
    return results
