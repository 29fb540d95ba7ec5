"""NeMo-RL's own CheckpointManager. It is on no registry: NEMO_RL names a checkout of it."""

import importlib
import os
import sys

import pytest
import torch
import torch.distributed as dist

from rig import answers, caught, damage, mcore, run

if not os.environ.get("NEMO_RL"):
    pytest.skip("NEMO_RL is not set", allow_module_level=True)
sys.path.append(os.environ["NEMO_RL"])
checkpoint = importlib.import_module("nemo_rl.utils.checkpoint")

SHAPE = {"size": 2000}
WEIGHTS = "policy/weights/iter_0000000"


def manager(folder, keep=None):
    options = {"metric_name": None, "higher_is_better": True, "save_optimizer": True}
    return checkpoint.CheckpointManager(
        {"checkpoint_dir": folder, "keep_top_k": keep, "save_period": 1, **options}
    )


def latest(folder, **options):
    return run(lambda _: manager(folder).get_latest_checkpoint_path(), world=1, **options)[0]


def train(folder, *steps, since=None, keep=None, **options):
    """As its algorithms do it, with rank 0 for the driver."""

    def on_rank(rank):
        mcore.fork_the_manager()
        if since:
            mcore.loaded_step(folder / f"step_{since}" / WEIGHTS, **SHAPE)
        for step in steps:
            draft = folder / f"tmp_step_{step}"
            if rank == 0:
                manager(folder).init_tmp_checkpoint(step, {"step": step})
                (draft / WEIGHTS).mkdir(parents=True)
                torch.save({"position": step}, draft / "train_dataloader.pt")
            dist.barrier()
            mcore.save(mcore.state(step, **SHAPE), draft / WEIGHTS)
            if rank == 0:
                manager(folder, keep).finalize_checkpoint(draft)

    run(on_rank, **options)


def resumed(folder, **options):
    return mcore.reload(f"{latest(folder, **options)}/{WEIGHTS}", **SHAPE)


@pytest.mark.parametrize(
    "file", [f"{WEIGHTS}/__1_0.distcp", "train_dataloader.pt", "training_info.json"]
)
def test_a_file_that_is_cut_short(tmp_path, file):
    train(tmp_path, 10, 20)
    damage.cut_file(tmp_path / "step_20" / file)
    assert latest(tmp_path, patched=False) == str(tmp_path / "step_20")
    assert answers(tmp_path) == [str(tmp_path / "step_10")] * 2
    assert resumed(tmp_path) == 10


def test_the_run_goes_on_below_a_damaged_step_and_its_clean_up_spares_that(tmp_path):
    for folder, patched in zip(
        mcore.folders(tmp_path, "ours", "stock"), (True, False), strict=True
    ):
        train(folder, 10, 20, 30)
        damage.zero(newest := folder / "step_30" / WEIGHTS, "w1")
        run(lambda _, path=newest: caught(mcore.loaded_step, path, **SHAPE))
        assert resumed(folder, patched=patched) == (20 if patched else "mixed")
        train(folder, 25, since=20, keep=1, patched=patched)
    assert sorted(os.listdir(tmp_path / "stock")) == ["step_30"]
    assert sorted(os.listdir(tmp_path / "ours")) == ["step_25", "step_30"]
    assert resumed(tmp_path / "ours") == 25
