"""Real programs in the background, which end with the test."""

import json
import multiprocessing
import random
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import psutil
import pytest

from rig import ROOT, clean_environment, inherited_path, run
from rig.faults import wait_for

JOB = ROOT / "tests/with_launchers/job.py"
_PORTS = iter(random.SystemRandom().sample(range(10_000, 30_000), 10_000))


def needs(*command):
    works = (
        shutil.which(command[0]) and subprocess.run(command, capture_output=True).returncode == 0
    )
    return pytest.mark.skipif(not works, reason=f"needs `{' '.join(command)}` to work")


def free_port():
    """Below the range from which any connection may take one before its server has started."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", next(_PORTS))) as probe:
            return probe.getsockname()[1]


def job_variables(patched=True):
    path = ":".join(map(str, [ROOT / "patches", *inherited_path(), ROOT / "tests"]))
    own = {"NEMO_CKPT_FIX_STRICT": "1"} if patched else {"NEMO_CKPT_FIX_DISABLE": "all"}
    return {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "NEMO_CKPT_FIX_TIMEOUT": "60", **own}


@contextmanager
def another_job(function, **options):
    """Runs it on ranks of its own meanwhile."""
    job = multiprocessing.get_context("fork").Process(target=run, args=(function,), kwargs=options)
    job.start()
    try:
        yield
    finally:
        job.join()
    assert job.exitcode == 0


class Process:
    def __init__(self, log, command, variables):
        self._log = log
        environment = clean_environment() | {name: str(v) for name, v in variables.items()}
        with open(log, "w") as stream:
            self._popen = psutil.Popen(
                list(map(str, command)), env=environment, stdout=stream, stderr=subprocess.STDOUT
            )
        self.pid = self._popen.pid

    @property
    def log(self):
        return self._log.read_text()

    @property
    def code(self):
        """Its exit code, or None while it runs."""
        return self._popen.poll()

    def wait_until_it_says(self, words):
        wait_for(lambda: words in self.log or self.code is not None, 180)
        assert words in self.log, self.log

    def result(self):
        """What the job printed last, having ended well."""
        with suppress(AssertionError):
            wait_for(lambda: self.code is not None, 180)
        assert self.code == 0, self.log[-6000:]
        return json.loads(self.log.rpartition("RESULT ")[2].partition("\n")[0])

    def kill(self):
        if self.code is None:
            for process in [self._popen, *self._popen.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self._popen.wait()
