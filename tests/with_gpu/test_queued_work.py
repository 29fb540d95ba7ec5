"""A save holds what the program had produced, though the GPU has yet to do the work."""

import functools

import pytest
import torch
from torch.distributed.checkpoint import filesystem

from rig import launch, mcore, plain, run, values
from rig.mcore import ShardedTensor, dc

pytestmark = pytest.mark.gpu

SHAPE = (512, 1024)


def keep_busy():
    """About half a second of work, on the current stream."""
    square = torch.ones(8192, 8192, device="cuda")
    for _ in range(25):
        square @ square


def arriving(value, dtype=torch.float32):
    """A tensor in host memory that will hold `value` once the current stream comes to it."""
    target = torch.zeros(SHAPE, dtype=dtype).pin_memory()
    source = torch.full(SHAPE, value, device="cuda").to(dtype)
    keep_busy()
    return target.copy_(source, non_blocking=True)


def on_a_side_stream(value):
    with torch.cuda.stream(torch.cuda.Stream()):
        return arriving(value)


def strided_on_a_side_stream(value):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(SHAPE[::-1], device="cuda").T
        keep_busy()
        return tensor.add_(value)


KINDS = {
    "offloaded": arriving,
    "side stream": on_a_side_stream,
    "strided": lambda value: arriving(value).view(SHAPE[::-1]).T,
    "strided on the GPU": strided_on_a_side_stream,
    "FP8": lambda value: arriving(value, torch.float8_e4m3fn),
}


def saved_values(parent, mode, kinds):
    found = {}
    for kind in kinds:
        for value in (1.0, 2.0):  # The second save finds its plan and its buffers ready.
            (path,) = mcore.folders(parent, f"{kind} {value}")
            tensor = KINDS[kind](value)
            mcore.save({"w": ShardedTensor.from_rank_offsets("w", tensor)}, path, mode)
            into = ShardedTensor.from_rank_offsets("w", torch.zeros(SHAPE, dtype=tensor.dtype))
            found[kind, value] = dc.load({"w": into}, str(path))["w"].float().unique().tolist()
    return found


@pytest.mark.parametrize("mode", mcore.MODES)
def test_tensors_that_are_still_arriving(tmp_path, mode):
    stock, patched = mcore.folders(tmp_path, "stock", "patched")
    options = {"world": 1, "backend": "nccl"}
    (found,) = run(lambda _: saved_values(patched, mode, KINDS), **options)
    assert found == {(kind, value): [value] for kind, value in found}
    if mode == "sync" and mcore.OWN_ASYNC:
        outcomes = mcore.on_stock(lambda _: saved_values(stock, mode, ["offloaded"]), **options)
        assert list(values(outcomes)[0].values()) == [[1], [2]]


@pytest.mark.parametrize("mode", mcore.MODES)
def test_what_upstream_serializes_and_what_a_factory_queues(tmp_path, mode):
    def save(_):
        def build(key, *_):
            return ShardedTensor.from_rank_offsets(key, arriving(5.0))

        for _ in range(2):
            sharded = {
                "common": arriving(3.0),
                "object": dc.mapping.ShardedObject("object", arriving(4.0), (1,), (0,)),
                "built": dc.mapping.ShardedTensorFactory("built", None, build, lambda x: x),
            }
            mcore.save(sharded, tmp_path, mode)
        sharded["built"] = ShardedTensor.from_rank_offsets("built", torch.zeros(SHAPE))
        loaded = dc.load({key: sharded[key] for key in ("object", "built")}, str(tmp_path))
        return [loaded[key].unique().tolist() for key in sharded]

    assert values(launch(save, world=1, backend="nccl")) == [[[3], [4], [5]]]


def test_a_local_checkpoint_of_nvrx(tmp_path):
    local = "nvidia_resiliency_ext.checkpointing.local"
    managers = pytest.importorskip(f"{local}.ckpt_managers.local_manager")
    states = pytest.importorskip(f"{local}.basic_state_dict")

    def save(path, is_async=False):
        manager, found = managers.LocalCheckpointManager(path), []
        for step in (1, 2, 3):
            tensor = torch.zeros(SHAPE, device="cuda")
            keep_busy()
            state = states.BasicTensorAwareStateDict({"w": tensor.add_(step)})
            if request := manager.save(state, step, is_async):
                tensor.zero_()
                queue = plain.nvrx_core.AsyncCallsQueue(persistent=False)
                queue.schedule_async_request(request)
                queue.maybe_finalize_async_calls(blocking=True)
            assert manager.find_latest() == step
            found.append(manager.load()[0].state_dict["w"].unique().tolist())
        return found

    stock, patched, background = mcore.folders(tmp_path, "stock", "patched", "async")
    options, right = {"world": 1, "backend": "nccl"}, [[[1], [2], [3]]]
    assert run(lambda _: save(stock), patched=False, **options) != right
    assert run(lambda _: save(patched), **options) == right
    assert run(lambda _: save(background, is_async=True), **options) == right


@pytest.mark.parametrize("mode", mcore.MODES)
def test_with_another_tools_writing_function(tmp_path, mode):
    def save(_):
        for module in (filesystem, mcore.filesystem_async):
            module._write_item = functools.partial(module._write_item)
        return saved_values(tmp_path, mode, KINDS)

    (found,) = run(save, world=1, backend="nccl")
    assert found == {(kind, value): [value] for kind, value in found}


@pytest.mark.skipif(mcore.OWN_ASYNC, reason="this release's planner dequantizes nothing")
def test_a_sync_save_dequantizes_one_weight_at_a_time(tmp_path):
    class Quantized(torch.Tensor):
        def dequantize(self):
            return self.as_subclass(torch.Tensor) * 2

    def sharded(make):
        return {f"w{i}": ShardedTensor.from_rank_offsets(f"w{i}", make(i)) for i in range(40)}

    def weights_held(path):
        state = sharded(lambda i: torch.full(SHAPE, i / 2, device="cuda").as_subclass(Quantized))
        before = torch.cuda.memory_allocated()
        mcore.save(state, path)
        peak = torch.cuda.max_memory_allocated() - before
        loaded = dc.load(sharded(lambda _: torch.zeros(SHAPE)), str(path))
        assert [each.unique().item() for each in map(loaded.get, state)] == list(range(40))
        return peak // loaded["w0"].nbytes

    stock, patched = mcore.folders(tmp_path, "stock", "patched")
    (theirs,) = run(lambda _: weights_held(stock), world=1, backend="nccl", patched=False)
    assert run(lambda _: weights_held(patched), world=1, backend="nccl") == [1] <= [theirs]
