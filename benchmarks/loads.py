"""Times loads: stock, patched, three peers that read their own format, and raw reads.

A peer is left out unless it is installed:
pip install safetensors fastsafetensors runai-model-streamer
"""

import importlib.util
import json
import os
import shutil
import statistics
import sys
import tempfile
import zlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import measure
import torch
import torch.distributed as dist
from measure import DEVICE, medians, scratch, sharded, timed

from nemo_ckpt_fix.demo import shims
from nemo_ckpt_fix.demo.ranks import Ranks
from nemo_ckpt_fix.format import records
from nemo_ckpt_fix.storage.verify import verify
from nemo_ckpt_fix.transfer import buffers

dc = shims.import_megatron()
if not measure.GPU:
    shims.without_gpu()

import phases  # noqa: E402

FILES = 8
WITHOUT_FAST = "patched, without zlib-ng"


def by_megatron(folder, into, shape):
    return partial(dc.load, sharded(into, shape), folder)


def by_safetensors(files, into):
    from safetensors.torch import load_file

    for file in files:
        for key, value in load_file(file, device=DEVICE).items():
            into[key].copy_(value)


def by_fastsafetensors(files, into):
    from fastsafetensors import SafeTensorsFileLoader, SingleGroup

    loader = SafeTensorsFileLoader(SingleGroup(), "cuda:0" if measure.GPU else "cpu", nogds=True)
    loader.add_filenames({0: files})
    arrived = loader.copy_files_to_device()
    for key, value in into.items():
        value.copy_(arrived.get_tensor(key))
    measure.synchronize()
    arrived.close()
    loader.close()


def by_runai_model_streamer(files, into):
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files(files)
        for key, value in streamer.get_tensors():
            into[key].copy_(value)


def by_raw_reads(files, _, check=len):
    """As many threads as ours, each with its own stretch of the data."""
    spans = [(file, at) for file in files for at in range(0, os.path.getsize(file), buffers.SLAB)]
    count = buffers.thread_count()

    def read(index):
        block = bytearray(buffers.SLAB)
        for file, at in spans[index * len(spans) // count : (index + 1) * len(spans) // count]:
            with open(file, "rb", buffering=0) as stream:
                check(memoryview(block)[: os.preadv(stream.fileno(), [block], at)])

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(read, range(count)))


def by_verify(files, _):
    assert verify(Path(files[0]).parent).ok


PEERS = {
    "safetensors": by_safetensors, "fastsafetensors": by_fastsafetensors,
    "runai_model_streamer": by_runai_model_streamer,
}  # fmt: skip
#: These read our files, and fill no tensor.
READERS = {
    "raw reads": by_raw_reads, "raw reads with CRC": partial(by_raw_reads, check=records.crc32),
    "verify": by_verify,
}  # fmt: skip


def write(folder, shape, scale, peers, rank):
    values = measure.tensors(shape, scale)
    dc.save(sharded(values, shape), folder)
    for index in range(FILES if peers else 0):
        from safetensors.torch import save_file

        save_file(dict(list(values.items())[index::FILES]), f"{folder}/{index}.safetensors")
    return {"bytes": sum(value.nbytes for value in values.values()), "tensors": len(values)}


def evict(folder):
    for file in Path(folder).iterdir():
        with open(file, "rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sum_each(values):
    return torch.stack([value.sum() for value in values.values()])


def time_once(name, folder, shape, into, sums):
    ending = "*.distcp" if name in READERS else "*.safetensors"
    files, other = sorted(map(str, Path(folder).glob(ending))), (PEERS | READERS).get(name)
    torch._foreach_zero_(list(into.values()))
    load = partial(other, files, into) if other else by_megatron(folder, into, shape)
    with phases.clocked() as spent:
        seconds = timed(lambda: (load(), measure.synchronize()))
    assert name in READERS or torch.equal(sums, sum_each(into))
    return {"load_s": seconds} | ({"planning_s": seconds - spent["read"]} if spent else {})


def contend(name, folder, shape, scale, options, rank):
    if name == WITHOUT_FAST:
        records.crc32 = zlib.crc32
    into, found = measure.tensors(shape, scale), {}
    once = partial(time_once, name, folder, shape, into, sum_each(into))
    with measure.memory_peaks(found, "load"):
        first = once()
    slow = first["load_s"] > options["seconds"]
    return found | (first if slow or scale > options["scale"] else medians(once, options))


def from_a_cold_disk(names, repeats, folder, scale, rank):
    """In turns, since a virtual disk's speed depends on what it has just done."""
    into = measure.tensors("large", scale)
    sums, times = sum_each(into), {name: [] for name in names}
    for name in names * repeats:
        evict(folder)
        times[name].append(time_once(name, folder, "large", into, sums)["load_s"])
    return {name: statistics.median(each) for name, each in times.items()}


def on_four_ranks(folder, shape, options, rank):
    """All at once, as users run them. The slowest rank's times."""
    values, times = measure.tensors(shape, options["scale"] / 4), defaultdict(list)
    for _ in range(4):
        path = [tempfile.mkdtemp(dir=folder)]
        dist.broadcast_object_list(path)
        for name, call in (("save_s", dc.save), ("load_s", dc.load)):
            once = partial(call, sharded(values, shape), path[0])
            dist.barrier()
            times[name].append(timed(lambda once=once: (once(), dist.barrier())))
        if rank == 0:
            shutil.rmtree(path[0])
    # The first also starts stock's helper.
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def on_ranks(function, *arguments, patched=True, world=1):
    ranks = Ranks(world, patched, measure.BACKEND, deadline=900)
    outcome, *_ = ranks.run(partial(function, *arguments))
    assert outcome.kind == "returned", f"{arguments}: {outcome}\n{outcome.log}"
    return outcome.value


def cold(options):
    with scratch(options["disk"]) as folder:
        on_ranks(write, folder, "large", options["scale"], [])
        rest = folder, options["scale"]
        found = on_ranks(from_a_cold_disk, ["stock"], 1, *rest, patched=False)
        names = ["raw reads", "patched", "verify"]
        found |= on_ranks(from_a_cold_disk, names, options["repeats"], *rest)
    print("RESULT", json.dumps(found), flush=True)


def from_memory(options):
    peers = [name for name in PEERS if importlib.util.find_spec(name)]
    peers = peers if "safetensors" in peers else []
    for shape in measure.SHAPES:
        found, scale = {}, options["scale"]
        with scratch(options["tmpfs"]) as folder:
            own = peers if shape != "stacked" else []
            size = on_ranks(write, folder, shape, scale, own)
            ours = ["patched", *[WITHOUT_FAST] * (records.CRC_LIBRARY != "zlib")]
            for name in (*ours, "stock", *own, "raw reads", "raw reads with CRC"):
                arguments = name, folder, shape, scale, options
                found[name] = size | on_ranks(contend, *arguments, patched=name in ours)
        for name in ("patched", "stock"):
            with scratch(options["tmpfs"]) as folder:
                four = on_ranks(
                    on_four_ranks, folder, shape, options, patched=name == "patched", world=4
                )
            found[name] |= {f"four_{key}": value for key, value in four.items()}
        if shape == "large":
            with scratch(options["tmpfs"]) as folder:
                size = on_ranks(write, folder, shape, 10 * scale, [])
                found["tenfold"] = size | on_ranks(
                    contend, "patched", folder, shape, 10 * scale, options
                )
        print("RESULT", json.dumps({shape: found}), flush=True)


if __name__ == "__main__":
    {"memory": from_memory, "cold": cold}[sys.argv[2]](json.loads(sys.argv[1]))
