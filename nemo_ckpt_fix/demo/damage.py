"""The demo's scenes in which a checkpoint is damaged between two jobs.

Each is given an empty folder and a side, and returns what became of the second job.
"""

import shutil
from pathlib import Path

from megatron.core import dist_checkpointing

from ..errors import DamagedCheckpointError
from . import model
from .ranks import Ranks

REFUSED = "refused, and the file is named"
RESUMED = "resumes from step 10, with the right values"
_FILE = "__1_0.distcp"


def load_a_mixed_copy(folder: Path, patched: bool) -> str:
    """Load a checkpoint that holds one file of another save, as a bad copy leaves it."""
    steps = [folder / "1", folder / "2"]

    def save(_: int) -> None:
        for step, path in enumerate(steps, 1):
            path.mkdir(exist_ok=True)
            dist_checkpointing.save(model.state(step), str(path))

    def load(_: int) -> int | str:
        try:
            return model.loaded_step(steps[1])
        except DamagedCheckpointError as error:
            return error.file

    Ranks().run(save)
    shutil.copy(steps[0] / _FILE, steps[1])
    found = [each.value for each in Ranks(patched=patched, hang_after=20).run(load)]
    if found == [_FILE] * 2:
        return REFUSED
    return "loads a mix of the two saves" if "mixed" in found else str(found)[:110]


def restart_a_damaged_run(run: Path, patched: bool) -> str:
    """Start Megatron-LM again after its newest checkpoint was damaged."""
    from .training import Training

    def train(_: int) -> None:
        job = Training(run)
        job.save(10)
        job.save(20)

    Ranks().run(train)
    with open(run / "iter_0000020" / _FILE, "r+b") as shard:
        shard.seek(4096)
        shard.write(bytes(4096))
    outcomes = Ranks(patched=patched, hang_after=20).run(lambda _: Training(run).load())
    found = [each.value for each in outcomes]
    if found == [10, 10]:
        return RESUMED
    return '"successfully loaded", with wrong weights' if "wrong" in found else str(found)[:110]
