"""Runs a patched training script, and prints how long each save stops it, and how much is ours."""

import json
import runpy
import sys
import time

import phases
from megatron.training import training
from nvidia_resiliency_ext.checkpointing.async_ckpt.core import AsyncRequest


def report_calls(owner, name, spent):
    function = getattr(owner, name)

    def call(*args, **kwargs):
        spent.clear()
        began = time.perf_counter()
        result = function(*args, **kwargs)
        seconds = {"stopped": time.perf_counter() - began, "ours": spent.total()}
        print("SPENT", name, json.dumps(seconds), flush=True)
        return result

    setattr(owner, name, call)


if __name__ == "__main__":
    with phases.clocked() as spent:
        report_calls(training, "save_checkpoint", spent)
        report_calls(AsyncRequest, "execute_finalize_fns", spent)
        sys.argv.pop(0)
        runpy.run_path(sys.argv[0], run_name="__main__")
