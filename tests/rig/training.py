"""Runs of Megatron-LM."""

import importlib
import importlib.util
import io
import threading

import pytest
import torch

from rig import launch, mcore, run, values

if importlib.util.find_spec("megatron.training") is None:
    pytest.skip(f"megatron-core 0.{mcore.MINOR} has no megatron.training", allow_module_level=True)

_training = importlib.import_module("nemo_ckpt_fix.demo.training")
checkpointing = _training.checkpointing
TRACKER = "latest_checkpointed_iteration.txt"
#: Above any step, and small enough for 1,000 times it to be exact in float32.
_MARK = 16_384


def mark_in(weights, step):
    """Return the mark that weights of that step carry, or None if they are not that step's."""
    marks = set(((weights - step) / _MARK).tolist())
    return int(max(marks)) if len(marks) == 1 and max(marks).is_integer() else None


class Job(_training.Training):
    #: Tells its weights from another job's of the same step. A load takes over the mark.
    mark = 0
    #: The parameter that is to be saved with a NaN.
    poison = None
    #: A load counts as right, though it has brought NaN.
    tolerates_nan = False

    def fill(self, step):
        super().fill(step + self.mark * _MARK)
        if self.poison:
            self.model.get_parameter(self.poison)[7] = torch.nan

    def holds(self, step):
        weights = torch.cat(list(self.model.parameters()))
        found = mark_in(weights[~weights.isnan()] if self.tolerates_nan else weights, step)
        self.mark = found or 0
        return found is not None

    def load_aside(self, checkpoint):
        """Load a checkpoint into a second model, as a teacher or a reference is."""
        mcore.dc.load(_training.Toy(("a", "b")).sharded_state_dict(), str(checkpoint))

    def wait_for_deletions(self):
        for thread in threading.enumerate():
            if "delete" in thread.name or "remove" in thread.name:
                thread.join()


def load(folder, *flags):
    return run(lambda _: Job(folder, *flags).load())


def load_on_stock(folder, *flags):
    outcomes = mcore.on_stock(lambda _: Job(folder, *flags).load(), hang_after=5)
    return [each.value for each in outcomes]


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


def load_from_bytes(data):
    """With the one that megatron-core 0.21 installs, torch 2.16 can unpickle no tensor."""
    return torch.load(io.BytesIO(data), weights_only=False)


def with_local_checkpoints(folder):
    """A job, and the options for its saves and loads."""
    torch.storage._load_from_bytes = load_from_bytes
    managers = "nvidia_resiliency_ext.checkpointing.local.ckpt_managers.local_manager"
    manager = importlib.import_module(managers).LocalCheckpointManager
    flags = "--non-persistent-ckpt-type", "local", "--non-persistent-local-ckpt-dir", folder / "l"
    job = Job(folder, *flags, "--non-persistent-local-ckpt-algo", "atomic")
    return job, {"checkpointing_context": {"local_checkpoint_manager": manager(folder / "l")}}


def steps_in(folder):
    return sorted(int(each.name[5:]) for each in folder.glob("iter_*"))
