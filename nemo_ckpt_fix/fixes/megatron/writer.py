"""FileSystemWriterAsync: upstream plans and indexes, and a job of ours writes."""

import dataclasses
import functools
import importlib
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
import wrapt
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult

from ...checkpoint import writers
from ...checkpoint.transaction import writing_to
from ...distributed.attempt import current
from ...distributed.failures import original
from ...errors import NotRetryable
from ...patching import gates
from ...storage.sealing import Folder
from ...transfer import segments
from ...transfer.job import Job
from ...transfer.results import Slot
from ...transfer.writer import WriteJob, open_new, open_over
from . import calls, reuse, third_party
from .third_party_job import (
    CopyingPlanner,
    ThirdPartyJob,
    keep_errors,
    planned_bytes,
    without_processes,
)


def gate(module: ModuleType) -> None:
    writer = module.FileSystemWriterAsync
    gates.need_parameters(writer.prepare_write_data, "plan planner")
    gates.need(gates.words(writer.prepare_write_data), "resolve_data storage_data", writer.__name__)
    gates.need_parameters(_StorageInfo, "relative_path offset length")
    gates.need(dir(torch), "_foreach_copy_", "torch")


def has_taken_over(module: str) -> bool:
    """Whether our own writer does the writing for that module's."""
    writer = importlib.import_module(module).FileSystemWriterAsync
    patched = isinstance(vars(writer).get("prepare_write_data"), wrapt.FunctionWrapper)
    return patched and not third_party.writer_changes(writer)


