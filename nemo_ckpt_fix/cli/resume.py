"""`resume`: names the step that a run should resume from, for launch scripts."""

import argparse
import json
import os
import sys

from ..runs import choose, frameworks, trackers
from ..runs.choose import Answer
from ..runs.frameworks import Step
from ..storage.paths import StoragePath
from .verify import check, path_of


def _answer(options: argparse.Namespace) -> Answer:
    if (run := frameworks.run_in(path_of(options.run))) is None:
        path_of(options.run).listdir()  # For the OS's words, if it has any.
        why = "it holds no step of Megatron-LM, Megatron-Bridge, NeMo, NeMo-RL or verl"
        return Answer(None, [], why)
    answer = choose.examine_run(run, check, options.quick)
    for step, problem in answer.skipped:
        print(f"nemo-ckpt-fix: skipping {str(step.path)!r}: {problem}", file=sys.stderr)
    if answer.step and options.repair:
        _repair(run, answer.step)
    return answer


def _repair(run: StoragePath, step: Step) -> None:
    if step.framework.pointer != "tracker":
        if step != frameworks.candidates(run)[0]:
            print("nemo-ckpt-fix: this run has no tracker; pass the path on", file=sys.stderr)
        return
    found = trackers.read(run) or [trackers.Tracker(run / trackers.TEXT, None, False)]
    # The text last, as a save does it.
    for tracker in sorted(found, key=lambda each: each.path.name == trackers.TEXT):
        if not tracker.clean or frameworks.named_by(run, tracker.pointer, step.framework) != step:
            trackers.point(tracker.path, step.pointer, step.path)
            print(f"nemo-ckpt-fix: {tracker.path.name} now names {step.path.name}", file=sys.stderr)


def run(options: argparse.Namespace) -> bool:
    try:
        step, skipped, remark = _answer(options)
    except OSError as error:
        step, skipped, remark = None, [], str(error)
    if remark:
        refusal = "" if step else f"cannot resume {options.run!r}: "
        print(f"nemo-ckpt-fix: {refusal}{remark}", file=sys.stderr)
    if options.json:
        named = {"path": step and str(step.path), "step": step and step.number}
        listed = [{"path": str(each.path), "problem": str(why)} for each, why in skipped]
        why = None if step else remark
        print(json.dumps({"ok": step is not None, **named, "skipped": listed, "error": why}))
    elif step:
        # A path need not be valid text.
        sys.stdout.buffer.write(os.fsencode(str(step.path)) + b"\n")
    return step is not None
