"""Megatron-LM's own preparation of fsdp_dtensor, whose offsets a later save takes over."""

import functools
import importlib
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from rig import faults, mcore, run
from rig.training import checkpointing

# Only now: the releases that have no training code also run on a torch that has no such module.
dtensors = importlib.import_module("torch.distributed.tensor")

#: How many of six rows rank 0 has in each save. Rank 1's first tensor never changes.
SPLITS = (4, 4, 1, 4, 1)
CONFIG = SimpleNamespace(
    gated_linear_unit=False, num_moe_experts=0, swiglu=False, num_experts=0, mtp_num_layers=0
)
SWIGLU = {"swiglu": True, "gated_linear_unit": True, "activation_func": torch.nn.functional.silu}
FSDP = "megatron.core.distributed.fsdp.src.megatron_fsdp"


def shard(mesh, split, first=0):
    """Six rows that count up from `first`, of which rank 0 has `split`."""
    rows = (torch.arange(6.0) + first).split([split, 6 - split])[dist.get_rank()].clone()
    return dtensors.DTensor.from_local(rows, mesh, [dtensors.Shard(0)], shape=(6,), stride=(1,))


def read_by_stock(paths, *keys):
    def values_in(path):
        dcp.load(state := {"model": {key: torch.zeros(6) for key in keys}}, checkpoint_id=path)
        return [each.tolist() for each in state["model"].values()]

    return run(lambda _: list(map(values_in, paths)), world=1, patched=False)[0]


def test_they_are_used_again_only_while_no_ranks_shapes_change(tmp_path):
    def play(paths):
        mesh, model = dtensors.init_device_mesh("cpu", (2,)), torch.nn.Module()
        gathers, counts = [], []
        faults.on_collectives(lambda _, name: gathers.append(name))
        for step, (path, split) in enumerate(zip(paths, SPLITS, strict=True)):
            state = {"model": {"even": shard(mesh, 3, step), "uneven": shard(mesh, split, step)}}
            gathers.clear()
            state = checkpointing.preprocess_fsdp_dtensor_state_dict(CONFIG, state, model)
            counts.append(gathers.count("all_gather_object"))
            dcp.save(state, checkpoint_id=path)
            dist.barrier()
        return counts

    stock, ours = ([side / str(n) for n in range(5)] for side in mcore.folders(tmp_path, "a", "b"))
    assert run(lambda _: play(stock), patched=False) == [[2] * 5] * 2
    assert run(lambda _: play(ours)) == [[2, 0, 2, 0, 0]] * 2
    found = read_by_stock(ours + stock, "even", "uneven")
    assert found == [[list(range(step, step + 6))] * 2 for step in range(5)] * 2


def test_they_are_found_afresh_if_upstream_splits_the_same_tensors_otherwise(tmp_path):
    gated = SimpleNamespace(**vars(CONFIG) | SWIGLU)

    def play(paths):
        mesh, model = dtensors.init_device_mesh("cpu", (2,)), torch.nn.Module()
        uneven = importlib.import_module(f"{FSDP}.uneven_dtensor")
        torch.Tensor.cuda = lambda tensor: tensor  # Upstream's check moves its flags there.

        def split_and_validate(split, *_, **__):
            uneven.validate_uneven_dtensor(tensor := shard(mesh, split))
            return {"w": tensor}, None

        for path, split in zip(paths, (4, 1), strict=True):
            checkpointing.handle_swiglu_in_state_dict = functools.partial(split_and_validate, split)
            state = {"model": {"w": shard(mesh, 3, first=100)}}
            state = checkpointing.preprocess_fsdp_dtensor_state_dict(gated, state, model)
            dcp.save(state, checkpoint_id=path)

    stock, ours = ([side / "0", side / "1"] for side in mcore.folders(tmp_path, "a", "b"))
    run(lambda _: play(stock), patched=False)
    run(lambda _: play(ours))
    assert read_by_stock(ours + stock, "w") == [[list(range(6))]] * 4
