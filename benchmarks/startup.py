"""Counts the instructions of `python -c pass`, with patches/ on PYTHONPATH and without."""

import json
import os
import py_compile
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def instructions(folder):
    command = ["valgrind", "--tool=callgrind", "--callgrind-out-file=/dev/null"]
    variables = {"PYTHONPATH": folder, "PYTHONDONTWRITEBYTECODE": "1", "PYTHONHASHSEED": "0"}
    done = subprocess.run(
        [*command, sys.executable, "-c", "pass"],
        env=os.environ | variables, capture_output=True, text=True, check=True,
    )  # fmt: skip
    return int(re.search(r"Collected : (\d+)", done.stderr)[1])


def main():
    stock, found = instructions(""), {}
    with tempfile.TemporaryDirectory() as folder:
        # Where Python can keep no bytecode, as on a read-only mount, it compiles at every start.
        (file := Path(folder, "sitecustomize.py")).touch()
        found["an empty sitecustomize, compiled at each start"] = instructions(folder)
        shutil.copy(ROOT / "patches/sitecustomize.py", file)
        found["ours, compiled at each start"] = instructions(folder)
        py_compile.compile(file)
        found["ours"] = instructions(folder)
    ratios = {name: {"times_stock": count / stock} for name, count in found.items()}
    print("RESULT", json.dumps(ratios))


if __name__ == "__main__" and shutil.which("valgrind"):
    main()
