"""Runs a patched training script, and prints where each save's time has gone."""

import json
import runpy
import sys

import phases

import nemo_ckpt_fix

if __name__ == "__main__":
    with phases.clocked() as spent:

        def show(_):
            print("SPENT", json.dumps(spent), flush=True)
            spent.clear()

        nemo_ckpt_fix.on_save(show)
        sys.argv.pop(0)
        runpy.run_path(sys.argv[0], run_name="__main__")
