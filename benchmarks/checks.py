"""Times, on two ranks, the looks for state that is left behind, and the seal of safetensors.

The state is that of plain.py, with a counter and six numbers for each tensor, as torchtitan's
optimizer has them.
"""

import json
import sys
from functools import partial
from pathlib import Path

import measure
import phases
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from measure import medians, scratch, timed
from plain import on_ranks, state_of

from nemo_ckpt_fix.checkpoint import divergent, load, unread

LOOKS = {
    "divergent": [(divergent, "find")],
    "unread": [(load.Load, "note_plan"), (unread, "reads_of"), (unread, "left_behind")],
}


def optimizer_of(model):
    numbers = {"lr": 0.1, "betas": (0.9, 0.95), "eps": 1e-8, "decay": 0.1, "fused": True, "id": 0}
    return {key: {"step": torch.ones((), device=measure.DEVICE), **numbers} for key in model}


def repeated(once, options):
    """Medians, of as many runs on each rank."""
    once()
    return medians(once, options | {"seconds": float("inf")})


def looks(folder, options, _):
    state = {"model": state_of(options["scale"] / 2), "rng": torch.get_rng_state()}
    state["optimizer"] = optimizer_of(state["model"])

    def once():
        with phases.clocked(LOOKS) as spent:
            save = timed(partial(dcp.save, state, checkpoint_id=folder))
            restore = timed(partial(dcp.load, state, checkpoint_id=folder))
        # The look ends in a round. A rank that comes early would have waited in the next one.
        looked = torch.tensor(spent["divergent"])
        dist.all_reduce(looked, dist.ReduceOp.MIN)
        return {
            "save_s": save, "load_s": restore,
            "look_in_save_percent": 100 * looked.item() / save,
            "look_in_load_percent": 100 * spent["unread"] / restore,
        }  # fmt: skip

    return repeated(once, options)


def shards(folder, options, _):
    state = state_of(options["scale"] / 2)

    def once():
        writer = dcp.HuggingFaceStorageWriter(folder, save_distributed=True)
        save = timed(partial(dcp.save, state, storage_writer=writer))
        dist.barrier()
        reader = dcp.HuggingFaceStorageReader(folder)
        assert len(list(Path(folder).iterdir())) == 2
        return {"save_s": save, "load_s": timed(partial(dcp.load, state, storage_reader=reader))}

    return repeated(once, options)


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    for name, function, patched in (
        ("torch's format", looks, True),
        ("sharded safetensors: stock", shards, False),
        ("sharded safetensors: patched", shards, True),
    ):
        with scratch(options["tmpfs"]) as folder:
            found = on_ranks(partial(function, folder, options), 2, patched)
        print("RESULT", json.dumps({name: found}), flush=True)
