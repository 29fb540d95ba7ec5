"""Runs real trainers on two CPU ranks.

A job trains for eight steps in the folder that it is given, saves at every other step, and resumes
by the trainer's own means.
"""

import functools
import importlib.util
import json
import queue
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil
import pytest

from rig import ROOT, answers, clean_environment, damage, verified
from rig.faults import wait_for
from rig.processes import Process, free_port, job_variables

JOBS = ROOT / "tests/with_trainers/jobs"
_OFFLINE = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "WANDB_MODE": "disabled"}


def needs(package):
    is_absent = importlib.util.find_spec(package) is None
    return pytest.mark.skipif(is_absent, reason=f"needs {package}: `make frameworks` installs it")


def _variables(folder, faults):
    """`faults` become the variables that reporting.py reads."""
    own = {name.upper(): value for name, value in faults.items()}
    return _OFFLINE | own | {"HF_HOME": folder.parent / "cache"}


def _losses(log, code, faults, fails=False):
    is_killed = any(name.startswith("kill") for name in faults)
    assert ("KILLED" in log, code != 0) == (is_killed, is_killed or fails), log[-8000:]
    assert "NOT RESTORED" not in log, log[-8000:]
    return {int(step): loss for step, loss in re.findall(r"LOSS (\d+) (\S+)", log)}, log


def train(job, folder, *arguments, patched=True, **faults):
    """Run a job under torchrun. Returns the loss of each step, and all that it printed."""
    folder.mkdir(exist_ok=True)
    command = [
        sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2",
        "--master-addr=127.0.0.1", f"--master-port={free_port()}",
        JOBS / f"{job}.py", folder, *arguments,
    ]  # fmt: skip
    variables = job_variables(patched) | _variables(folder, faults)
    process = Process(folder.with_suffix(".log"), command, variables)
    try:
        wait_for(lambda: process.code is not None, 600)
    finally:
        process.kill()
    return _losses(process.log, process.code, faults)


@contextmanager
def launching(trainer, folder, patched):
    """Yield a function that is like train(), and many times faster after its first call."""
    variables = job_variables(patched) | _variables(folder / "any", {})
    environment = clean_environment() | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, JOBS / "launcher.py", JOBS / f"{trainer.job}.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    launcher, codes = psutil.Popen(command, env=environment, **pipes), queue.SimpleQueue()

    def listen():
        for line in launcher.stdout:
            if line.startswith("EXIT"):
                codes.put(int(line.split()[1]))
        codes.put(None)

    def start(where, fails=False, **faults):
        where.mkdir(exist_ok=True)
        (log := where.with_suffix(".log")).write_text("")
        own = {"keep": 2, "master_addr": "127.0.0.1", "master_port": free_port()}
        own |= {"world_size": trainer.ranks, "local_world_size": trainer.ranks} | faults
        request = {"log": log, "arguments": [where, *trainer.arguments]}
        request["variables"] = {name.upper(): str(value) for name, value in own.items()}
        print(json.dumps(request, default=str), file=launcher.stdin, flush=True)
        code = codes.get(timeout=600)
        assert code is not None, "the launcher has ended"
        return _losses(log.read_text(), code, faults, fails)

    threading.Thread(target=listen, daemon=True).start()
    try:
        yield start
    finally:
        for each in (*launcher.children(recursive=True), launcher):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        launcher.wait()


@dataclass
class Trainer:
    """A job, and how its run is laid out."""

    job: str
    arguments: tuple
    #: A step's path within the job's folder, with a place for its number.
    step: str
    #: Damages a step.
    harm: Callable
    #: Stock trains on from the damaged step, and does not crash.
    is_harm_silent: bool = True
    #: Stock crashes after a kill inside a save, and does not take the step before.
    takes_unfinished: bool = False
    finds_nan: bool = True
    #: It stops by itself at the first loss that is NaN.
    stops_at_nan: bool = False
    ranks: int = 2


def zero_a_layer_of_the_trainers(step):
    checkpoint = step / "pytorch_model_fsdp_0"
    damage.zero(checkpoint, damage.largest_key(checkpoint, "model.transformer.h."))


def check_that_a_run_comes_back(trainer, folder):
    """Kill a run inside a save, damage it and give it NaN. It has to end as an unbroken one."""
    with launching(trainer, folder, False) as stock, launching(trainer, folder, True) as patched:
        _check_that_a_run_comes_back(trainer, folder, stock, patched)


def _check_that_a_run_comes_back(trainer, folder, start_stock, start_patched):
    ours = folder / "patched"
    start = functools.partial(start_patched, ours)

    def start_stock_on_a_copy(name, **options):
        return start_stock(shutil.copytree(ours, folder / name, symlinks=True), **options)

    def step(number):
        return ours / trainer.step.format(number)

    def steps_of_unbroken(first, last):
        return {number: unbroken[number] for number in range(first, last + 1)}

    unbroken, _ = start_stock(folder / "stock")
    assert len(set(unbroken.values())) == 8

    start(kill_in_save=4)
    assert step(4).is_dir() and answers(step(4).parent) == [str(step(2))] * 2
    if trainer.takes_unfinished:
        assert "trainer_state.json" in start_stock_on_a_copy("unfinished", fails=True)[1]
    assert start(kill_at=7)[0] == steps_of_unbroken(3, 7)

    trainer.harm(step(6))
    losses, _ = start_stock_on_a_copy("damaged", fails=not trainer.is_harm_silent)
    assert losses != steps_of_unbroken(7, 8)
    assert answers(step(4).parent) == [str(step(4))] * 2
    assert verified(step(4).parent).newest_good == str(step(4))
    losses, log = start(fails=True)
    assert not losses and "is damaged" in log
    losses, log = start(fails=True, named=step(6).name)
    assert not losses and "is damaged" in log
    # The damaged step has the highest number, and must not make the clean-up delete the good one.
    often = shutil.copytree(ours, folder / "often", symlinks=True)
    _, log = start_patched(often, interval=1, kill_at=6, keep=2 if trainer.stops_at_nan else 1)
    assert answers((often / trainer.step).parent) == [str(often / trainer.step.format(5))] * 2
    # torchtitan deletes before it saves, and so has asked to delete the only good step.
    assert not trainer.stops_at_nan or f"keeping '{often / trainer.step.format(4)}'" in log

    nan = {"nan_at": 6, "fails": trainer.stops_at_nan} if trainer.finds_nan else {}
    losses, log = start(**nan)
    assert "RESUMING FROM STEP 4, AND LOSING 2 STEPS" in log

    if trainer.finds_nan:
        assert [losses[5], losses[6], losses.get(8, "nan")] == [unbroken[5], unbroken[6], "nan"]
        assert "HOLDS NaN" in log and not (folder / "stock" / trainer.step.format(4)).exists()
        assert answers(step(4).parent) == [str(step(4))] * 2
        # If NaN comes back, going back again cannot help.
        again = shutil.copytree(ours, folder / "again", symlinks=True)
        start_patched(again, **nan, **{} if trainer.stops_at_nan else {"kill_at": 7})
        assert answers((again / trainer.step).parent) == [str(again / trainer.step.format(6))] * 2
        losses, log = start()
        assert "RESUMING FROM STEP 4," in log and "it held NaN" in log
    assert losses == steps_of_unbroken(5, 8)
    assert verified(step(8).parent).ok and answers(step(8).parent) == [str(step(8))] * 2
    assert _files(ours) == _files(folder / "stock")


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
