"""What sits next to training on the GPU: snapshots, pinned memory, the guard, and doctor."""

import itertools
import json
import os

import pytest
import torch
import torch.distributed as dist

import nemo_ckpt_fix
from nemo_ckpt_fix.demo.ranks import Ranks
from nemo_ckpt_fix.distributed.lockstep import LockStep
from nemo_ckpt_fix.fixes.dcp.async_saves import HostFlags
from nemo_ckpt_fix.transfer import buffers
from rig import command, in_rank, launch, mcore, run, values, verify
from rig.mcore import LARGE, state

pytestmark = pytest.mark.gpu

MANY = {"tensors": 400, "size": 30_000}


@pytest.mark.parametrize("pinning", ["works", "fails"])
def test_snapshots_hold_while_the_gpu_moves_on_and_the_process_forks(tmp_path, pinning):
    paths = mcore.folders(tmp_path, "1", "2", "3", "4")

    def save(rank):
        if pinning == "fails":
            in_rank.setattr(buffers, "_PORTABLE", 1 << 30)  # No such flag, so CUDA refuses.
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
        assert (nemo_ckpt_fix.release_memory() > 0) == (pinning == "works")
        assert nemo_ckpt_fix.release_memory() == 0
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


def test_a_flag_reaches_a_group_that_is_not_redirected():
    def vote(rank):
        group = dist.new_group()

        def as_upstream(torch):
            flag = torch.tensor([rank + 1], device=torch.cuda.current_device())
            torch.distributed.all_reduce(flag, group=group)
            total = flag.item()
            torch.distributed.broadcast(tensor=flag.fill_(rank), src=1, group=group)
            return total, flag.item()

        return as_upstream(torch), LockStep("voting").run(lambda _: as_upstream(HostFlags(torch)))

    assert run(vote, backend="nccl") == [((3, 1), (3, 1))] * 2


def test_saves_on_the_last_gpu_make_no_context_on_another(tmp_path):
    """With one GPU it shows only that quantized tensors and inference mode work."""

    class Quantized(torch.Tensor):
        def dequantize(self):
            # Transformer Engine allocates like this, on the thread's current GPU.
            return self.as_subclass(torch.Tensor) * torch.full((), 2, device="cuda")

    def save(rank):
        torch.cuda.set_device(last := torch.cuda.device_count() - 1)
        found = []
        for mode, inference in itertools.product(mcore.MODES, (True, False)):
            sharded = state(1, device="cuda")
            sharded["w0"].data = (sharded["w0"].data / 2).as_subclass(Quantized)
            with torch.inference_mode(inference):
                mcore.save(sharded, tmp_path, mode)
            found.append(mcore.loaded_step(tmp_path))
        return found, any(map(torch._C._cuda_hasPrimaryContext, range(last)))

    assert values(Ranks(world=1, uses_gpu=True).run(save)) == [([1] * 4, False)]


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
