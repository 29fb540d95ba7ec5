"""`verify` checks the checkpoints under each path, and says where a run would resume from."""

import argparse
import dataclasses
import json
import os
import re
import time
from pathlib import Path
from typing import Any

from ..log import printable
from ..runs import files, frameworks, judge, trackers
from ..runs.frameworks import Step
from ..storage.paths import StoragePath
from ..storage.report import MISSING, Problem, Report
from .examine import Examiner, ResumePoint, path_of

#: NeMo's deepest is RUN/VERSION/checkpoints/NAME/weights.
_MAX_DEPTH = 5
_SHOWN_PROBLEMS = 10
_LABELS = {"whole": "ok", "damaged": "BAD", "unknown": "UNKNOWN"}
_PRUNED = [Problem(role, None, MISSING) for role in ("actor", "critic")]


def _say(line: str) -> None:
    print(printable(line))


def _is_under(path: StoragePath, folder: StoragePath) -> bool:
    return Path(path.absolute().path).is_relative_to(folder.absolute().path)


def _find(root: StoragePath, run: StoragePath | None) -> list[Step | StoragePath]:
    """List the steps under a folder, and the checkpoints that are part of none, by number."""
    steps = frameworks.steps(run) if run else [frameworks.step_at(root)]
    found: dict[StoragePath, Step | StoragePath] = {}
    unreachable = []
    for listed in filter(None, steps):
        try:
            if not listed.path.is_dir():
                continue
        except OSError:  # Its own check will say what the matter is.
            unreachable.append(listed.path.name)
        found[listed.path.absolute()] = listed
    for path in files.checkpoints(root, _MAX_DEPTH, skip=unreachable):
        step = frameworks.step_of(path)
        # Someone who names one part of a step asks about that part.
        if step and _is_under(step.path, root):
            inside = os.path.relpath(step.path.path, root.absolute().path)
            found.setdefault(
                step.path, step._replace(path=root if inside == "." else root / inside)
            )
        else:
            found[path.absolute()] = path

    places = {step.path.absolute(): -place for place, step in enumerate(steps) if step}

    def order(path: StoragePath) -> tuple[int, int, str]:
        each = found[path]
        padded = re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.path)
        return each.number if isinstance(each, Step) else -1, places.get(path, 0), padded

    return [found[path] for path in sorted(found, key=order)]


def _check_alone(path: StoragePath, examiner: Examiner) -> Report:
    report = _copy(examiner.check(path, examiner.depth))
    named = path.absolute().parent if path.absolute().name == "weights" else path.absolute()
    if (mark := frameworks.unfinished_mark(named)).exists():
        report.add_damage(*judge.mark_problem(mark, report.ok))
    return report


def _check_step(step: Step, examiner: Examiner, point: ResumePoint) -> tuple[list[Report], bool]:
    """Return a report on each of a step's checkpoints, and whether all of the step is good."""
    try:
        verdict = examiner.judge(step)
    except OSError:
        with (report := Report(step.path)).checking(""):
            raise
        return [report], False
    reports = [_copy(report) for _, report in sorted(verdict.checkpoints.items())]
    is_old = point.step is not None and step.number < point.step.number
    if is_old and verdict.files.damage in _PRUNED:  # verl keeps its own number of each role.
        return reports, False
    is_in_question = step == point.step or any(step == each for each, _ in point.skipped)
    if not reports and (verdict.has_weights or is_in_question):
        reports = [Report(step.path)]
    if reports:
        reports[0].merge(verdict.files)
    return reports, bool(reports) and not verdict.nan and all(report.ok for report in reports)


def _copy(report: Report) -> Report:
    return dataclasses.replace(report, problems=[*report.problems], notes=[*report.notes])


def _common_folder(reports: list[Report]) -> str:
    common = reports[0].path
    while not all(_is_under(report.path, common) for report in reports):
        common = common.parent
    return str(common)


