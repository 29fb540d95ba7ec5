"""What a clean-up spares, and that it goes when the reason does."""

import os
import shutil
import sys
import time

import pytest
import torch

from rig import damage, faults, mcore, run, values
from rig.mcore import on_stock
from rig.training import Job, checkpointing, load, move_back, step_folder, steps_in, train

RETAIN = "--save-retain-interval", 1000


def go_on(folder, *steps, nan=(), unsearched=()):
    """A start of the run, which deletes each step once it has saved the next."""

    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def on_rank(rank):
        job, stack = Job(folder, *RETAIN), torch.stack
        job.load()
        for step in steps:
            job.poison = "b" if step in nan and rank == 1 else None
            torch.stack = full if step in unsearched else stack
            job.save(step)
            job.wait_for_deletions()

    return on_rank


def test_a_clock_that_is_ahead_does_not_stop_it(tmp_path):
    def ahead(folder):
        def on_rank(_):
            sync = os.fsync

            def stamp(descriptor):
                if os.readlink(f"/proc/self/fd/{descriptor}").endswith("__1_0.distcp"):
                    os.utime(descriptor, (time.time() + 5,) * 2)
                sync(descriptor)

            job = Job(folder, *RETAIN)
            job.save(1000)
            os.fsync = stamp
            for step in (1010, 1020, 1030):
                job.save(step)
                job.wait_for_deletions()

        return on_rank

    values(on_stock(ahead(tmp_path / "stock"), hang_after=20))
    run(ahead(tmp_path / "ours"))
    assert steps_in(tmp_path / "ours") == steps_in(tmp_path / "stock") == [1000, 1030]
    assert load(tmp_path / "ours") == [1030, 1030]


@pytest.mark.parametrize("reason", ["nan", "unsearched"])
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_spared_step_goes_when_the_reason_does(tmp_path, reason, jobs):
    stock, ours = tmp_path / "stock", tmp_path / "ours"
    values(on_stock(go_on(stock, 10, 20, 30), hang_after=20))
    if jobs == 1:
        run(go_on(ours, 10, 20, 30, **{reason: [20]}))
    else:
        run(go_on(ours, 10, 20, **{reason: [20]}))
        assert steps_in(ours) == [10, 20]
        run(go_on(ours, 30))
    assert sorted(os.listdir(ours)) == sorted(os.listdir(stock)) and load(ours) == [30, 30]


def test_a_step_that_was_saved_anew_is_not_the_one_that_was_spared(tmp_path):
    run(go_on(tmp_path, 10, 20, nan=[20]))
    values(on_stock(lambda _: Job(tmp_path).save(10), hang_after=20))
    train(tmp_path, 30, resuming=True)
    assert steps_in(tmp_path) == [10, 20, 30] and not list(tmp_path.glob(".nemo*"))
    assert load(tmp_path, "--ckpt-step", 10) == [10, 10]


@pytest.mark.parametrize("is_saving_over_it", [False, True])
def test_steps_that_the_run_has_gone_back_from_do_not_pile_up(tmp_path, is_saving_over_it):
    def go_back(_):
        mcore.fork_the_manager()
        job = Job(tmp_path, *["--async-save", "--use-persistent-ckpt-worker"] * is_saving_over_it)
        job.load()
        job.save(15)
        job.finalize()
        # It keeps the highest, and so asks to delete all the others.
        checkpointing.cleanup_old_non_persistent_checkpoint(tmp_path)
        for step in (17, 30)[: 1 + is_saving_over_it]:
            job.save(step)
        job.finalize()

    def remove(_):
        checkpointing.cleanup_old_non_persistent_checkpoint(tmp_path)

    train(tmp_path, 10, 20, 30, 40)
    move_back(tmp_path, 10)
    run(go_back)
    expected = [17, 30, 40] if is_saving_over_it else [17, 40]
    assert [step for step in steps_in(tmp_path) if step > 15] == expected
    assert load(tmp_path) == [expected[-2]] * 2
    values(on_stock(remove, hang_after=20))
    assert steps_in(tmp_path) == [40]


def test_a_deletion_that_was_killed_is_finished(tmp_path):
    def killed(rank):
        def kill(verb, path):
            if verb == "unlink" and path.endswith("iter_0000010/__1_0.distcp"):
                os.killpg(0, 9)

        faults.on_storage(tmp_path, kill)
        go_on(tmp_path, 30)(rank)

    run(go_on(tmp_path, 10, 20, unsearched=[20]))
    on_stock(killed, patched=True)
    assert step_folder(tmp_path, 10).exists()
    run(go_on(tmp_path, 40))
    assert 10 not in steps_in(tmp_path) and load(tmp_path) == [40, 40]


@pytest.mark.parametrize("has_a_clean_one", [False, True])
def test_steps_that_nobody_has_searched_are_not_read_at_each_save(tmp_path, has_a_clean_one):
    run(go_on(tmp_path, 10, 1000, 1010, unsearched=[1000, 1010] + [10] * (not has_a_clean_one)))
    for step in range(20, 520):
        shutil.copytree(step_folder(tmp_path, 1000), step_folder(tmp_path, step))

    def count(rank):
        opened = set()
        sys.addaudithook(lambda event, args: event == "open" and opened.add(str(args[0])))
        go_on(tmp_path, 1020, unsearched=[1020])(rank)
        return sum(name.endswith(".metadata") for name in opened)

    assert run(count)[0] < 50
    assert (10 in steps_in(tmp_path), 1010 in steps_in(tmp_path)) == (has_a_clean_one, False)
    assert load(tmp_path) == [1020, 1020]


def test_what_a_fallback_has_proved_counts_in_a_later_job(tmp_path):
    def name_10_and_clean_up(_):
        Job(tmp_path, "--ckpt-step", 10).load()
        checkpointing.cleanup_old_non_persistent_checkpoint(tmp_path)

    train(tmp_path, 10, 20)
    damage.zero(step_folder(tmp_path, 20), "b")
    for file in step_folder(tmp_path, 20).iterdir():  # Storage that rots leaves no time stamp.
        os.utime(file, (1e9, 1e9))
    assert load(tmp_path) == [10, 10]
    run(name_10_and_clean_up)
    assert steps_in(tmp_path) == [10, 20] and load(tmp_path) == [10, 10]
    values(on_stock(name_10_and_clean_up, hang_after=20))
    assert steps_in(tmp_path) == [20]
