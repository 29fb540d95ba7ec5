"""What sits next to training on the GPU: snapshots, pinned memory, the guard, and doctor."""

import json
import os

import pytest
import torch
import torch.distributed as dist

import nemo_ckpt_fix
from nemo_ckpt_fix.storage.verify import verify
from nemo_ckpt_fix.transfer import buffers
from rig import command, launch, mcore, run, values
from rig.mcore import LARGE, state

pytestmark = pytest.mark.gpu

MANY = {"tensors": 400, "size": 30_000}


@pytest.mark.parametrize("pinning", ["works", "fails"])
def test_snapshots_hold_while_the_gpu_moves_on_and_the_process_forks(tmp_path, pinning):
    paths = mcore.folders(tmp_path, "1", "2", "3", "4")

    def save(rank):
        if pinning == "fails":
            buffers._PORTABLE = 1 << 30  # No such flag, so CUDA really refuses.
        queue = mcore.new_queue()
        for step, path in enumerate(paths[:3], 1):
            sharded = state(step, **LARGE, device="cuda")
            queue.schedule_async_request(mcore.request(sharded, path))
            for index in range(LARGE["tensors"]):
                sharded[f"w{index}"].data.zero_()
            if step == 2:
                queue.maybe_finalize_async_calls(blocking=True)
                if os.fork() == 0:  # As a data loader does, before pooled slabs are reused.
                    os._exit(0)
        mcore.save(state(4, **LARGE, device="cuda"), paths[3])
        queue.maybe_finalize_async_calls(blocking=True)
        assert nemo_ckpt_fix.release_memory() > 0 == nemo_ckpt_fix.release_memory()
        assert torch.ones(3, device="cuda").sum().item() == 3
        return [mcore.loaded_step(path, **LARGE) for path in paths]

    outcomes = launch(save, world=1, backend="nccl")
    assert values(outcomes) == [[1, 2, 3, 4]]
    assert ("cannot pin host memory" in outcomes[0].log) == (pinning == "fails")


@pytest.mark.parametrize("mode", mcore.MODES)
def test_many_small_tensors_from_both_devices_have_right_values_and_crcs(tmp_path, mode):
    def mixed(step):
        sharded = state(step, **MANY, device="cuda")
        for index in range(0, MANY["tensors"], 7):
            sharded[f"w{index}"].data = sharded[f"w{index}"].data.cpu()
        return sharded

    run(lambda rank: mcore.save(mixed(5), tmp_path, mode), backend="nccl")
    assert verify(tmp_path).ok
    assert mcore.reload(tmp_path, **MANY) == 5


def test_guard_leaves_compilation_and_graph_capture_working():
    def train(rank):
        assert nemo_ckpt_fix.status()["nccl_guard"].state == "applied"

        @torch.compile(fullgraph=True, backend="aot_eager")
        def step(value):
            doubled = value * 2
            dist.all_reduce(doubled)
            return doubled + 1

        compiled = step(torch.ones(4, device="cuda")).tolist()
        value, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
        # The guard sees this group's first all_reduce during the capture.
        with torch.cuda.graph(graph):
            dist.all_reduce(value)
        graph.replay()
        graph.replay()
        return compiled, value.tolist()

    settings = {"enable": "nccl_guard", "headroom_mb": 10**6}
    assert run(train, backend="nccl", settings=settings) == [([5] * 4, [4] * 4)] * 2


@pytest.mark.parametrize("network", ["Socket", "NoSuchNetwork"])
def test_doctor_starts_nccl_or_says_that_retrying_cannot_help(network):
    loopback = {"NCCL_NET": network, "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    done = command("doctor", "--json", **loopback)
    nccl = next(each for each in json.loads(done.stdout)["checks"] if each["check"] == "nccl")
    if network == "Socket":
        assert (done.returncode, nccl["result"]) == (0, "ok"), done.stdout
    else:
        assert done.returncode == 1
        assert "retrying cannot help" in nccl["detail"]
