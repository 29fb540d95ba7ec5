"""Turns a SavePlan into a job, and that job's files into WriteResults. Upstream makes the index."""

import dataclasses
import functools
import math
import pickle
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from .. import settings
from ..format import layout
from ..storage.commit import DataFiles
from ..storage.paths import StoragePath
from ..transfer import segments
from ..transfer.feeder import Feeder, copy_of
from ..transfer.job import Job
from ..transfer.writer import WriteJob
from ..undo import overriding
from .snapshot import Frozen

#: A WriteItem, its data, and the shape to save that with if not its own.
Resolved = tuple[WriteItem, segments.Item, torch.Size | None]
#: Is given an index, and calls a function with the folder in which that is to write it.
Draft = Callable[[object, Callable[[str], object]], object]


def with_tag(plan: SavePlan, tag: str) -> SavePlan:
    """Put a save's tag into the prefix from which every writer builds its files' names."""
    prefix = getattr(plan.storage_data, "prefix", "")
    if not prefix.endswith("_"):  # It has its tag, or names that we do not know.
        return plan
    storage_data = dataclasses.replace(plan.storage_data, prefix=prefix + tag)
    return dataclasses.replace(plan, storage_data=storage_data)


def resolve(
    planner: SavePlanner, items: list[WriteItem], is_deferred: Callable[[WriteItem], bool]
) -> list[Resolved]:
    """Ask one of upstream's planners for each item's data, now or when it is to be written.

    It gives equal bytes for equal numbers, and so is asked once for each. An optimizer's state
    dict repeats a few of them for every parameter.
    """
    resolved: list[Resolved] = []
    records: dict[bytes, segments.Item] = {}
    for item in items:
        make = functools.partial(_resolve, planner, item)
        data: segments.Item
        if isinstance(held := cast(Any, planner).state_dict.get(item.index.fqn), Frozen):
            data = held.copied()
        elif item.tensor_data is not None:
            data = segments.Deferred(make, planned_bytes(item)) if is_deferred(item) else make()
        elif _is_literal(value := cast(Any, planner).lookup_object(item.index)):
            key = pickle.dumps(value)
            data = records[key] = records.get(key) or make()
        else:
            data = make()
        resolved.append((item, data, None))
    return resolved


def resolve_as_stock(
    planner: SavePlanner, items: list[WriteItem], feeder: Feeder | None
) -> list[Resolved]:
    """Ask any planner on this thread, in order, and copy each value before asking for the next.

    With a feeder that happens as the values are written, and otherwise now.
    """
    resolved: list[Resolved] = []
    for item in items:
        make = functools.partial(_resolve, planner, item)
        data = feeder.add(make, planned_bytes(item)) if feeder else copy_of(make())
        resolved.append((item, data, None))
    return resolved


def _is_literal(value: Any) -> bool:
    """Say whether a value is a number, a string or None, or a tuple of those."""
    if type(value) is tuple:
        return all(map(_is_literal, value))
    return value is None or type(value) in (bool, int, float, str)


def _resolve(planner: SavePlanner, item: WriteItem) -> torch.Tensor | bytes:
    data = planner.resolve_data(item)
    return data.detach() if isinstance(data, torch.Tensor) else bytes(data.getvalue())


def is_subclass(planner: Any, item: WriteItem) -> bool:
    """Say whether the planner may copy this tensor, as it does to dequantize a weight."""
    return type(planner.lookup_object(item.index)) not in (torch.Tensor, torch.nn.Parameter)


def planned_bytes(item: WriteItem) -> int:
    """Return the size of a WriteItem's tensor, or 0 for an object."""
    tensor = item.tensor_data
    return int(tensor.chunk.sizes.numel() * tensor.properties.dtype.itemsize) if tensor else 0


