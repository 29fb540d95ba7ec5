"""Runs Megatron-LM's own tests of checkpointing on one side, and compares with the other's results.

The tests are collected once and the ranks forked, so a test that hangs costs only itself. More than
two ranks share one GPU, or none, over gloo.
"""

import argparse
import faulthandler
import gc
import json
import multiprocessing
import os
import signal
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from _pytest.runner import runtestprotocol
from packaging.version import Version

import nemo_ckpt_fix
from nemo_ckpt_fix.demo import shims
from nemo_ckpt_fix.demo.ranks import Ranks

FOLDER = "tests/unit_tests/dist_checkpointing"
FORK = multiprocessing.get_context("fork")
#: Seconds for a test, and for the other ranks once one has failed it.
LIMIT, GRACE = 60, 5


def without_starting_cuda():
    """Forked ranks cannot use CUDA if an import or a skip mark has asked it anything."""
    stack, hopper = ExitStack(), SimpleNamespace(name="", major=9, minor=0)
    stack.enter_context(mock.patch.object(torch.cuda, "get_device_properties", lambda *_: hopper))
    stack.enter_context(mock.patch.object(torch.cuda, "_lazy_init", side_effect=RuntimeError))
    return stack


def share_groups():
    """The tests make dozens of groups each and leave most, whose threads soon take every core."""
    made, new_group, destroy = {}, dist.new_group, dist.destroy_process_group

    def shared(ranks=None, timeout=None, backend=None, *_, **__):
        key = tuple(ranks or range(dist.get_world_size())), backend or dist.get_backend()
        if key not in made:
            made[key] = new_group(list(key[0]), timeout, key[1])
        return made[key]

    dist.new_group = shared
    dist.destroy_process_group = lambda group=None: None if group else destroy()


class Runner:
    """A pytest plugin that takes the place of its loop."""

    def __init__(self, options):
        self.options, self.importing = options, without_starting_cuda()
        self.stopped, self.error = FORK.RawValue("b", False), ""

    def stop(self, *_):
        """Each lane ends its ranks on the way out, and what that makes them fail is no result."""
        self.stopped.value = True
        sys.exit(1)

    def record(self, item, outcome, error=""):
        if self.stopped.value:
            return
        line = {"test": item.nodeid, "side": self.options.side, "rank": os.environ.get("RANK")}
        with open(self.options.results, "a") as stream:
            stream.write(json.dumps({**line, "outcome": outcome, "error": error}) + "\n")

    def pytest_runtest_makereport(self, item, call):
        """A rank that fails alone may never get through the barrier in the test's teardown."""
        if call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            self.error = self.error or call.excinfo.exconly()[:600]
            self.record(item, "failed", self.error)
            faulthandler.dump_traceback_later(GRACE, exit=True)

    def pytest_runtestloop(self, session):
        self.importing.close()
        gc.freeze()  # Megatron collects garbage at every turn, and each time would copy the heap.
        done, count = read(self.options)[self.options.side], self.options.lanes
        items = [item for item in session.items if item.nodeid not in done]
        lanes = [FORK.Process(target=self.lane, args=(items[n::count],)) for n in range(count)]
        for lane in lanes:
            lane.start()
        for lane in lanes:
            lane.join()
        return True

    def lane(self, items):
        world, place = self.options.ranks, FORK.RawValue("i", 0)
        backend = "nccl" if torch.cuda.is_available() and world <= 2 else "gloo"
        job = Ranks(
            world,
            self.options.side == "patched",
            backend,
            deadline=86400,
            hang_after=0,
            uses_gpu=True,
        )
        while place.value < len(items):
            meeting, errors = FORK.Barrier(world), FORK.RawArray("q", world)
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                shared = items, place, meeting, errors, folder
                ends = job.run(lambda rank, shared=shared: self.play(rank, *shared))
            if place.value < len(items):
                self.record(items[place.value], "failed", f"{ends[0].kind}: {ends[0].log[-600:]}")
                place.value += 1

    def play(self, rank, items, place, meeting, errors, folder):
        tempfile.tempdir = folder  # Upstream's ranks find one another's files through it.
        os.environ["LOCAL_RANK"] = str(rank)
        utils = sys.modules["tests.unit_tests.test_utilities"].Utils
        utils.rank = utils.local_rank = rank
        share_groups()
        for item in items[place.value :]:
            faulthandler.dump_traceback_later(LIMIT, exit=True)
            self.error = ""
            # With the session as what comes next, its fixtures and the process group stay.
            reports = runtestprotocol(item, log=False, nextitem=item.session)
            if not self.error:
                self.record(item, "skipped" if any(r.skipped for r in reports) else "passed")
            errors[rank] = hash(self.error)
            meeting.wait()
            if len(set(errors)) > 1:
                return  # Their collectives may no longer pair up.
            if meeting.wait() == 0:
                place.value += 1
        meeting.wait()