def _show(report: Report, quick: bool) -> None:
    facts = [f"{report.records} records", f"{report.bytes / 1e6:,.1f} MB"] if report.ok else []
    if seal := report.seal:
        when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seal.time))
        facts.append(f"sealed {when} by {seal.ranks} {'ranks' if seal.ranks > 1 else 'rank'}")
        if seal.nan:
            facts.append(f"NaN in {seal.nan!r}")
    elif report.ok:
        facts.append("not sealed")
    if quick and report.ok:
        facts.append("no CRCs")
    details = f"  ({', '.join(facts)})" if facts else ""
    _say(f"{_LABELS[report.verdict]:<4} {report.path}{details}")
    for line in (*report.problems[:_SHOWN_PROBLEMS], *report.notes):
        _say(f"       {line}")
    if report.problem_count > _SHOWN_PROBLEMS:
        _say(f"       and {report.problem_count - _SHOWN_PROBLEMS} more problems")


def _as_json(report: Report) -> dict[str, object]:
    return {
        "path": str(report.path),
        "ok": report.ok,
        "verdict": report.verdict,
        "sealed": report.seal is not None,
        "saved_at": report.seal and report.seal.time,
        "ranks": report.seal and report.seal.ranks,
        "nan": (report.seal and report.seal.nan) or None,
        "problems": [problem._asdict() for problem in report.problems],
        "problem_count": report.problem_count,
        "notes": report.notes,
        "records": report.records,
        "bytes": report.bytes,
    }


@dataclasses.dataclass
class _Result:
    reports: list[Report] = dataclasses.field(default_factory=list)
    newest_good: str | None = None
    #: Why the path could not be examined.
    error: str | None = None
    point: ResumePoint = dataclasses.field(default_factory=ResumePoint)
    has_blank_tracker: bool = False

    @property
    def ok(self) -> bool:
        is_bad = self.error or self.point.error or self.has_blank_tracker
        return not is_bad and all(report.ok for report in self.reports)


def _examine(root: StoragePath, options: argparse.Namespace, result: _Result) -> None:
    """Fill in the result, and show each report as soon as it is there."""
    examiner = Examiner(quick=options.quick)

    def add(reports: list[Report], is_good: bool) -> None:
        result.reports += reports
        if is_good:
            result.newest_good = _common_folder(reports)
        if not options.json:
            for report in reports:
                _show(report, options.quick)

    if root.name.endswith(".nemo") and not root.stat().is_dir:
        report = judge.examine_nemo_file(root, examiner.depth, examiner.check)
        add([report], report.ok)
        return
    if run := frameworks.run_in(root):
        try:
            result.point = examiner.resume_point(run)
            result.has_blank_tracker = any(each.is_blank for each in trackers.read(run))
        except OSError as error:
            result.point = ResumePoint(error=str(error))
    for each in _find(root, run):
        if isinstance(each, Step):
            add(*_check_step(each, examiner, result.point))
        else:
            report = _check_alone(each, examiner)
            add([report], report.ok)
    if not result.reports and not run:
        result.error = "this is not a distributed checkpoint, and holds none"
    elif not options.json and all(report.path != root for report in result.reports):
        _say(f"newest good checkpoint: {result.newest_good or 'none'}")


def _verify(given: str, options: argparse.Namespace) -> dict[str, Any]:
    result = _Result()
    try:
        _examine(path_of(given), options, result)
    except OSError as error:
        result.error = f"{error.strerror}: {error.filename}" if error.filename else str(error)
    point = result.point
    if not options.json:
        if result.error:
            _say(f"BAD  {given}: {result.error}")
        elif point.step:
            _say(f"would resume from: {point.step.path}")
            for remark in point.remarks:
                _say(f"       {remark}")
        elif point.error:
            _say(f"would not resume: {point.error}")
    return {
        "path": given,
        "ok": result.ok,
        "resume_from": point.step and str(point.step.path),
        "resume_error": point.error,
        "resume_notes": list(point.remarks),
        "error": result.error,
        "newest_good": result.newest_good,
        "checkpoints": [_as_json(report) for report in result.reports],
    }


def run(options: argparse.Namespace) -> bool:
    results = [_verify(path, options) for path in options.paths]
    good = all(result["ok"] for result in results)
    if options.json:
        print(json.dumps({"ok": good, "paths": results}, indent=2))
    return good
