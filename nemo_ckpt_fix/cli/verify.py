"""`verify` checks the checkpoints under each path, and says where a run would resume from."""

import argparse
import dataclasses
import json
import os
import re
import time
from pathlib import Path
from typing import Any

from ..errors import Unknown
from ..format import layout, safetensors
from ..log import listed, printable
from ..runs import files, frameworks, judge, trackers
from ..runs.frameworks import Step
from ..runs.judge import Depth
from ..storage import verify
from ..storage.paths import StoragePath
from ..storage.report import MISSING, Problem, Report, check_twice
from .examine import Examiner, ResumePoint, path_of

#: NeMo's deepest is RUN/VERSION/checkpoints/NAME/weights.
_MAX_DEPTH = 5
_SHOWN_PROBLEMS = 10
_LABELS = {"whole": "ok", "damaged": "BAD", "unknown": "UNKNOWN"}
#: In a layout that we do not know, a folder with such a name is only a part of a step.
_PART = re.compile(r"(model|weights|optim|optimizer)(_\d+)?")
_PRUNED = [Problem(role, None, MISSING) for role in ("actor", "critic")]


def _say(line: str) -> None:
    print(printable(line))


def _is_under(path: StoragePath, folder: StoragePath) -> bool:
    return Path(path.absolute().path).is_relative_to(folder.absolute().path)


def _find(root: StoragePath, run: StoragePath | None) -> list[Step | StoragePath]:
    """List the steps under a folder, by number, and the other folders that have weights."""
    steps = frameworks.steps(run) if run else [frameworks.step_at(root)]
    found: dict[StoragePath, Step | StoragePath] = {}
    unreachable = []
    for named in filter(None, steps):
        try:
            if not named.path.is_dir():
                continue
        except OSError:  # Its own check will say what the matter is.
            unreachable.append(named.path.name)
        found[named.path.absolute()] = named
    for path, is_checkpoint in files.walk(
        root, _MAX_DEPTH, into_checkpoints=True, skip=unreachable
    ):
        if not (is_checkpoint or files.holds_weights(path)):
            continue
        folder = path if is_checkpoint else path.parent
        if step := _step_under(root, folder):
            found.setdefault(step.path.absolute(), step)
        else:
            found.setdefault(folder.absolute(), folder)

    places = {step.path.absolute(): -place for place, step in enumerate(steps) if step}

    def order(path: StoragePath) -> tuple[int, int, str]:
        each = found[path]
        padded = re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.path)
        return each.number if isinstance(each, Step) else -1, places.get(path, 0), padded

    return [found[path] for path in sorted(found, key=order)]


def _step_under(root: StoragePath, folder: StoragePath) -> Step | None:
    """Find the step that a folder is a part of, also by way of a link such as Automodel's LATEST.

    A step above the root does not count: someone who names one part of it asks about that part.
    """
    for top, path in ((root.absolute(), folder), (root.resolve(), folder.resolve())):
        step = frameworks.step_of(path)
        if step and step.path != top and _is_under(step.path, top):
            return step._replace(path=root / os.path.relpath(step.path.path, top.path))
    step = frameworks.step_of(folder)
    if step and step.path == root.absolute():
        return step._replace(path=root) if root.name == step.path.name else step
    return None


def _check_alone(folder: StoragePath, examiner: Examiner, others: set[StoragePath]) -> Report:
    """Check a folder that is in no step, and all files under it that are not in `others`."""
    is_checkpoint = verify.holds_a_save(folder, folder.listdir())
    report = _copy(examiner.check(folder, examiner.depth)) if is_checkpoint else Report(folder)
    seen = others - {folder.resolve()}
    for path, is_inner in files.walk(folder, _MAX_DEPTH, into_checkpoints=True, seen=seen):
        if not is_inner:
            report.merge(_check_file(folder, os.path.relpath(path.path, folder.path), examiner))
    named = folder.absolute().parent if folder.absolute().name == "weights" else folder.absolute()
    if (mark := frameworks.unfinished_mark(named)).exists():
        report.add_damage(*judge.mark_problem(mark, report.ok))
    return report


def _check_file(folder: StoragePath, name: str, examiner: Examiner) -> Report:
    skip_data = examiner.depth < Depth.DATA
    return check_twice(
        folder, lambda own: files.check(own, name, needed=False, skip_data=skip_data)
    )


