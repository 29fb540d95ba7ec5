"""Makes room on the GPU for NCCL, which allocates outside PyTorch's cache."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from .. import log, settings
from ..settings import MIB


def for_nccl(warm: bool = False) -> int:
    """Return the bytes to leave free. A collective that has run before needs little more."""
    return settings.current().headroom_mb * MIB // (8 if warm else 1)


def make_room(needed: int) -> bool:
    """Say whether that many bytes are free, after releasing PyTorch's cache if they were not."""
    if not torch.cuda.is_initialized():
        return True
    before, _ = torch.cuda.mem_get_info()
    if before >= needed:
        return True
    torch.cuda.empty_cache()
    after, _ = torch.cuda.mem_get_info()
    if after > before:
        log.logger.info(
            "rank %d: only %d MiB of GPU memory was free; released PyTorch's cache, now %d MiB",
            log.rank(), before // MIB, after // MIB,
        )  # fmt: skip
    return after >= needed


def warm_up(groups: Iterable[Any] | None) -> None:
    for group in groups if isinstance(groups, Iterable) else [groups]:
        if dist.get_rank(group) < 0 or "nccl" not in str(dist.get_backend(group)):
            continue
        make_room(for_nccl())
        size = dist.get_world_size(group)
        # NCCL connects each algorithm on its first use, and picks one by operation and size.
        for count in (1, 4 * MIB // size):
            gathered = torch.zeros(count * size, device="cuda")
            part = torch.zeros(count, device="cuda")
            dist.all_reduce(gathered, group=group)
            dist.all_gather_into_tensor(gathered, part, group=group)
            dist.reduce_scatter_tensor(part, gathered, group=group)
        torch.cuda.synchronize()
