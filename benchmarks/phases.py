"""Where the time of a patched save or load goes."""

import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

from nemo_ckpt_fix.checkpoint import local_save, nan, save, writer
from nemo_ckpt_fix.fixes.megatron import save as megatron
from nemo_ckpt_fix.transfer.reader import Reader
from nemo_ckpt_fix.transfer.writer import WriteJob

#: Our parts of a save. None of them calls another, and the rest of the time is upstream's.
OURS = {
    "prepare": [
        (nan, "search"),
        (megatron, "fresh_copy"),
        (writer, "resolve"),
        (writer, "make_job"),
    ],
    "snapshot": [(WriteJob, "snapshot"), (local_save, "make_job")],
    "write": [(WriteJob, "start"), (save, "_confirm"), (writer, "results")],
    "commit": [(save.Save, "_begin"), (save.Save, "commit")],
}


@contextmanager
def clocked(parts=None):
    """Yields the seconds spent in each part so far."""
    seconds = Counter()

    def clock(phase, function):
        def call(*args, **kwargs):
            began = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                seconds[phase] += time.perf_counter() - began

        return call

    with ExitStack() as stack:
        for phase, places in (parts or OURS | {"read": [(Reader, "read")]}).items():
            for owner, name in places:
                timed = clock(phase, getattr(owner, name))
                stack.enter_context(mock.patch.object(owner, name, timed))
        yield seconds


def split(seconds, total, prefix):
    parts = {"upstream": total - sum(seconds.values()), **{name: seconds[name] for name in OURS}}
    return {f"{prefix}_{name}_s": float(value) for name, value in parts.items()}
