"""A training script for any launcher: it resumes, then saves each step, sync and async in turn.

    job.py FOLDER LAST_STEP

With NEMO_CKPT_FIX_DISABLE=all it runs on stock.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def train(folder, last, after_step=lambda step: None):
    from nemo_ckpt_fix import on_save, status
    from rig import mcore

    mcore.shims.without_gpu()
    if status()["filesystem_async"].state != "applied":
        mcore.fork_the_manager()
    rank, records = dist.get_rank(), []
    stop = on_save(records.append)
    done = [int(path.parent.name) for path in Path(folder).glob("*/metadata.json")]
    resumed = torch.tensor(max(done, default=0))
    dist.broadcast(resumed, 0)
    if resumed:
        assert mcore.loaded_step(Path(folder, str(int(resumed)))) == resumed
    for step in range(int(resumed) + 1, last + 1):
        (path,) = mcore.folders(folder, str(step))
        mcore.save(mcore.state(step), path, "sync" if step % 2 else "temporal")
        after_step(step)
    stop()
    dist.barrier()
    return {"rank": rank, "resumed": int(resumed), "transports": [e.transport for e in records]}


def pause_if_asked(step):
    if step == int(os.environ.get("PAUSE_AT", "0")):
        print("PAUSED", flush=True)
        time.sleep(600)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    # As in a job on NCCL, where nothing else has needed gloo's interface.
    if os.environ.get("FORGET_INTERFACE"):
        del os.environ["GLOO_SOCKET_IFNAME"]
    if later := os.environ.get("LATER_INTERFACE"):
        os.environ["GLOO_SOCKET_IFNAME"] = later
    found = train(sys.argv[1], int(sys.argv[2]), pause_if_asked)
    found["restarts"] = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    print("RESULT", json.dumps(found), flush=True)
    dist.destroy_process_group()
