"""Turns a SavePlan into a job, and that job's files into WriteResults. Upstream makes the index."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from ..storage.paths import StoragePath
from ..transfer import segments
from ..transfer.job import Job
from ..transfer.writer import WriteJob
from .common import overriding

#: A WriteItem, its data, and the shape to save that with if not its own.
Resolved = tuple[WriteItem, segments.Item, torch.Size | None]
#: Calls a function with the folder in which it is to write.
Draft = Callable[[Callable[[str], object]], object]


def with_tag(plan: SavePlan, tag: str) -> SavePlan:
    """Put a save's tag into the prefix from which every writer builds its files' names."""
    prefix = getattr(plan.storage_data, "prefix", "")
    if not prefix.endswith("_"):  # It has its tag, or names that we do not know.
        return plan
    storage_data = dataclasses.replace(plan.storage_data, prefix=prefix + tag)
    return dataclasses.replace(plan, storage_data=storage_data)


def resolve(
    planner: SavePlanner,
    items: list[WriteItem],
    is_deferred: Callable[[WriteItem], bool],
    *,
    is_stock: bool = False,
) -> list[Resolved]:
    """Ask the planner for each item's data, now or when its turn to be written comes.

    One that `is_stock` gives equal bytes for equal numbers, and so is asked once for each. An
    optimizer's state dict repeats a few of them for every parameter.
    """
    resolved: list[Resolved] = []
    records: dict[str, segments.Item] = {}
    for item in items:
        make = functools.partial(_resolve, planner, item)
        data: segments.Item
        if item.tensor_data is not None:
            data = segments.Deferred(make, planned_bytes(item)) if is_deferred(item) else make()
        elif is_stock and _is_literal(value := cast(Any, planner).lookup_object(item.index)):
            if repr(value) not in records:
                records[repr(value)] = make()
            data = records[repr(value)]
        else:
            data = make()
        resolved.append((item, data, None))
    return resolved


def _is_literal(value: Any) -> bool:
    """Whether its repr says all about it."""
    if type(value) is tuple:
        return all(map(_is_literal, value))
    return value is None or type(value) in (bool, int, float, str)


def _resolve(planner: SavePlanner, item: WriteItem) -> torch.Tensor | bytes:
    data = planner.resolve_data(item)
    return data.detach() if isinstance(data, torch.Tensor) else bytes(data.getvalue())


def is_subclass(planner: Any, item: WriteItem) -> bool:
    """Whether the planner may copy this tensor, as it does to dequantize a weight."""
    return type(planner.lookup_object(item.index)) not in (torch.Tensor, torch.nn.Parameter)


def planned_bytes(item: WriteItem) -> int:
    """Return the size of a WriteItem's tensor, or 0 for an object."""
    tensor = item.tensor_data
    return int(tensor.chunk.sizes.numel() * tensor.properties.dtype.itemsize) if tensor else 0


def make_job(
    folder: StoragePath, plan: SavePlan, resolved: list[Resolved], *, hint: str, exclusive: bool
) -> WriteJob:
    """Share the items out among a few files. Those whose keys begin with `hint` get their own."""
    by_prefix: dict[str, list[segments.Piece]] = {}
    for item, data, shape in resolved:
        # Callers remove the hinted tensors later by deleting the files that start with the hint.
        prefix = hint if item.index.fqn.startswith(hint) else ""
        by_prefix.setdefault(prefix, []).append(segments.whole(item.index, data, shape))
    files: dict[str, list[segments.Segment]] = {}
    world = dist.get_world_size() if dist.is_initialized() else 1
    for prefix, pieces in by_prefix.items():
        count = segments.file_count(sum(piece.size for piece in pieces), world)
        for share in segments.partition(pieces, count):
            files[f"{prefix}{plan.storage_data.prefix}{len(files)}.distcp"] = segments.cut(share)
    return WriteJob(folder, files, exclusive=exclusive)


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

        draft(write)

    drafted = {name: functools.partial(finish, method) for name, method in methods.items()}
    return overriding(writer, **drafted)
