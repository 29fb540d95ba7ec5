"""Automodel's recipe, Hugging Face's Trainer and Lightning, each killed, harmed and resumed."""

import pytest

from rig import damage
from rig.trainers import (
    Trainer,
    check_a_killed_run,
    check_that_a_run_comes_back,
    needs,
    zero_a_layer_of_the_trainers,
)

SHARD = "model/shard-00002-model-00001-of-00001.safetensors"


def overwrite_the_end(file):
    file.write_bytes(file.read_bytes()[:-4096] + b"\x3f" * 4096)


def automodel(mode, harm, **options):
    trainer = Trainer("automodel_job", ("safetensors", mode), "epoch_0_step_{}", harm, **options)
    return pytest.param(trainer, marks=needs("nemo_automodel"))


def hugging_face(strategy, harm, **options):
    options["takes_unfinished"] = True
    trainer = Trainer("hugging_face_job", (strategy,), "checkpoint-{}", harm, **options)
    return pytest.param(trainer, marks=needs("accelerate"))


TRAINERS = {
    "automodel, corrupt weights": automodel("sync", lambda step: overwrite_the_end(step / SHARD)),
    "automodel, async, a lost shard": automodel(
        "async", lambda step: (step / SHARD).unlink(), is_harm_silent=False
    ),
    "automodel, a cut RNG state": automodel(
        "sync", lambda step: damage.cut_file(step / "rng/rng_global_rank_1.pt"),
        is_harm_silent=False, finds_nan=False,
    ),
    "trainer, FSDP": hugging_face("fsdp", zero_a_layer_of_the_trainers),
    "trainer, DDP": hugging_face(
        "ddp", lambda step: damage.zero_file(step / "optimizer.pt"), finds_nan=False
    ),
}  # fmt: skip


@pytest.mark.parametrize("trainer", TRAINERS.values(), ids=TRAINERS)
def test_a_run_comes_back_from_a_kill_damage_and_nan(tmp_path, trainer):
    check_that_a_run_comes_back(trainer, tmp_path)


@needs("nemo_automodel")
@pytest.mark.parametrize(
    "options", [("safetensors", "sync"), ("torch_save", "sync"), ("safetensors", "async")], ids=str
)
def test_automodel_gives_the_losses_of_stocks_unbroken_run(tmp_path, options):
    assert "checked=all" in check_a_killed_run("automodel_job", tmp_path, *options)


@needs("accelerate")
def test_hugging_faces_trainer_gives_the_losses_of_stocks_unbroken_run(tmp_path):
    assert "checked=all" in check_a_killed_run("hugging_face_job", tmp_path)


@needs("lightning")
def test_lightning_gives_the_losses_of_stocks_unbroken_run(tmp_path):
    assert "checked=all" in check_a_killed_run("lightning_job", tmp_path)
