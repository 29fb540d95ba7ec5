"""The demo's last scene: Megatron-LM starts again after its newest checkpoint was damaged."""

import tempfile
from pathlib import Path

from ...testing import shims, training
from ...testing.ranks import Job

TITLE = "4 KiB of step 20 is zeroed; the run starts again"
GOOD = "resumes from step 10, with the right values"


def play(patched: bool) -> str:
    with tempfile.TemporaryDirectory(prefix="nemo-ckpt-fix-demo-") as name:
        run = Path(name)

        def train(_: int) -> None:
            shims.without_gpu()
            job = training.Job(run)
            job.save(10)
            job.save(20)

        def restart(_: int) -> int | str:
            shims.without_gpu()
            return training.Job(run).load()

        Job().run(train)
        with open(run / "iter_0000020/__1_0.distcp", "r+b") as shard:
            shard.seek(4096)
            shard.write(bytes(4096))
        found = [each.value for each in Job(patched=patched, hang_after=20).run(restart)]
    if found == [10, 10]:
        return GOOD
    return '"successfully loaded", with wrong weights' if "wrong" in found else str(found)[:110]
