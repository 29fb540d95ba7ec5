"""Runs of Megatron-LM."""

import importlib
import importlib.util

import pytest

from rig import launch, mcore, values

if importlib.util.find_spec("megatron.training") is None:
    pytest.skip(f"megatron-core 0.{mcore.MINOR} has no megatron.training", allow_module_level=True)

_training = importlib.import_module("nemo_ckpt_fix.testing.training")
Job, checkpointing = _training.Job, _training.checkpointing
TRACKER = "latest_checkpointed_iteration.txt"


def step_folder(run, step):
    return run / f"iter_{step:07d}"


def train(run, *steps, resuming=False, **options):
    def on_rank(_):
        job = Job(run, **options)
        if resuming:
            job.load()
        for step in steps:
            job.save(step)

    values(launch(on_rank, hang_after=20))


def move_back(run, step):
    """As a person does it."""
    (run / TRACKER).write_text(str(step))
    (run / "latest_train_state.pt").unlink(missing_ok=True)
