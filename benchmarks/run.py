"""Runs every contender on this machine, and writes a table, JSON and a chart."""

import argparse
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

import report  # noqa: E402
import stacks  # noqa: E402
import torch  # noqa: E402

GPU = torch.cuda.is_available()
OURS = ["patched", *["gpu snapshot"] * GPU]
#: Name: (stack, script, its arguments). nvidia-resiliency-ext's worker needs a GPU.
PARTS = {
    "pretrain": ("0.19", "pretrain.py", []),
    "0.16": ("0.16", "saves.py", [*OURS, "limit", "stock", "dcp", "patched dcp", "tenfold"]),
    "0.21": ("0.21", "saves.py", [*OURS, *["nvrx"] * GPU, "stock"]),
    "plain": ("0.16", "plain.py", []),
    "checks": ("0.16", "checks.py", []),
    "loads": ("0.16", "loads.py", ["memory"]),
    "cold": ("0.16", "loads.py", ["cold"]),
    "seal": ("0.16", "seal.py", []),
    "nan": ("0.16", "nan.py", []),
    "optimizer": ("0.16", "optimizer.py", []),
    "gluster": ("0.21", "gluster.py", []),
    "rounds": ("0.16", "rounds.py", []),
    "startup": ("0.16", "startup.py", []),
}


def run_part(part, options):
    """Yields each contender's figures as they come."""
    stack, script, arguments = PARTS[part]
    python, environment = stacks.prepare(stacks.STACKS[stack])
    inherited = filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
    environment["PYTHONPATH"] = os.pathsep.join([environment["PYTHONPATH"], *inherited])
    command = [
        python,
        "-W",
        "ignore",
        ROOT / "benchmarks" / script,
        json.dumps(options),
        *arguments,
    ]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as child:
        for line in child.stdout:
            if line.startswith("RESULT "):
                yield json.loads(line.removeprefix("RESULT "))
    if child.returncode:
        raise ChildProcessError


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--scale", type=float, default=1 if GPU else 0.1, help="1 is about 4 GB")
    parser.add_argument("--repeats", type=int, default=5, help="of each measurement, at most")
    parser.add_argument("--seconds", type=float, default=3.5, help="to repeat one for, at most")
    parser.add_argument("--formats", nargs="+", default=["torch_dist", "fsdp_dtensor", "local"])
    parser.add_argument("--interval", type=int, default=90, help="steps between pretrain's saves")
    parser.add_argument("--no-stock", action="store_true", help="leave out pretrain's stock runs")
    parser.add_argument("--tmpfs", default="/dev/shm")
    parser.add_argument("--disk", default="/var/tmp")
    parser.add_argument("--out", type=Path, default=ROOT / "bench-results")
    options = vars(parser.parse_args())
    out, failed = options.pop("out"), []
    out.mkdir(parents=True, exist_ok=True)
    results = {
        "options": options,
        "machine": {
            "gpu": torch.cuda.get_device_name() if GPU else None,
            "cores": len(os.sched_getaffinity(0)),
            "torch": torch.__version__,
            "python": platform.python_version(),
        },
    }
    for part in options["only"]:
        try:
            for found in run_part(part, options):
                print(f"{part}: {', '.join(found)} done", file=sys.stderr, flush=True)
                results.setdefault(part, {}).update(found)
                (out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
        except ChildProcessError:
            failed.append(part)
    report.write(results, out)
    return f"failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
