"""Times real Apex's state_dict(), stock and patched, and the guard's cost on a warm group."""

import json
import os
import sys
import time
import timeit
from functools import partial

import measure
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg

import nemo_ckpt_fix
from nemo_ckpt_fix.demo.ranks import Ranks
from rig import adam as rig


def gather(variant, threads, scale, rank):
    torch.set_num_threads(threads)
    shapes = [(4096, 4096)] * max(round(40 * scale), 1)  # 12 bytes a parameter: 8.05 GB.
    adam = rig.train(rig.build(variant, "cuda", shapes, bucket_cap_mb=100), steps=1)
    adam.zero_grad()
    found, results = {}, {}
    for name, switch in (("stock", nemo_ckpt_fix.uninstall), ("patched", nemo_ckpt_fix.install)):
        switch()
        times = []
        for _ in range(2):
            results[name] = None
            dist.barrier()
            measure.synchronize()
            with measure.memory_peaks({} if times else found, name):
                began = time.perf_counter()
                results[name] = adam.state_dict()["state"]
                times.append(time.perf_counter() - began)
        found[f"{name}_first_s"], found[f"{name}_s"] = times
    torch.set_num_threads(8)
    found["bytes"] = 0
    for index in range(len(shapes)):
        for key, tensor in results["stock"][index].items():
            assert torch.equal(tensor, results["patched"][index][key])
            found["bytes"] += tensor.nbytes
    for name in results:
        found[f"{name}_host_mib"] -= found["bytes"] / measure.MIB
    return found


def guard(rank):
    """Alternating, and the least of many: the difference is far smaller than the noise."""
    flag, best = torch.ones(1, device=measure.DEVICE), {}
    # With one rank NCCL launches nothing, but gloo wakes a thread, at a cost that varies widely.
    group = dist.new_group(backend="nccl" if measure.GPU else "fake")
    for _ in range(30):
        for name, enable in (("stock_us", ""), ("patched_us", "nccl_guard")):
            nemo_ckpt_fix.uninstall()
            os.environ["NEMO_CKPT_FIX_ENABLE"] = enable
            nemo_ckpt_fix.install()
            each = timeit.timeit(lambda: dist.all_reduce(flag, group=group), number=1000) * 1000
            best[name] = min(best.get(name, each), each)
    return best


if __name__ == "__main__":
    scale, cores = json.loads(sys.argv[1])["scale"], len(os.sched_getaffinity(0))
    runs = {"guard": (1, guard)}
    if measure.GPU and not rig.needs_apex.args[0]:
        runs |= {
            "apex, 1 thread": (1, partial(gather, "stored", 1, scale)),
            "apex, all cores": (1, partial(gather, "stored", cores, scale)),
            "apex, remainders, 1 thread": (1, partial(gather, "remainders", 1, scale)),
            "apex, two ranks, 1 thread": (2, partial(gather, "stored", 1, scale)),
        }
    for name, (world, function) in runs.items():
        outcomes = Ranks(world, backend=measure.BACKEND, deadline=600, hang_after=30).run(function)
        assert all(each.kind == "returned" for each in outcomes), [each.log for each in outcomes]
        print("RESULT", json.dumps({name: outcomes[0].value}), flush=True)
