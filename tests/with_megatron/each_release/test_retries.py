"""A transient error on one rank, at any point, is retried by all."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist

import nemo_ckpt_fix
from rig import caught, faults, kinds, launch, mcore, run, values
from rig.mcore import (
    MINOR,
    MODES,
    dc,
    folders,
    leftovers,
    loaded_step,
    on_stock,
    reload,
    save,
    state,
)

modes = pytest.mark.parametrize("mode", MODES)


def with_failing_factory(errors):
    sharded = state(2)
    tensor = sharded["w0"]

    def build(*_):
        if errors:
            raise errors.pop()
        return tensor

    sharded["w0"] = dc.mapping.ShardedTensorFactory("w0", tensor.data, build, lambda x: x)
    return sharded


@modes
def test_one_ranks_allocation_fails_twice(tmp_path, mode):
    def flaky(rank, path):
        errors = [RuntimeError(faults.ALLOCATION), torch.cuda.OutOfMemoryError("no room")] * rank
        records = []
        nemo_ckpt_fix.on_save(records.append)
        save(with_failing_factory(errors), path, mode)
        return errors, records[0].retries

    stock, patched = folders(tmp_path, "stock", "patched")
    if mode == "sync":
        assert kinds(on_stock(lambda rank: flaky(rank, stock), hang_after=1)) == ["hung", "raised"]
    outcomes = launch(lambda rank: flaky(rank, patched))
    assert values(outcomes) == [([], 2)] * 2
    assert (
        f"(rank 1: RuntimeError: {faults.ALLOCATION}); freeing memory, retry 2" in outcomes[1].log
    )
    assert reload(patched) == 2


@pytest.mark.parametrize(
    ("message", "attempts"),
    [(faults.ALLOCATION, 3), ("unhandled cuda error: an illegal memory access", 1), ("a bug", 1)],
)
def test_retries_are_bounded_and_only_for_transient_errors(tmp_path, message, attempts):
    def hopeless(rank):
        errors = [RuntimeError(message)] * 10 * rank
        assert message in str(caught(save, with_failing_factory(errors), tmp_path))
        save(state(3), tmp_path)
        return 10 * rank - len(errors)

    assert run(hopeless, settings={"retries": 2}) == [0, attempts]
    assert reload(tmp_path) == 3


def at_every_round(call, check, spared=()):
    """Make `call` fail before its first round, then its second, and so on, on each rank."""
    left = [-1]

    def step(_, name):
        if name in spared:
            return
        left[0] -= 1
        if left[0] == -1:
            raise RuntimeError(faults.ALLOCATION)

    faults.on_collectives(step)
    rounds = 0
    for victim in (0, dist.get_world_size() - 1):
        for position in itertools.count():
            left[0] = position if dist.get_rank() == victim else 10**6
            call(rounds := rounds + 1)
            fired, left[0] = [None] * dist.get_world_size(), -2 if left[0] < 0 else -3
            dist.all_gather_object(fired, left[0] == -2)
            check(rounds)
            if not any(fired):
                break
    return rounds


@pytest.mark.parametrize(
    "kind", ["plain", "cached", "fully parallel", *["no nvrx"] * (MINOR >= 20)]
)
def test_a_sync_save_fails_at_every_round(tmp_path, kind):
    def sweep(rank):
        if kind == "no nvrx":
            mcore.without_nvrx()
        cached = {"cached_metadata": True} if kind != "plain" and mcore.CACHES_PLANS else {}
        strategy = mcore.strategy(**cached)
        if kind == "fully parallel":
            group = [dist.new_group(each) for each in ([0, 1], [2, 3])][rank // 2]
            strategy = mcore.fully_parallel.FullyParallelSaveStrategyWrapper(strategy, group, True)

        def check(step):
            assert (loaded_step(tmp_path), leftovers(tmp_path)) == (step, [])

        return at_every_round(lambda n: save(state(n), tmp_path, sharded_strategy=strategy), check)

    world = 4 if kind == "fully parallel" else 2
    assert run(sweep, world=world)[0] == reload(tmp_path, world) > 20


def test_an_async_save_fails_at_every_round(tmp_path):
    def sweep(rank):
        def check(step):
            assert (loaded_step(tmp_path), leftovers(tmp_path)) == (step, [])

        # Polling and the commit run on the host alone, so no allocation can fail in them.
        polling = (
            "arrive",
            "writing",
            "call index",
            "finalize",
            "superseded",
            "written",
            "all_reduce",
        )
        spared = (
            *polling,
            "files",
            "tally",
            "committed",
            "linked",
            "renamed",
            "cleaned",
            "done",
            "last",
        )
        return at_every_round(lambda n: save(state(n), tmp_path, mcore.DEFAULT), check, spared)

    assert run(sweep)[0] == reload(tmp_path) > 12


@pytest.mark.parametrize("parallel", [False, True])
def test_a_load_fails_at_every_round(tmp_path, parallel):
    def sweep(rank):
        mcore.pretend_cuda_is_the_cpu()
        save(mcore.replicated(3), tmp_path)
        strategy, loaded = dc.strategies.torch.TorchDistLoadShardedStrategy(), {}
        if parallel:
            strategy = mcore.fully_parallel.FullyParallelLoadStrategyWrapper(
                strategy, dist.new_group()
            )

        def check(_):
            for key, expected in mcore.replicated(3).items():
                assert torch.equal(loaded.pop(key), expected.data)

        load = lambda _: loaded.update(dc.load(mcore.replicated(0), str(tmp_path), strategy))  # noqa: E731
        return at_every_round(load, check)

    assert run(sweep)[0] > 4


@pytest.mark.skipif(not 8 <= MINOR <= 15, reason="flattened tensors are in 0.8 to 0.15")
def test_a_flattened_tensor_survives_the_first_attempt(tmp_path):
    def flat(values):
        return mcore.ShardedTensor.from_rank_offsets_flat(
            "flat", values, (2, 3), (0, dist.get_rank(), 2), flattened_range=slice(0, 6)
        )

    def flaky(rank):
        fired = faults.fail(tmp_path, "create", ".metadata.tmp", "ESTALE")
        save({"flat": flat(torch.arange(6.0) + rank)}, tmp_path)
        return fired.value, dc.load({"flat": flat(torch.zeros(6))}, str(tmp_path))["flat"].tolist()

    assert run(flaky) == [(1, [0, 1, 2, 3, 4, 5]), (0, [1, 2, 3, 4, 5, 6])]


@modes
@pytest.mark.parametrize(
    ("verb", "suffix", "error"),
    [
        ("create", "__1_0.distcp", "ESTALE"),
        ("fsync", "__1_0.distcp", "EIO"),
        ("fsync", "/.metadata", "EIO"),
    ],
)
def test_storage_fails_once(tmp_path, mode, verb, suffix, error):
    def flaky(path):
        fired = faults.fail(path, verb, suffix, error)
        save(state(2), path, mode)
        return fired.value

    stock, patched = folders(tmp_path, "stock", "patched")
    if mode == "sync" and suffix != "/.metadata":  # Stock syncs it under another name.
        assert "raised" in kinds(on_stock(lambda _: flaky(stock), hang_after=0))
    assert sum(run(lambda _: flaky(patched))) == 1
    assert reload(patched) == 2


@modes
def test_storage_fails_once_at_each_change_that_a_commit_makes(tmp_path, mode):
    mcore.write_checkpoint(tmp_path, 1)

    def flaky(rank):
        failed = {("mkdir", str(tmp_path))}  # Upstream's.

        def once_each(verb, path):
            # A file's failed fsync is another test's. Upstream's own drafts fail the whole step.
            is_draft = (verb == "create" and "/new/" in path) or path.endswith(".tmp")
            if (
                verb in ("mkdir", "create", "rename")
                and not is_draft
                and (verb, path) not in failed
            ):
                failed.add((verb, path))
                raise faults.os_error("EIO")

        faults.on_storage(tmp_path, once_each)
        save(state(2), tmp_path, mode)
        return sorted({verb for verb, _ in failed})

    assert run(flaky)[0] == ["create", "mkdir", "rename"]
    assert reload(tmp_path) == 2


@modes
@pytest.mark.parametrize("replacing", [False, True])
def test_a_small_file_that_a_failed_sync_lost_is_written_again(tmp_path, mode, replacing):
    """Upstream writes these without syncing them all. A failed fsync drops the unwritten pages."""
    names = [".metadata", "metadata.json", *["common.pt"] * (MINOR < 19)]
    paths = folders(tmp_path, *names)

    def flaky(rank):
        lost = []

        def lose(verb, path):
            folder = path.removeprefix(f"{tmp_path}/").partition("/")[0]
            is_namesake = path.endswith(f"/{folder}") and os.path.isfile(path)
            if verb == "fsync" and is_namesake and folder not in lost:
                lost.append(folder)
                os.truncate(path, 0)
                raise faults.os_error("EIO")

        for path in paths * replacing:
            save(state(1), path)
        faults.on_storage(tmp_path, lose)
        for path in paths:
            save(state(2), path, mode)
        return lost

    assert run(flaky) == [names, []]
    assert [reload(path) for path in paths] == [2] * len(names)


def test_storage_keeps_failing(tmp_path):
    mcore.write_checkpoint(tmp_path, 1)

    def hopeless(rank):
        fired = faults.fail(tmp_path, "write", ".distcp", "EIO", times=100 * rank)
        assert "Input/output error" in str(caught(save, state(2), tmp_path))
        return fired.value

    assert run(hopeless, settings={"retries": 2}) == [0, 3]
    assert reload(tmp_path) == 1
