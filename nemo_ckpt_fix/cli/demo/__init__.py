"""`demo`: a real two-rank Megatron job meets each failure twice, stock and patched."""

import argparse
import importlib
import importlib.util
import json
import logging
import re
import sys
import tempfile
import textwrap
import time
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .scenes import Scene

_GOOD = "saved; reloads with the right values"
_HANG_AFTER = 5
_WIDTHS = (28, 44, 24)


def _play(scene: "Scene", patched: bool) -> str:
    from ...testing import model, shims
    from ...testing.ranks import Job

    with tempfile.TemporaryDirectory(prefix="nemo-ckpt-fix-demo-") as name:
        folder = Path(name)
        for each in "ab":
            (folder / each).mkdir()

        def play(rank: int) -> None:
            if scene.job.get("backend") != "nccl":
                shims.without_gpu()
            scene.play(rank, folder)

        def reload(rank: int) -> int | str:
            shims.without_gpu()
            return model.loaded_step(folder / "b")

        hang_after = None if patched else _HANG_AFTER
        played = Job(patched=patched, deadline=60, hang_after=hang_after, **scene.job).run(play)
        failures = [
            f"rank {rank} {'hangs' if each.kind == 'hung' else f'{each.kind} {each.value}'}"
            for rank, each in enumerate(played)
            if each.kind != "returned"
        ]
        if failures:
            # NCCL names the cause last, after lines of advice.
            causes = (re.sub(r"NCCL error in.*Last error:", "", t, flags=re.S) for t in failures)
            return "; ".join(textwrap.shorten(each.replace(name, ""), 110) for each in causes)
        loaded = Job(patched=False, deadline=60, hang_after=_HANG_AFTER).run(reload)
    if all(each.value == 2 for each in loaded):
        return _GOOD
    unreadable = any(each.kind != "returned" for each in loaded)
    return f"reports success, but {'does not load' if unreadable else 'loads the wrong values'}"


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
        from ...testing import shims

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
        rows.append(
            {"failure": scene.title, "stock": _play(scene, False), "patched": _play(scene, True)}
        )
    good = all(row["patched"] == _GOOD for row in rows)
    for name in ["mixed", *["restart"] * bool(importlib.util.find_spec("megatron.training"))]:
        module = importlib.import_module(f".{name}", __name__)
        print(f"and: {module.TITLE} ...", file=sys.stderr, flush=True)
        stock, patched = module.play(False), module.play(True)
        rows.append({"failure": module.TITLE, "stock": stock, "patched": patched})
        good = good and patched == module.GOOD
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
