"""Launchers, Python builds, process groups and threads that stock survives."""

import functools
import mmap
import os
import threading

import pytest
import torch
import torch.distributed as dist

from rig import faults, launch, mcore, run, values
from rig.mcore import MINOR, dc, folders, loaded_step, on_stock, reload, save, state

QUICK = {"timeout": 10}


def both(function, tmp_path, **options):
    """What function(rank, folder) returns patched, which is what it returns on stock."""
    stock, patched = folders(tmp_path, "stock", "patched")
    theirs = values(on_stock(lambda rank: function(rank, stock), hang_after=20, **options))
    assert run(lambda rank: function(rank, patched), settings=QUICK, **options) == theirs
    return theirs


def save_in_both_modes(parent, **options):
    # Stock's persistent worker would take seconds to start.
    for step, mode in enumerate(("sync", "temporal"), 1):
        save(state(step), *folders(parent, mode), mode, **options)
    return loaded_step(parent / "sync"), loaded_step(parent / "temporal")


def test_agents_that_have_counted_different_numbers_of_restarts(tmp_path):
    def restarted(rank, parent):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)
        return save_in_both_modes(parent)

    assert both(restarted, tmp_path) == [(1, 2)] * 2


def test_a_store_that_outlives_jobs_of_other_sizes_which_died_half_way(tmp_path):
    def job(rank, step, absent=()):
        # Only torch's own keys are new, as under torchrun.
        group_store = dist.FileStore(str(tmp_path / "store"), -1)
        dist.distributed_c10d._world.pg_map[dist.group.WORLD] = "gloo", group_store
        if rank in absent:
            faults.wait_for(lambda: False)
        if absent:
            threading.Timer(0.5, os._exit, [1]).start()
        save(state(step), path)

    (path,) = folders(tmp_path, "ckpt")
    for step, (world, absent) in enumerate([(2, [0]), (3, []), (3, [1]), (2, []), (3, [])]):
        play = functools.partial(job, step=step, absent=absent)
        outcomes = launch(play, world=world, settings=QUICK, hang_after=0.2 if absent else None)
        if not absent:
            values(outcomes)
            assert reload(path, world) == step


def test_a_python_that_was_built_for_an_old_system(tmp_path):
    def bare(rank, parent):
        del os.memfd_create, mmap.MADV_HUGEPAGE
        return save_in_both_modes(parent)

    assert both(bare, tmp_path) == [(1, 2)] * 2


def wrap_groups():
    """As slime does: torch does not know the stand-in, and wrapped functions swap it back."""

    class StandIn(dist.ProcessGroup):
        def __init__(self, group):
            super().__init__(group.rank(), group.size())
            self.group = group

    def unwrapping(function, *args, **kwargs):
        def real(value):
            return value.group if isinstance(value, StandIn) else value

        return function(*map(real, args), **{name: real(each) for name, each in kwargs.items()})

    queries = "get_rank get_world_size get_backend get_global_rank get_process_group_ranks"
    for name in f"{queries} all_gather_object all_gather all_reduce broadcast barrier".split():
        setattr(dist, name, functools.partial(unwrapping, getattr(dist, name)))
    return StandIn(dist.new_group())


def test_a_stand_in_for_a_process_group(tmp_path):
    def round_trip(rank, path):
        mcore.pretend_cuda_is_the_cpu()
        group, parallel = wrap_groups(), mcore.fully_parallel
        saving = parallel.FullyParallelSaveStrategyWrapper(mcore.strategy(), group)
        save(mcore.replicated(3), path, sharded_strategy=saving)
        base = dc.strategies.torch.TorchDistLoadShardedStrategy()
        # Stock 0.7 never waits for its broadcasts.
        algorithm = "broadcast" if MINOR > 7 else "gather_object"
        loading = parallel.FullyParallelLoadStrategyWrapper(base, group, exchange_algo=algorithm)
        own_group = {"process_group": group} if MINOR >= 21 else {}
        loaded = dc.load(mcore.replicated(0), str(path), loading, **own_group)
        return all(torch.equal(loaded[key], each.data) for key, each in mcore.replicated(3).items())

    assert both(round_trip, tmp_path) == [True, True]


def test_a_save_under_inference_mode_and_then_one_outside_it(tmp_path):
    def twice(rank, parent):
        first, second = folders(parent, "1", "2")
        with torch.inference_mode():
            save(state(1), first, "temporal")
        save(state(2), second, "temporal")
        return loaded_step(first), loaded_step(second)

    if torch.__version__ >= "2.13":  # Older gloo cannot work in that mode; NCCL can.
        assert both(twice, tmp_path) == [(1, 2)] * 2
    else:
        assert run(lambda rank: twice(rank, tmp_path)) == [(1, 2)] * 2


ALONE = {
    "zarr": mcore.HAS_ZARR,
    "nothing": MINOR <= 9,
    "no collective": MINOR >= 18,
    "a group of one": MINOR >= 18,
}


@pytest.mark.skipif(not any(ALONE.values()), reason="every load of this release needs all ranks")
@pytest.mark.parametrize("way", [way for way, possible in ALONE.items() if possible] or [None])
def test_one_rank_loads_by_itself(tmp_path, way):
    options = {"sharded_strategy": ("zarr", 1)} if way == "zarr" else {}
    (path,) = folders(tmp_path, "ckpt")
    run(lambda _: save(mcore.replicated(3) | {"step": 3}, path, **options))

    def alone(rank, _):
        strategy, own = None, [dist.new_group([each]) for each in range(2)][rank]
        if way == "a group of one":
            base = dc.strategies.torch.TorchDistLoadShardedStrategy()
            strategy = mcore.fully_parallel.FullyParallelLoadStrategyWrapper(base, own)
        if rank == 0:
            return None
        if way == "nothing":
            return dc.load({}, str(path))["step"]
        loaded = dc.load(mcore.replicated(0), str(path), strategy, validate_access_integrity=False)
        return loaded["r0"][1].item()

    assert both(alone, tmp_path) == [None, 3]


def test_a_thread_saves_while_another_is_writing(tmp_path):
    def together(rank, parent):
        slow, quick = folders(parent, "slow", "quick")
        hold = faults.Hold(slow)
        background = threading.Thread(target=save, args=(state(1), slow))
        background.start()
        faults.wait_for(lambda: hold.held.value)
        (parent / f"held{rank}").touch()
        faults.wait_for(lambda: len(list(parent.glob("held*"))) == 2)
        threading.Timer(1.5, hold.release).start()
        save(state(2), quick)
        background.join()
        return loaded_step(slow), loaded_step(quick)

    if MINOR <= 19:  # Stock shares one results queue, or one count of calls, between the two.
        assert run(lambda rank: together(rank, tmp_path), settings=QUICK) == [(1, 2)] * 2
    else:
        assert both(together, tmp_path) == [(1, 2)] * 2
