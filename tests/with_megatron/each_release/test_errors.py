"""One rank's failure is one ordinary Exception on all, and the next save works."""

import os
import pickle
import resource
import signal
import time

import pytest
import torch
import torch.distributed as dist

import nemo_ckpt_fix
from nemo_ckpt_fix.demo import ranks
from rig import caught, faults, kinds, launch, mcore, run, values
from rig.mcore import (
    MODES,
    CheckpointingException,
    ShardedTensor,
    dc,
    folders,
    leftovers,
    loaded_step,
    on_stock,
    reload,
    save,
    state,
    write_checkpoint,
)

modes = pytest.mark.parametrize("mode", MODES)


def bad_sharding(rank, path):
    sharded = state(2)
    sharded["w0"] = ShardedTensor.from_rank_offsets("w0", sharded["w0"].data, (0, 0, 2))
    return sharded


def unpicklable(rank, path):
    sharded = state(2)
    if rank == 1:
        sharded["rng"].data = (lambda: None,)
    return sharded


def index_fails(rank, path):
    faults.fail(path, "create", ".metadata.tmp", "EACCES")
    return state(2)


def marker_fails(rank, path):
    faults.fail(path, "create", "metadata.json", "ENOSPC")
    return state(2)


def size_limit(rank, path):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, resource.RLIM_INFINITY))
    return state(2, size=100_000)