def results_queue(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Slot:
    """For a writer that is left to upstream, and for callers that warm the queue up."""
    return Slot()


@dataclasses.dataclass
class _Prepared:
    """Kept on upstream's writer, from prepare_write_data on."""

    plan: Any
    job: Job | None = None
    #: The name in the index of each of a WriteJob's items. None if another tool writes.
    indexes: list[Any] | None = None


def _folder_of(writer: Any) -> Any:
    return getattr(writer, "checkpoint_dir", writer.path)


def prepare_write_data(wrapped: Any, writer: Any, args: Any, kwargs: Any) -> None:
    plan, planner = calls.plan_and_planner(*args, **kwargs)
    if third_party.writes_its_own_way(writer):
        # These keep buffers for nvrx's worker, and the next save would write into them meanwhile.
        for option in vars(writer).keys() & {
            "use_cached_data_structure",
            "use_cpu_shm_for_gpu_tensors",
        }:
            setattr(writer, option, False)
        args, kwargs = gates.substitute(args, kwargs, planner, CopyingPlanner(planner))
        keep_errors(writer)
        with without_processes():
            wrapped(*args, **kwargs)
        writer._nemo_ckpt_fix = _Prepared(plan)
        return
    third_party.warn_of_wrappers(writer, wrapped)
    # With no items, upstream sets its attributes without copying a tensor or starting a Manager.
    args, kwargs = gates.substitute(args, kwargs, plan, dataclasses.replace(plan, items=[]))
    wrapped(*args, **kwargs)
    job, indexes = plan_job(_folder_of(writer), writer, plan, planner)
    if not is_awaited(job):
        job.snapshot()
    writer._nemo_ckpt_fix = _Prepared(plan, job, indexes)


def plan_job(folder: Any, writer: Any, plan: Any, planner: Any) -> tuple[WriteJob, list[Any]]:
    """Make a job, and list its items' names in the index. It joins the transaction, if any."""
    transaction = writing_to(folder)
    is_first = transaction is not None and transaction.job is None
    streams = transaction is not None and is_first and transaction.blocking
    resolved = reuse.complete(_resolve_all(planner, plan.items, lazily=streams))
    opener = open_new if transaction and is_first and transaction.stage else open_over
    if calls.goes_to_remote_storage(folder):
        opener = calls.open_remote
    job = WriteJob(str(folder), _files(writer, plan.storage_data.prefix, resolved), opener)
    if transaction:
        transaction.plan(job)
    return job, [item.index for item, _, _ in resolved]


def _resolve_all(planner: Any, items: list[Any], *, lazily: bool) -> list[reuse.Resolved]:
    """Ask the planner for each item's data. With `lazily`, put off what may take new memory."""
    lookup = getattr(planner, "lookup_object", None)
    hooks = (getattr(planner, name, None) for name in ("resolve_data", "transform_object"))
    may_copy_any = lookup is None or any(map(third_party.is_changed, hooks))
    resolved: list[reuse.Resolved] = []
    for item in items:
        data: segments.Item
        # Upstream's planners only transform subclasses, as when they dequantize a weight.
        if lazily and item.tensor_data and (may_copy_any or not _is_ordinary(lookup, item)):
            data = segments.Deferred(
                functools.partial(_resolve, planner, item), planned_bytes(item)
            )
        else:
            data = _resolve(planner, item)
        resolved.append((item, data, None))
    return resolved


def _is_ordinary(lookup: Any, item: Any) -> bool:
    return type(lookup(item.index)) in (torch.Tensor, torch.nn.Parameter)


def _resolve(planner: Any, item: Any) -> torch.Tensor | bytes:
    data = planner.resolve_data(item)
    return data.detach() if isinstance(data, torch.Tensor) else bytes(data.getvalue())


def _files(
    writer: Any, stem: str, resolved: list[reuse.Resolved]
) -> dict[str, list[segments.Segment]]:
    hint = getattr(writer, "separation_hint", None)
    by_prefix: dict[str, list[segments.Piece]] = {}
    for key, (item, data, shape) in enumerate(resolved):
        # Callers remove the hinted tensors later by deleting the files that start with the hint.
        prefix = hint if hint and item.index.fqn.startswith(hint) else ""
        by_prefix.setdefault(prefix, []).append(segments.whole(key, data, shape))
    files: dict[str, list[segments.Segment]] = {}
    world = dist.get_world_size() if dist.is_initialized() else 1
    for prefix, pieces in by_prefix.items():
        count = segments.file_count(sum(piece.size for piece in pieces), world)
        for share in segments.partition(pieces, count):
            files[f"{prefix}{stem}{len(files)}.distcp"] = segments.cut(share)
    return files


def plan_third_party_job(folder: Any, plan: Any, write: Callable[[], list[Any] | None]) -> Job:
    """Make a job of another tool's writing. It joins the transaction, if there is one."""
    job = ThirdPartyJob(Folder(str(folder), calls.remote_opener(folder)), plan, write)
    if transaction := writing_to(folder):
        transaction.plan(job)
    return job


def get_save_function_and_args(wrapped: Any, writer: Any, args: Any, kwargs: Any) -> Any:
    theirs = wrapped(*args, **kwargs)
    if (prepared := getattr(writer, "_nemo_ckpt_fix", None)) is None:
        return theirs
    # Later releases have a preload function in the middle. Our request needs none.
    function, *preload, arguments = theirs
    if prepared.job is None:
        arguments = list(arguments)
        if any(preload):
            arguments[1] = preload[0]()
        # 0.7 collects its results in a dict.
        results = getattr(writer, "results_queue", getattr(writer, "write_results", None))
        write_all = functools.partial(_write_their_way, function, arguments, results)
        prepared.job = plan_third_party_job(_folder_of(writer), prepared.plan, write_all)
    return (write, None, [prepared.job]) if preload else (write, (prepared.job,))


def _write_their_way(function: Any, arguments: list[Any], results: Any) -> list[Any] | None:
    if function is None:  # This rank has nothing to write.
        return []
    function(*arguments)
    by_file = results.get_nowait() if isinstance(results, Slot) else results
    if isinstance(by_file, BaseException):
        raise by_file
    if not isinstance(by_file, dict):
        return None
    return [result for in_file in by_file.values() for result in in_file]


def retrieve_write_results(wrapped: Any, writer: Any, args: Any, kwargs: Any) -> Any:
    prepared = getattr(writer, "_nemo_ckpt_fix", None)
    if prepared is None or prepared.job is None:
        return wrapped(*args, **kwargs)
    try:
        ours = results(prepared.job, prepared.indexes or [])
    except NotRetryable as error:
        if current() is not None:
            raise
        # The form in which torch carries a rank's failure to the coordinator.
        return original(error), traceback.StackSummary()
    theirs = wrapped(*args, **kwargs)
    return theirs if prepared.indexes is None else ours


def results(job: Job, indexes: list[Any]) -> list[WriteResult]:
    """Wait for a job, and return where our own writer has put each record."""
    job.finish(writers.stall_limit())
    try:
        locations = job.result().locations
    finally:
        job.close()
    return [
        WriteResult(indexes[key], length, _StorageInfo(file, offset, length))
        for key, file, offset, length in locations
    ]


def is_awaited(job: Job) -> bool:
    """Whether it is the job of the blocking save that the caller is in."""
    transaction = writing_to(job.folder)
    return transaction is not None and transaction.blocking and transaction.job is job


def write(job: Job) -> None:
    """A request's async_fn. It blocks, and may be run by any thread or process."""
    attempt, transaction = current(), writing_to(job.folder)
    if attempt is None:
        job.start()
        job.finish(writers.stall_limit())
    elif transaction and is_awaited(job):
        transaction.write(attempt)
    else:
        writers.run(job, attempt)
