"""`resume`: names the step that a run should resume from, for launch scripts."""

import argparse
import json
import os
import sys

from ..storage import runs, trackers
from ..storage.paths import StoragePath
from ..storage.report import MISSING
from ..storage.runs import Step
from .verify import check, path_of


class _NoAnswer(Exception):
    pass


def _run_in(given: str) -> StoragePath:
    """NeMo's experiment directory has the steps one level down."""
    run = path_of(given)
    if not runs.steps(run) and (run / "checkpoints").is_dir():
        run /= "checkpoints"
    if not runs.steps(run):
        raise _NoAnswer("it holds no step of Megatron-LM, Megatron-Bridge, NeMo, NeMo-RL or verl")
    return run


def _newest_whole(run: StoragePath, quick: bool, skipped: list[dict[str, str]]) -> Step:
    for step in runs.candidates(run):
        report = runs.examine(step, check, quick)
        for part in runs.missing_parts(step, in_place_of_another=bool(skipped)):
            report.add_damage(part, None, MISSING)
        why = next(map(str, (*report.problems, *report.notes)), "")
        if report.error:
            raise _NoAnswer(f"{step.path.name} may be whole, but cannot be checked: {report.error}")
        if not report.damage:
            if report.verdict == "unknown":
                print(
                    f"nemo-ckpt-fix: nothing is proved against {step.path.name}, but: {why}",
                    file=sys.stderr,
                )
            return step
        problem = str(report.damage)
        skipped.append({"path": str(step.path), "problem": problem})
        print(f"nemo-ckpt-fix: skipping {str(step.path)!r}: {problem}", file=sys.stderr)
    raise _NoAnswer("no step up to the run's pointer is whole")


def _repair(run: StoragePath, step: Step) -> None:
    if step.framework.pointer != "tracker":
        if step != runs.candidates(run)[0]:
            print("nemo-ckpt-fix: this run has no tracker; pass the path on", file=sys.stderr)
        return
    found = trackers.read(run) or [trackers.Tracker(run / trackers.TEXT, None, False)]
    # The text last, as a save does it.
    for tracker in sorted(found, key=lambda each: each.path.name == trackers.TEXT):
        if not tracker.clean or runs.named_by(run, tracker.pointer, step.framework) != step:
            trackers.point(tracker.path, step.pointer, step.path)
            print(f"nemo-ckpt-fix: {tracker.path.name} now names {step.path.name}", file=sys.stderr)


def run(options: argparse.Namespace) -> bool:
    skipped: list[dict[str, str]] = []
    step = why = None
    try:
        folder = _run_in(options.run)
        found = _newest_whole(folder, options.quick, skipped)
        if options.repair:
            _repair(folder, found)
        step = found
    except (_NoAnswer, OSError) as error:
        why = str(error)
        print(f"nemo-ckpt-fix: cannot resume {options.run!r}: {why}", file=sys.stderr)
    if options.json:
        named = {"path": step and str(step.path), "step": step and step.number}
        print(json.dumps({"ok": step is not None, **named, "skipped": skipped, "error": why}))
    elif step:
        sys.stdout.buffer.write(
            os.fsencode(str(step.path)) + b"\n"
        )  # A path need not be valid text.
    return step is not None