#: Fault: the rank at fault, what its error says, and the class of the chained original.
FAULTS = {
    bad_sharding: (0, "Invalid", CheckpointingException),
    unpicklable: (1, "lambda", (AttributeError, pickle.PicklingError)),
    index_fails: (0, "Permission denied", PermissionError),
    marker_fails: (0, "No space left on device", OSError),
    size_limit: (1, "File too large", OSError),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_stock_hangs_or_raises_no_ordinary_exception(tmp_path, fault):
    def fail(rank):
        return type(caught(save, fault(rank, tmp_path), tmp_path))

    outcomes = on_stock(fail, hang_after=1)
    assert "hung" in kinds(outcomes) or "CheckpointException" in str(outcomes)


@modes
@pytest.mark.parametrize("fault", FAULTS)
def test_every_rank_raises_and_nothing_is_lost(tmp_path, fault, mode):
    culprit, words, cause = FAULTS[fault]

    def fail(rank):
        save(state(1), tmp_path, mode)
        error = caught(save, fault(rank, tmp_path), tmp_path, mode)
        assert isinstance(error, CheckpointingException)
        assert isinstance(error, nemo_ckpt_fix.CheckpointError)
        assert isinstance(error.__cause__, cause), repr(error.__cause__)
        assert pickle.loads(pickle.dumps(error)).ranks == (culprit,)
        assert (loaded_step(tmp_path), leftovers(tmp_path)) == (1, [])
        save(state(3), tmp_path, mode)
        return str(error)

    outcomes = launch(fail)
    first, second = values(outcomes)
    assert first == second
    assert first.startswith(f"saving '{tmp_path}' failed: rank {culprit}: ")
    assert words in first
    assert "retry" not in outcomes[culprit].log
    assert outcomes[0].log.count("saved '") == 2
    assert reload(tmp_path) == 3


@modes
def test_missing_directory(tmp_path, mode):
    path = tmp_path / "missing"
    if mode == "sync":
        assert "hung" in kinds(on_stock(lambda _: save(state(1), path), hang_after=1))

    def fail(rank):
        error = caught(save, state(1), path, mode)
        assert not path.exists()
        save(state(2), tmp_path, mode)
        return str(error)

    assert all(f"No such file or directory: '{path}'" in error for error in run(fail))
    assert reload(tmp_path) == 2


def test_a_failed_first_save_leaves_the_directory_empty(tmp_path):
    run(lambda rank: str(caught(save, size_limit(rank, tmp_path), tmp_path)))
    assert os.listdir(tmp_path) == []


def test_a_failed_async_save_skips_its_callers_finalizers_and_spares_the_next(tmp_path):
    first, second = folders(tmp_path, "1", "2")

    def fail(rank):
        queue, finalized = mcore.new_queue(), []
        fired = faults.fail(first, "write", "__1_0.distcp", "ENOSPC")
        for step, path in enumerate((first, second), 1):
            request = mcore.request(state(step), path)
            request.add_finalize_fn(lambda step=step: finalized.append(step))
            queue.schedule_async_request(request)
        assert "No space left" in str(caught(queue.maybe_finalize_async_calls, blocking=True))
        queue.maybe_finalize_async_calls(blocking=True)
        return finalized, fired.value

    assert run(fail) == [([2], 0), ([2], 1)]
    assert (os.listdir(first), reload(second)) == ([], 2)


def test_a_callers_finalizer_fails_on_one_rank(tmp_path):
    def fail(rank):
        queue, request = mcore.new_queue(), mcore.request(state(1), tmp_path)
        request.add_finalize_fn(lambda: (1 / rank, dist.barrier()))
        queue.schedule_async_request(request)
        return str(caught(queue.maybe_finalize_async_calls, blocking=True))

    assert all("rank 0: ZeroDivisionError" in error for error in run(fail))
    assert reload(tmp_path) == 1


@pytest.mark.parametrize("damage", ["shard", "directory"])
def test_a_load_fails_on_one_rank(tmp_path, damage):
    good, bad = folders(tmp_path, "good", "bad")
    for path in (good, bad):
        write_checkpoint(path, 1)
    if damage == "shard":
        (bad / "__1_0.distcp").unlink()

    def load(rank):
        path = bad / "missing" if damage == "directory" and rank == 1 else bad
        error = caught(loaded_step, path)
        assert isinstance(error, CheckpointingException)
        return str(error), loaded_step(good)

    assert set(kinds(on_stock(load, hang_after=1))) & {"hung", "raised"}
    for error, step in run(load):
        assert error.startswith(f"loading '{bad}") and "failed: rank 1: " in error
        assert step == 1


@modes
def test_a_dead_peer(tmp_path, mode):
    write_checkpoint(tmp_path, 1)

    def die(rank):
        if rank == 1:
            faults.on_storage(tmp_path, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        return str(caught(save, state(2), tmp_path, mode))

    first, second = launch(die)
    assert second.kind == "died"
    assert "rank 1 died or stopped answering" in first.value
    assert reload(tmp_path) == 1


def test_a_rank_without_the_library_is_named(tmp_path):
    def save_unless_stock(rank):
        if rank == 2:
            nemo_ckpt_fix.uninstall()
            save(state(1), tmp_path)
        error = str(caught(save, state(1), tmp_path))
        return error

    outcomes = launch(save_unless_stock, world=3, settings={"timeout": 3}, hang_after=2)
    named = "waiting for rank 2 at 'first checkpoint call'; is nemo_ckpt_fix loaded there"
    assert all(f"gave up after 3 s {named}" in error for error in values(outcomes[:2]))
    assert named in outcomes[0].log + outcomes[1].log
    assert not mcore.is_complete(tmp_path)


def test_a_slow_writer_is_no_error_and_a_stalled_one_is(tmp_path):
    def crawl(rank):
        pause = [0.7 * rank]
        faults.on_storage(tmp_path, lambda verb, _: verb == "write" and time.sleep(pause[0]))
        # A tensor of an unusual kind is written by itself.
        odd = [torch.zeros(2, dtype=torch.float8_e5m2) for _ in range(4)]
        more = {
            f"o{i}": ShardedTensor.from_rank_offsets(f"o{i}", each, (0, rank, 2))
            for i, each in enumerate(odd)
        }
        save(state(1) | more, tmp_path)
        pause[0] = 4 * rank
        return str(caught(save, state(2), tmp_path, mcore.DEFAULT))

    errors = run(crawl, settings={"timeout": 2})
    assert all("rank 1: TimeoutError: nothing written" in error for error in errors)
    assert reload(tmp_path) == 1


def test_after_a_new_process_group(tmp_path):
    def again(rank):
        strategy = mcore.strategy(**{"cached_metadata": True} if mcore.CACHES_PLANS else {})
        for generation in (1, 2, 3):
            for mode in (*MODES, "sync"):
                save(state(generation), tmp_path, mode, sharded_strategy=strategy)
            assert loaded_step(tmp_path) == generation
            dist.destroy_process_group()
            ranks.join_group(1 - rank if generation == 1 else rank, 2, "gloo", generation)
        return dc.check_is_distributed_checkpoint(tmp_path)

    assert run(again) == [True, True]
    assert reload(tmp_path) == 3
