"""Megatron-LM's own saves and loads, when a parameter has become NaN."""

import json
import math
import shutil

import pytest
import torch
import torch.distributed as dist

from nemo_ckpt_fix.storage import small_files
from nemo_ckpt_fix.storage.paths import locate
from rig import answers, command, launch, mcore, run, values
from rig.mcore import on_stock
from rig.training import Job, checkpointing, step_folder, steps_in, train, with_local_checkpoints

RETAIN = "--save-retain-interval", 1000
PASSING = "--non-persistent-ckpt-type", "global"


def save_with_nan(job, step, **options):
    job.poison = "b" if dist.get_rank() == 1 else None
    job.save(step, **options)
    job.poison = None


def diverge(folder, *steps):
    def on_rank(_):
        job = Job(folder, *RETAIN)
        job.load()
        for step in steps:
            save_with_nan(job, step)
            job.wait_for_deletions()

    return on_rank


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    train(path := tmp_path_factory.mktemp("saved"), 10)
    return path


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


def test_the_last_step_without_it_is_kept_and_resumed(folder, tmp_path):
    stock, events = shutil.copytree(folder, tmp_path / "stock"), tmp_path / "events"
    values(on_stock(diverge(stock, 20), hang_after=20))
    assert steps_in(stock) == [20] and "wrong" in run(lambda _: Job(stock).load())
    first, _ = outcomes = launch(diverge(folder, 20, 30, 40), settings={"events": events})
    assert values(outcomes) and first.log.count("THE PARAMETER 'b' HOLDS NaN") == 3
    listed = map(json.loads, events.read_text().splitlines())
    assert [each["tensor"] for each in listed if each["kind"] == "nan"] == ["b"] * 3
    assert steps_in(folder) == [10, 40] and "NaN in 'b'" in command("verify", folder).stdout
    assert answers(folder) == [str(step_folder(folder, 10))] * 2
    assert run(lambda _: Job(folder).load()) == [10, 10]
    named = launch(lambda _: Job(folder, "--ckpt-step", 40).load())
    assert values(named) == [40, "wrong"] and "was saved with NaN" in named[0].log


def test_without_a_step_that_is_known_to_be_free_of_it_the_newest_is_taken(tmp_path):
    values(on_stock(lambda _: Job(tmp_path).save(1000), hang_after=20))
    run(diverge(tmp_path, 1010, 1020))
    assert steps_in(tmp_path) == [1000, 1020]
    assert run(lambda _: Job(tmp_path).load()) == [1020, "wrong"]


def test_any_of_stocks_steps_before_it_may_be_the_last_good_one(tmp_path):
    def before_the_import(_):
        job = Job(folder)
        job.save(10)
        save_with_nan(job, 20)

    def diverge_and_clean_up(folder):
        def on_rank(rank):
            diverge(folder, 30, 40)(rank)
            checkpointing.cleanup_old_non_persistent_checkpoint(folder, leave_ckpt_num=1)

        return on_rank

    folder = tmp_path / "run"
    values(on_stock(before_the_import, hang_after=20))
    stock = shutil.copytree(folder, tmp_path / "stock")
    values(on_stock(diverge_and_clean_up(stock), hang_after=20))
    run(diverge_and_clean_up(folder))
    assert steps_in(stock) == [40] and steps_in(folder) == [10, 20, 40]
    assert run(lambda _: Job(folder, "--ckpt-step", 10).load()) == [10, 10]


@pytest.mark.parametrize("kind", ["global", "local"])
def test_a_non_persistent_step_with_it_gives_way_to_the_persistent_one(folder, kind):
    def start():
        return (Job(folder, *PASSING), {}) if kind == "global" else with_local_checkpoints(folder)

    def save(_):
        job, options = start()
        job.load(**options)
        save_with_nan(job, 15, non_persistent_ckpt=True, **options)

    def resume(_):
        job, options = start()
        return job.load(**options)

    run(save)
    assert values(on_stock(resume, hang_after=20)) == [15, "wrong"]
    assert run(resume) == [10, 10]
    assert answers(folder) == [str(step_folder(folder, 10))] * 2


