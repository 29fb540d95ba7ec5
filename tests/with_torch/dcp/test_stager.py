"""async_save without a stager of the caller's, which gets our snapshot."""

import collections
import pickle
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import nemo_ckpt_fix
from rig import launch, plain, run, values
from rig.plain import on_stock

pytestmark = plain.has_stagers
LARGE = 5_000_000


def state(step, device="cpu"):
    """Tensors that cross slabs, and values of every kind that is left to torch's own stager."""

    def filled(*shape, dtype=torch.float32):
        numbers = torch.arange(torch.Size(shape).numel(), device=device) % 251
        return (numbers * step).to(dtype).view(shape)

    model = collections.OrderedDict(
        large=filled(LARGE), parameter=torch.nn.Parameter(filled(3, 5)), strided=filled(4, 6).T,
        odd=filled(7, dtype=torch.uint8), half=filled(9, dtype=torch.bfloat16), scalar=filled(),
        empty=filled(0, 2), part=filled(10)[2:5],
    )  # fmt: skip
    nested = [filled(2), {"inner": filled(3)}, [step]]
    others = {"nested": nested, "pair": (step, [step]), "numbers": [step, step]}
    return plain.state(step, device=device) | {"model": model} | others


def flattened(node):
    if isinstance(node, dict | list | tuple):
        children = node.values() if isinstance(node, dict) else node
        return [leaf for child in children for leaf in flattened(child)]
    return [getattr(node, "_local_tensor", node)]


def holds(step, path):
    loaded = state(0)
    dcp.load(loaded, checkpoint_id=path)
    pairs = zip(flattened(loaded), flattened(state(step)), strict=True)
    return all(a.equal(b) if torch.is_tensor(a) else a == b for a, b in pairs)


def save_and_train_on(path, device, **options):
    """Change every value before the save's thread is let go."""
    saved, go = state(1, device), threading.Event()
    plan = dcp.FileSystemWriter.prepare_local_plan
    dcp.FileSystemWriter.prepare_local_plan = lambda *args: go.wait() and plan(*args)
    future = dcp.async_save(saved, checkpoint_id=path, **options)
    for leaf in filter(torch.is_tensor, flattened(saved)):
        leaf.detach().fill_(7)
    saved["numbers"].clear()
    saved["pair"][1].clear()
    go.set()
    future.result()
    dist.barrier()


WAYS = {
    "by its path": lambda path: {},
    "with a writer": lambda path: {"storage_writer": dcp.FileSystemWriter(path, thread_count=2)},
    "left to stock": lambda path: {"use_collectives": False},
}


@pytest.mark.parametrize("way", WAYS)
def test_it_saves_the_values_of_the_call_and_the_index_that_stock_does(tmp_path, way):
    def job(path):
        return lambda _: save_and_train_on(path, "cpu", **WAYS[way](path))

    def index_in(path):
        found = pickle.loads(min(path.glob("*.metadata")).read_bytes())
        return found.state_dict_metadata, found.planner_data

    ours, stocks = tmp_path / "ours", tmp_path / "stocks"
    run(job(ours))
    values(on_stock(job(stocks)))
    assert index_in(ours) == index_in(stocks)
    assert values(on_stock(lambda _: (holds(1, ours), holds(1, stocks)))) == [(True, True)] * 2


def test_nan_is_found_before_the_copy(tmp_path):
    def job(rank):
        saved = state(1)
        saved["model"]["parameter"].data[0, 0] = torch.nan if rank else 0
        dcp.async_save(saved, checkpoint_id=tmp_path).result()

    assert "HOLDS NaN" not in on_stock(job)[0].log
    assert "'model.parameter' HOLDS NaN" in launch(job)[0].log
    assert plain.reload(tmp_path) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [0, 64])
def test_pinned_memory_is_kept_for_the_next_save(tmp_path, budget):
    def job(_):
        group = dist.new_group(backend="gloo")
        dcp.async_save(state(2, "cuda"), checkpoint_id=tmp_path, process_group=group).result()
        save_and_train_on(tmp_path, "cuda", process_group=group)
        return nemo_ckpt_fix.release_memory()

    assert values(on_stock(job, backend="nccl", hang_after=60)) == [0, 0]
    kept = run(job, backend="nccl", settings={"gpu_snapshot_mb": budget})
    assert all(4 * LARGE <= each < 8 * LARGE for each in kept)
    assert values(on_stock(lambda _: holds(1, tmp_path))) == [True] * 2
