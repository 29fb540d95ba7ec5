"""Takes a snapshot. A part may be taken within the GPU, and drained to the host by a thread."""

import functools
import os
import threading
from contextlib import suppress
from typing import Any

import torch

from .. import settings
from ..deadlines import Progress
from ..settings import MIB
from . import buffers, segments
from .buffers import POOL, SLAB, Pipeline, Slab

#: Slabs under way at once. Training's torch.cuda.synchronize() has to wait for that many.
_BATCH = 8
#: For the next save, a fork and exit, which then go on without it.
_SHORT_TIMEOUT = 60.0

_latest: "Drain | None" = None


@functools.cache
def _stream(device: int) -> torch.cuda.Stream:
    """Return our own stream.

    PyTorch caches memory by stream, so we never take what training will want.
    """
    return torch.cuda.Stream(device)


def _room(stream: torch.cuda.Stream, wanted: int) -> int:
    """Return how many bytes a snapshot may take, with what an earlier one left in the cache."""
    wanted = min(wanted, settings.current().gpu_snapshot_mb * MIB)
    room = max(torch.cuda.mem_get_info()[0] - settings.current().headroom_mb * MIB, 0)
    if room < wanted:
        with suppress(RuntimeError):  # Only the native allocator can say.
            room += sum(
                block["size"] // SLAB * SLAB
                for each in torch.cuda.memory_snapshot()
                if (each["device"], each["stream"]) == (stream.device_index, stream.cuda_stream)
                for block in each["blocks"]
                if block["state"] == "inactive"
            )
    return min(room, wanted)


class Drain:
    """One snapshot on the GPU.

    Call copy() for each slab, then send(), wait for the GPU, and call start().
    """

    def __init__(self, slabs: int) -> None:
        self._blocks: list[torch.Tensor] = []
        self._held: list[tuple[torch.Tensor, Slab]] = []
        self._from: list[torch.Tensor] = []
        self._to: list[torch.Tensor] = []
        self._pipeline: Pipeline | None = None
        self._drained = threading.Event()
        self._error: Exception | None = None
        if slabs and settings.current().gpu_snapshot_mb:
            _wait()  # The budget is for all saves in flight.
            self._gpu = torch.cuda.current_device()
            stream = _stream(self._gpu)
            with torch.cuda.stream(stream), suppress(torch.cuda.OutOfMemoryError):
                for _ in range(_room(stream, slabs * SLAB) // SLAB):
                    self._blocks.append(torch.empty(SLAB, dtype=torch.uint8, device="cuda"))

    def copy(self, sources: list[Any], sizes: list[int], slab: Slab) -> None:
        if not self._blocks or any(each.get_device() != self._gpu for each in sources):
            segments.copy_now(sources, sizes, slab)
            return
        block = self._blocks.pop()
        self._from += sources
        self._to += block.split_with_sizes([*sizes, SLAB - sum(sizes)])[:-1]
        self._held.append((block, slab))

    def send(self) -> None:
        if self._held:
            torch._foreach_copy_(self._to, self._from)
        self._blocks, self._from, self._to = [], [], []

    def start(self) -> None:
        global _latest
        held, self._held = self._held, []
        if not held:
            return
        _latest = self
        with Pipeline("drain", 1, Progress(), "the snapshot has not left the GPU") as pipeline:
            pipeline.submit(buffers.ignore_graph_captures)
            for start in range(0, len(held), _BATCH):
                pipeline.submit(functools.partial(self._move, self._gpu, held[start:][:_BATCH]))
            pipeline.submit(self._drained.set)
        self._pipeline = pipeline

    @staticmethod
    def _move(device: int, batch: list[tuple[torch.Tensor, Slab]]) -> None:
        blocks = [block for block, _ in batch]
        with torch.cuda.device(device), torch.cuda.stream(_stream(device)):
            torch._foreach_copy_([slab.tensor for _, slab in batch], blocks, non_blocking=True)
            buffers.mark(blocks[0].device).synchronize()

    def wait(self) -> None:
        if self._pipeline:
            self._drained.wait(_SHORT_TIMEOUT)

    def finish(self) -> None:
        """Return only once the slabs hold the snapshot."""
        if self._pipeline and not self._error:
            try:
                self._pipeline.finish()
            except Exception as error:
                self._error = error
        if self._error:
            raise self._error


def snapshot_of(cut: list[segments.Segment]) -> tuple[list[Slab], Drain]:
    """Copy the values of these segments. The slabs hold them once the drain has finished."""
    on_gpus = [segment for segment in cut if segment.gpu]
    buffers.wait_for_gpus()
    slabs = POOL.take(sum(each.size > 0 for each in cut), on_gpus[0].gpu if on_gpus else None)
    unused, drain = iter(slabs), Drain(len(on_gpus))
    try:
        for segment in cut:
            segment.snapshot(next(unused) if segment.size else None, drain.copy)
        drain.send()
    finally:
        buffers.wait_for_gpus()
    drain.start()
    return slabs, drain


def _wait() -> None:
    if _latest:
        _latest.wait()


os.register_at_fork(before=_wait)  # The child may be the one that writes, and has no CUDA.
