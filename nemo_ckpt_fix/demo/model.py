"""Makes a small sharded state whose values say which step it is from, and can fill the GPU."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor

from ..settings import MIB


def state(step: int, tensors: int = 3, size: int = 256, device: str = "cpu") -> dict[str, Any]:
    rank, world = dist.get_rank(), dist.get_world_size()
    result: dict[str, Any] = {"step": step}
    result["rng"] = ShardedObject("rng", (step, rank), (world,), (rank,))
    for index in range(tensors):
        generator = torch.Generator().manual_seed(step * 1_000_003 + index * 1009 + rank)
        values = torch.rand(size + index, 4, generator=generator).to(device)
        result[f"w{index}"] = ShardedTensor.from_rank_offsets(f"w{index}", values, (0, rank, world))
    return result


def loaded_step(path: object, tensors: int = 3, size: int = 256, into: Any = None) -> int | str:
    """Load a checkpoint. Returns its step, or "mixed" unless every value is of that step."""
    loaded = dist_checkpointing.load(into or state(0, tensors, size), str(path))
    expected = state(loaded["step"], tensors, size)
    is_one_step = loaded["rng"] == expected["rng"].data and all(
        torch.equal(loaded[f"w{index}"].cpu(), expected[f"w{index}"].data)
        for index in range(tensors)
    )
    return int(loaded["step"]) if is_one_step else "mixed"


def fill_gpu(leave_mib: int) -> list[torch.Tensor]:
    """Allocate tensors until about that much is free.

    Once they are dropped, PyTorch's cache holds it.
    """
    blocks = []
    for size in (4096 * MIB, 256 * MIB, 20 * MIB, MIB):
        while torch.cuda.mem_get_info()[0] - max(size, 2 * MIB) >= leave_mib * MIB:
            try:
                blocks.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
            except torch.cuda.OutOfMemoryError:
                break
    return blocks


def pretend_cuda_is_the_cpu() -> None:
    """Put on the CPU the tensors that Megatron asks to have on "cuda"."""

    def on_cpu(make: Any, *args: Any, **kwargs: Any) -> Any:
        return make(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {}))

    init_data = ShardedTensor.init_data  # 0.7 binds torch.empty as a default argument.
    ShardedTensor.init_data = lambda self, device, *rest, **named: init_data(
        self, "cpu", *rest, **named
    )
    tensor: Any = torch.Tensor
    tensor.cuda = lambda self: self
    vars(torch.cuda).update(get_rng_state=torch.get_rng_state)
    for name in ("empty", "empty_like", "tensor"):
        setattr(torch, name, functools.partial(on_cpu, getattr(torch, name)))
