"""`demo` takes a real two-rank Megatron job through each failure twice, stock and patched."""

import argparse
import importlib
import json
import logging
import sys
import tempfile
import textwrap
import time
import warnings
from collections.abc import Callable
from pathlib import Path

_WIDTHS = (28, 44, 24)


def _in_a_new_folder(play: Callable[[Path, bool], str], *, patched: bool) -> str:
    with tempfile.TemporaryDirectory(prefix="nemo-ckpt-fix-demo-") as folder:
        return play(Path(folder), patched)


def _print_row(*cells: str) -> None:
    columns = [textwrap.wrap(cell, width) for cell, width in zip(cells, _WIDTHS, strict=True)]
    for line in range(max(map(len, columns))):
        texts = ("".join(column[line : line + 1]) for column in columns)
        print(" | ".join(map(str.ljust, texts, _WIDTHS)).rstrip())
    print("-+-".join("-" * width for width in _WIDTHS))


def run(options: argparse.Namespace) -> bool:
    began = time.monotonic()
    print("importing Megatron ...", file=sys.stderr, flush=True)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    try:
        from . import shims

        shims.import_megatron()
    except ImportError as error:
        print(
            f"The demo needs torch and megatron-core ({error}). In a clone, run `make demo`"
            " or `pip install '.[demo]'`.", file=sys.stderr,
        )  # fmt: skip
        return False
    from .scenes import scenes

    rows, chosen = [], scenes()
    for number, scene in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}] {scene.title} ...", file=sys.stderr, flush=True)
        stock, patched = (_in_a_new_folder(scene.play, patched=side) for side in (False, True))
        rows.append({"failure": scene.title, "stock": stock, "patched": patched})
    good = [row["patched"] for row in rows] == [scene.good_outcome for scene in chosen]
    version = importlib.import_module("megatron.core.package_info").__version__
    if options.json:
        print(json.dumps({"ok": good, "megatron_core": version, "scenes": rows}, indent=2))
        return good
    print()
    _print_row("Failure", f"Stock megatron-core {version}", "With nemo_ckpt_fix")
    for row in rows:
        _print_row(*row.values())
    print(f"Every save was reloaded by stock Megatron. {time.monotonic() - began:.0f} s in all.")
    return good
