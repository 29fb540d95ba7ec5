"""Runs that people have moved back or copied, and that other jobs change meanwhile."""

import os
import shutil

import pytest
import torch

from rig import answers, caught, command, damage, faults, launch, run, values
from rig.mcore import MSC, needs_msc, on_stock
from rig.processes import another_job
from rig.training import (
    TRACKER,
    Job,
    checkpointing,
    load,
    load_on_stock,
    move_back,
    step_folder,
    steps_in,
    train,
)


def clean_up(folder, **options):
    return lambda _: checkpointing.cleanup_old_non_persistent_checkpoint(folder, **options)


@pytest.fixture(scope="module")
def moved_back(tmp_path_factory):
    """10, then the abandoned 15 and 23 by a later job; back to 10, then 20 and 30."""
    train(folder := tmp_path_factory.mktemp("moved"), 10)
    train(folder, 15, 23, resuming=True)
    move_back(folder, 10)
    train(folder, 20, 30, resuming=True)
    return folder


@pytest.fixture
def folder(moved_back, tmp_path):
    return shutil.copytree(moved_back, tmp_path / "run")


def test_a_fallback_never_lands_on_an_abandoned_step(folder):
    damage.cut(step_folder(folder, 30))
    assert 20 not in load_on_stock(folder)
    assert load(folder) == [20, 20]
    assert answers(folder) == [str(step_folder(folder, 20))] * 2
    damage.zero(step_folder(folder, 20), "b")
    assert load(folder) == [10, 10]


def test_steps_before_one_that_stock_saved_are_still_ancestors(tmp_path):
    def on_stock_saves(_):
        job = Job(tmp_path)
        job.load()
        job.save(20)

    train(tmp_path, 10)
    values(on_stock(on_stock_saves, hang_after=20))
    train(tmp_path, 30, resuming=True)
    for step in (20, 30):
        damage.cut(step_folder(tmp_path, step))
    assert load(tmp_path) == [10, 10]


def test_clean_up_does_not_count_on_an_abandoned_or_a_damaged_step(folder, tmp_path):
    damage.cut(step_folder(folder, 30))
    stock = shutil.copytree(folder, tmp_path / "stock")
    values(on_stock(clean_up(stock, leave_ckpt_num=2), world=1))
    run(clean_up(folder, leave_ckpt_num=2), world=1)
    assert steps_in(stock) == [23, 30] and {10, 20} <= set(steps_in(folder))
    assert load(folder) == [20, 20]


def test_a_tracker_that_is_no_longer_written_does_not_stop_clean_up(folder):
    state = folder / "latest_train_state.pt"
    torch.save({"step": torch.tensor(10), "do_train": torch.tensor(True)}, state)  # As 0.20 does.
    run(clean_up(folder), world=1)
    assert steps_in(folder) == [10, 30]
    state.unlink()
    assert load(folder) == [30, 30]


def test_what_one_clean_up_found_does_not_decide_a_deletion_after_the_next_save(folder, tmp_path):
    def play(folder):
        def on_rank(rank):
            job = Job(folder, "--save-retain-interval", 1000)
            job.load()
            clean_up(folder)(rank)
            torch.distributed.barrier()
            job.save(40)
            job.wait_for_deletions()

        return on_rank

    stock = shutil.copytree(folder, tmp_path / "stock")
    values(on_stock(play(stock), hang_after=20))
    run(play(folder))
    assert steps_in(folder) == steps_in(stock) == [40]
    assert load(folder) == [40, 40]


def test_clean_up_looks_at_each_step_only_a_few_times(tmp_path):
    train(tmp_path, 1000)
    for step in range(1, 200):
        step_folder(tmp_path, step).mkdir()

    def count(rank):
        stat, looks = os.stat, faults.Counter()
        os.stat = lambda *args, **kwargs: (looks.add(), stat(*args, **kwargs))[1]
        clean_up(tmp_path)(rank)
        return looks.value

    assert run(count, world=1)[0] < 200 * 20
    assert (steps_in(tmp_path), load(tmp_path)) == ([1000], [1000] * 2)


@pytest.mark.parametrize("moment", ["steps", "load"])
def test_the_trainer_moves_on_and_deletes_the_step_that_another_job_is_loading(tmp_path, moment):
    train(tmp_path, 10, 20)
    is_loading, has_moved_on = faults.Counter(), faults.Counter()

    def trainer(rank):
        job = Job(tmp_path)
        job.load()
        faults.wait_for(lambda: is_loading.value)
        job.save(30)
        if rank == 0:
            damage.shard(step_folder(tmp_path, 20)).unlink()  # Its clean-up has begun.
            has_moved_on.add()

    def second_job(rank):
        def pause(_, name):
            if name == moment and not has_moved_on.value:
                is_loading.add()
                faults.wait_for(lambda: has_moved_on.value)

        job = Job(tmp_path)
        faults.on_collectives(pause)
        return job.load()

    with another_job(trainer):
        outcomes = launch(second_job)
    assert values(outcomes) == [30, 30] and "RESUMING" not in outcomes[0].log


