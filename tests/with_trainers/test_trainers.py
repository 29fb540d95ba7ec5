"""Automodel's Checkpointer, Hugging Face's Trainer and Lightning, each killed and resumed."""

import pytest

from rig.trainers import check_a_killed_run, needs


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
