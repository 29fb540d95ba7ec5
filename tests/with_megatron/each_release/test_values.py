"""What a save writes is what its CRCs are of, and costs bounded memory on the way."""

import threading

import pytest
import torch

from rig import faults, mcore, run, values, verify
from rig.mcore import ShardedTensor, dc, folders, on_stock, save


def test_a_thread_keeps_changing_a_tensor_during_a_sync_save(tmp_path):
    def sharded(tensor):
        return {"w": ShardedTensor.from_rank_offsets("w", tensor)}

    def race(path, saves):
        tensor, stop, found = torch.ones(6_000_000), threading.Event(), []

        def change():
            while not stop.is_set():
                tensor.add_(1)

        threading.Thread(target=change, daemon=True).start()
        for _ in range(saves):
            before = float(tensor.min())
            save(sharded(tensor), path)
            loaded = dc.load(sharded(torch.zeros(len(tensor))), str(path))["w"]
            found.append(bool(before <= loaded.median() <= tensor.max()))
        stop.set()
        return found

    stock, patched = folders(tmp_path, "stock", "patched")
    assert values(on_stock(lambda _: race(stock, 1), world=1)) == [[True]]
    assert run(lambda _: race(patched, 4), world=1) == [[True] * 4]
    assert verify(patched).ok


def weights(step, convert=lambda tensor: tensor):
    return {
        f"w{i}": ShardedTensor.from_rank_offsets(
            f"w{i}", convert(torch.full((4096,), step + i % 4.0))
        )
        for i in range(40)
    }


def holds(path, step, convert=lambda tensor: tensor):
    loaded = dc.load(weights(0, convert), str(path))
    return all(loaded[key].float().equal(each.data) for key, each in weights(step).items())


@mcore.with_and_without_nvrx
def test_a_sync_save_transforms_few_tensors_before_it_writes(tmp_path, nvrx):
    """On a GPU, each of these calls dequantizes a weight."""

    def count(path):
        if not nvrx:
            mcore.without_nvrx()
        planner, calls, before = dc.strategies.torch.MCoreSavePlanner, [], []
        transform = planner.transform_object

        def doubling(self, item, data):
            data = transform(self, item, data)
            return (calls.append(1), data * 2)[1] if item.tensor_data else data

        planner.transform_object = doubling
        faults.on_storage(path, lambda _, name: ".distcp" in name and before.append(len(calls)))
        for step in (1, 2):
            save(weights(step, lambda tensor: tensor / 2), *folders(path, str(step)))
        return before[0] if before else None, holds(path / "2", 2)

    stock, patched = folders(tmp_path, "stock", "patched")
    if not mcore.OWN_ASYNC:
        assert values(on_stock(lambda _: count(stock), world=1))[0][0] <= 1
    ((before, right),) = run(lambda _: count(patched), world=1, settings={"threads": 2})
    assert before <= 2 and right


def to_fp8(tensor):
    return tensor.to(torch.float8_e4m3fn)


def to_an_unframed_dtype(tensor):
    return tensor.to(torch.int16).view(torch.uint16)


@pytest.mark.parametrize(("convert", "most"), [(to_fp8, 0), (to_an_unframed_dtype, 2)])
def test_a_sync_save_leaves_no_copies_to_the_paused_collector(tmp_path, convert, most):
    """torch.save of 2.6 leaves its tensor and its stream in a reference cycle."""
    if most and torch.__version__ < "2.6":
        pytest.skip("this torch saves no dtype that we do not frame")

    def most_held(_):
        torch_save, kept, held = torch.save, [], [0]

        def leaking(value, stream, *args, **kwargs):
            if isinstance(value, torch.Tensor):
                kept.append((value.untyped_storage(), stream))
                held.append(sum(bool(each.nbytes()) or not to.closed for each, to in kept))
            torch_save(value, stream, *args, **kwargs)

        torch.save = leaking
        save(weights(1, convert), tmp_path)
        return max(held), holds(tmp_path, 1, convert)

    ((held, right),) = run(most_held, world=1, settings={"threads": 2})
    assert held <= most and right
    assert run(lambda _: holds(tmp_path, 1, convert), world=1, patched=False) == [True]
