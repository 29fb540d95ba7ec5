"""Moves the optimizer's shards into host tensors, one bounded window of a bucket at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .. import settings
from ..distributed import headroom
from ..distributed.attempt import Attempt, to_bytes
from ..settings import MIB
from ..transfer.host_copy import HostCopy, HostTarget

#: Key in the state dict -> attribute of a bucket.
STATES = {"param": "params_shard", "exp_avg": "exp_avg_shard", "exp_avg_sq": "exp_avg_sq_shard"}
_STEP = "the optimizer's all-gather"
#: CUDA loads a kernel on its first launch, outside PyTorch's cache.
_FOR_KERNELS = 128 * MIB


class Outputs(NamedTuple):
    dtype: torch.dtype
    #: (parameter group, parameter) -> state -> flat host tensor.
    tensors: dict[tuple[int, int], dict[str, torch.Tensor]]


class _Window(NamedTuple):
    """The same elements of every rank's shard of one bucket."""

    bucket_id: int
    bucket: Any
    start: int
    stop: int

    def overlaps(self, ranks: range) -> Iterator[tuple[Any, int, int, slice]]:
        """Yield each fragment in these ranks' windows, with its rank, offset and elements."""
        size = self.bucket.shard_size
        for fragment in self.bucket.fragments:
            begin, end = fragment.bucket_range
            shift = fragment.param_range[0] - begin
            for rank in range(max(begin // size, ranks.start), min(-(-end // size), ranks.stop)):
                base = rank * size + self.start
                low, high = max(begin, base), min(end, rank * size + self.stop)
                if low < high:
                    yield fragment, rank, low - base, slice(low + shift, high + shift)


class Gather:
    def __init__(self, adam: Any, outputs: Outputs, attempt: Attempt) -> None:
        self._adam, self._outputs, self._attempt = adam, outputs, attempt
        self._rank, self._size = attempt.root.index, attempt.root.size
        self._scaled = bool(getattr(adam, "with_scaled_states", False))
        budget = settings.current().gather_mb * MIB // outputs.dtype.itemsize // self._size
        largest = max((bucket.shard_size for bucket in adam.state["buckets"]), default=1)
        self._width = min(max(budget // 64 * 64, 1), largest)

    def run(self) -> None:
        device = torch.device(self._adam.device)
        on_device = self._has_room(self._width * self._size * self._outputs.dtype.itemsize)
        needs_scratch = self._size > 1 or self._computes()
        scratch = torch.empty(
            self._width * self._size if needs_scratch else 0,
            dtype=self._outputs.dtype,
            device=device if on_device else "cpu",
        )
        host_copy = HostCopy(device)
        try:
            for window in self._windows():
                places = list(window.overlaps(range(self._size)))
                if places:
                    for key in STATES:
                        self._move(window, key, places, scratch, on_device, host_copy)
            # The last collective has to be known good before anyone waits for the GPU.
            self._attempt.round("gathered")
            host_copy.finish()
        finally:
            host_copy.close()

    def _computes(self) -> bool:
        return self._scaled or any(b.params_shard is None for b in self._adam.state["buckets"])

    def _has_room(self, nbytes: int) -> bool:
        if self._size > 1:
            return self._attempt.vote_for_device(_STEP, self._attempt.root, nbytes)
        if not self._computes():
            return True
        return self._attempt.number == 0 and headroom.make_room(nbytes + _FOR_KERNELS)

    def _windows(self) -> Iterator[_Window]:
        for bucket_id, bucket in enumerate(self._adam.state["buckets"]):
            for start in range(0, bucket.shard_size, self._width):
                yield _Window(bucket_id, bucket, start, min(start + self._width, bucket.shard_size))

    def _move(
        self, window: _Window, key: str, places: list[tuple[Any, int, int, slice]],
        scratch: torch.Tensor, on_device: bool, host_copy: HostCopy,
    ) -> None:  # fmt: skip
        width = window.stop - window.start
        rows = scratch[: width * self._size]
        own = self._own(window, key, rows[self._rank * width :][:width])
        if self._size == 1:
            rows = own
        elif on_device:
            group = self._adam.distributed_process_group
            self._attempt.on_device(
                _STEP, self._attempt.root, lambda: dist.all_gather_into_tensor(rows, own, group)
            )
        else:
            joined = bytearray().join(self._attempt.all_gather(_STEP, to_bytes(own)))
            rows = torch.frombuffer(joined, dtype=rows.dtype)
        tensors = self._outputs.tensors
        targets = [
            HostTarget(
                rank * width + offset, tensors[each.param_group_id, each.param_id][key][elements]
            )
            for each, rank, offset, elements in places
        ]
        host_copy.fetch(rows, targets)

    def _own(self, window: _Window, key: str, scratch: torch.Tensor) -> torch.Tensor:
        """Return this rank's values for the window: its shard itself, or worked out in `scratch`.

        Each step is exact, or rounds as IEEE says, so the CPU and the GPU give the same bits.
        """
        elements = slice(window.start, window.stop)
        shard = getattr(window.bucket, STATES[key])
        if shard is not None and not self._scaled:
            stored: torch.Tensor = shard[elements]
            return stored
        remainders = window.bucket.param_remainders_shard
        for fragment, _, offset, of_param in window.overlaps(range(self._rank, self._rank + 1)):
            part = slice(offset, offset + of_param.stop - of_param.start)
            out = scratch[part]
            if shard is not None:
                whose = (fragment.param_group_id, fragment.param_id, window.bucket_id)
                scale = self._adam._state_scales[whose][key]
                out.copy_(shard[elements][part].to(out.device)).mul_(scale.to(out.device))
                continue
            param = self._adam.parameter(fragment).detach().view(-1)[of_param].to(out.device)
            if remainders is None:
                out.copy_(param)
            else:
                # The remainder is signed, so adding it also undoes the rounding to bf16.
                bits = out.view(torch.int32).copy_(param.bfloat16().view(torch.int16))
                bits.bitwise_left_shift_(16).add_(remainders[elements][part].to(out.device))
        return scratch
