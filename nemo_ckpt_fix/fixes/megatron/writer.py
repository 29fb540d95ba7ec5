"""FileSystemWriterAsync: upstream plans and indexes, and a WriteJob writes."""

import dataclasses
import functools
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult

from ... import settings
from ...distributed.attempt import Attempt, current
from ...distributed.failures import original
from ...errors import NotRetryable
from ...log import logger
from ...patching import gates
from ...transfer import segments
from ...transfer.results import Slot
from ...transfer.writer import WriteJob, open_new, open_over
from .calls import is_remote

_WRITING_METHODS = (
    "preload_tensors",
    "write_preloaded_data",
    "write_preloaded_data_multiproc",
    "write_preloaded_data_multithread",
)
_STALL_WITHOUT_A_GROUP = 1800.0
_local = threading.local()


@dataclasses.dataclass
class Order:
    """What save() tells the writers that are made during it, and what it learns from them."""

    #: Training waits until the files are written, so there is no need for a snapshot.
    blocking: bool = False
    #: No file of the save exists yet.
    fresh: bool = False
    jobs: list[WriteJob] = dataclasses.field(default_factory=list)

    @contextmanager
    def given(self) -> Iterator[None]:
        _local.order = self
        try:
            yield
        finally:
            _local.order = None


def current_order() -> Order:
    return getattr(_local, "order", None) or Order()


def gate(module: ModuleType) -> None:
    writer = module.FileSystemWriterAsync
    gates.need_parameters(writer.prepare_write_data, "plan planner")
    gates.need(gates.words(writer.prepare_write_data), "resolve_data storage_data", writer.__name__)
    gates.need_parameters(_StorageInfo, "relative_path offset length")


def results_queue(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Slot:
    """For a writer that is left to upstream, and for callers that warm the queue up."""
    return Slot()


def prepare_write_data(wrapped: Any, writer: Any, args: Any, kwargs: Any) -> None:
    if _writes_its_own_way(writer):
        wrapped(*args, **kwargs)
        return
    plan, planner = _plan_and_planner(*args, **kwargs)
    # With no items, upstream sets its attributes without copying a tensor or starting a Manager.
    wrapped(dataclasses.replace(plan, items=[]), planner)

    order = current_order()
    folder = str(getattr(writer, "checkpoint_dir", writer.path))
    opener = _open_remote if is_remote(folder) else open_new if order.fresh else open_over
    job = WriteJob(folder, _files(writer, plan, planner), opener)
    order.jobs.append(job)
    if not order.blocking:
        job.snapshot()
    writer._nemo_ckpt_fix = job, [item.index for item in plan.items]


def _plan_and_planner(plan: Any, planner: Any) -> tuple[Any, Any]:
    return plan, planner


def _writes_its_own_way(writer: Any) -> bool:
    *subclasses, _ = [cls for cls in type(writer).__mro__ if issubclass(cls, _upstream(writer))]
    changes = [name for cls in subclasses for name in _WRITING_METHODS if name in vars(cls)]
    if getattr(getattr(writer, "transforms", None), "extensions", None):
        changes.append("stream extensions")
    if getattr(writer, "open_file", open) is not open:
        changes.append("open_file")
    if changes:
        _warn_once(type(writer).__qualname__, ", ".join(changes))
    return bool(changes)


def _upstream(writer: Any) -> type:
    return [cls for cls in type(writer).__mro__ if "prepare_write_data" in vars(cls)][-1]


@functools.cache
def _warn_once(writer: str, changes: str) -> None:
    logger.warning(
        "%s has its own %s, so it writes its own way, which may start processes",
        writer, changes,
    )  # fmt: skip


def _files(writer: Any, plan: Any, planner: Any) -> dict[str, list[segments.Segment]]:
    hint = getattr(writer, "separation_hint", None)
    by_prefix: dict[str, list[tuple[int, segments.Item]]] = {}
    for key, item in enumerate(plan.items):
        data = planner.resolve_data(item)
        # Callers remove the hinted tensors later by deleting the files that start with the hint.
        prefix = hint if hint and item.index.fqn.startswith(hint) else ""
        by_prefix.setdefault(prefix, []).append(
            (key, data.detach() if isinstance(data, torch.Tensor) else data.getvalue())
        )
    files: dict[str, list[segments.Segment]] = {}
    world = dist.get_world_size() if dist.is_initialized() else 1
    for prefix, items in by_prefix.items():
        count = segments.file_count(sum(segments.size_of(data) for _, data in items), world)
        for share in segments.partition(items, count):
            files[f"{prefix}{plan.storage_data.prefix}{len(files)}.distcp"] = segments.cut(share)
    return files


def _open_remote(path: str) -> Any:
    import multistorageclient

    return multistorageclient.open(path, "wb")


def get_save_function_and_args(wrapped: Any, writer: Any, args: Any, kwargs: Any) -> Any:
    theirs = wrapped(*args, **kwargs)
    if not hasattr(writer, "_nemo_ckpt_fix"):
        return theirs
    job, _ = writer._nemo_ckpt_fix
    # Later releases have a preload function in the middle. The snapshot has done its work.
    return (write, None, [job]) if len(theirs) == 3 else (write, (job,))


def retrieve_write_results(wrapped: Any, writer: Any, args: Any, kwargs: Any) -> Any:
    theirs = wrapped(*args, **kwargs)
    if not hasattr(writer, "_nemo_ckpt_fix"):
        return theirs
    job, indexes = writer._nemo_ckpt_fix
    job.finish(stall_limit())
    try:
        locations, _ = job.result()
    except NotRetryable as error:
        if current() is not None:
            raise
        # The form in which torch carries a rank's failure to the coordinator.
        return original(error), traceback.StackSummary()
    finally:
        job.close()
    return [
        WriteResult(indexes[key], length, _StorageInfo(file, offset, length))
        for key, file, offset, length in locations
    ]


def stall_limit() -> float:
    attempt = current()
    limit = attempt.root.timeout if attempt else settings.current().timeout
    return limit or _STALL_WITHOUT_A_GROUP


def write(job: WriteJob) -> None:
    """A request's async_fn. It blocks, and may be run by any thread or process."""
    attempt = current()
    if attempt is None:
        job.start()
        job.finish(stall_limit())
        return
    # With cached plans, nothing else keeps a rank from writing while rank 0 still checks.
    attempt.round("planned")
    job.start()
    confirm([job], attempt)


def all_ended(jobs: list[WriteJob], attempt: Attempt, *, blocking: bool) -> bool:
    """Whether every rank has finished writing, or any has failed.

    Short rounds keep a slow writer from looking like a missing rank.
    """
    while True:
        for job in jobs:
            job.wait(min(0.5, attempt.root.timeout / 8) if blocking else 0, attempt.root.timeout)
        own = any(job.running for job in jobs), any(job.failed for job in jobs)
        running, failed = attempt.round("writing", own, lambda a, b: (a[0] or b[0], a[1] or b[1]))
        if failed or not running or not blocking:
            return bool(failed or not running)


def confirm(jobs: list[WriteJob], attempt: Attempt) -> None:
    """Return once every rank's files are on storage."""
    all_ended(jobs, attempt, blocking=True)
    for job in jobs:
        if not job.running:
            job.result()
    attempt.round("written")
