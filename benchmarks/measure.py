"""Clocks, memory gauges and model shapes that the benchmarks share."""

import os
import re
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch

MIB = 1 << 20
SHAPES = ("large", "many", "stacked")
#: Tensors in a layer, with their optimizer states.
LAYER = 36
# Asking CUDA itself whether it is there would keep the forked ranks from using it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
GPU = torch.cuda.is_available()
DEVICE, BACKEND = ("cuda", "nccl") if GPU else ("cpu", "gloo")


def synchronize():
    if GPU:
        torch.cuda.synchronize()


def timed(call):
    synchronize()
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def medians(measure, options):
    """Of each figure that `measure` returns. A slow contender is repeated less often."""
    runs, enough = [], time.monotonic() + options["seconds"]
    while not runs or (len(runs) < options["repeats"] and time.monotonic() < enough):
        runs.append(measure())
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def touch_memory(size):
    """A virtual machine may get its memory on first use, which the first contender would pay."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(torch.ones, [64 * MIB] * int(size // (256 * MIB))))


def _status_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@contextmanager
def memory_peaks(into, name):
    """This process's peak over the block, above where it began. Child processes are not seen."""
    Path("/proc/self/clear_refs").write_text("5")
    host = _status_mib("VmRSS")
    if GPU:
        torch.cuda.reset_peak_memory_stats()
        gpu = torch.cuda.memory_allocated()
    yield
    into[f"{name}_host_mib"] = _status_mib("VmHWM") - host
    if GPU:
        into[f"{name}_gpu_mib"] = (torch.cuda.max_memory_allocated() - gpu) / MIB


def shapes(name, scale):
    """fp32 shapes: 4.3 GB in 64 tensors, or 4.2 GB in a GPT's 3,960 with its two Adam states.

    Those are "many" if each has a key, and "stacked" if the layers share them.
    """
    if name == "large":
        return [(4096, 4096)] * max(round(64 * scale), 1)
    h = 512
    layer = [(3 * h, h), (h, h), (4 * h, h), (h, 4 * h), (3 * h,), (4 * h,), *[(h,)] * 6]
    return layer * 3 * max(round(110 * scale), 1)


def tensors(name, scale):
    torch.manual_seed(0)
    return {
        f"t{i}": torch.rand(shape, device=DEVICE) for i, shape in enumerate(shapes(name, scale))
    }


def sharded(values, name):
    """Each rank's part of the state."""
    from megatron.core.dist_checkpointing import ShardedTensor

    rank, world = torch.distributed.get_rank(), torch.distributed.get_world_size()
    if name != "stacked":
        return {
            k: ShardedTensor.from_rank_offsets(k, v, (0, rank, world)) for k, v in values.items()
        }
    return {
        key: ShardedTensor.from_rank_offsets(
            f"t{i % LAYER}", value, (0, i // LAYER, len(values) // LAYER), (1, rank, world),
            prepend_axis_num=1,
        )
        for i, (key, value) in enumerate(values.items())
    }  # fmt: skip


@contextmanager
def scratch(parent):
    folder = tempfile.mkdtemp(prefix="bench-", dir=parent)
    try:
        yield folder
    finally:
        shutil.rmtree(folder)
