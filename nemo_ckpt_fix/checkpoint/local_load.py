"""Finds the newest local checkpoint whose files are whole, on all ranks together."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from .. import deadlines, log, settings
from ..distributed.attempt import Attempt
from ..distributed.lockstep import LockStep
from ..errors import Damage, Unknown, combine
from ..format import parser, seal
from ..runs import choose, frameworks
from ..runs.frameworks import Step
from ..runs.history import HISTORY
from ..runs.run import Run, report_fallback
from ..storage.paths import StoragePath
from ..storage.report import Problem, Report, check_twice, damage_error
from ..transfer import buffers
from . import diagnosis
from .resume import Resume

#: A step, or -1, and those of this rank's files that a load of it would read.
Candidate = tuple[int, list[StoragePath]]


class _SealSummary(NamedTuple):
    """What the seals of all ranks' files have to agree on."""

    job: str
    nan: str
    nan_at: int


def is_rejected(file: StoragePath) -> bool:
    return Run.at(file.parent).damage_in(file) is not None


def refuse_if_damaged(file: StoragePath) -> None:
    """Check a file that is about to be read, unless newest_valid() just has."""
    is_unchecked = file.exists() and not Run.at(file.parent).is_accepted(file)
    if is_unchecked and (problem := _damage_in(_check(file))):
        error = damage_error(file.parent, problem)
        raise combine(str(error), (), [error])


def newest_valid(
    folder: StoragePath,
    newest: Callable[[], Candidate],
    errors: Sequence[type],
    resume: Resume | None,
) -> int:
    """Return the step to load, or -1. A collective, and so is `newest`.

    `newest` is upstream's choice among the files that have not been rejected. Without a damaged
    file it turns to a replica, or else to an earlier step.
    """
    skipped: dict[int, Problem] = {}

    def body(attempt: Attempt) -> int:
        while True:
            step, files = newest()
            if step < 0:
                return step
            problem = _reject_any(Step(step, folder, frameworks.MEGATRON), files, attempt, resume)
            if problem is None:
                return step
            skipped.setdefault(step, problem)

    Run.at(folder).forget_accepted()
    chosen = LockStep(f"choosing a step of {str(folder)!r}", errors=errors).run(body)
    if log.rank() == 0:
        for step, problem in skipped.items():
            action = "Its replica is used" if step == chosen else "It is passed over"
            log.logger.error(
                "the local checkpoint of step %d is damaged: %s. %s", step, problem, action
            )
    lost = [
        (Step(n, folder, frameworks.MEGATRON), why) for n, why in skipped.items() if n != chosen
    ]
    if resume:
        resume.note_choice(folder, chosen, lost)
    elif lost and chosen >= 0:
        report_fallback(lost, chosen, folder)
    return chosen


def _reject_any(
    step: Step, files: list[StoragePath], attempt: Attempt, resume: Resume | None
) -> Problem | None:
    """Check this rank's files of one step.

    Returns the first rank's problem. This is a collective.
    """
    problem: Problem | None = None
    saves: set[_SealSummary] = set()
    run = Run.at(step.path)
    for file in files:
        report = _check(file)
        if damage := _damage_in(report):
            run.reject(file, damage)
            problem = problem or damage
        else:
            run.accept(file)
        if sealed := report.seal:
            saves.add(_SealSummary(sealed.id, sealed.nan or "", sealed.lineage.nan_at))
    found: tuple[Problem | None, set[_SealSummary]] = attempt.round(
        "checked", (problem, saves), lambda a, b: (a[0] or b[0], set(sorted(a[1] | b[1])[:2]))
    )
    first, saves = found
    if first or settings.current().salvage:
        return first
    if len(saves) > 1:  # Two jobs were each killed while saving this step.
        problem = Problem("", None, "the ranks' files are from different jobs")
    elif saves:
        problem = _nan_problem(step, saves.pop(), attempt, resume)
    if problem:
        for file in files:
            run.reject(file, problem)
    return problem


def _nan_problem(
    step: Step, save: _SealSummary, attempt: Attempt, resume: Resume | None
) -> Problem | None:
    """Say whether NaN sends the run back from this step. This is a collective."""
    HISTORY.nan_at = save.nan_at
    if not save.nan:
        return None
    if resume and (clean := resume.clean_step(step, attempt)):
        if clean.number >= save.nan_at:
            return Problem("", save.nan, choose.HOLDS_NAN)
        resume.note_warning(step.number, choose.nan_has_returned(step, save.nan, clean))
    elif log.rank() == 0:
        log.warn_once("the local checkpoint of step %d has NaN in %r", step.number, save.nan)
    return None


def _damage_in(report: Report) -> Problem | None:
    if report.error:
        raise report.error
    if report.damage and settings.current().salvage:
        diagnosis.warn_of_salvage(report.path, report.damage)
        return None
    return report.damage


def _check(file: StoragePath) -> Report:
    """Check a file against its seal, or else against the CRCs that torch.save has put into it."""

    def look(report: Report) -> None:
        with report.checking(file.name):
            source = file.source()
            try:
                report.seal = seal.from_comment(source)
            except Unknown as unknown:
                report.note(str(unknown), unrecognized=True)
            if report.seal is None:
                with suppress(Unknown):
                    parser.check_record(source, 0, source.size)
                return
            if (sealed := report.seal.data_files.get(file.name)) is None:
                raise Damage(f"it was saved as {', '.join(report.seal.data_files)}")
            spans = list(sealed.spans())
            crcs = [functools.partial(source.crc, span.offset, span.length) for span in spans]
            if deadlines.run_all("check", crcs, buffers.thread_count()) != [s.crc for s in spans]:
                raise Damage(parser.WRONG_CRC)

    return check_twice(file.parent, look)
