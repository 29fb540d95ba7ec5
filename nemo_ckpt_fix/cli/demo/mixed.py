"""A scene of the demo: a checkpoint holds one file of another save, as a bad copy leaves it."""

import shutil
import tempfile
from pathlib import Path

from megatron.core import dist_checkpointing

from ...errors import DamagedCheckpointError
from ...testing import model, shims
from ...testing.ranks import Job

TITLE = "One rank's file is from the save before; load it"
GOOD = "refused, and the file is named"
_FILE = "__1_0.distcp"


def play(patched: bool) -> str:
    with tempfile.TemporaryDirectory(prefix="nemo-ckpt-fix-demo-") as name:
        steps = [Path(name, str(step)) for step in (1, 2)]

        def save(_: int) -> None:
            shims.without_gpu()
            for step, path in enumerate(steps, 1):
                path.mkdir(exist_ok=True)
                dist_checkpointing.save(model.state(step), str(path))

        def load(_: int) -> int | str:
            shims.without_gpu()
            try:
                return model.loaded_step(steps[1])
            except DamagedCheckpointError as error:
                return error.file

        Job().run(save)
        shutil.copy(steps[0] / _FILE, steps[1])
        found = [each.value for each in Job(patched=patched, hang_after=20).run(load)]
    if found == [_FILE] * 2:
        return GOOD
    return "loads a mix of the two saves" if "mixed" in found else str(found)[:110]
