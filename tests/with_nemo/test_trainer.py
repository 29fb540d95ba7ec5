"""NeMo's own ModelCheckpoint, checkpoint IO and async finalizer, on two CPU ranks."""

import os
import signal
import time

import pytest
import torch.distributed as dist

from nemo_ckpt_fix import cli
from rig import faults, kinds, launch, run
from rig.mcore import MINOR, folders, on_stock
from rig.real_nemo import APIS, SKIPS_COMPLETE, fit, step_in, weights_in

apis = pytest.mark.parametrize("api", APIS)


def checkpoints(folder):
    """What stock Megatron finds in each directory, and None for anything else that lies there."""
    paths = sorted((folder / "checkpoints").iterdir())
    found = run(
        lambda _: {p.name: step_in(p) if p.is_dir() else None for p in paths}, patched=False
    )
    assert found[0] == found[1]
    return found[0]


def finalize_earlier_saves(trainer):
    """For `each_step`. Lightning runs checkpoint callbacks last, so it precedes the step's save."""
    if trainer.strategy.async_save:
        trainer.strategy.checkpoint_io.maybe_finalize_save_checkpoint(blocking=True)


def assert_stock_refuses(train):
    """From 0.12 on stock overwrites in place instead, which Megatron's tests show to corrupt."""
    if MINOR <= 11:
        first, second = on_stock(train)
        assert "is not empty" in str(first.value), first.log
        assert second.kind == "hung"


@apis
def test_rank_0_is_late_for_a_last_checkpoint_with_cached_plans(tmp_path, api):
    def train(rank, folder):
        def delay(path):
            time.sleep(1.5 if rank == 0 and "step=3-last" in str(path) else 0)

        fit(folder, api, 3, async_save=True, constant=True, before_io=delay)

    stock, patched = folders(tmp_path, "stock", "patched")
    assert_stock_refuses(lambda rank: train(rank, stock))
    run(lambda rank: train(rank, patched))
    assert checkpoints(patched) == {"step=2": 2, "step=3": 3, "step=3-last": 3}


def train_under_one_name(folder, api, async_save, **options):
    options |= {"filename": "same", "enable_version_counter": False, "save_last": False}
    fit(folder, api, 4, async_save=async_save, monitor=None, save_top_k=-1, **options)


@apis
@pytest.mark.parametrize("async_save", [False, True])
def test_a_name_repeats(tmp_path, api, async_save):
    stock, patched = folders(tmp_path, "stock", "patched")
    if api == "nemo2" and SKIPS_COMPLETE:
        on_stock(lambda _: train_under_one_name(stock, api, False), hang_after=20)
        assert checkpoints(stock) == {"same": 1}
    else:
        assert_stock_refuses(lambda _: train_under_one_name(stock, api, async_save))
    run(lambda _: train_under_one_name(patched, api, async_save))
    assert checkpoints(patched) == {"same": 4}


def test_a_save_that_fails_leaves_the_checkpoint_of_that_name(tmp_path):
    def fill_the_disk(trainer):
        if trainer.global_step == 3:
            faults.fail(tmp_path, "write", ".distcp", "ENOSPC", times=99)

    outcomes = launch(
        lambda _: train_under_one_name(tmp_path, "nemo2", False, each_step=fill_the_disk)
    )
    assert all("No space left" in each.value for each in outcomes)
    assert checkpoints(tmp_path) == {"same": 2, "same-unfinished": None}


def test_nemo_1_saves_one_step_twice(tmp_path):
    def train(folder):
        def as_after_validation(trainer):
            callback = trainer.checkpoint_callback
            if trainer.global_step == 2:
                callback.on_validation_end(trainer, trainer.lightning_module)

        options = {
            "save_on_train_epoch_end": False,
            "every_n_epochs": 1,
            "every_n_train_steps": None,
        }
        twice = lambda trainer: [as_after_validation(trainer) for _ in range(2)]  # noqa: E731
        fit(
            folder,
            "nemo1",
            2,
            async_save=True,
            each_step=twice,
            enable_version_counter=False,
            **options,
        )

    stock, patched = folders(tmp_path, "stock", "patched")
    assert_stock_refuses(lambda _: train(stock))
    run(lambda _: train(patched))
    assert checkpoints(patched) == {"step=2": 2, "step=2-last": 2}


@apis
def test_top_k_and_last_overlap(tmp_path, api):
    def train(rank):
        hold, in_flight = faults.Hold(tmp_path), []

        def release_late(trainer):
            queue = trainer.strategy.checkpoint_io.async_calls_queue
            in_flight.append(queue.get_num_unfinalized_calls())
            if trainer.global_step == 3:
                hold.release()

        fit(tmp_path, api, 5, async_save=True, each_step=release_late)
        return max(in_flight)

    assert min(run(train)) >= 4
    assert checkpoints(tmp_path) == {"step=4": 4, "step=5": 5, "step=5-last": 5}


def kill_while_saving(folder, api, name, async_save):
    def train(rank):
        def step(verb, path):
            if verb == "fsync" and name in path and path.endswith(".distcp"):
                os.killpg(0, signal.SIGKILL)

        faults.on_storage(folder, step)
        fit(folder, api, 6, async_save=async_save, each_step=finalize_earlier_saves)

    return train


@apis
def test_a_killed_run_resumes_with_the_right_weights(tmp_path, api, capsys):
    assert "died" in kinds(launch(kill_while_saving(tmp_path, api, "step=4", True)))
    assert cli.main(["verify", str(tmp_path)]) == 1
    assert "step=3" in capsys.readouterr().out.partition("newest good checkpoint: ")[2]

    def resume(rank):
        steps = []
        last = weights_in(tmp_path / "checkpoints/step=3-last")
        record = lambda trainer: steps.append(trainer.global_step)  # noqa: E731
        model = fit(tmp_path, api, 6, async_save=True, resume=last, each_step=record)
        return steps, model.shard.unique().tolist(), model.weight.item()

    assert run(resume) == [([4, 5, 6], [6], -6), ([4, 5, 6], [12], -6)]
    found = checkpoints(tmp_path)
    assert (found["step=6"], found["step=6-last"]) == (6, 6)
    assert all(name.startswith(f"step={step}") for name, step in found.items())


@apis
def test_saving_over_what_a_killed_save_left(tmp_path, api):
    def train_again(folder):
        # As when a marker is removed by hand, or a save is made without the callback.
        if dist.get_rank() == 0:
            for marker in (folder / "checkpoints").glob("*-unfinished"):
                marker.unlink()
        dist.barrier()
        fit(folder, api, 1, async_save=False, enable_version_counter=False)

    stock, patched = folders(tmp_path, "stock", "patched")
    for folder in (stock, patched):
        assert "died" in kinds(on_stock(kill_while_saving(folder, api, "step=1", False)))
    assert_stock_refuses(lambda _: train_again(stock))
    run(lambda _: train_again(patched))
    assert checkpoints(patched) == {"step=1": 1, "step=1-last": 1}
