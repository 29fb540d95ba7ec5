"""A snapshot within the GPU, which a thread drains to the host while training goes on."""

import atexit
import functools
import os
import threading
from collections import deque
from contextlib import suppress
from typing import Any

import torch

from .. import settings, threads
from ..settings import MIB
from . import buffers, gpu, segments
from .buffers import SLAB, Slab

#: Slabs under way at once. Training's torch.cuda.synchronize() has to wait for that many.
_BATCH = 8
_TIMEOUT = 600.0
#: For the next save, a fork and exit, which then go on without it.
_SHORT_TIMEOUT = 60.0

_latest: threading.Thread | None = None


@functools.cache
def _stream(device: int) -> torch.cuda.Stream:
    """PyTorch caches memory by stream, so we never take what training will want again."""
    return torch.cuda.Stream(device)


def _room(stream: torch.cuda.Stream, wanted: int) -> int:
    """In bytes. What an earlier snapshot gave back to the cache is there to take again."""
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
    """Use copy() for each slab, then send(); wait for the GPU; then start()."""

    def __init__(self, slabs: int) -> None:
        self._blocks: list[torch.Tensor] = []
        self._held: deque[tuple[torch.Tensor, Slab]] = deque()
        self._from: list[torch.Tensor] = []
        self._to: list[torch.Tensor] = []
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._drained = True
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
        if self._held:
            self._drained = False
            _latest = self._thread = threads.try_to_start(self._run_in_the_background, "drain")
            if self._thread is None:
                self._run()

    def _run_in_the_background(self) -> None:
        gpu.ignore_graph_captures()
        self._run()

    def _run(self) -> None:
        try:
            with torch.cuda.device(self._gpu), torch.cuda.stream(_stream(self._gpu)):
                while self._held:
                    self._move([self._held.popleft() for _ in range(min(_BATCH, len(self._held)))])
            self._drained = True
        except BaseException as error:
            self._error = error
            self._held.clear()

    @staticmethod
    def _move(batch: list[tuple[torch.Tensor, Slab]]) -> None:
        blocks = [block for block, _ in batch]
        torch._foreach_copy_([slab.tensor for _, slab in batch], blocks, non_blocking=True)
        buffers.mark(blocks[0].device).synchronize()

    def finish(self) -> None:
        """Returns only once the slabs hold the snapshot."""
        if self._thread:
            self._thread.join(settings.current().timeout or _TIMEOUT)
        if not self._drained:
            raise self._error or RuntimeError("the snapshot has not left the GPU")


@atexit.register
def _wait() -> None:
    if _latest:
        _latest.join(_SHORT_TIMEOUT)


os.register_at_fork(before=_wait)  # The child may be the one that writes, and has no CUDA.
