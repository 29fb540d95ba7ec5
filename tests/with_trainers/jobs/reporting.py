"""What the jobs have in common. None imports nemo_ckpt_fix, which has to arrive by itself."""

import os
import signal

import torch
import torch.distributed as dist

STEPS, INTERVAL = 8, int(os.environ.get("INTERVAL", "2"))
#: How many steps the trainer's clean-up is to keep.
KEEP = int(os.environ.get("KEEP", "3"))
#: A step that the user names, or "".
NAMED = os.environ.get("NAMED", "")


def is_due(fault, step):
    return step == int(os.environ.get(fault, "0"))


def die():
    print("KILLED", flush=True)
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def report(step, loss, wait_for_saves=lambda: None, model=None):
    """Print a step's loss. Then die, or put NaN into the model, if this is the step for that."""
    if dist.get_rank() == 0:
        # In one write, so that another rank's output cannot come before the line's end.
        print(f"LOSS {step} {float(loss).hex()}\n", end="", flush=True)
    if is_due("KILL_AT", step):
        wait_for_saves()
        die()
    if is_due("NAN_AT", step) and dist.get_rank() == dist.get_world_size() - 1:
        with torch.no_grad():
            weight = list(model.parameters())[-2]
            getattr(weight, "_local_tensor", weight).view(-1)[0] = torch.nan