def make_job(
    folder: StoragePath, plan: SavePlan, resolved: list[Resolved], *, hint: str, exclusive: bool,
    file_count: int | None = None, feeder: Feeder | None = None,
    data_files: DataFiles | None = None,
) -> WriteJob:  # fmt: skip
    """Share the items out among that many files, or else among as many as suit their size.

    Those whose keys begin with `hint` get files of their own.
    """
    by_prefix: dict[str, list[segments.Piece]] = {} if file_count is None else {"": []}
    for item, data, shape in resolved:
        # Callers remove the hinted tensors later by deleting the files that start with the hint.
        prefix = hint if item.index.fqn.startswith(hint) else ""
        by_prefix.setdefault(prefix, []).append(segments.piece_of(item.index, data, shape))
    files: dict[str, list[segments.Segment]] = {}
    world = dist.get_world_size() if dist.is_initialized() else 1
    for prefix, pieces in by_prefix.items():
        count = file_count
        if count is None:
            count = min(segments.file_count(sum(each.size for each in pieces), world), len(pieces))
        if feeder or count == len(pieces):
            # The threads serve the files in turn, and so come to these in the plan's order.
            shares = [pieces[number::count] for number in range(count)]
        else:
            shares = segments.partition(pieces, count)
        for share in shares:
            files[f"{prefix}{plan.storage_data.prefix}{len(files)}.distcp"] = segments.cut(share)
    return WriteJob(folder, files, exclusive=exclusive, feeder=feeder, data_files=data_files)


def file_count_of(writer: Any, plan: SavePlan) -> int:
    """Return how many data files torch's own writer would give this rank."""
    if not writer.single_file_per_rank:
        return len(plan.items)
    return settings.current().files or int(writer.thread_count)


def rename_files_in(index: Any) -> None:
    """Give the data files stock's names in the Metadata that torch's save returns."""
    # Some releases add the files only to the copy that they write.
    for place in (index.storage_data or {}).values():
        place.relative_path = layout.stock_name(place.relative_path)


def gap_in_index(index: object) -> str | None:
    """Return the key of a tensor whose chunks do not add up to it, if this is torch's Metadata."""
    for key, tensor in getattr(index, "state_dict_metadata", {}).items():
        if not hasattr(tensor, "chunks"):
            continue
        if sum(math.prod(chunk.sizes) for chunk in tensor.chunks) < math.prod(tensor.size):
            return str(key)
    return None


def gap_in_items(items: Iterable[WriteItem]) -> str | None:
    """Return the key of a tensor whose items do not add up to it. These are all of the save's."""
    missing: dict[str, int] = {}
    for item in items:
        if (tensor := item.tensor_data) and tensor.chunk.sizes != tensor.size:
            left = missing.get(item.index.fqn, math.prod(tensor.size))
            missing[item.index.fqn] = left - math.prod(tensor.chunk.sizes)
    return next((key for key, count in missing.items() if count > 0), None)


def results(job: Job) -> list[WriteResult]:
    """Wait for a job, and return where our own writer has put each record."""
    job.finish()
    try:
        locations: list[Any] = job.result().locations
    finally:
        job.close()
    return [
        WriteResult(index, length, _StorageInfo(file, offset, length))
        for index, file, offset, length in locations
    ]


def drafting_index(
    writer: Any, draft: Draft, *, path_as_text: bool
) -> AbstractContextManager[None]:
    """Make a writer put its index where `draft` says. The index still names the real folder."""
    # nvidia-resiliency-ext calls the second directly.
    methods = {
        name: getattr(writer, name) for name in ("finish", "_finish") if hasattr(writer, name)
    }

    def finish(method: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        changes: dict[str, object] = {**methods, "sync_files": False}  # The commit syncs it.
        if meta := getattr(writer, "storage_meta", lambda: None)():
            if path_as_text:
                meta = dataclasses.replace(meta, checkpoint_id=str(meta.checkpoint_id))
            changes["storage_meta"] = lambda: meta

        def write(folder: str) -> None:
            path = writer.fs.init_path(folder)
            with overriding(writer, path=path, checkpoint_dir=folder, **changes):
                method(*args, **kwargs)

        draft(args[0] if args else kwargs.get("metadata"), write)

    drafted = {name: functools.partial(finish, method) for name, method in methods.items()}
    return overriding(writer, **drafted)