def _check_named_file(file: StoragePath, examiner: Examiner) -> Report:
    """Check a file that the user has named. It may be torch.save's, whatever it is called."""
    if file.name.endswith(".nemo"):
        return judge.examine_nemo_file(file, examiner.depth, examiner.check)

    def check(report: Report) -> None:
        with report.checking(file.name):
            if layout.data_name(file.name):
                raise Unknown("it is a data file, which only its checkpoint's index describes")
            files.check_torch_file(report, file.name, examiner.depth < Depth.DATA)

    if file.name.endswith(safetensors.SUFFIX):
        return dataclasses.replace(_check_file(file.parent, file.name, examiner), path=file)
    return dataclasses.replace(check_twice(file.parent, check), path=file)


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
    if not (reports or verdict.has_weights or is_in_question):
        return [], False
    own = next((report for report in reports if report.path == step.path), None)
    if own is None and (verdict.files != Report(step.path) or not reports):
        own = Report(step.path)
        for part in (each for each in reports if not each.ok):  # Its line must not say "ok" then.
            add = own.add_damage if part.damage else own.add_doubt
            add(os.path.relpath(part.path.path, step.path.path), None, "has not passed its check")
        reports.append(own)
    if own:
        own.merge(verdict.files)
    return reports, not verdict.nan and all(report.ok for report in reports)


def _copy(report: Report) -> Report:
    lists = {name: list(value) for name, value in vars(report).items() if isinstance(value, list)}
    return dataclasses.replace(report, **lists)  # type: ignore[arg-type]


def _whole_of(path: StoragePath) -> StoragePath:
    """Return what has to be whole for a folder to be of use: itself, or what it is a part of."""
    step = frameworks.step_of(path)
    if step and step.framework.parts(step.path).keys() != {"."} and step.path != path.absolute():
        return step.path
    return path.parent if _PART.fullmatch(path.name) else path


def _show(report: Report, quick: bool) -> None:
    facts: list[str] = []
    if report.ok and report.records:
        facts += f"{report.records} records", f"{report.bytes / 1e6:,.1f} MB"
    if report.ok and report.checked:
        facts.append(f"checked {listed(report.checked)}")
    if seal := report.seal:
        when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seal.time))
        facts.append(f"sealed {when} by {seal.ranks} {'ranks' if seal.ranks > 1 else 'rank'}")
        if seal.nan:
            facts.append(f"NaN in {seal.nan!r}")
    elif report.ok and report.records:
        facts.append("not sealed")
    if quick and report.ok:
        facts.append("no CRCs")
    details = f"  ({', '.join(facts)})" if facts else ""
    _say(f"{_LABELS[report.verdict]:<4} {report.path}{details}")
    for line in (*report.problems[:_SHOWN_PROBLEMS], *report.notes):
        _say(f"       {line}")
    if report.problem_count > _SHOWN_PROBLEMS:
        _say(f"       and {report.problem_count - _SHOWN_PROBLEMS} more problems")
    if report.unchecked:
        _say(f"       not checked: {listed(report.unchecked)}")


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
        "checked_files": sorted(set(report.checked)),
        "unchecked_files": sorted(set(report.unchecked)),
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

    #: For each step or checkpoint, in order, whether all of it is good.
    is_good: dict[StoragePath, bool] = {}

    def add(whole: StoragePath, reports: list[Report], are_good: bool) -> None:
        result.reports += reports
        is_good[whole] = is_good.get(whole, True) and are_good
        if not options.json:
            for report in reports:
                _show(report, options.quick)

    if (status := root.find()) and not status.is_dir:
        add(root, [report := _check_named_file(root, examiner)], report.ok)
        result.newest_good = str(root) if report.ok else None
        return
    if run := frameworks.run_in(root):
        try:
            result.point = examiner.resume_point(run)
            result.has_blank_tracker = any(each.is_blank for each in trackers.read(run))
        except OSError as error:
            result.point = ResumePoint(error=str(error))
    found = _find(root, run)
    folders = {(each.path if isinstance(each, Step) else each).resolve() for each in found}
    for each in found:
        if isinstance(each, Step):
            add(each.path, *_check_step(each, examiner, result.point))
        else:
            add(_whole_of(each), [report := _check_alone(each, examiner, folders)], report.ok)
    good = [path for path in is_good if is_good[path] and _is_under(path, root) and path != run]
    result.newest_good = str(good[-1]) if good else None
    if not result.reports and not run:
        result.error = "this is not a distributed checkpoint, and holds none, nor any other weights"
    elif not options.json and (run or all(report.path != root for report in result.reports)):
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
