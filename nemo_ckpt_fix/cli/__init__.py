"""The nemo-ckpt-fix command."""

import argparse
import importlib
import json
from collections.abc import Sequence
from pathlib import Path

from ..version import __version__


def patches_directory() -> Path:
    """Return the directory that goes on PYTHONPATH.

    Its name differs between a wheel and a clone.
    """
    root = Path(__file__).resolve().parents[2]
    installed = root / "nemo_ckpt_fix_patches"
    return installed if installed.is_dir() else root / "patches"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nemo-ckpt-fix",
        description="Checkpoint fixes for NeMo, Megatron-Core and Apex.",
        epilog="Exit codes: 0 good, 1 bad, 2 wrong usage.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, epilog=parser.epilog)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        return command

    add("demo", "Run a two-rank Megatron job through real failures, stock and then patched.")
    doctor = add("doctor", "Check that this node is ready: versions, fixes, gloo, NCCL, storage.")
    doctor.add_argument("dir", nargs="?", type=Path, metavar="DIR", help="where checkpoints go")
    verify = add("verify", "Check that checkpoints are whole. Reads only, and needs no GPU.")
    verify.add_argument(
        "paths", nargs="+", metavar="PATH", help="a checkpoint, or a directory with some"
    )
    resume = add("resume", "Print the path of the newest whole step that a run can resume from.")
    resume.add_argument("run", metavar="RUN", help="the directory that holds the run's steps")
    resume.add_argument("--repair", action="store_true", help="point the trackers at that step")
    for command in (verify, resume):
        command.add_argument("--quick", action="store_true", help="skip the CRCs, and so the data")
    add("path", "Print the directory to put on PYTHONPATH for auto-loading.")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    if options.command == "path":
        path = str(patches_directory())
        print(json.dumps({"path": path}) if options.json else path)
        return 0
    module = "..demo.command" if options.command == "demo" else f".{options.command}"
    try:
        good = importlib.import_module(module, __name__).run(options)
    except KeyboardInterrupt:
        return 130
    return 0 if good else 1
