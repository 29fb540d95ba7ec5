"""The demo's scenes: each is a failure, which can be played on stock or patched."""

import importlib.util
import inspect
import re
import resource
import signal
import textwrap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory

from . import damage, model, ranks, shims
from .ranks import Ranks

_SAVED = "saved; reloads with the right values"
_HANG_AFTER = 5


class Scene(NamedTuple):
    title: str
    #: Is given an empty folder and whether to patch, and returns the outcome.
    play: Callable[[Path, bool], str]
    good_outcome: str


def _failing_save(
    title: str, save: Callable[[int, Path], None], *, backend: str = "gloo", daemon: bool = False
) -> Scene:
    """Make a scene of a function that runs on every rank, and saves step 2 as `folder / "b"`."""

    def play(folder: Path, patched: bool) -> str:
        for name in "ab":
            (folder / name).mkdir()
        hang_after = None if patched else _HANG_AFTER
        job = Ranks(2, patched, backend, daemon=daemon, deadline=60, hang_after=hang_after)
        failures = [
            f"rank {rank} {'hangs' if each.kind == 'hung' else f'{each.kind} {each.value}'}"
            for rank, each in enumerate(job.run(lambda rank: save(rank, folder)))
            if each.kind != "returned"
        ]
        # NCCL names the cause last, after lines of advice.
        causes = (re.sub(r"NCCL error in.*Last error:", "", t, flags=re.S) for t in failures)
        shortened = [textwrap.shorten(each.replace(str(folder), ""), 110) for each in causes]
        return "; ".join(shortened) or _reload_on_stock(folder / "b")

    return Scene(title, play, _SAVED)


def _reload_on_stock(path: Path) -> str:
    job = Ranks(patched=False, deadline=60, hang_after=_HANG_AFTER)
    loaded = job.run(lambda _: model.loaded_step(path))
    if all(each.value == 2 for each in loaded):
        return _SAVED
    unreadable = any(each.kind != "returned" for each in loaded)
    return f"reports success, but {'does not load' if unreadable else 'loads the wrong values'}"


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
    """List the scenes that this machine can play."""
    found = [
        _failing_save("Save from a daemonic worker process", _daemonic, daemon=True),
        _failing_save("Two async saves in flight", _overlapping),
        _failing_save("Save to a directory still being saved", _same_directory),
        _failing_save("One rank hits a file size limit; save again", _file_too_large),
        _failing_save("Forked writers are killed (injected)", _writer_killed),
        _failing_save("One rank's allocation fails once (injected)", _transient),
    ]
    if torch.cuda.is_available():
        title = "PyTorch's cache fills the GPU (real NCCL)"
        found.append(_failing_save(title, _full_gpu, backend="nccl"))
    title = "One rank's file is from the save before; load it"
    found.append(Scene(title, damage.load_a_mixed_copy, damage.REFUSED))
    if importlib.util.find_spec("megatron.training"):
        title = "4 KiB of step 20 is zeroed; the run starts again"
        found.append(Scene(title, damage.restart_a_damaged_run, damage.RESUMED))
    return found
