"""A save reuses an earlier one's plan only where stock, which plans anew, would write the same."""

import pytest
import torch
import torch.distributed as dist

from rig import caught, mcore, run, values
from rig.mcore import MODES, ShardedTensor, dc, folders, on_stock, save

#: What the last rank does differently in each save. Each comes twice, and the second is a reuse.
CHANGES = ["", "a new key", "another dtype", "strided", "swapped", "tied", "another replica", ""]


def changed(step, change):
    rank, last = dist.get_rank(), dist.get_rank() == 1
    a, b, c = (torch.arange(24.0).view(4, 6) + 100 * step + 10 * rank + i for i in range(3))
    if last and change == "strided" and mcore.MINOR > 7:  # 0.7 refuses it.
        a = a.T.contiguous().T
    if last and change == "tied":
        c = b
    layers = (1, 0) if last and change == "swapped" else (0, 1)
    main = int(change == "another replica")
    own = a.double() if last and change == "another dtype" else a
    found = {
        "a": ShardedTensor.from_rank_offsets("a", a, (0, rank, 2)),
        "own": ShardedTensor.from_rank_offsets(f"own{rank}", own + 1),
        "shared": ShardedTensor.from_rank_offsets("shared", a + 2, replica_id=int(rank != main)),
        "object": dc.mapping.ShardedObject("object", (step, rank), (2,), (rank,)),
    }
    for name, layer, data in zip("bc", layers, (b, c), strict=True):
        offsets = (0, layer, 2), (1, rank, 2)
        found[name] = ShardedTensor.from_rank_offsets("stacked", data, *offsets, prepend_axis_num=1)
    if last and change == "a new key":
        found["new"] = ShardedTensor.from_rank_offsets("new", a + 3)
    return found


def everything_in(path):
    wanted = dc.load_tensors_metadata(str(path))
    for each in wanted.values():
        each.data = torch.zeros(each.local_shape, dtype=each.dtype)
    wanted |= {i: dc.mapping.ShardedObject("object", None, (2,), (i,)) for i in range(2)}
    loaded = dc.load(wanted, str(path))
    return {key: (v.dtype, v.tolist()) if torch.is_tensor(v) else v for key, v in loaded.items()}


@pytest.mark.parametrize(("mode", "parallel"), [(MODES[0], False), (MODES[1], True)])
def test_changes_on_one_rank(tmp_path, mode, parallel):
    changes = [each for each in CHANGES for _ in range(2)]
    ours, stock = (
        folders(side, *map(str, range(len(changes)))) for side in folders(tmp_path, "a", "b")
    )

    def play(paths, mode):
        module, shown = dc.strategies.torch, []
        plan = module.MCoreSavePlanner.create_local_plan

        def noting(planner):
            shown.append(len(planner.state_dict))
            return plan(planner)

        module.MCoreSavePlanner.create_local_plan = noting
        for step, (path, change) in enumerate(zip(paths, changes, strict=True)):
            strategy = mcore.strategy()
            if parallel:
                strategy = mcore.fully_parallel.FullyParallelSaveStrategyWrapper(
                    strategy, dist.group.WORLD
                )
            save(changed(step, change), path, mode, sharded_strategy=strategy)
        return shown

    shown = run(lambda _: play(ours, mode))[0]
    values(on_stock(lambda _: play(stock, "sync"), hang_after=20))
    (found,) = values(
        on_stock(lambda _: [list(map(everything_in, s)) for s in (ours, stock)], world=1)
    )
    assert found[0] == found[1]
    new = 8 if mcore.MINOR > 7 else 6  # There the fourth is the first again.
    assert all(again < first for first, again in zip(shown[:new:2], shown[1:new:2], strict=True))
    assert shown[-2] == shown[1]  # The first structure, after six others.


def test_a_structure_that_was_refused_is_refused_again(tmp_path):
    def overlapping():
        return {"a": ShardedTensor.from_rank_offsets("a", torch.ones(4), (0, 0, 2))}

    def play(_):
        errors = [caught(save, overlapping(), path) for path in folders(tmp_path, "a", "b")]
        return [isinstance(each, mcore.CheckpointingException) for each in errors]

    assert run(play, world=1) == values(on_stock(play, world=1)) == [[True, True]]


def test_a_writer_that_is_replaced_between_two_saves(tmp_path):
    def play(_):
        mcore.fork_the_manager()
        save(mcore.state(1), tmp_path, "temporal")
        mcore.shims.adapt_write_item()
        writer = mcore.filesystem_async.FileSystemWriterAsync
        theirs = writer.preload_tensors if hasattr(writer, "preload_tensors") else None
        writer.preload_tensors = staticmethod(lambda *args, **named: theirs(*args, **named))
        save(mcore.state(2), tmp_path, "temporal")

    run(play)
    assert mcore.reload(tmp_path) == 2
