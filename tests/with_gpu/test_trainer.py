"""Hugging Face's Trainer with FSDP2 on the GPU. One rank, as stock hangs with two on one card."""

import pytest

from rig import trainers

pytestmark = [pytest.mark.gpu, trainers.needs("accelerate")]


def test_a_run_comes_back_from_a_kill_damage_and_nan(tmp_path):
    trainer = trainers.Trainer(
        "hugging_face_job", ("fsdp",), "checkpoint-{}", trainers.zero_a_layer_of_the_trainers,
        takes_unfinished=True, ranks=1,
    )  # fmt: skip
    trainers.check_that_a_run_comes_back(trainer, tmp_path)
