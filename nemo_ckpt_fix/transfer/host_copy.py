"""Fills large host tensors from the GPU at the speed of pinned memory, using little of it."""

import ctypes
import mmap
from typing import NamedTuple

import torch

from ..deadlines import Progress
from . import buffers
from .buffers import SLAB, Pipeline

_HUGE_PAGE = 2 << 20
#: A Python that was built for old kernels, as conda's is, may not have the name.
_MADV_HUGEPAGE = 14
_libc = ctypes.CDLL(None)


def prefer_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """Ask for huge pages, since page faults are most of the cost of filling new memory."""
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    length = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length >= _HUGE_PAGE:
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_HUGEPAGE)
    return tensor


class HostTarget(NamedTuple):
    #: In elements of the source.
    offset: int
    #: Flat, on the CPU, of the source's dtype.
    out: torch.Tensor


class HostCopy:
    """Copies from the GPU, which fills one slab while threads empty the others."""

    def __init__(self, device: torch.device) -> None:
        count = buffers.ring_size() if device.type == "cuda" else 0
        stalled = "nothing has come from the GPU"
        self._progress = Progress()
        self._pipeline = Pipeline("copy", count, self._progress, stalled, count, device)

    def fetch(self, source: torch.Tensor, targets: list[HostTarget]) -> None:
        """Start the copies. The current stream may overwrite `source` as soon as this returns."""
        if not source.is_cuda:
            for offset, out in targets:
                out.copy_(source[offset : offset + len(out)])
            return
        flat, width = buffers.as_bytes(source), source.element_size()
        for start in range(0, len(flat), SLAB):
            part = flat[start : start + SLAB]
            moves = []
            for offset, out in targets:
                begin = offset * width - start
                low, high = max(begin, 0), min(begin + out.nbytes, len(part))
                if low < high:
                    moves.append((out, low - begin, low, high - low))
            if moves:
                self._start(part, moves)

    def _start(self, part: torch.Tensor, moves: list[tuple[torch.Tensor, int, int, int]]) -> None:
        self._progress.note()
        slab = self._pipeline.acquire()
        slab.tensor[: len(part)].copy_(part, non_blocking=True)
        arrived = buffers.mark(part.device)

        def empty() -> None:
            try:
                torch.cuda.set_device(part.device)  # Waiting must not make a context on GPU 0.
                arrived.synchronize()
                for out, to, at, size in moves:
                    # Not copy_(), which would start a team of OpenMP threads from each of ours.
                    ctypes.memmove(out.data_ptr() + to, slab.tensor.data_ptr() + at, size)
            finally:
                self._pipeline.release(slab)

        self._pipeline.submit(empty)

    def finish(self) -> None:
        self._progress.note()
        self._pipeline.finish()

    def close(self) -> None:
        """End without waiting: a copy may be queued behind a collective that will never end."""
        self._pipeline.close()
