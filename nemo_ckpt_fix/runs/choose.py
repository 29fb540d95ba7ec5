"""Chooses among a run's steps, for a resuming job, for clean-up and for the commands alike."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ..errors import Damage, Unknown
from ..format import seal
from ..format.layout import INDEX
from ..format.seal import Lineage
from ..storage.paths import StoragePath
from ..storage.report import MISSING, Problem, Report
from . import frameworks, judge
from .frameworks import MAX_DEPTH, Step

Skipped = list[tuple[Step, Problem]]


class Choice(NamedTuple):
    step: Step | None
    skipped: Skipped


class _Saved(NamedTuple):
    time: float
    lineage: Lineage


def newest_valid(
    steps: Sequence[Step], problem_of: Callable[[Step, bool], Problem | None]
) -> Choice:
    """Take the first step, or else the newest of its ancestors, that has nothing against it.

    `problem_of` is also told whether the step would be loaded in place of another.
    """
    skipped: Skipped = []
    for step in ancestry(steps):
        if (problem := problem_of(step, bool(skipped))) is None:
            return Choice(step, skipped)
        skipped.append((step, problem))
    return Choice(None, skipped)


class Answer(NamedTuple):
    """Where a run would resume from."""

    step: Step | None
    skipped: Skipped
    #: Why there is no step, or what is unknown about it.
    remark: str = ""


def examine_run(run: StoragePath, check: judge.Check, quick: bool) -> Answer:
    """Choose as a job would, but after reading the steps. Storage's errors may be raised."""
    reports: list[Report] = []

    def problem_of(step: Step, stand_in: bool) -> Problem | None:
        reports.append(report := judge.examine(step, check, quick))
        for part in judge.missing_parts(step, in_place_of_another=stand_in):
            report.add_damage(part, None, MISSING)
        return None if report.error else report.damage

    step, skipped = newest_valid(frameworks.candidates(run), problem_of)
    if step is None:
        return Answer(None, skipped, "no step up to the run's pointer is whole")
    report, name = reports[-1], step.path.name
    if report.error:
        return Answer(None, skipped, f"{name} may be whole, but cannot be checked: {report.error}")
    if report.verdict == "unknown":
        why = next(map(str, (*report.problems, *report.notes)), "")
        return Answer(step, skipped, f"nothing is proved against {name}, but: {why}")
    return Answer(step, skipped)


def ancestry(steps: Sequence[Step]) -> Iterator[Step]:
    """Yield the first step, and then those of the rest that no seal shows to be abandoned."""
    if not steps:
        return
    yield steps[0]
    # With its own seal gone, the step that was saved last shows which way the run had taken.
    head = _saves(steps[0]) or max(map(_saves, steps), key=_time)
    for step in steps[1:]:
        own = _saves(step)
        # Each part is compared with its like: verl's actor and critic are saved by different jobs.
        verdicts = [
            head[part].lineage.may_descend_from(own[part].lineage, own[part].time)
            for part in head.keys() & own.keys()
        ]
        if any(verdicts) or not verdicts:
            yield step


def _saves(step: Step) -> dict[str, _Saved]:
    """Read the seals of a step's checkpoints, by their paths within it."""
    found = {}
    with suppress(FileNotFoundError):  # Clean-up may be deleting it.
        for folder in judge.checkpoints(step.path, MAX_DEPTH, set()):
            with suppress(FileNotFoundError, Damage, Unknown), (folder / INDEX).open() as stream:
                if sealed := seal.read(stream):
                    part = os.path.relpath(folder.path, step.path.path)
                    found[part] = _Saved(sealed.time, sealed.lineage)
    return found


def _time(saves: dict[str, _Saved]) -> float:
    return max((each.time for each in saves.values()), default=0)
