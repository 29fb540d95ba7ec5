"""What the jobs have in common. None imports nemo_ckpt_fix, which has to arrive by itself."""

import os
import signal

import torch.distributed as dist

STEPS, INTERVAL = 8, 2


def report(step, loss, wait_for_saves=lambda: None):
    """Print a step's loss, and die if this is the step for that."""
    if dist.get_rank() == 0:
        print(f"LOSS {step} {float(loss).hex()}", flush=True)
    if step == int(os.environ["KILL_AT"]):
        wait_for_saves()
        print("KILLED", flush=True)
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
