"""Slow is not dead, every wait ends, and ranks that meet again can save again."""

import os
import re
import signal
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from nemo_ckpt_fix.demo import ranks
from rig import caught, faults, kinds, launch, mcore, run, values
from rig.mcore import MODES, dc, folders, loaded_step, on_stock, reload, save, state

SHORT = {"timeout": 2}


def slow_down(path, verbs, seconds):
    fired = faults.Counter()

    def step(verb, where):
        if verb in verbs and re.search(r"__1_\d+\.distcp$", where) and fired.add():
            time.sleep(seconds)

    faults.on_storage(path, step)
    return fired


@pytest.mark.parametrize(("verb", "mode"), [("write", mcore.DEFAULT), ("fsync", "sync")])
def test_one_system_call_for_much_data_outlasts_the_deadline(tmp_path, verb, mode):
    def crawl(rank):
        save(state(1), tmp_path)
        fired = slow_down(tmp_path, [verb], 2.6)
        save(state(2, size=100_000), tmp_path, mode)
        return fired.value

    assert run(crawl, settings=SHORT) == [0, 1]
    assert reload(tmp_path, size=100_000) == 2


def test_a_commit_on_slow_storage_outlasts_the_deadline(tmp_path):
    def crawl(rank):
        save(state(1), tmp_path)
        faults.on_storage(tmp_path, lambda verb, _: verb == "rename" and time.sleep(0.35))
        save(state(2), tmp_path)

    run(crawl, settings=SHORT)
    assert reload(tmp_path) == 2


def test_a_slow_load_is_no_error_and_a_stuck_one_is(tmp_path):
    mcore.write_checkpoint(tmp_path, 1, tensors=8)

    def crawl(rank):
        planner, pause = dc.strategies.torch.MCoreLoadPlanner, [0.4 * rank]
        resolve = planner.resolve_tensor
        planner.resolve_tensor = lambda *args: time.sleep(pause[0]) or resolve(*args)
        slow = loaded_step(tmp_path, tensors=8)
        pause[0] = 4 * rank
        error = caught(loaded_step, tmp_path, tensors=1)
        pause[0] = 0
        dist.barrier()
        return slow, "gave up after 2 s waiting for rank 1" in str(error), loaded_step(tmp_path)

    assert run(crawl, settings=SHORT) == [(1, True, 1)] * 2


def test_the_groups_time_out_is_raised_after_the_first_save(tmp_path):
    def late(rank, parent):
        first, second = folders(parent, "1", "2")
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
        save(state(1), first)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=60))
        time.sleep(4 * rank)
        save(state(2), second)

    run(lambda rank: late(rank, tmp_path))
    assert reload(tmp_path / "2") == 2


@pytest.mark.parametrize("absent", [0, 2])
@pytest.mark.parametrize("connected", [False, True])
def test_one_rank_misses_a_save_and_all_meet_again(tmp_path, absent, connected):
    first, missed, last = folders(tmp_path, "1", "2", "3")

    def miss(rank):
        cached = mcore.strategy(**{"cached_metadata": True} if mcore.CACHES_PLANS else {})
        parallel = mcore.fully_parallel.FullyParallelSaveStrategyWrapper
        options = {"sharded_strategy": parallel(cached, dist.new_group(), True)}
        for _ in range(3 * connected):
            save(state(1), first, **options)
        if rank != absent:
            assert f"waiting for rank {absent}" in str(caught(save, state(2), missed, **options))
        dist.barrier()
        for mode in MODES:
            save(state(3), last if absent else missed, mode, **options)

    run(miss, world=3, settings=SHORT)
    assert reload(last if absent else missed, 3) == 3


@pytest.mark.parametrize("connected", [False, True])
def test_the_stores_host_is_stopped(tmp_path, connected):
    mcore.write_checkpoint(tmp_path, 1)

    def stop(rank):
        if connected:
            loaded_step(tmp_path)
        dist.barrier()
        if rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(0.2)
        return str(caught(save, state(2), tmp_path))

    first, second = launch(stop, settings=SHORT, hang_after=0, deadline=40)
    assert first.kind == "hung"
    assert "rendezvous store" in second.value
    assert reload(tmp_path) == 1


def test_a_rank_is_killed_while_its_data_loader_lives_on(tmp_path):
    def die(rank, path):
        save(state(1), *folders(path, "1"))
        if rank == 1:
            if os.fork() == 0:
                time.sleep(60)
                os._exit(0)
            ranks.start_hang_clock()
            os.kill(os.getpid(), signal.SIGKILL)
        # The second call must not wait for it either.
        return [str(caught(save, state(2), *folders(path, "2"))) for _ in range(2)]

    stock, patched = folders(tmp_path, "stock", "patched")
    assert kinds(on_stock(lambda rank: die(rank, stock))) == ["hung", "died"]
    first, _ = launch(lambda rank: die(rank, patched), hang_after=20)
    assert all("rank 1 died or stopped answering" in each for each in values([first])[0])
    assert reload(patched / "1") == 1
