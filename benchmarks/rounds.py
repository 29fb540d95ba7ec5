"""Counts the rounds and bytes of a save on 2 to 16 CPU ranks, and times a round and the set-up."""

import json
import os
import tempfile
import time
from collections import Counter
from functools import partial

import torch.distributed as dist

from nemo_ckpt_fix.demo import shims
from nemo_ckpt_fix.demo.ranks import Ranks
from nemo_ckpt_fix.distributed import connect

dc = shims.import_megatron()
UPSTREAMS = ("barrier", "drafted", "all_reduce", "broadcast", "gather", "all_gather", "scatter")


def count(folder, rank):
    from nemo_ckpt_fix.demo import model

    shims.without_gpu()
    dist.barrier()
    began, descriptors = time.perf_counter(), len(os.listdir("/proc/self/fd"))
    channel = connect.channel_of(dist.group.WORLD)
    found = {"connect_ms": 1e3 * (time.perf_counter() - began)}
    found["descriptors"] = len(os.listdir("/proc/self/fd")) - descriptors
    exchange, tally = channel.exchange, Counter()

    def counted(step, *args, **kwargs):
        whose, before = "upstream" if step.startswith(UPSTREAMS) else "added", channel.bytes_sent
        result = exchange(step, *args, **kwargs)
        tally.update({f"{whose}_rounds": 1, f"{whose}_bytes": channel.bytes_sent - before})
        return result

    channel.exchange = counted
    dc.save(model.state(1, tensors=100, size=16), folder)
    channel.exchange = exchange
    assert model.loaded_step(folder, 100, 16) == 1
    began = time.perf_counter()
    for _ in range(100):
        exchange("timed")
    return found | dict(tally) | {"round_ms": 10 * (time.perf_counter() - began)}


if __name__ == "__main__":
    for world in (2, 4, 8, 16):
        with tempfile.TemporaryDirectory() as folder:
            outcomes = Ranks(world).run(partial(count, folder))
        assert all(each.kind == "returned" for each in outcomes), [each.log for each in outcomes]
        most = {key: max(each.value[key] for each in outcomes) for key in outcomes[0].value}
        print("RESULT", json.dumps({f"{world} ranks": most}), flush=True)
