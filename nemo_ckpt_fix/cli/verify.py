"""`verify`: finds the checkpoints under each path, checks them, and names the newest good one."""

import argparse
import dataclasses
import functools
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from ..format.layout import MARKER
from ..runs import choose, frameworks, judge
from ..storage import locate
from ..storage.paths import StoragePath
from ..storage.report import Report
from ..storage.verify import verify

#: NeMo's deepest is RUN/VERSION/checkpoints/NAME/weights.
_MAX_DEPTH = 5
_STEP = re.compile(r"(?:iter_|step[=_]|consumed_samples=)(\d+)")
_SHOWN_PROBLEMS = 10
_LABELS = {"whole": "ok", "damaged": "BAD", "unknown": "UNKNOWN"}


def path_of(given: str) -> StoragePath:
    """Find what a path on the command line names. Raises OSError if nothing can."""
    try:
        return locate(os.path.expanduser(given), through_client="://" in given)
    except ImportError:
        raise OSError("remote storage needs the package multi-storage-client") from None
    except (ValueError, RuntimeError) as error:
        raise OSError(f"multi-storage-client cannot open it: {error}") from None


def _whole_of(path: StoragePath) -> StoragePath:
    """The step that a checkpoint is a part of, or else itself."""
    step = frameworks.step_of(path)
    return step.path if step else path.absolute()


def _age(path: StoragePath) -> tuple[int, float]:
    """By training step where the name has one, since a copy changes every time stamp."""
    named = _whole_of(path)
    step = _STEP.search((named.parent if named.name == "weights" else named).name)
    marker = path / MARKER
    return int(step[1]) if step else -1, (marker if marker.exists() else path).stat().mtime_ns


class _Progress:
    def __init__(self, path: StoragePath) -> None:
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


def check(path: StoragePath, quick: bool) -> Report:
    progress = _Progress(path)
    report = verify(path, quick=quick, progress=progress)
    progress.clear()
    return report


def _check_step(given: StoragePath, reports: list[Report], quick: bool) -> list[Report]:
    """What is wrong with the step's other parts goes to the first of its checkpoints."""
    reports = [
        dataclasses.replace(first := reports[0], problems=[*first.problems], notes=[*first.notes]),
        *reports[1:],
    ]
    whole = _whole_of(reports[0].path)
    named = whole.parent if whole.name == "weights" else whole
    step = frameworks.step_at(whole)
    # Someone who names one part of a step asks about that part.
    if step and _is_under(whole, given.absolute()):
        judge.other_parts(step, reports[0], quick)
    else:
        judge.check_mark(named, reports[0])
    return reports


def _good(reports: list[Report]) -> str | None:
    """What to resume from, if all of a step is good."""
    if not all(report.ok for report in reports):
        return None
    common = reports[0].path
    while not all(_is_under(report.path, common) for report in reports):
        common = common.parent
    return str(common)


def _is_under(path: StoragePath, folder: StoragePath) -> bool:
    return Path(path.path).is_relative_to(folder.path)


def _show(report: Report, quick: bool) -> None:
    facts = [f"{report.records} records", f"{report.bytes / 1e6:,.1f} MB"]
    if seal := report.seal:
        when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seal.time))
        facts.append(f"sealed {when} by {seal.ranks} rank{'s' * (seal.ranks > 1)}")
    else:
        facts.append("not sealed")
    facts += ["no CRCs"] * quick
    checked = f"  ({', '.join(facts)})" if report.ok else ""
    print(f"{_LABELS[report.verdict]:<4} {report.path}{checked}")
    for line in (*report.problems[:_SHOWN_PROBLEMS], *report.notes):
        print(f"       {line}")
    if report.problem_count > _SHOWN_PROBLEMS:
        print(f"       and {report.problem_count - _SHOWN_PROBLEMS} more problems")


def _as_json(report: Report) -> dict[str, object]:
    return {
        "path": str(report.path),
        "ok": report.ok,
        "verdict": report.verdict,
        "sealed": report.seal is not None,
        "saved_at": report.seal and report.seal.time,
        "ranks": report.seal and report.seal.ranks,
        "problems": [problem._asdict() for problem in report.problems],
        "problem_count": report.problem_count,
        "notes": report.notes,
        "records": report.records,
        "bytes": report.bytes,
    }


def _resume_point(
    folder: StoragePath, check: judge.Check, quick: bool
) -> tuple[str | None, str | None]:
    """Return the step that a run would resume from, or why there is none. Neither, if no run."""
    try:
        if (run := frameworks.run_in(folder)) is None:
            return None, None
        if why := frameworks.dangling_pointer(run):
            return None, f"the run's pointer leads nowhere: {why}"
        step, _, remark = choose.examine_run(run, check, quick)
    except OSError as error:
        return None, str(error)
    return (str(step.path), None) if step else (None, remark)


def _examine_nemo_file(
    given: str, file: StoragePath, options: argparse.Namespace
) -> dict[str, Any]:
    report = judge.examine_nemo_file(file, check, options.quick)
    if not options.json:
        _show(report, options.quick)
    unused = dict.fromkeys(("error", "resume_from", "resume_error"))
    found = {"newest_good": _good([report]), "checkpoints": [_as_json(report)]}
    return {"path": given, "ok": report.ok, **unused, **found}


def _examine(given: str, options: argparse.Namespace) -> dict[str, Any]:
    error, root, found = None, locate(given), []
    try:
        root = path_of(given)
        if root.name.endswith(".nemo") and not root.stat().is_dir:
            return _examine_nemo_file(given, root, options)
        found = sorted(judge.checkpoints(root, _MAX_DEPTH, set()), key=_age)
    except OSError as problem:
        error = f"{problem.strerror}: {problem.filename}" if problem.filename else str(problem)
    if not found and not error:
        error = "this is not a distributed checkpoint, and holds none"
    steps: dict[StoragePath, list[StoragePath]] = {}
    for path in found:
        steps.setdefault(_whole_of(path), []).append(path)
    reports, newest, check_once = [], None, functools.cache(check)
    for parts in steps.values():
        own = [check_once(path, options.quick) for path in sorted(parts)]
        checked = _check_step(root, own, options.quick)
        reports += checked
        newest = _good(checked) or newest
        if not options.json:
            for report in checked:
                _show(report, options.quick)
    if not options.json and error:
        print(f"BAD  {given}: {error}")
    elif not options.json and root not in found:
        print(f"newest good checkpoint: {newest or 'none'}")
    step = why_not = None
    if not error and root not in found:
        step, why_not = _resume_point(root, check_once, options.quick)
    if not options.json and (step or why_not):
        print(f"would not resume: {why_not}" if why_not else f"would resume from: {step}")
    return {
        "path": given,
        "ok": not (error or why_not) and all(report.ok for report in reports),
        "resume_from": step,
        "resume_error": why_not,
        "error": error,
        "newest_good": newest,
        "checkpoints": [_as_json(report) for report in reports],
    }


def run(options: argparse.Namespace) -> bool:
    results = [_examine(path, options) for path in options.paths]
    good = all(result["ok"] for result in results)
    if options.json:
        print(json.dumps({"ok": good, "paths": results}, indent=2))
    return good
