"""GPU_SNAPSHOT_MB. Each test overwrites the tensors as soon as save returns."""

import os
import pickle
import threading

import pytest
import torch

from nemo_ckpt_fix.transfer.drain import Drain
from rig import caught, faults, in_rank, mcore, run
from rig.mcore import LARGE, state

pytestmark = pytest.mark.gpu

MIB = 1 << 20
#: LARGE takes that many MiB, in whole slabs.
ALL = 96


def snapshot(step, path):
    """The request, and how many MiB more the GPU has held since."""
    sharded = state(step, **LARGE, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    request = mcore.request(sharded, path)
    for index in range(LARGE["tensors"]):
        sharded[f"w{index}"].data.zero_()
    return request, (torch.cuda.max_memory_allocated() - before) // MIB


def finish(request):
    queue = mcore.new_queue()
    queue.schedule_async_request(request)
    queue.maybe_finalize_async_calls(blocking=True)


def hold_up_the_drain():
    """Until the event that it returns is set."""
    move, go = Drain._move, threading.Event()
    in_rank.setattr(Drain, "_move", staticmethod(lambda *args: (go.wait(), move(*args))))
    return go


@pytest.mark.parametrize(
    ("settings", "used"),
    [
        ({}, 0),
        ({"gpu_snapshot_mb": 40}, 32),
        ({"gpu_snapshot_mb": 1000}, ALL),
        ({"gpu_snapshot_mb": 1000, "headroom_mb": 10**6}, 0),
    ],
)
def test_it_keeps_to_its_budget_and_gives_the_memory_back(tmp_path, settings, used):
    paths = mcore.folders(tmp_path, "1", "2", "3")

    def save(rank):
        requests, peaks = zip(*map(snapshot, (1, 2, 3), paths), strict=True)
        for request in requests:
            finish(request)
        return peaks[0], torch.cuda.memory_allocated() // MIB

    assert run(save, backend="nccl", settings=settings) == [(used, 0)] * 2
    assert [mcore.reload(path, **LARGE) for path in paths] == [1, 2, 3]


def test_it_leaves_nccl_its_headroom_save_after_save(tmp_path):
    def save(rank):
        finish(snapshot(1, tmp_path)[0])  # So that CUDA has loaded all that it needs.
        torch.cuda.empty_cache()
        state(0, **LARGE, device="cuda")  # The cache now has room for the state itself.
        kept, found = state(0, **LARGE, device="cuda"), []
        held = mcore.model.fill_gpu(256 + 56)
        del kept
        for step in (2, 3, 4):
            request, peak = snapshot(step, tmp_path)
            finish(request)
            found.append((peak, torch.cuda.mem_get_info()[0] >= 256 * MIB))
        del held
        return found

    settings = {"gpu_snapshot_mb": 1000, "headroom_mb": 256}
    assert run(save, world=1, backend="nccl", settings=settings) == [[(48, True)] * 3]
    assert mcore.reload(tmp_path, 1, **LARGE) == 4


@pytest.mark.parametrize("writer", ["thread", "fork", "pickle"])
def test_whoever_writes_waits_for_the_drain(tmp_path, writer):
    def save(rank):
        go = hold_up_the_drain()
        request, _ = snapshot(5, tmp_path)
        threading.Timer(0.5, go.set).start()
        if writer == "thread":
            return finish(request)
        function, arguments = request.async_fn, request.async_fn_args
        if writer == "pickle":
            arguments = pickle.loads(pickle.dumps(arguments))
        if (child := os.fork()) == 0:
            function(*arguments)
            os._exit(0)
        os.waitpid(child, 0)
        for finalizer in request.finalize_fns:
            finalizer()

    run(save, world=1, backend="nccl", settings={"gpu_snapshot_mb": 1000})
    assert mcore.reload(tmp_path, 1, **LARGE) == 5


def test_a_drain_that_fails_leaves_the_old_checkpoint(tmp_path):
    def fail(*_):
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")

    def save(rank):
        finish(snapshot(1, tmp_path)[0])
        if rank == 1:
            in_rank.setattr(Drain, "_move", staticmethod(fail))
        return str(caught(finish, snapshot(2, tmp_path)[0]))

    errors = run(save, backend="nccl", settings={"gpu_snapshot_mb": 1000})
    assert all("ECC error" in each for each in errors)
    assert mcore.reload(tmp_path, **LARGE) == 1


@pytest.mark.parametrize("keep_mb", ["", 0])
def test_a_graph_is_captured_while_the_snapshot_drains_and_is_written(tmp_path, keep_mb):
    def capture(rank):
        go = hold_up_the_drain()
        queue, (request, _) = mcore.new_queue(), snapshot(5, tmp_path)
        queue.schedule_async_request(request)
        value, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            go.set()
            faults.wait_for(lambda: not queue.async_calls[0].async_caller.job.running)
            value += 1
        graph.replay()
        queue.maybe_finalize_async_calls(blocking=True)
        return value.tolist()

    settings = {"gpu_snapshot_mb": 1000, "keep_mb": keep_mb}
    assert run(capture, world=1, backend="nccl", settings=settings) == [[1] * 4]
    assert mcore.reload(tmp_path, 1, **LARGE) == 5
