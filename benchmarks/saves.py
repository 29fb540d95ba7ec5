"""Times one megatron-core's saves and loads, stock and patched. run.py starts it once a release.

Megatron is imported at the top, as in a training script: stock's helper processes import it again.
"""

import inspect
import json
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import measure
import torch
import torch.distributed.checkpoint as dcp
from measure import median, timed

from nemo_ckpt_fix.cli.demo import shims
from nemo_ckpt_fix.cli.demo.ranks import Job
from nemo_ckpt_fix.storage import buffers, segments
from nemo_ckpt_fix.storage.verify import verify

dc = shims.import_megatron()
if not measure.GPU:
    shims.without_gpu()


@contextmanager
def scratch(parent):
    folder = tempfile.mkdtemp(prefix="bench-", dir=parent)
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def in_both_places(save, options):
    return {
        f"{place}_s": median(partial(save, options[place]), options["repeats"])
        for place in ("tmpfs", "disk")
    }


def sharded(values):
    return {key: dc.ShardedTensor.from_rank_offsets(key, value) for key, value in values.items()}


def our_file_count(values):
    return segments.file_count(sum(value.nbytes for value in values.values()), 1)


class Megatron:
    def __init__(self, name, options):
        self.options, self.wide, self.nvrx = options, name.endswith("wide"), name == "nvrx"
        self.queue = dc.strategies.async_utils.AsyncCallsQueue()
        if self.nvrx:
            from nvidia_resiliency_ext.checkpointing.async_ckpt.core import AsyncCallsQueue

            self.queue = AsyncCallsQueue()
        chooses = "async_strategy" in inspect.signature(dc.save).parameters
        self.choice = {"async_strategy": "nvrx" if self.nvrx else "mcore"} if chooses else {}

    def save(self, values, parent):
        writers = {"thread_count": our_file_count(values)} if self.wide else {}
        strategy = dc.strategies.torch.TorchDistSaveShardedStrategy("torch_dist", 1, **writers)
        with scratch(parent) as folder:
            seconds = timed(partial(dc.save, sharded(values), folder, strategy))
            assert verify(Path(folder), quick=True).ok
        return seconds

    def save_async(self, values, step, step_seconds, peaks):
        """The pause, all training time lost, the total, and the time that loading it takes."""
        with scratch(self.options["tmpfs"]) as folder:
            state = sharded(values)
            measure.settle()
            with measure.memory_peaks(peaks, "async"):
                began = time.perf_counter()
                request = dc.save(state, folder, async_sharded_save=True, **self.choice)
                self.queue.schedule_async_request(request)
                pause, steps = time.perf_counter() - began, 0
                while self.queue.get_num_unfinalized_calls():
                    step()
                    steps += 1
                    self.queue.maybe_finalize_async_calls()
                total = time.perf_counter() - began
            into = {key: torch.zeros_like(value) for key, value in values.items()}
            load = timed(partial(dc.load, sharded(into), folder))
            assert all(torch.equal(into[key], values[key]) for key in values)
        return pause, total - steps * step_seconds, total, load

    def run(self, values, first):
        found, repeats = {}, self.options["repeats"]
        if first and not self.nvrx:
            with measure.memory_peaks(found, "sync"):
                found["first_s"] = self.save(values, self.options["tmpfs"])
        if not self.nvrx:
            found |= in_both_places(partial(self.save, values), self.options)
        if self.wide:
            return found
        counter = torch.zeros(1, device=measure.DEVICE)

        def step():
            for _ in range(2000):
                counter.add_(1)

        runs = []
        for _ in range(repeats + 1):
            step_seconds = median(partial(timed, step), 15)
            peaks = found if first and not runs else {}
            runs.append(self.save_async(values, step, step_seconds, peaks))
        found["first_pause_s"], found["step_s"] = runs[0][0], step_seconds
        for name, *column in zip(
            ("pause_s", "lost_s", "async_s", "load_s"), *runs[1:], strict=True
        ):
            found[name] = median(column.pop, repeats)
        return found


def torch_dcp(values, options):
    def save(parent):
        with scratch(parent) as folder:
            seconds = timed(partial(dcp.save, values, checkpoint_id=folder))
            assert len(dcp.FileSystemReader(folder).read_metadata().storage_data) == len(values)
        return seconds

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

    def write(parent):
        with scratch(parent) as folder, ThreadPoolExecutor(threads) as pool:
            return timed(lambda: list(pool.map(fill, [f"{folder}/{i}" for i in range(threads)])))

    found = in_both_places(write, options)
    copies = {
        k: torch.zeros_like(v, device="cpu", pin_memory=measure.GPU) for k, v in values.items()
    }

    def copy():
        for key, value in values.items():
            copies[key].copy_(value, non_blocking=True)
        measure.settle()

    return found | {"pause_s": median(partial(timed, copy), 3)}


def contend(name, options, rank):
    if name == "tenfold":
        values, found = measure.tensors("large", 10 * options["scale"]), {}
        with measure.memory_peaks(found, "sync"):
            found["tmpfs_s"] = Megatron(name, options).save(values, options["tmpfs"])
        return {"large": found}
    results, megatron = {}, Megatron(name, options)
    for shape in ("large", "mixed"):
        values = measure.tensors(shape, options["scale"])
        other = {"dcp": torch_dcp, "limit": limits}.get(name)
        found = other(values, options) if other else megatron.run(values, first=not results)
        size = sum(value.nbytes for value in values.values())
        results[shape] = found | {"bytes": size, "tensors": len(values)}
    return results


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    for name in sys.argv[2:]:
        job = Job(1, name in ("patched", "tenfold"), measure.BACKEND, deadline=900)
        (outcome,) = job.run(partial(contend, name, options))
        assert outcome.kind == "returned", f"{name}: {outcome}\n{outcome.log}"
        print("RESULT", json.dumps({name: outcome.value}), flush=True)
