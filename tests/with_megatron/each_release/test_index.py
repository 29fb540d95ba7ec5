"""Nothing is committed until every record in the index lies within its file, whoever wrote it."""

import os
import resource
import signal

import pytest
import torch

import nemo_ckpt_fix
from rig import caught, faults, mcore, run
from rig.mcore import MODES, ShardedTensor, folders, leftovers, on_stock, reload, save, state

modes = pytest.mark.parametrize("mode", MODES)
#: Without our writer, upstream's does the writing and we only commit.
writers = pytest.mark.parametrize("disable", ["", "filesystem_async"])


@writers
@mcore.with_and_without_nvrx
def test_one_of_a_ranks_threads_hits_a_size_limit(tmp_path, disable, nvrx):
    def one_large_tensor(rank, path):
        mcore.fork_the_manager()
        if not nvrx:
            mcore.without_nvrx()
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        if rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, resource.RLIM_INFINITY))
        large = ShardedTensor.from_rank_offsets("large", torch.ones(100_000), (0, rank, 2))
        strategy = mcore.strategy(thread_count=4)
        try:
            save(state(2) | {"large": large}, path, sharded_strategy=strategy)
        except Exception as error:
            return str(error)

    stock, patched = folders(tmp_path, "stock", "patched")
    if not mcore.OWN_ASYNC:  # torch's writer loses the error, unless the caller's thread meets it.
        outcomes = on_stock(lambda rank: one_large_tensor(rank, stock), hang_after=5)
        assert all(each.kind == "raised" or each.value is None for each in outcomes)
    if disable and mcore.MINOR <= 13:
        pytest.skip("this release's own writer hangs on it")
    mcore.write_checkpoint(patched, 1)
    first, second = run(lambda rank: one_large_tensor(rank, patched), settings={"disable": disable})
    assert first and first == second
    assert disable or "rank 1: OSError: [Errno 27] File too large" in first
    assert (reload(patched), leftovers(patched)) == (1, [])


@writers
@pytest.mark.parametrize("replacing", [False, True])
def test_a_file_is_shorter_than_its_writer_said(tmp_path, disable, replacing):
    def lose_the_end(rank, path):
        def step(verb, where):
            if verb == "create" and where.endswith(".metadata.tmp"):
                shard = max(path.glob("__1_*.distcp"), key=lambda each: each.stat().st_mtime_ns)
                os.truncate(shard, os.path.getsize(shard) - 1)

        mcore.fork_the_manager()
        faults.on_storage(path, step)
        save(state(2), path)

    stock, patched = folders(tmp_path, "stock", "patched")
    if replacing:
        mcore.write_checkpoint(patched, 1)
    elif not disable:
        on_stock(lambda rank: lose_the_end(rank, stock), hang_after=20)
        assert (mcore.is_complete(stock), reload(stock)) == (True, "unreadable")
    errors = run(
        lambda rank: str(caught(lose_the_end, rank, patched)), settings={"disable": disable}
    )
    assert all("rank 1: EOFError" in each and "but the index needs" in each for each in errors)
    assert reload(patched) == 1 if replacing else os.listdir(patched) == []


@modes
@mcore.with_and_without_nvrx
def test_our_writer_writes_and_rewrites_only_the_file_that_failed(tmp_path, mode, nvrx):
    def flaky(rank):
        if mode == "sync" and not nvrx:
            mcore.without_nvrx()
        records, created = [], []
        nemo_ckpt_fix.on_save(records.append)
        faults.on_storage(tmp_path, lambda verb, path: verb == "create" and created.append(path))
        faults.fail(tmp_path, "fsync", "__1_0.distcp", "EIO")
        save(state(2), tmp_path, mode)
        return sum(path.endswith(".distcp") for path in created), records[0].bytes

    found = run(flaky)
    size = sum(path.stat().st_size for path in tmp_path.glob("*.distcp"))
    assert found == [(1, size), (2, size)]
    assert reload(tmp_path) == 2


@modes
@mcore.with_and_without_nvrx
def test_a_finished_checkpoint_has_no_trace_of_its_stage(tmp_path, mode, nvrx):
    def twice(rank):
        if mode == "sync" and not nvrx:
            mcore.without_nvrx()
        for step in (1, 2):
            save(state(step), tmp_path, mode)

    run(twice)
    for path in tmp_path.iterdir():
        assert b".nemo_ckpt_fix" not in path.name.encode() + path.read_bytes(), path
    assert reload(tmp_path) == 2
