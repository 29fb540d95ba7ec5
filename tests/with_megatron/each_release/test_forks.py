"""What counts as a run's going back, and what happens where the seals cannot tell."""

import json
import os
import shutil
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from rig import answers, caught, command, damage, faults, launch, mcore, run, values
from rig.mcore import on_stock
from rig.training import (
    TRACKER,
    Job,
    load,
    load_on_stock,
    move_back,
    step_folder,
    train,
)

STATE = "latest_train_state.pt"


def point_at(folder, step):
    """Put both trackers back as the save of that step had left them."""
    (folder / TRACKER).write_text(str(step))
    if (folder / STATE).exists():
        shutil.copy(step_folder(folder, step) / "train_state.pt", folder / STATE)


def empty_the_trackers(folder):
    for tracker in folder.glob("latest_*"):
        tracker.write_bytes(b"")


@pytest.mark.parametrize("harm", ["cut", "NaN"])
@pytest.mark.parametrize("side", ["teacher", "own step", "unsealed"])
def test_a_load_into_another_model_changes_nothing(tmp_path, side, harm):
    teacher, folder = mcore.folders(tmp_path, "teacher", "run")
    train(teacher, 10)
    if side == "unsealed":
        damage.unseal(step_folder(teacher, 10))

    def on_rank(rank):
        job = Job(folder)
        for step in (10, 20, 30, 40):
            job.poison = "b" if (harm, step, rank) == ("NaN", 40, 1) else None
            job.save(step)
            job.load_aside(step_folder(folder if side == "own step" else teacher, 10))

    run(on_rank)
    if harm == "cut":
        damage.cut(step_folder(folder, 40))
    assert 30 not in load_on_stock(folder)
    assert load(folder) == [30, 30] and answers(folder) == [str(step_folder(folder, 30))] * 2


@pytest.mark.parametrize("has_loaded", [True, False])
def test_saving_an_earlier_step_is_going_back(tmp_path, has_loaded):
    def on_rank(_):
        job = Job(tmp_path)
        for step in (10, 20, 30):
            job.save(step)
        if has_loaded:
            job.load_aside(step_folder(tmp_path, 10))
        job.save(15)
        job.save(35)

    run(on_rank)
    damage.cut(step_folder(tmp_path, 35))
    assert 15 not in load_on_stock(tmp_path) and load(tmp_path) == [15, 15]
    damage.cut(step_folder(tmp_path, 15))
    assert load(tmp_path) == [10, 10]


def test_a_job_that_began_afresh_does_not_fall_back_into_the_old_run(tmp_path):
    train(tmp_path, 10)
    for tracker in tmp_path.glob("latest_*"):
        tracker.unlink()
    train(tmp_path, 20, resuming=True)
    damage.cut(step_folder(tmp_path, 20))
    assert all(
        "will not start afresh" in str(each) for each in run(lambda _: caught(Job(tmp_path).load))
    )
    assert load(tmp_path, "--ckpt-step", 10) == [10, 10]


@pytest.fixture(scope="module")
def debugged(tmp_path_factory):
    """10 to 40, and a debug job's 11."""
    train(folder := tmp_path_factory.mktemp("debugged"), 10, 20, 30, 40)

    def debug(_):
        job = Job(folder, "--ckpt-step", 10)
        job.load()
        job.save(11)

    run(debug)
    point_at(folder, 40)
    return folder


@pytest.fixture
def folder(debugged, tmp_path):
    return shutil.copytree(debugged, tmp_path / "run")


def test_a_debug_jobs_step_is_never_resumed(folder):
    for step in (40, 30, 20):
        damage.cut(step_folder(folder, step))
    assert 10 not in load_on_stock(folder) and load(folder) == [10, 10]


@pytest.mark.parametrize("lost", ["seal", "trackers"])
def test_where_no_seal_can_tell_the_error_names_both_steps(folder, lost):
    if lost == "seal":
        damage.cut_file(step_folder(folder, 40) / ".metadata")
    else:
        empty_the_trackers(folder)
    highest = 30 if lost == "seal" else 40
    assert highest not in load_on_stock(folder)
    done = command("resume", folder, "--repair")
    assert (done.returncode, done.stdout) == (1, "")
    for text in (done.stderr, *run(lambda _: str(caught(Job(folder).load)))):
        assert f"iter_00000{highest}'" in text and "iter_0000011'" in text and "To pick" in text
    move_back(folder, highest)
    assert load(folder) == [highest] * 2


