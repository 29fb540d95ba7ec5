"""Megatron-LM's own preparation of fsdp_dtensor, whose offsets a later save takes over."""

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


def test_they_are_used_again_only_while_no_ranks_shapes_change(tmp_path):
    def play(rank, paths):
        mesh, model, gathers, counts = (
            dtensors.init_device_mesh("cpu", (2,)),
            torch.nn.Module(),
            [],
            [],
        )
        faults.on_collectives(lambda _, name: gathers.append(name))

        def shard(step, split):
            rows = (torch.arange(6.0) + step).split([split, 6 - split])[rank].clone()
            places = [dtensors.Shard(0)]
            return dtensors.DTensor.from_local(rows, mesh, places, shape=(6,), stride=(1,))

        for step, (path, split) in enumerate(zip(paths, SPLITS, strict=True)):
            state = {"model": {"even": shard(step, 3), "uneven": shard(step, split)}}
            gathers.clear()
            state = checkpointing.preprocess_fsdp_dtensor_state_dict(CONFIG, state, model)
            counts.append(gathers.count("all_gather_object"))
            dcp.save(state, checkpoint_id=path)
            dist.barrier()
        return counts

    def values_in(path):
        state = {"model": {"even": torch.zeros(6), "uneven": torch.zeros(6)}}
        dcp.load(state, checkpoint_id=path)
        return [each.tolist() for each in state["model"].values()]

    stock, ours = ([side / str(n) for n in range(5)] for side in mcore.folders(tmp_path, "a", "b"))
    assert run(lambda rank: play(rank, stock), patched=False) == [[2] * 5] * 2
    assert run(lambda rank: play(rank, ours)) == [[2, 0, 2, 0, 0]] * 2
    (found,) = run(lambda _: list(map(values_in, ours + stock)), world=1, patched=False)
    assert found == [[list(range(step, step + 6))] * 2 for step in range(5)] * 2


def test_they_are_found_afresh_if_upstream_splits_the_same_tensors_otherwise(tmp_path):
    swiglu = {
        "swiglu": True,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
    }
    gated = SimpleNamespace(**vars(CONFIG) | swiglu)

    def play(rank, paths):
        mesh, model = dtensors.init_device_mesh("cpu", (2,)), torch.nn.Module()

        def shard(rows):
            return dtensors.DTensor.from_local(
                rows, mesh, [dtensors.Shard(0)], shape=(6,), stride=(1,)
            )

        for path, split in zip(paths, (4, 1), strict=True):
            rows = torch.arange(6.0).split([split, 6 - split])[rank].clone()
            checkpointing.handle_swiglu_in_state_dict = lambda *_, rows=rows, **__: (
                {"w": shard(rows)},
                None,
            )
            state = {"model": {"w": shard(torch.zeros(3))}}
            dcp.save(
                checkpointing.preprocess_fsdp_dtensor_state_dict(gated, state, model),
                checkpoint_id=path,
            )

    def value_in(path):
        dcp.load(state := {"model": {"w": torch.zeros(6)}}, checkpoint_id=path)
        return state["model"]["w"].tolist()

    stock, ours = ([side / "0", side / "1"] for side in mcore.folders(tmp_path, "a", "b"))
    run(lambda rank: play(rank, stock), patched=False)
    run(lambda rank: play(rank, ours))
    (found,) = run(lambda _: list(map(value_in, ours + stock)), world=1, patched=False)
    assert found == [list(range(6))] * 4