def save_10_and_a_non_persistent_15(folder):
    """Returns the flags that a job needs to see both."""
    flags = "--non-persistent-ckpt-type", "global"

    def save(_):
        job = Job(folder, *flags)
        job.save(10)
        job.save(15, non_persistent_ckpt=True)

    run(save)
    return flags


def test_the_step_that_the_user_names_beats_a_newer_non_persistent_one(tmp_path):
    flags = save_10_and_a_non_persistent_15(tmp_path)
    assert load_on_stock(tmp_path, *flags, "--ckpt-step", 10) == [15, 15]
    assert load(tmp_path, *flags, "--ckpt-step", 10) == [10, 10]
    assert load(tmp_path, *flags, "--ckpt-step", 15) == [15, 15]


def test_damage_that_megatrons_own_hashes_find_first(tmp_path):
    if not hasattr(checkpointing.dist_checkpointing.serialization, "save_integrity_manifest"):
        pytest.skip("a later feature")

    def save(_):
        job = Job(tmp_path, "--verify-integrity")
        job.save(10)
        job.save(20)

    run(save)
    damage.zero(step_folder(tmp_path, 20), "b")
    assert 10 not in load_on_stock(tmp_path, "--verify-integrity")
    assert load(tmp_path, "--verify-integrity") == [10, 10]


def test_the_search_for_damage_ends_when_storage_fails(folder):
    def resume(_):
        job, read, failed = Job(folder), os.preadv, faults.Counter()

        def failing(descriptor, *args):
            if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".distcp"):
                failed.add()
                raise faults.os_error("EIO")
            return read(descriptor, *args)

        os.preadv = failing
        return "Input/output error" in str(caught(job.load)), failed.value

    assert all(said and reads <= 2 for said, reads in run(resume, settings={"retries": 0}))
    assert load(folder) == [30, 30]


@needs_msc
def test_a_missing_shard_with_multi_storage_client_on(folder):
    def resume(_):
        job = Job(folder)
        MSC.enable()
        return job.load()

    damage.shard(step_folder(folder, 30)).unlink()
    assert 20 not in [each.value for each in on_stock(resume, hang_after=5)]
    assert run(resume) == [20, 20]


def test_a_run_config_that_is_empty_and_not_needed(folder):
    (step_folder(folder, 30) / "run_config.yaml").write_text("")
    assert load_on_stock(folder) == load(folder) == [30, 30]


def test_verify_says_when_the_pointer_leads_nowhere(folder):
    assert "would resume from" in command("verify", folder).stdout
    move_back(folder, 25)
    done = command("verify", folder)
    assert done.returncode == 1 and "step 25 is not there" in done.stdout
    assert "by 2 ranks" in done.stdout
    (folder / TRACKER).write_text("the one before last")
    done = command("verify", folder)
    assert done.returncode == 1 and TRACKER in done.stdout


def test_a_fallback_never_lands_on_an_abandoned_non_persistent_step(tmp_path):
    flags = save_10_and_a_non_persistent_15(tmp_path)

    def second(_):
        job = Job(tmp_path, *flags, "--ckpt-step", 10)
        job.load()
        job.save(20)

    run(second)
    damage.cut(step_folder(tmp_path, 20))
    assert 10 not in load_on_stock(tmp_path, *flags)
    assert load(tmp_path, *flags) == [10, 10]
    assert answers(tmp_path) == [str(step_folder(tmp_path, 10))] * 2


@pytest.mark.parametrize("kind", ["persistent", "non-persistent"])
def test_the_commands_go_by_the_tracker_that_the_job_goes_by(tmp_path, kind):
    flags, is_passing = ("--non-persistent-ckpt-type", "global"), kind == "non-persistent"

    def save(_):
        job = Job(tmp_path, *flags)
        for step in (10, 20):
            job.save(step, non_persistent_ckpt=is_passing)

    run(save)
    folder = tmp_path / "non_persistent" if is_passing else tmp_path
    (folder / TRACKER).write_text("10")
    (step,) = {*load_on_stock(tmp_path, *flags), *load(tmp_path, *flags)}
    assert answers(tmp_path) == [str(step_folder(folder, step))] * 2


def test_an_abandoned_step_is_not_taken_when_the_seal_that_says_so_is_lost(folder):
    damage.cut_file(step_folder(folder, 30) / ".metadata")
    assert 20 not in load_on_stock(folder) and answers(folder) == [None] * 2
    for error in run(lambda _: str(caught(Job(folder).load))):
        assert "iter_0000023" in error and "iter_0000020" in error
    move_back(folder, 23)  # A person may take an abandoned line up again.
    train(folder, 40, resuming=True)
    for step in (40, 23):
        damage.cut(step_folder(folder, step))
    assert load(folder) == [15, 15]
