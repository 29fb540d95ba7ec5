"""Chooses among a run's steps, for a resuming job, for clean-up and for the commands alike."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..storage.paths import StoragePath
from ..storage.report import Problem
from . import frameworks, trackers
from .ancestry import ancestry, last_saved_first, not_left_behind
from .frameworks import Step
from .judge import Verdict

Judge = Callable[[Step], Verdict]
Skipped = list[tuple[Step, Problem]]

HOLDS_NAN = "it held NaN when it was saved"


class Choice(NamedTuple):
    step: Step | None
    skipped: Skipped


def newest_valid(steps: Sequence[Step], judge: Judge, beside: Iterable[StoragePath] = ()) -> Choice:
    """Take the first step, or else the newest of its ancestors, that has nothing against it.

    NaN counts against a step only if an earlier one is known to be free of it: here, or in the
    runs `beside` this one. An error from storage is raised, since it proves nothing.
    """
    judge = functools.cache(judge)
    others = [frameworks.candidates(run) for run in beside if trackers.read(run)]
    for line in others:
        # A framework takes the higher of the two, so it comes to these only by falling back.
        if line and steps and line[0].number > steps[0].number:
            steps = not_left_behind(steps, by=line[0])
    lines = [steps, *others]
    skipped: Skipped = []
    for verdict in verdicts(steps, judge):
        if verdict.damage:
            skipped.append((verdict.step, verdict.damage))
        elif verdict.nan and any(has_clean_step(line, judge, verdict.step) for line in lines):
            skipped.append((verdict.step, Problem("", verdict.nan, HOLDS_NAN)))
        else:
            return Choice(verdict.step, skipped)
    return Choice(None, skipped)


def verdicts(steps: Sequence[Step], judge: Judge) -> Iterator[Verdict]:
    """Judge the first step, and then its ancestors, for as long as the caller asks."""
    for step in ancestry(steps):
        verdict = judge(step)
        if verdict.needed.error and not verdict.damage:
            raise OSError(f"{step.path.name} may be whole, but cannot be checked: "
                          f"{verdict.needed.error}") from verdict.needed.error  # fmt: skip
        yield verdict


def has_clean_step(steps: Sequence[Step], judge: Judge, before: Step) -> bool:
    """Whether one of these is known to have been free of NaN, and has nothing against it."""
    limit = before.number or float("inf")  # NeMo's -last need not have a number.
    earlier = (each for each in verdicts(steps, judge) if each.step.number <= limit)
    return any(each.nan == "" and not each.damage for each in earlier)


def pointer_of(run: StoragePath, judge: Judge) -> trackers.Pointer | None:
    """Return what a run's trackers name, or else its newest step that has nothing against it."""
    if named := trackers.pointer(trackers.read(run)):
        return named
    steps = frameworks.up_to(run, None, frameworks.framework_of(run))
    # Not by lineage from the highest: that may have been abandoned for a lower one.
    whole = (step for step in last_saved_first(steps) if not judge(step).damage)
    return next((step.pointer for step in whole), None)


class Answer(NamedTuple):
    """Where a run would resume from."""

    choice: Choice
    #: Why a job would stop at the pointer, without looking at any step.
    dead_end: str = ""


def examine_run(run: StoragePath, judge: Judge) -> Answer:
    """Choose as a job would. Storage's errors are raised."""
    passing = run / trackers.NON_PERSISTENT
    runs = [passing, run] if trackers.read(passing) else [run]
    answers = [_examine_one(each, judge, runs) for each in runs]
    # Between equals, the frameworks take the non-persistent one.
    best = max(answers, key=lambda each: each.choice.step.number if each.choice.step else -1)
    reached = best.choice.step.number if best.choice.step else -1
    skipped = [
        pair for each in answers for pair in each.choice.skipped if pair[0].number >= reached
    ]
    dead_end = next((each.dead_end for each in answers if each.dead_end), "")
    return Answer(best.choice._replace(skipped=skipped or best.choice.skipped), dead_end)


def _examine_one(run: StoragePath, judge: Judge, runs: list[StoragePath]) -> Answer:
    framework, found = frameworks.framework_of(run), trackers.read(run)
    beside = [each for each in runs if each != run]
    if framework.pointer != "tracker":
        return Answer(newest_valid(frameworks.candidates(run), judge, beside))
    pointer = pointer_of(run, judge)
    choice = newest_valid(frameworks.up_to(run, pointer, framework), judge, beside)
    if found and found[0].clean and found[0].pointer is None:
        return Answer(choice, f"{found[0].path.name} names no step that we can read")
    if pointer and not frameworks.named_by(run, pointer, framework):
        return Answer(choice, f"step {pointer} is not there")
    return Answer(choice)