@pytest.mark.parametrize("kind", ["persistent", "global", "local"])
def test_nan_that_comes_back_sends_a_run_back_only_once(folder, kind):
    def start(_):
        if kind == "local":
            job, options = with_local_checkpoints(folder)
        else:
            job, options = Job(folder, *(PASSING if kind == "global" else RETAIN)), {}
        job.tolerates_nan = True
        step = job.load(**options) + 10
        save_with_nan(job, step, non_persistent_ckpt=kind != "persistent", **options)
        job.wait_for_deletions()
        return step

    outcomes = [launch(start) for _ in range(4)]
    assert [values(each)[0] for each in outcomes] == [20, 20, 30, 40]
    assert ["RESUMING WITH NaN" in each[0].log for each in outcomes] == [False, False, True, True]
    assert values(on_stock(start, hang_after=20)) == [50, 50]
    assert run(lambda _: Job(folder, "--ckpt-step", 10).load()) == [10, 10]


def test_nan_after_a_recovery_sends_it_back_again(folder):
    run(diverge(folder, 20))
    train(folder, 20, 30, resuming=True)
    run(diverge(folder, 40))
    assert run(lambda _: Job(folder).load()) == [30, 30]


def test_only_parameters_count_and_infinity_does_not(tmp_path):
    def sharded(key, data):
        return mcore.ShardedTensor.from_rank_offsets(key, data)

    def save(_):
        weight = torch.nn.Parameter(torch.tensor([math.inf, -math.inf, 1.0]))
        model = {"w": sharded("w", weight), "amax": sharded("amax", torch.tensor([math.nan]))}
        padding = sharded("padding", torch.tensor([math.nan]))
        mcore.save(state := {"model": model, "optimizer": {"padding": padding}}, tmp_path)
        return mcore.dc.load(state, str(tmp_path))["model"]["w"].tolist()

    assert run(save, world=1) == [[math.inf, -math.inf, 1.0]]
    assert small_files.seal_in(locate(tmp_path)).nan == ""


@pytest.mark.parametrize("value", [1.0, math.nan])
def test_nan_in_what_may_be_a_buffer_proves_nothing(tmp_path, value):
    def save(_):
        data = mcore.ShardedTensor.from_rank_offsets("w", torch.tensor([value]))
        mcore.save(state := {"model": {"w": data}}, tmp_path)
        return str(mcore.dc.load(state, str(tmp_path))["model"]["w"].item())

    (outcome,) = launch(save, world=1)
    assert outcome.value == str(value) and ("holds NaN" in outcome.log) == math.isnan(value)
    assert small_files.seal_in(locate(tmp_path)).nan == (None if math.isnan(value) else "")


def test_a_look_that_fails_on_one_rank_fails_no_save_and_costs_no_good_step(folder, tmp_path):
    def diverge_on_a_full_gpu(folder):
        def full(*_):
            raise torch.OutOfMemoryError("CUDA out of memory")

        def on_rank(rank):
            if rank == 1:
                torch.stack = full
            diverge(folder, 20, 30)(rank)

        return on_rank

    stock = shutil.copytree(folder, tmp_path / "stock")
    values(on_stock(diverge_on_a_full_gpu(stock), hang_after=20))
    run(diverge_on_a_full_gpu(folder))
    assert steps_in(stock) == [30] and steps_in(folder) == [10, 30]
    assert small_files.seal_in(locate(step_folder(folder, 30))).nan is None
    assert run(lambda _: Job(folder).load()) == [30, "wrong"]  # Doubt is no reason to fall back.
    assert run(lambda _: Job(folder, "--ckpt-step", 10).load()) == [10, 10]
