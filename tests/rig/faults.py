"""Calls a handler before each step of a save, so that a test can fail, hold or kill it there.

The hooks cannot be removed, so they belong in a process that the test has forked.
"""

import errno
import mmap
import os
import sys
import threading
import time

import torch.distributed as dist

from nemo_ckpt_fix.distributed.attempt import Attempt, current_attempt
from rig import in_rank

_AUDITED = {
    "os.rename": "rename",
    "os.link": "link",
    "os.mkdir": "mkdir",
    "os.remove": "unlink",
    "os.rmdir": "rmdir",
}
_COLLECTIVES = (
    "barrier", "all_gather_object", "gather_object", "scatter_object_list",
    "broadcast_object_list", "all_reduce", "broadcast",
)  # fmt: skip
ALLOCATION = "NCCL error: Failed to CUDA calloc async 4 bytes"


def os_error(name):
    return OSError(getattr(errno, name), os.strerror(getattr(errno, name)))


def on_storage(folder, handler):
    """handler(verb, path) runs before each change under `folder`, in forked writers too."""
    prefix, inside = os.path.realpath(folder), threading.local()

    def tell(verb, path):
        if isinstance(path, str | os.PathLike) and not vars(inside).get("busy"):
            inside.busy = True  # The handler may touch files itself.
            try:
                if os.path.realpath(path).startswith(prefix):
                    handler(verb, os.path.realpath(path))
            finally:
                inside.busy = False

    def audit(event, arguments):
        if event in _AUDITED:
            tell(_AUDITED[event], arguments[0])
        elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            tell("create", arguments[0])

    def by_descriptor(verb, call):
        def hooked(descriptor, *args):
            tell(verb, os.readlink(f"/proc/self/fd/{descriptor}"))
            return call(descriptor, *args)

        return hooked

    sys.addaudithook(audit)
    os.fsync, os.writev = by_descriptor("fsync", os.fsync), by_descriptor("write", os.writev)


def on_collectives(handler):
    """handler("round", name) runs before each of stock's collectives, and each of our rounds."""

    def before_collective(name, call):
        def hooked(*args, **kwargs):
            if current_attempt() is None:
                handler("round", name)
            return call(*args, **kwargs)

        return hooked

    def before_round(self, step, *args, _call=Attempt.round, **kwargs):
        handler("round", step)
        return _call(self, step, *args, **kwargs)

    for name in _COLLECTIVES:
        setattr(dist, name, before_collective(name, getattr(dist, name)))
    in_rank.setattr(Attempt, "round", before_round)


class Counter:
    """Shared with the processes that are forked later."""

    def __init__(self):
        self._cell = memoryview(mmap.mmap(-1, 8)).cast("q")

    @property
    def value(self):
        return self._cell[0]

    def add(self, amount=1):
        self._cell[0] += amount
        return self._cell[0]


def fail(folder, verb, suffix, error, times=1):
    """Fail the first few matching operations. The counter says how many were failed."""
    fired = Counter()

    def handler(done, path):
        if done == verb and path.endswith(suffix) and fired.value < times:
            fired.add()
            raise os_error(error)

    on_storage(folder, handler)
    return fired


def wait_for(condition, seconds=60):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.005)


class Hold:
    """Keeps the data files that are begun under `folder` waiting, as slow storage would."""

    def __init__(self, folder):
        self.held, self._released, self.on = Counter(), Counter(), True
        on_storage(folder, self._step)

    def _step(self, verb, path):
        if verb == "create" and path.endswith(".distcp") and self.on:
            self.held.add()
            wait_for(lambda: self._released.value)

    def release(self):
        self._released.add()