def test_a_clock_that_was_ahead_decides_nothing(tmp_path):
    def ahead(_):
        job, now = Job(tmp_path), time.time
        time.time = lambda: now() + 600
        job.save(10)
        job.save(20)

    run(ahead)
    train(tmp_path, 30, 40, resuming=True)
    empty_the_trackers(tmp_path)
    assert 40 not in load_on_stock(tmp_path)
    assert answers(tmp_path) == [str(step_folder(tmp_path, 40))] * 2 and load(tmp_path) == [40, 40]


@pytest.mark.parametrize("place", ["in place", "elsewhere"])
def test_each_step_is_converted_by_a_job_of_its_own(tmp_path, place):
    (old,) = mcore.folders(tmp_path, "old")
    new = old if place == "in place" else tmp_path / "new"
    train(old, 10, 20, 30)

    def convert(step):
        job = Job(old, "--save", new, "--ckpt-step", step)
        job.save(job.load())

    for step in (10, 20, 30):
        run(lambda _, step=step: convert(step))
    for harm in (damage.cut, lambda step: damage.cut_file(step / ".metadata")):
        harm(step_folder(new, 30))
        assert 20 not in load_on_stock(new) and load(new) == [20, 20]


def test_a_save_writes_nothing_outside_its_destination(tmp_path):
    def everything_but(own):
        others = (path for path in tmp_path.rglob("*") if own not in path.parents and path != own)
        return {path: os.stat(path).st_mtime_ns for path in others}

    for number in (100, 300, 200):
        (own := tmp_path / f"warmup_step={number}/final").mkdir(parents=True)
        before = everything_but(own)
        mcore.write_checkpoint(own, number)
        assert everything_but(own) == before
    for number in (100, 200, 300):
        assert mcore.reload(tmp_path / f"warmup_step={number}/final") == number


def test_going_back_touches_no_other_step(folder):
    def listing():
        return {path: path.stat().st_mtime_ns for path in folder.glob("iter_00000[1-4]?/**/")}

    before = listing()
    move_back(folder, 10)
    train(folder, 50, resuming=True)
    assert listing() == before and load_on_stock(folder) == [50, 50]


@pytest.mark.parametrize("harm", [None, damage.cut])
def test_an_old_step_that_cannot_be_reached_stops_nothing(tmp_path, harm):
    def resume_and_save(rank):
        job = Job(tmp_path, "--save-retain-interval", 1000)
        step = job.load()
        job.save(40)
        job.wait_for_deletions()
        dist.barrier()
        return step

    train(tmp_path, 20, 30)
    step_folder(tmp_path, 5).symlink_to(step_folder(tmp_path, 5))  # Root may enter any archive.
    if harm:
        harm(step_folder(tmp_path, 30))
    else:
        assert load_on_stock(tmp_path) == [30, 30]
    step = 20 if harm else 30
    assert answers(tmp_path) == [str(step_folder(tmp_path, step))] * 2
    report = json.loads(command("verify", "--json", tmp_path).stdout)["paths"][0]["checkpoints"]
    assert [each["verdict"] for each in report][:2] == ["unknown", "whole"]
    assert run(resume_and_save) == [step] * 2
    assert not step_folder(tmp_path, 30).exists() and load(tmp_path) == [40, 40]


@pytest.mark.parametrize("late", [(), (0,), (1,)], ids=["both ranks", "rank 1", "rank 0"])
def test_another_job_deletes_all_of_the_step_as_its_load_begins(tmp_path, late):
    train(source := tmp_path / "source", 10, 20, 30)

    def resume(folder):
        looks, has_moved_on = faults.Counter(), faults.Counter()

        def on_rank(rank):
            job = Job(folder)

            def meanwhile(listdir, path):
                if has_moved_on.value or Path(path) != step_folder(folder, 20):
                    return listdir(path)
                found = list(listdir(path)) if rank in late else None
                time.sleep(0.05 * rank)
                if looks.add() == 2:
                    point_at(folder, 30)
                    shutil.rmtree(path)
                    has_moved_on.add()
                faults.wait_for(lambda: has_moved_on.value)
                return found or listdir(path)

            # Releases differ in how they list the step.
            iterdir, upstream = Path.iterdir, sys.modules["megatron.training.checkpointing"]
            Path.iterdir = lambda path: meanwhile(iterdir, path)
            upstream.os = SimpleNamespace(**vars(os) | {"listdir": partial(meanwhile, os.listdir)})
            return job.load()

        point_at(shutil.copytree(source, folder), 20)
        return on_rank

    assert 30 not in [each.value for each in on_stock(resume(tmp_path / "stock"))]
    assert values(launch(resume(tmp_path / "ours"), hang_after=10)) == [30, 30]
