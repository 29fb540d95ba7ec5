"""`resume` names the step that a run should resume from, for launch scripts."""

import argparse
import json
import os
import sys

from ..log import printable
from ..runs import frameworks, trackers
from ..runs.frameworks import Step
from ..storage.paths import StoragePath
from .examine import Examiner, ResumePoint, path_of


def _say(text: str) -> None:
    print(f"nemo-ckpt-fix: {printable(text)}", file=sys.stderr)


def _find(options: argparse.Namespace) -> ResumePoint:
    folder, examiner = path_of(options.run), Examiner(quick=options.quick)
    if (run := frameworks.run_in(folder)) is None:
        folder.listdir()  # For the OS's words, if it has any.
        known = " or ".join(each.name for each in frameworks.FRAMEWORKS)
        return ResumePoint(error=f"it holds no step of {known}")
    point = examiner.resume_point(run, past_a_bad_pointer=options.repair)
    for step, problem in point.skipped:
        _say(f"skipping {str(step.path)!r}: {problem}")
    if point.step and options.repair:
        _repair(point.step)
        for step, _ in point.skipped:
            if step.path.parent != point.step.path.parent:
                _say(f"the tracker in {str(step.path.parent)!r} is left as it is")
    return point


def _repair(step: Step) -> None:
    run: StoragePath = step.path.parent
    if step.framework.pointer != "tracker":
        if step != frameworks.candidates(run)[0]:
            _say("this run has no tracker; pass the path on")
        return
    found = trackers.read(run) or [trackers.Tracker(run / trackers.TEXT, None, False)]
    # The text last, as a save does it.
    for tracker in sorted(found, key=lambda each: each.path.name == trackers.TEXT):
        if not tracker.clean or frameworks.named_by(run, tracker.pointer, step.framework) != step:
            trackers.point(tracker.path, step.pointer, step.path)
            _say(f"{tracker.path.name} now names {step.path.name}")


def run(options: argparse.Namespace) -> bool:
    try:
        point = _find(options)
    except OSError as error:
        point = ResumePoint(error=str(error))
    step = point.step
    for remark in point.remarks:
        _say(remark)
    if step is None:
        _say(f"cannot resume {options.run!r}: {point.error}")
    if options.json:
        named = {"path": step and str(step.path), "step": step and step.number}
        listed = [{"path": str(each.path), "problem": str(why)} for each, why in point.skipped]
        print(json.dumps({"ok": bool(step), **named, "skipped": listed, "error": point.error}))
    elif step and sys.stdout.isatty():
        print(printable(str(step.path)))
    elif step:
        # A script needs the path as it is, and that need not be valid text.
        sys.stdout.buffer.write(os.fsencode(str(step.path)) + b"\n")
    return step is not None
