"""DistributedFusedAdam.state_dict(). On real Apex where there is a GPU, and on a stand-in."""

import pytest
import torch
import torch.distributed as dist

import nemo_ckpt_fix
from nemo_ckpt_fix.distributed import headroom
from nemo_ckpt_fix.transfer.host_copy import HostCopy
from rig import caught, in_rank, launch, values
from rig.adam import VARIANTS, bits, build, needs_apex, parameters, stock, train

ON_GPU = [pytest.mark.gpu, needs_apex]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_GPU)])
def device(request):
    return request.param


def on(device, function, **options):
    options["settings"] = {"gather_mb": 1, **options.get("settings", {})}
    return launch(function, backend="nccl" if device == "cuda" else "gloo", **options)


def assert_like_stock(adam):
    ours = adam.state_dict()
    assert nemo_ckpt_fix.status()["apex_state_dict"].state == "applied"
    with stock():
        assert bits(ours) == bits(adam.state_dict())
    return ours


def assert_loads(state_dict, source, fresh):
    with stock(), torch.no_grad():
        for mine, theirs in zip(parameters(fresh), parameters(source), strict=True):
            mine.copy_(theirs)
        fresh.load_state_dict(state_dict)
        again = fresh.state_dict()["state"]
    assert again.pop("step") == state_dict["state"]["step"]
    # Scaled states are rounded again as they are loaded.
    tolerance = 2e-3 if fresh.with_scaled_states else 0
    for index, states in again.items():
        torch.testing.assert_close(
            states, state_dict["state"][index], rtol=tolerance, atol=tolerance / 1e4
        )


@pytest.mark.parametrize("world", [1, 2])
def test_every_configuration_matches_stock_with_room_and_without(device, world):
    def compare(rank):
        for room in (True, False):
            in_rank.setattr(headroom, "make_room", lambda _, room=room: room or rank < world - 1)
            for variant in VARIANTS:
                print(variant, room)
                assert_like_stock(build(variant, device))  # Before the first step.
                adam = train(build(variant, device))
                assert_loads(assert_like_stock(adam), adam, build(variant, device))

    outcomes = on(device, compare, world=world)
    values(outcomes)
    fallback = "rank 1 has no room for NCCL; the optimizer's all-gather goes over gloo"
    assert (fallback in outcomes[0].log) == (world == 2)


def test_redundant_groups_each_gather_by_themselves(device):
    def compare(rank):
        sharded = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
        redundant = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
        groups = {"distributed_process_group": sharded, "redundant_process_group": redundant}
        adam = train(build("remainders", device, **groups))
        if rank < 2:  # The other group never calls, so any use of the world would hang.
            assert_loads(assert_like_stock(adam), adam, build("remainders", device, **groups))

    values(on(device, compare, world=4))


def test_results_are_fresh_and_format_1_is_left_alone(device):
    def check(rank):
        adam = train(build("stored", device))
        first = adam.state_dict()
        expected = bits(first)
        for index in range(len(parameters(adam))):
            tensor = first["state"][index]["exp_avg"].fill_(7)
            assert tensor.untyped_storage().nbytes() == tensor.nbytes
        assert bits(adam.state_dict()) == expected
        live = adam.state_dict(state_dict_format=1, gather_on_root=False)
        assert live["format"] == 1
        assert live["state"]["buckets"][0] is adam.state["buckets"][0]
        for bucket in live["state"]["buckets"]:
            bucket.exp_avg_shard = torch.full_like(bucket.exp_avg_shard, 3)
        assert assert_like_stock(adam)["state"][0]["exp_avg"].eq(3).all()

    values(on(device, check))


def test_training_goes_on_as_it_would_have(device):
    def check(rank):
        ends = []
        for interrupted in (False, True):
            adam = train(build("remainders", device))
            for param in parameters(adam):
                param.grad = torch.ones_like(param)
            if interrupted:
                adam.state_dict()
            torch.manual_seed(rank)
            adam.step()
            ends.append(bits(adam.state_dict()))
        return ends[0] == ends[1]

    assert values(on(device, check)) == [True, True]


def test_one_ranks_error_is_retried_if_transient_and_raised_on_all_if_not(device):
    def check(rank):
        adam = train(build("remainders", device))
        fetch, faults = HostCopy.fetch, []

        def faulty(self, *args):
            if faults and (fault := faults.pop()):
                raise fault
            fetch(self, *args)

        in_rank.setattr(HostCopy, "fetch", faulty)
        faults[:] = [torch.cuda.OutOfMemoryError("CUDA out of memory"), None, None] * (rank == 1)
        assert_like_stock(adam)
        assert not faults
        faults[:] = [ValueError("no such thing"), None] * (rank == 1)
        error = caught(adam.state_dict)
        assert_loads(assert_like_stock(adam), adam, build("remainders", device))
        assert isinstance(error, nemo_ckpt_fix.CheckpointError) and isinstance(error, ValueError)
        return str(error), type(error.__cause__)

    outcomes = on(device, check)
    message = "gathering the optimizer's state failed: rank 1: ValueError: no such thing"
    assert values(outcomes) == [(message, ValueError)] * 2
    assert outcomes[1].log.count("retry 1 of 3") == 1
