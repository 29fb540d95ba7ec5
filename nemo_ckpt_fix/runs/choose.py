"""Chooses among a run's steps, for a resuming job, for clean-up and for the commands alike."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from ..errors import CheckpointError, combine
from ..storage.paths import StoragePath
from ..storage.report import Problem, damage_error
from . import frameworks, trackers
from .ancestry import Line, nan_in
from .frameworks import Step
from .judge import Verdict

Judge = Callable[[Step], Verdict]
Skipped = list[tuple[Step, Problem]]

HOLDS_NAN = "it held NaN when it was saved"


class Choice(NamedTuple):
    step: Step | None
    skipped: Skipped
    #: Why no step is taken, though some may be whole.
    dead_end: str = ""
    #: What the user has to know about the step that is taken.
    warning: str = ""


def line_of(steps: Sequence[Step]) -> Line:
    """Return the line that leads to the step which the framework would take, the first."""
    return Line(steps, has_pointer=bool(steps) and steps[0].framework.pointer != "highest")


def newest_valid(steps: Sequence[Step], judge: Judge, beside: Iterable[StoragePath] = ()) -> Choice:
    """Take the first step, or else the newest on its line, that has nothing against it.

    The runs `beside` this one are the job's other directories of steps. An error from storage is
    raised if it concerns a step that would be taken, since it proves nothing.
    """
    judge = functools.cache(judge)
    others = [frameworks.candidates(run) for run in beside if trackers.read(run)]
    line = _line_across(steps, others, judge)
    find_clean = functools.cache(lambda: clean_step([steps, *others], judge, steps[0]))
    own, skipped = set(steps), Skipped()
    for step in filter(own.__contains__, line):
        verdict = _checked(judge(step))
        clean = find_clean() if verdict.nan and not verdict.damage else None
        if verdict.damage:
            skipped.append((step, verdict.damage))
        elif clean and clean.number >= verdict.nan_at:
            skipped.append((step, Problem("", verdict.nan, HOLDS_NAN)))
        elif rival := line.rival_of(step):
            return Choice(None, skipped, dead_end=_undecided(step, rival))
        else:
            warning = nan_has_returned(step, verdict.nan, clean) if clean else ""
            return Choice(step, skipped, warning=warning)
    return Choice(None, skipped)


def _line_across(steps: Sequence[Step], others: list[list[Step]], judge: Judge) -> Line:
    """Return the line of these steps, or that of a higher step from which the job falls back."""
    for other in others:
        if not (steps and other and other[0].number > steps[0].number):
            continue
        verdict = judge(other[0])
        both = Line(sorted([*other, *steps], key=lambda step: step.number, reverse=True))
        if (verdict.damage or verdict.nan) and not both.is_later(steps[0], other[0]):
            return both
    return line_of(steps)


def _checked(verdict: Verdict) -> Verdict:
    error = verdict.needed.error
    if error and not verdict.damage:
        text = f"{verdict.step.path.name} may be whole, but cannot be checked: {error}"
        raise OSError(text) from error
    return verdict


def clean_step(runs: Iterable[Sequence[Step]], judge: Judge, before: Step) -> Step | None:
    """Find the newest step, no higher than that one, that is whole and known to be free of NaN."""
    limit = before.number or float("inf")  # NeMo's -last need not have a number.
    found = []
    for steps in runs:
        line = line_of(steps)
        with suppress(OSError):  # No fallback could get past a step that cannot be checked.
            for step in line:
                is_clean = step.number <= limit and nan_in(line.seals(step)) == ""
                if is_clean and not _checked(judge(step)).damage:
                    found.append(step)
                    break
    return max(found, key=lambda step: step.number, default=None)


def nan_has_returned(step: Step, parameter: str | None, clean: Step) -> str:
    return (
        f"{parameter!r} holds NaN in step {step.number}, as it did before the run went back for"
        f" that. Going back again cannot help. {str(clean.path)!r} is free of it, and is kept"
    )


def _undecided(step: Step, rival: Step) -> str:
    return (
        f"the run has forked, and no seal says whether it went on from {str(step.path)!r} or from"
        f" {str(rival.path)!r}. To pick one, name it to the framework, or write its number into"
        " the tracker, or move the other line's steps out of the run"
    )


def without_pointer(run: StoragePath, judge: Judge) -> Choice:
    """Find the step that a lost pointer named: the highest whole one, unless the run has forked."""
    steps = frameworks.up_to(run, None, frameworks.framework_of(run))
    for place, step in enumerate(steps):
        if judge(step).damage:
            continue
        if rival := Line(steps[place:]).successor_of(step):
            return Choice(None, [], dead_end=_undecided(step, rival))
        return Choice(step, [])
    return Choice(None, [])


class Answer(NamedTuple):
    """Where a run would resume from."""

    choice: Choice
    #: Why a job would stop at the pointer, without looking at any step.
    bad_pointer: str = ""


def examine_run(run: StoragePath, judge: Judge) -> Answer:
    """Choose as a job would. Storage's errors are raised."""
    non_persistent = run / trackers.NON_PERSISTENT
    runs = [non_persistent, run] if trackers.read(non_persistent) else [run]
    answers = [_examine_one(each, judge, runs) for each in runs]
    if undecided := next((each for each in answers if each.choice.dead_end), None):
        return undecided
    # Between equals, the frameworks take the non-persistent one.
    best = max(answers, key=lambda each: each.choice.step.number if each.choice.step else -1)
    reached = best.choice.step.number if best.choice.step else -1
    skipped = [
        pair for each in answers for pair in each.choice.skipped if pair[0].number >= reached
    ]
    bad_pointer = next((each.bad_pointer for each in answers if each.bad_pointer), "")
    return Answer(best.choice._replace(skipped=skipped or best.choice.skipped), bad_pointer)


def _examine_one(run: StoragePath, judge: Judge, runs: list[StoragePath]) -> Answer:
    framework, found = frameworks.framework_of(run), trackers.read(run)
    beside = [each for each in runs if each != run]
    if framework.pointer != "tracker":
        return Answer(newest_valid(frameworks.candidates(run), judge, beside))
    pointer = trackers.pointer(found)
    if pointer is None:
        guess = without_pointer(run, judge)
        if guess.dead_end:
            return Answer(guess)
        pointer = guess.step.pointer if guess.step else None
    choice = newest_valid(frameworks.up_to(run, pointer, framework), judge, beside)
    if found and found[0].clean and found[0].pointer is None:
        return Answer(choice, f"{found[0].path.name} names no step that we can read")
    if pointer and not frameworks.named_by(run, pointer, framework):
        return Answer(choice, f"step {pointer} is not there")
    return Answer(choice)


def no_step(
    skipped: Sequence[tuple[Step, Problem]], also: Sequence[type], dead_end: str = ""
) -> CheckpointError:
    """Return the error for a run that has skipped these steps, and has none to take instead."""
    (step, problem), *earlier = skipped
    cause = damage_error(step.path, problem)
    others = "".join(f"; so is {each.path.name} ({why})" for each, why in earlier[:3])
    why = (
        f"And {dead_end}"
        if dead_end
        else "No earlier step is whole, and the run will not start afresh"
    )
    return combine(f"{cause}{others}. {why}", (), [cause, *also])
