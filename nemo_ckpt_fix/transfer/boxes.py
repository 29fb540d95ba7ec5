"""Cuts a saved tensor into boxes that fit a slab, and copies boxes into a load's targets."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .buffers import detached


class Box(NamedTuple):
    starts: tuple[int, ...]
    sizes: tuple[int, ...]


def cut(shape: tuple[int, ...], most: int) -> Iterator[Box]:
    """Boxes of at most that many elements, each contiguous, in the order of memory."""
    if math.prod(shape) <= most:
        yield Box((0,) * len(shape), shape)
        return
    axis = next(each for each in range(len(shape)) if math.prod(shape[each + 1 :]) <= most)
    inner = shape[axis + 1 :]
    step = most // math.prod(inner)
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            sizes = (*[1] * axis, min(step, shape[axis] - start), *inner)
            yield Box((*outer, start, *[0] * len(inner)), sizes)


def holds(shape: tuple[int, ...], item: Any) -> bool:
    """Whether what a ReadItem asks for lies within a tensor of that shape."""
    if not len(shape) == len(item.storage_offsets) == len(item.lengths):
        return False
    spans = zip(item.storage_offsets, item.lengths, shape, strict=True)
    return all(0 <= start <= start + length <= whole for start, length, whole in spans)


class Target:
    """One ReadItem, from the planner's resolve_tensor to its commit_tensor."""

    def __init__(self, planner: Any, item: Any, dtype: torch.dtype) -> None:
        self._planner, self._item = planner, item
        self._wanted = Box(tuple(item.storage_offsets), tuple(item.lengths))
        self._tensor = self._into = detached(planner.resolve_tensor(item))
        if self._tensor.shape != self._wanted.sizes:
            raise AssertionError(
                f"{item.storage_index}: the target is {self._tensor.shape}, not {item.lengths}"
            )
        if type(self._tensor) is not torch.Tensor or self._tensor.is_quantized:
            # A quantized tensor takes its scale from all the values at once.
            self._into = torch.empty(self._wanted.sizes, dtype=dtype, device="cpu")

    def copy(self, box: Box, values: torch.Tensor) -> torch.device | None:
        """Returns the GPU that may still be reading `values`."""
        into = self._into
        if box != self._wanted:
            for axis, (start, size, at, length) in enumerate(zip(*box, *self._wanted, strict=True)):
                low, high = max(start, at), min(start + size, at + length)
                if low >= high:
                    return None
                values = values.narrow(axis, low - start, high - low)
                into = into.narrow(axis, low - at, high - low)
        # A blocking copy converts on the host, as stock's does, and so needs no GPU memory.
        direct = into.is_cuda and into.dtype == values.dtype and into.is_contiguous()
        direct = direct and values.is_contiguous()
        into.copy_(values, non_blocking=direct)
        return into.device if direct else None

    def commit(self) -> None:
        if self._into is not self._tensor:
            self._tensor.copy_(self._into)
        self._planner.commit_tensor(self._item, self._tensor)
