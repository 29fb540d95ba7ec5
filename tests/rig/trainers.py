"""Runs real trainers on two CPU ranks under torchrun.

A job trains for eight steps in the folder that it is given, saves at every other step, and resumes
by the trainer's own means.
"""

import importlib.util
import re
import sys

import pytest

from rig import ROOT
from rig.faults import wait_for
from rig.processes import Process, free_port, job_variables

JOBS = ROOT / "tests/with_trainers/jobs"
_OFFLINE = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "WANDB_MODE": "disabled"}


def needs(package):
    is_absent = importlib.util.find_spec(package) is None
    return pytest.mark.skipif(is_absent, reason=f"needs {package}: `make frameworks` installs it")


def train(job, folder, *arguments, patched=True, kill_at=0):
    """Start a job and wait for its end. Returns the loss of each step, and all that it printed."""
    folder.mkdir(exist_ok=True)
    command = [
        sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2",
        "--master-addr=127.0.0.1", f"--master-port={free_port()}",
        JOBS / f"{job}.py", folder, *arguments,
    ]  # fmt: skip
    own = {"KILL_AT": kill_at, "HF_HOME": folder.parent / "cache"}
    process = Process(folder.with_suffix(".log"), command, job_variables(patched) | _OFFLINE | own)
    try:
        wait_for(lambda: process.code is not None, 600)
    finally:
        process.kill()
    assert (process.code != 0) == ("KILLED" in process.log) == bool(kill_at), process.log[-8000:]
    losses = {int(step): loss for step, loss in re.findall(r"LOSS (\d+) (\S+)", process.log)}
    return losses, process.log


def check_a_killed_run(job, folder, *arguments):
    """Hold a killed and resumed run to stock's unbroken one. Returns the resumed job's output."""
    unbroken, _ = train(job, folder / "stock", *arguments, patched=False)
    assert list(unbroken) == list(range(1, 9)) and len(set(unbroken.values())) == 8
    killed, _ = train(job, folder / "patched", *arguments, kill_at=5)
    resumed, log = train(job, folder / "patched", *arguments)
    assert (max(killed), min(resumed)) == (5, 5)
    assert killed | resumed == unbroken and killed[5] == resumed[5]
    assert _files(folder / "patched") == _files(folder / "stock")
    return log


def _files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}
