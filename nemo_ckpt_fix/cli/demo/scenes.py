"""The demo's failures. Each runs on every rank, and saves step 2 as `folder / "b"`."""

import inspect
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory

from ...testing import model, ranks, shims


@dataclass
class Scene:
    title: str
    play: Callable[[int, Path], None]
    job: dict[str, Any] = field(default_factory=dict)


def _save(step: int, path: Path) -> None:
    dist_checkpointing.save(model.state(step), str(path))


def _save_async(state: dict[str, Any], path: Path, queue: Any) -> None:
    has_choice = "async_strategy" in inspect.signature(dist_checkpointing.save).parameters
    options = {"async_strategy": "mcore"} if has_choice else {}
    request = dist_checkpointing.save(state, str(path), async_sharded_save=True, **options)
    queue.schedule_async_request(request)


def _daemonic(rank: int, folder: Path) -> None:
    _save(2, folder / "b")


def _overlapping(rank: int, folder: Path) -> None:
    queue = shims.forking_queue()
    _save_async(model.state(1, 8, 2_000_000), folder / "a", queue)
    _save_async(model.state(2), folder / "b", queue)
    queue.maybe_finalize_async_calls(blocking=True)


def _same_directory(rank: int, folder: Path) -> None:
    queue = shims.forking_queue()
    _save_async(model.state(1, 8, 2_000_000), folder / "b", queue)
    _save(2, folder / "b")
    queue.maybe_finalize_async_calls(blocking=True)


def _file_too_large(rank: int, folder: Path) -> None:
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    with suppress(Exception):
        dist_checkpointing.save(model.state(1, 3, 100_000), str(folder / "a"))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    ranks.start_hang_clock()
    _save(2, folder / "b")


def _writer_killed(rank: int, folder: Path) -> None:
    queue = shims.forking_queue()
    # Stock's first save waits for its Manager to import torch, which must not pass for a hang.
    _save_async(model.state(1), folder / "a", queue)
    queue.maybe_finalize_async_calls(blocking=True)
    if rank == 1:
        ranks.kill_forked_writers()
    _save_async(model.state(2), folder / "b", queue)
    queue.maybe_finalize_async_calls(blocking=True)


def _transient(rank: int, folder: Path) -> None:
    state = model.state(2)
    sharded, faults = state["w0"], [rank == 1]

    def build(*_: object) -> Any:
        if faults and faults.pop():
            raise RuntimeError("NCCL error: Failed to CUDA calloc async 4 bytes")
        return sharded

    state["w0"] = ShardedTensorFactory("w0", sharded.data, build, lambda loaded: loaded)
    dist_checkpointing.save(state, str(folder / "b"))


def _full_gpu(rank: int, folder: Path) -> None:
    state = model.state(2, device="cuda")
    ready = dist.new_group(backend="gloo")
    dist.barrier(ready)
    if rank == 0:
        model.fill_gpu(leave_mib=200)
    dist.barrier(ready)
    dist_checkpointing.save(state, str(folder / "b"))


def scenes() -> list[Scene]:
    found = [
        Scene("Save from a daemonic worker process", _daemonic, {"daemon": True}),
        Scene("Two async saves in flight", _overlapping),
        Scene("Save to a directory still being saved", _same_directory),
        Scene("One rank hits a file size limit; save again", _file_too_large),
        Scene("Forked writers are killed (injected)", _writer_killed),
        Scene("One rank's allocation fails once (injected)", _transient),
    ]
    if torch.cuda.is_available():
        found.append(
            Scene("PyTorch's cache fills the GPU (real NCCL)", _full_gpu, {"backend": "nccl"})
        )
    return found