def read(options):
    """{side: {test: its outcome}}. A test passes if it does on every rank."""
    lines, found = defaultdict(list), {"stock": {}, "patched": {}}
    options.results.touch()
    for line in map(json.loads, options.results.read_text().splitlines()):
        lines[line["side"], line["test"]].append(line)
    for (side, test), ranks in lines.items():
        worst = min(ranks, key=lambda line: (line["outcome"] != "failed", line["outcome"]))
        if worst["outcome"] == "failed" or len({line["rank"] for line in ranks}) == options.ranks:
            found[side][test] = worst
    return found


def compare(stock, patched):
    for side, found in ("stock", stock), ("patched", patched):
        print(f"{side}: {dict(Counter(line['outcome'] for line in found.values()))}")
    passing = [test for test in patched if stock.get(test, {}).get("outcome") == "passed"]
    worse = [patched[test] for test in passing if patched[test]["outcome"] != "passed"]
    print(f"Of {len(passing)} that pass on stock, {len(passing) - len(worse)} pass patched.")
    for line in worse:
        print(f"{line['test']}: {line['error'][:200]!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.")
    parser.add_argument("side", choices=["stock", "patched"])
    parser.add_argument("tree", type=Path, help="a checkout of Megatron-LM")
    parser.add_argument("results", type=Path, help="JSON lines. A test in it is not run again")
    parser.add_argument("--ranks", type=int, default=8)
    lanes = "jobs at once. Those of test_local.py would collide in /dev/shm"
    parser.add_argument("--lanes", type=int, default=1, help=lanes)
    options, rest = parser.parse_known_args()
    options.results = options.results.resolve()
    os.chdir(options.tree)
    sys.path.insert(0, os.getcwd())
    os.environ |= {"WORLD_SIZE": str(options.ranks), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    if options.side == "stock":
        nemo_ckpt_fix.uninstall()
        os.environ["NEMO_CKPT_FIX_DISABLE"] = "all"  # Spawned workers import this module too.
    # Its conftest would download data sets that these tests do not use.
    sys.modules["tests.test_utils.python_scripts.download_unit_tests_dataset"] = mock.Mock()
    runner = Runner(options)
    signal.signal(signal.SIGTERM, runner.stop)
    shims.import_megatron()
    del os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"]
    shims.import_without_triton("megatron.training.training")
    utils = sys.modules["megatron.core.utils"]
    if utils.get_te_version() is None:  # Every test asks for Transformer Engine's version.
        utils.get_te_version = lambda: Version("0")
    flags = ["-qs", "--tb=line", "--continue-on-collection-errors"]
    flags += ["-o", "addopts=", "-o", f"testpaths={FOLDER}"]
    flags += ["-p", "no:faulthandler"]  # At a failure it would cancel our time limit.
    sys.argv[1:] = []  # Megatron parses them.
    # That one fills the GPU, which the ranks share.
    pytest.main([*flags, "-k", "not test_oom_is_handled", *rest], plugins=[runner])
    compare(**read(options))


if __name__ == "__main__":
    main()
