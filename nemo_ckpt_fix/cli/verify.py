"""`verify`: finds the checkpoints under each path, checks them, and names the newest good one."""

import argparse
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..format import layout
from ..storage.verify import Report, holds_a_save, verify

#: NeMo's deepest is RUN/VERSION/checkpoints/NAME/weights.
_MOST_DEPTH = 5
_STEP = re.compile(r"(?:iter_|step[=_])(\d+)")
_SHOWN_PROBLEMS = 10


def _find(folder: Path, seen: set[Path], depth: int = 0) -> Iterator[Path]:
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    names = os.listdir(folder)
    if holds_a_save(folder, names):
        yield folder
    elif depth < _MOST_DEPTH:
        for name in sorted(names):
            if (folder / name).is_dir() and os.access(folder / name, os.R_OK | os.X_OK):
                yield from _find(folder / name, seen, depth + 1)


def _named(path: Path) -> Path:
    """The directory that carries a checkpoint's name. NeMo 2 keeps the files one level down."""
    path = Path(os.path.abspath(path))
    return path.parent if path.name == "weights" else path


def _age(path: Path) -> tuple[int, float]:
    """By training step where the name has one, since a copy changes every time stamp."""
    step = _STEP.search(_named(path).name)
    marker = path / layout.MARKER
    return int(step[1]) if step else -1, (marker if marker.exists() else path).stat().st_mtime


class _Progress:
    def __init__(self, path: Path) -> None:
        self._path, self._shown_at = path, time.monotonic()
        self._live = sys.stderr.isatty()

    def __call__(self, done: int, total: int) -> None:
        if time.monotonic() - self._shown_at > (0.2 if self._live else 2):
            self._shown_at = time.monotonic()
            line = f"{done / max(total, 1):4.0%} of {total / 1e9:.2f} GB  {self._path.name[:50]}"
            print(line, end="\r" if self._live else "\n", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._live:
            print("\x1b[K", end="", file=sys.stderr, flush=True)


def _check(path: Path, quick: bool) -> Report:
    progress = _Progress(path)
    report = verify(path, quick=quick, progress=progress)
    progress.clear()
    named = _named(path)
    marker = named.parent / f"{named.name.removesuffix('.ckpt')}-unfinished"
    if marker.exists():
        whole = "; the checkpoint is otherwise whole" if report.ok else ""
        report.add(marker.name, None, f"NeMo will not resume while this marker exists{whole}")
    return report


def _show(report: Report, quick: bool) -> None:
    checked = (
        f"{report.records} records, {report.bytes / 1e6:,.1f} MB{', no CRCs' if quick else ''}"
    )
    print(f"ok   {report.path}  ({checked})" if report.ok else f"BAD  {report.path}")
    for line in (*report.problems[:_SHOWN_PROBLEMS], *report.notes):
        print(f"       {line}")
    if report.problem_count > _SHOWN_PROBLEMS:
        print(f"       and {report.problem_count - _SHOWN_PROBLEMS} more problems")


def _examine(given: str, options: argparse.Namespace) -> dict[str, Any]:
    error = None
    try:
        found = sorted(_find(Path(given).expanduser(), set()), key=_age)
    except OSError as problem:
        found, error = [], f"{problem.strerror}: {problem.filename}"
    if "://" in given:
        error = "remote storage cannot be verified; copy the checkpoint or mount it"
    elif not found and not error:
        error = "this is not a Megatron distributed checkpoint, and holds none"
    reports = []
    for path in found:
        reports.append(_check(path, options.quick))
        if not options.json:
            _show(reports[-1], options.quick)
    newest = next((str(report.path) for report in reversed(reports) if report.ok), None)
    if not options.json and error:
        print(f"BAD  {given}: {error}")
    elif not options.json and found != [Path(given).expanduser()]:
        print(f"newest good checkpoint: {newest or 'none'}")
    return {
        "path": given,
        "ok": not error and all(report.ok for report in reports),
        "error": error,
        "newest_good": newest,
        "checkpoints": [
            vars(each)
            | {"path": str(each.path), "ok": each.ok}
            | {"problems": [problem._asdict() for problem in each.problems]}
            for each in reports
        ],
    }


def run(options: argparse.Namespace) -> bool:
    results = [_examine(path, options) for path in options.paths]
    good = all(result["ok"] for result in results)
    if options.json:
        print(json.dumps({"ok": good, "paths": results}, indent=2))
    return good
