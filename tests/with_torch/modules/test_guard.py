"""The guard's bookkeeping. That it cures anything can only be shown in tests/with_gpu."""

import torch
import torch.distributed as dist

import nemo_ckpt_fix
from nemo_ckpt_fix.fixes import nccl_guard
from rig import in_rank, run


def test_it_looks_once_for_each_group_and_collective_and_can_be_removed():
    def train(rank):
        looks, first_use = [], nccl_guard._first_use
        in_rank.setattr(
            nccl_guard, "_first_use", lambda group, use: (looks.append(use), first_use(group, use))
        )
        value, other = torch.ones(1), dist.new_group()
        for group in (None, None, other, other):
            dist.all_reduce(value, group=group)
            dist.broadcast(value, 0, group=group)
        nemo_ckpt_fix.warm_up([other])
        nemo_ckpt_fix.uninstall()
        dist.all_reduce(value, group=dist.new_group())
        return value.item(), looks

    expected = (32, ["allreduce", "broadcast"] * 2)
    assert run(train, settings={"enable": "nccl_guard"}) == [expected] * 2
    assert run(train) == [(32, [])] * 2
