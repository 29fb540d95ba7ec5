"""Raises KeyboardInterrupt at a chosen line of a call, or sends it SIGINT at a chosen moment."""

import contextlib
import gc
import os
import signal
import sys
import threading

import torch.distributed as dist

import nemo_ckpt_fix
from nemo_ckpt_fix.distributed.calls import log_of
from rig import faults

_WATCHED = (os.path.dirname(nemo_ckpt_fix.__file__), contextlib.__file__)
#: In these first lines a call has no number yet. To its peers, a rank that is interrupted there
#: has not made the call at all.
UNNUMBERED = 50
#: How many lines of each call a test tries. `make soak` tries many more, with real signals.
LINES = int(os.environ.get("INTERRUPTS", "12"))


@contextlib.contextmanager
def at_line(number):
    """Interrupt that line of ours, if it is not None. Yields a count of the lines."""
    lines = faults.Counter()

    def trace(frame, event, _):
        name = frame.f_code.co_filename
        if not name.startswith(_WATCHED) or "/demo/" in name:
            return None
        if event == "line" and lines.add() == number:
            print(f"interrupting line {number}: {name}:{frame.f_lineno}", flush=True)
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(None)


def after(seconds, call, on_signal, *, is_alone=False):
    """Make the call, and send this process SIGINT if it is still in there after that long.

    A rank that `is_alone` in this is spared until its save has a number. Before that, nothing
    could tell its next save from the one that its peers are in.
    """
    is_inside, earlier = True, [*log_of(None).calls]

    def handle(*_):
        if is_inside and not (is_alone and [*log_of(None).calls] == earlier):
            on_signal()
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, handle)
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT))
    try:
        timer.start()
        call()
    finally:
        is_inside = False
        timer.cancel()


def sweep(save, loaded_step, victims):
    """Interrupt a save at many lines, and save again at once. Returns the last step, and how many
    saves raised. With several victims, each is interrupted at a line of its own.
    """
    rank, step, raised = dist.get_rank(), 3, 0
    save(1), save(2)
    with at_line(None) as lines:
        save(3)
    first = UNNUMBERED if len(victims) == 1 else 1
    numbers = range(first, lines.value)
    for trial in range(LINES):
        share = (trial + 0.5) / LINES if rank == victims[0] else trial * 0.618 % 1
        step += 2
        try:
            with at_line(numbers[int(share * len(numbers))] if rank in victims else None):
                save(step - 1)
        except BaseException:
            raised += 1
            # Here, where the traceback still holds all that the interrupt has cut short.
            save(step)
        else:
            save(step)
        assert (loaded_step(), gc.isenabled()) == (step, True)
        assert not hasattr(dist.barrier, "_self_wrapper")
        dist.barrier()
    return step, raised
