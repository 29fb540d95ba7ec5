"""FileSystemWriterAsync: upstream plans and indexes, and a WriteJob writes."""

import dataclasses
import importlib
import traceback
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
import wrapt
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.storage import WriteResult

from ...checkpoint import writers
from ...checkpoint.transaction import State, writing_to
from ...distributed.attempt import current
from ...distributed.failures import original
from ...errors import NotRetryable
from ...patching import gates
from ...transfer import segments
from ...transfer.results import Slot
from ...transfer.writer import WriteJob, open_new, open_over
from . import calls, foreign, reuse


def gate(module: ModuleType) -> None:
    writer = module.FileSystemWriterAsync
    gates.need_parameters(writer.prepare_write_data, "plan planner")
    gates.need(gates.words(writer.prepare_write_data), "resolve_data storage_data", writer.__name__)
    gates.need_parameters(_StorageInfo, "relative_path offset length")
    gates.need(dir(torch), "_foreach_copy_", "torch")


def has_taken_over(module: str) -> bool:
    """Whether that module's writer starts no process."""
    writer = importlib.import_module(module).FileSystemWriterAsync
    patched = isinstance(vars(writer).get("prepare_write_data"), wrapt.FunctionWrapper)
    return patched and not foreign.changes(writer)


def results_queue(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Slot:
    """For a writer that is left to upstream, and for callers that warm the queue up."""
    return Slot()


def prepare_write_data(wrapped: Any, writer: Any, args: Any, kwargs: Any) -> None:
    if foreign.writes_its_own_way(writer):
        wrapped(*args, **kwargs)
        return
    foreign.warn_of_wrappers(writer, wrapped)
    plan, planner = calls.plan_and_planner(*args, **kwargs)
    # With no items, upstream sets its attributes without copying a tensor or starting a Manager.
    wrapped(dataclasses.replace(plan, items=[]), planner)

    folder = getattr(writer, "checkpoint_dir", writer.path)
    job, indexes = plan_job(folder, writer, plan, planner)
    if not is_awaited(job):
        job.snapshot()
    writer._nemo_ckpt_fix = job, indexes


def plan_job(folder: Any, writer: Any, plan: Any, planner: Any) -> tuple[WriteJob, list[Any]]:
    """A job, and its items' names in the index. It joins the transaction, if there is one."""
    resolved = reuse.complete([(item, _resolve(planner, item), None) for item in plan.items])
    transaction = writing_to(folder)
    if transaction and transaction.state is not State.OPEN:
        transaction = None
    opener = open_new if transaction and transaction.stage else open_over
    if calls.goes_to_remote_storage(folder):
        opener = _open_remote
    job = WriteJob(str(folder), _files(writer, plan.storage_data.prefix, resolved), opener)
    if transaction:
        transaction.plan(job)
    return job, [item.index for item, _, _ in resolved]


def _resolve(planner: Any, item: Any) -> segments.Item:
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
    try:
        return results(job, indexes)
    except NotRetryable as error:
        if current() is not None:
            raise
        # The form in which torch carries a rank's failure to the coordinator.
        return original(error), traceback.StackSummary()


def results(job: WriteJob, indexes: list[Any]) -> list[WriteResult]:
    job.finish(writers.stall_limit())
    try:
        locations, _ = job.result()
    finally:
        job.close()
    # Pickle would store each name once. With two copies, damage to either shows.
    copies = [
        MetadataIndex(each.fqn.encode().decode(), each.offset, each.index) for each in indexes
    ]
    return [
        WriteResult(copies[key], length, _StorageInfo(file, offset, length))
        for key, file, offset, length in locations
    ]


def is_awaited(job: WriteJob) -> bool:
    """Whether it is the job of the blocking save that the caller is in."""
    transaction = writing_to(job.folder)
    return transaction is not None and transaction.blocking and transaction.job is job


def write(job: WriteJob) -> None:
    """A request's async_fn. It blocks, and may be run by any thread or process."""
    attempt, transaction = current(), writing_to(job.folder)
    if attempt is None:
        job.start()
        job.finish(writers.stall_limit())
    elif transaction and is_awaited(job):
        transaction.write(attempt)
    else:
        writers.run(job, attempt)
