"""What one process knows, mends and reports when a run falls back. None of it is a collective."""

import functools
from collections.abc import Sequence
from contextlib import suppress

from .. import log
from ..errors import combine
from ..runs import choose, frameworks, judge, notes, trackers
from ..runs.frameworks import Step
from ..runs.history import HISTORY
from ..runs.judge import Depth, Verdict
from ..runs.trackers import Pointer
from ..storage.commit import recover
from ..storage.paths import StoragePath
from ..storage.report import Problem

#: What this process has proved, for its clean-up to know.
_damaged: dict[StoragePath, tuple[Problem, object]] = {}


def remember_damage(step: StoragePath, problem: Problem) -> None:
    _damaged[step] = problem, notes.identities(step, problem)


def known_damage(step: StoragePath) -> Problem | None:
    problem, files = _damaged.get(step, (None, None))
    return problem if problem and files == notes.identities(step, problem) else None


def report_fallback(skipped: Sequence[tuple[Step, Problem]], chosen: int, where: object) -> None:
    lost = max(step.number for step, _ in skipped) - chosen
    unit = skipped[0][0].unit.upper()
    if with_nan := [
        step.number for step, problem in skipped if problem.message == choose.HOLDS_NAN
    ]:
        HISTORY.nan_at = min(with_nan)
    if log.rank() == 0:
        log.logger.error(
            "RESUMING FROM %s %d, AND LOSING %d %sS. Skipped as damaged: %s",
            unit, chosen, lost, unit,
            "; ".join(f"{str(step.path)!r} ({problem})" for step, problem in skipped),
        )  # fmt: skip
    listed = [{"path": str(step.path), "problem": str(problem)} for step, problem in skipped]
    log.emit("fallback", where, step=chosen, steps_lost=lost, skipped=listed)


def report_warning(text: str) -> None:
    if text and log.rank() == 0:
        log.error_once("RESUMING WITH NaN: %s", text)


def leave_note(folder: StoragePath, problem: Problem) -> None:
    try:
        notes.write(folder, problem)
    except OSError as error:
        log.logger.warning("cannot note that %r is damaged: %s", str(folder), error)


def examine(
    step: Step, *, defer: bool = False, check: judge.Check = judge.check_checkpoint
) -> Verdict:
    """Judge a step by its small files, and by what this process has proved."""
    recover(frameworks.weights(step.path), defer=defer)
    verdict = judge.examine(step, Depth.SMALL_FILES, check)
    verdict.noted = known_damage(step.path) or verdict.noted
    return verdict


def repair_trackers(run: StoragePath) -> Pointer | None:
    """Rewrite trackers that the framework could not read. Returns what they name, if any were."""
    found = trackers.read(run)
    if all(each.clean for each in found):
        return None
    for tracker in found:
        tracker.path.refresh()
    if not (unclean := [each for each in trackers.read(run) if not each.clean]):
        return None
    if (pointer := trackers.pointer(trackers.read(run))) is None:
        guess = choose.without_pointer(run, examine)
        if guess.step is None:
            why = guess.dead_end or "no step is whole"
            raise combine(f"{unclean[0].path.name} is empty or garbled, and {why}")
        pointer = guess.step.pointer
    for tracker in unclean:
        try:
            named = frameworks.named_by(run, pointer)
            trackers.point(tracker.path, pointer, named.path if named else run)
            outcome = "rebuilt"
        except OSError as error:
            outcome = f"could not be rebuilt ({error})"
        log.logger.warning(
            "%r was empty or garbled, and %s; step %s", str(tracker.path), outcome, pointer
        )
    return pointer


def warn_of_unused_steps(run: StoragePath) -> None:
    """Say so if a job finds no pointer beside whole steps. People also do that on purpose."""
    if log.rank() != 0:
        return
    with suppress(OSError):
        steps = frameworks.up_to(run, None, frameworks.framework_of(run))
        judge_step = functools.partial(judge.examine, depth=Depth.SMALL_FILES)
        if whole := choose.newest_valid(steps, judge_step).step:
            log.error_once(
                "NOT RESUMING FROM %r: it looks whole, but nothing points at it, and this job may"
                " save over it", str(whole.path),
            )  # fmt: skip
