"""Runs test functions on real ranks, and scripts in fresh interpreters."""

import gc
import io
import json
import logging
import os
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest

from nemo_ckpt_fix import cli, on_event
from nemo_ckpt_fix.demo.ranks import Ranks

ROOT = Path(__file__).resolve().parents[2]
#: How long a stock rank may outlast its peer before it counts as hung.
HANG = 1.5
#: For a rank, which is thrown away afterwards. Unlike an assignment, it fails if a name has moved.
in_rank = pytest.MonkeyPatch()


def launch(function, *, settings=None, env=None, **options):
    """Each rank's Outcome."""
    named = {f"NEMO_CKPT_FIX_{name.upper()}": value for name, value in (settings or {}).items()}
    job = Ranks(env={"NEMO_CKPT_FIX_BACKOFF": 0.01, **named, **(env or {})}, **options)

    def on_rank(rank):
        logging.root.handlers.clear()  # They write to pytest's streams, not to the rank's log.
        # Python 3.10 can deadlock in fork() while a gloo thread tidies up after a
        # collective. That is a real hang of stock's, but never the one that a test is about.
        os.register_at_fork(before=lambda: time.sleep(0.02))
        return function(rank)

    gc.freeze()  # Or a rank's first collection would walk, and so copy, all that it inherited.
    return job.run(on_rank)


def values(outcomes):
    """What the ranks returned, having checked that they all did."""
    report = "\n".join(
        f"--- rank {i}: {each}\n{each.log[-3000:]}" for i, each in enumerate(outcomes)
    )
    assert all(each.kind == "returned" for each in outcomes), report
    return [each.value for each in outcomes]


def run(function, **options):
    return values(launch(function, **options))


def reloaded(load, **options):
    """The step that a new job finds whole; "mixed"; or "unreadable"."""
    outcomes = launch(load, hang_after=20, **options)
    if any(each.kind != "returned" for each in outcomes):
        return "unreadable"
    found = {each.value for each in outcomes}
    return found.pop() if len(found) == 1 else "mixed"


def kinds(outcomes):
    return [each.kind for each in outcomes]


def caught(call, *args, **kwargs):
    """The ordinary Exception that a call raises."""
    try:
        call(*args, **kwargs)
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


@contextmanager
def restoring_everything():
    """On a rank: no load in the block may report state as left behind."""
    events = []
    stop = on_event(events.append)
    yield
    stop()
    assert [each.details for each in events if each.kind == "unread"] == []


def clean_environment(*path, **variables):
    kept = {k: v for k, v in os.environ.items() if not k.startswith("NEMO_CKPT_FIX_")}
    return {**kept, "PYTHONPATH": os.pathsep.join(map(str, path)), **variables}


def inherited_path():
    """The checkout, and the layers of the stack under test."""
    return [ROOT, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]


def python(code, *path, executable=sys.executable, prepare=None, **variables):
    return subprocess.run(
        [executable, "-c", textwrap.dedent(code)], env=clean_environment(*path, **variables),
        cwd="/", capture_output=True, text=True, timeout=180, check=False, preexec_fn=prepare,
    )  # fmt: skip


def command(*arguments, path=None, **variables):
    """Runs nemo-ckpt-fix."""
    return subprocess.run(
        [sys.executable, "-m", "nemo_ckpt_fix", *map(str, arguments)], cwd="/", text=True,
        env=clean_environment(*path or inherited_path(), **variables), capture_output=True,
        timeout=300, check=False,
    )  # fmt: skip


def _ask(*arguments):
    """What a command prints as JSON."""
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()):
        cli.main([*map(str, arguments), "--json"])
    return json.loads(printed.getvalue())


def answers(run, *flags):
    """Where `resume` and `verify` say that a run would resume from."""
    resume, verify = _ask("resume", run, *flags), _ask("verify", run, *flags)
    return [resume["path"], verify["paths"][0]["resume_from"]]


def verified(path, *flags):
    """All that `verify` says of a path."""
    return SimpleNamespace(**_ask("verify", path, *flags)["paths"][0])


def verify(checkpoint):
    """What `verify` says of one checkpoint."""
    found = verified(checkpoint).checkpoints
    (own,) = [each for each in found if each["path"] == str(checkpoint)]
    return SimpleNamespace(**own)


def unknown_apex(folder):
    """An Apex from the future, whose optimizer we do not know."""
    (package := folder / "apex/contrib/optimizers").mkdir(parents=True)
    (package / "distributed_fused_adam.py").write_text("class DistributedFusedAdam: ...\n")
    return folder


def output(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()
