"""Times one megatron-core's saves, stock and patched. run.py starts it once a release.

Megatron is imported at the top, as in a training script: stock's helper processes import it again.
"""

import inspect
import json
import os
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import measure
import torch
import torch.distributed.checkpoint as dcp
from measure import medians, scratch, sharded, timed

from nemo_ckpt_fix.demo import shims
from nemo_ckpt_fix.demo.ranks import Ranks
from nemo_ckpt_fix.storage.paths import locate
from nemo_ckpt_fix.storage.verify import check_sizes
from nemo_ckpt_fix.transfer import buffers, segments

dc = shims.import_megatron()
if not measure.GPU:
    shims.without_gpu()

import phases  # noqa: E402


def in_both_places(save, options):
    """`save` takes a place's name, and returns its figures."""
    runs = (medians(partial(save, place), options) for place in options["places"])
    return {name: value for found in runs for name, value in found.items()}


def check(folder):
    """It is complete, and every record lies within its file."""
    report, files = check_sizes(locate(folder))
    assert report.ok and files


class Megatron:
    def __init__(self, name, options):
        self.options, self.nvrx = options, name == "nvrx"
        self.patched = name == "patched"
        self.only_async = name in ("nvrx", "gpu snapshot")
        self.shape = "large"
        self.queue = shims.forking_queue()
        if self.nvrx:
            from nvidia_resiliency_ext.checkpointing.async_ckpt.core import AsyncCallsQueue

            self.queue = AsyncCallsQueue()
        chooses = "async_strategy" in inspect.signature(dc.save).parameters
        self.choice = {"async_strategy": "nvrx" if self.nvrx else "mcore"} if chooses else {}
        self.counter = torch.zeros(1, device=measure.DEVICE)

    def save(self, values, place, **writers):
        strategy = dc.strategies.torch.TorchDistSaveShardedStrategy("torch_dist", 1, **writers)
        with scratch(self.options[place]) as folder, phases.clocked() as spent:
            seconds = timed(partial(dc.save, sharded(values, self.shape), folder, strategy))
            check(folder)
        return {f"{place}_s": seconds, **phases.split(spent, seconds, place)}

    def step(self):
        """Launch-bound training: it needs the GIL all the time, and little of the GPU."""
        for _ in range(2000):
            self.counter.add_(1)

    def save_async(self, values):
        step_seconds = statistics.mean(timed(self.step) for _ in range(10))
        with scratch(self.options["tmpfs"]) as folder, phases.clocked() as spent:
            state = sharded(values, self.shape)
            measure.synchronize()
            began = time.perf_counter()
            request = dc.save(state, folder, async_sharded_save=True, **self.choice)
            self.queue.schedule_async_request(request)
            pause, steps = time.perf_counter() - began, 0
            found = phases.split(spent, pause, "pause")
            while self.queue.get_num_unfinalized_calls():
                self.step()
                steps += 1
                self.queue.maybe_finalize_async_calls()
            total = time.perf_counter() - began
            found |= {"pause_s": pause, "async_s": total, "step_s": step_seconds}
            check(folder)
            return found | {"lost_s": total - steps * step_seconds}

    def run(self, values, first):
        found = {}
        if first and not self.only_async:
            with measure.memory_peaks(found, "sync"):
                found["first_s"] = self.save(values, "tmpfs")["tmpfs_s"]
        if not self.only_async:
            if self.patched and not first:
                self.save(values, "tmpfs")  # The one that plans.
            found |= in_both_places(partial(self.save, values), self.options)

        with measure.memory_peaks(found if first else {}, "async"):
            found["first_pause_s"] = self.save_async(values)["pause_s"]
        return found | medians(partial(self.save_async, values), self.options)

    def run_wide(self, values):
        files = segments.file_count(sum(value.nbytes for value in values.values()), 1)
        return in_both_places(partial(self.save, values, thread_count=files), self.options)


def torch_dcp(values, options):
    def save(place):
        with scratch(options[place]) as folder:
            seconds = timed(partial(dcp.save, values, checkpoint_id=folder))
            check(folder)
            load = timed(lambda: (dcp.load(values, checkpoint_id=folder), measure.synchronize()))
        return {f"{place}_s": seconds, f"{place}_load_s": load}

    return in_both_places(save, options)


def limits(values, options):
    """Raw writes of as many bytes on as many threads as ours, and a bare copy to pinned memory."""
    size, threads = sum(value.nbytes for value in values.values()), buffers.ring_size()
    block = os.urandom(buffers.SLAB)

    def fill(path):
        with open(path, "wb", buffering=0) as stream:
            for start in range(0, size // threads, len(block)):
                stream.write(memoryview(block)[: size // threads - start])
            os.fsync(stream.fileno())

    def write(place):
        with scratch(options[place]) as folder, ThreadPoolExecutor(threads) as pool:
            paths = [f"{folder}/{number}" for number in range(threads)]
            return {f"{place}_s": timed(lambda: list(pool.map(fill, paths)))}

    found = in_both_places(write, options)
    copies = {
        k: torch.zeros_like(v, device="cpu", pin_memory=measure.GPU) for k, v in values.items()
    }

    def copy():
        for key, value in values.items():
            copies[key].copy_(value, non_blocking=True)
        measure.synchronize()

    return found | medians(lambda: {"pause_s": timed(copy)}, options)


def contend(name, options, rank):
    if name == "tenfold":
        values, found = measure.tensors("large", 10 * options["scale"]), {}
        with measure.memory_peaks(found, "sync"):
            found["tmpfs_s"] = Megatron(name, options).save(values, "tmpfs")["tmpfs_s"]
        return {name: {"large": found}}
    results, megatron = defaultdict(dict), Megatron(name, options)
    for shape in measure.SHAPES[: 1 if name.endswith("dcp") else None]:
        # The disk is the limit for any shape, and takes most of the time.
        megatron.shape, options["places"] = shape, ["tmpfs", "disk"][: 1 + (shape == "large")]
        values = measure.tensors(shape, options["scale"])
        size = {"bytes": sum(value.nbytes for value in values.values()), "tensors": len(values)}
        other = {"dcp": torch_dcp, "patched dcp": torch_dcp, "limit": limits}.get(name)
        found = other(values, options) if other else megatron.run(values, first=not results)
        results[name][shape] = found | size
        if name == "stock":
            results["stock wide"][shape] = megatron.run_wide(values) | size
    return results


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    Ranks(1).run(lambda _: measure.touch_memory(20e9 * options["scale"]))
    for name in sys.argv[2:]:
        budget = {"NEMO_CKPT_FIX_GPU_SNAPSHOT_MB": 8192 * (name == "gpu snapshot")}
        patched = name in ("patched", "patched dcp", "gpu snapshot", "tenfold")
        job = Ranks(1, patched, measure.BACKEND, budget, deadline=900)
        (outcome,) = job.run(partial(contend, name, options))
        assert outcome.kind == "returned", f"{name}: {outcome}\n{outcome.log}"
        print("RESULT", json.dumps(outcome.value), flush=True)
