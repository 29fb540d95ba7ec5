"""Writes the directories in tests/stored/RELEASE, with that release on the PYTHONPATH.

    cd tests/stored/RELEASE && python ../write.py

It was run for 0.3.0 with torch 2.13, once on megatron-core 0.16 and once on 0.21 with
nvidia-resiliency-ext 0.7.1. What is there must never be written again: it stands for users' data.
"""

import importlib
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from nemo_ckpt_fix import DamagedCheckpointError
from nemo_ckpt_fix.testing import shims
from nemo_ckpt_fix.testing.ranks import Job

dc = shims.import_megatron()
model = importlib.import_module("nemo_ckpt_fix.testing.model")
SHAPE = {"tensors": 2, "size": 8}


def save(step, path):
    os.makedirs(path, exist_ok=True)
    dc.save(model.state(step, **SHAPE), path)


def with_common_file(_):
    save(1, "common_file")
    save(1, "replaced")
    save(2, "replaced")


def by_torch(rank):
    dcp.save({"step": 1, f"w{rank}": torch.arange(4.0) + rank}, checkpoint_id="torch")


def killed_in_its_commit(_):
    def kill(event, arguments):
        if event == "os.rename" and str(arguments[0]).endswith("new/.metadata"):
            os._exit(9)

    save(1, "unfinished")
    sys.addaudithook(kill)
    save(2, "unfinished")


def with_a_damage_note(rank):
    for step in (10, 20):
        save(step, f"noted/step_{step}")
    if rank == 0:
        shard = Path("noted/step_20/__0_0.distcp")
        values = model.state(20, **SHAPE)["w0"].data.numpy().tobytes()
        shard.write_bytes(shard.read_bytes().replace(values, bytes(len(values))))
    dist.barrier()
    with suppress(DamagedCheckpointError):
        model.loaded_step("noted/step_20", **SHAPE)


def with_common_in_the_index(_):
    save(1, "common_in_index")


def local(_):
    managers = "nvidia_resiliency_ext.checkpointing.local.ckpt_managers.local_manager"
    aware = importlib.import_module(f"{dc.__name__}.tensor_aware_state_dict")
    model.pretend_cuda_is_the_cpu()
    state, _ = aware.MCoreTensorAwareStateDict.from_state_dict(model.state(1, **SHAPE), "atomic")
    importlib.import_module(managers).LocalCheckpointManager("local").save(state, 1)


if __name__ == "__main__":
    older = with_common_file, by_torch, killed_in_its_commit, with_a_damage_note
    for write in older if shims.has_own_async() else (with_common_in_the_index, local):
        print(Job().run(lambda rank, write=write: (shims.without_gpu(), write(rank))))
