"""Checks the files of a step that a trainer reads by itself, before it reads them.

The step's distributed checkpoints are left to their loads. Damage is noted in the step, so that the
next start falls back.
"""

import operator
from contextlib import suppress

import torch.distributed as dist

from .. import log, settings
from ..distributed.attempt import Attempt
from ..distributed.calls import Group
from ..distributed.lockstep import LockStep
from ..errors import combine
from ..runs import frameworks, judge, notes
from ..runs.frameworks import Step
from ..runs.run import Run
from ..storage.paths import StoragePath
from ..storage.report import Problem, Report, damage_error
from . import diagnosis
from .load import refuse_different_steps


def check(path: StoragePath, group: Group) -> None:
    """Raise DamagedCheckpointError if a step's files are corrupt. This is a collective.

    A file that is missing is only noted, because the trainer has its own words for that.
    """
    is_salvaging = settings.current().salvage

    def body(attempt: Attempt) -> Problem | None:
        problem = _agreed_damage(frameworks.step_at(path), attempt)
        if problem and attempt.root.index == 0 and not is_salvaging:
            notes.write(path, problem)
        return problem

    if (problem := LockStep(f"checking {str(path)!r}", group).run(body)) is None:
        return
    damage = damage_error(path, problem)
    if not (is_salvaging or problem.is_absence):
        error = combine(f"resuming failed: {damage}", (), [damage])
        log.failed("load_failed", path, error)
        raise error
    if log.rank() == 0 and is_salvaging:
        diagnosis.warn_of_salvage(path, problem)
    elif log.rank() == 0:
        log.logger.error("%s", damage)


def _agreed_damage(step: Step | None, attempt: Attempt) -> Problem | None:
    """Return what the first rank finds, if the others that look find damage too."""
    is_own_choice = step is not None and Run.at(step.path.parent).has_chosen_alone(step)
    own = {step.path.name if step else ""}, is_own_choice
    names, is_chosen = attempt.round(
        "step", own, lambda a, b: (set(sorted(a[0] | b[0])[:2]), a[1] or b[1])
    )
    if is_chosen:
        refuse_different_steps(sorted(names))
    if step is None or len(names) > 1:
        return None
    leads = attempt.root.index == 0
    problem: Problem | None = attempt.round("files", _look(step) if leads else None)
    if problem is None:
        return None
    if problem.is_absence:
        # Storage that is unshared or unmounted also looks like absent files.
        is_everyone = not dist.is_initialized() or attempt.root.size == dist.get_world_size()
        is_gone = is_everyone and step.path.is_dir() and not (step.path / problem.file).exists()
        return problem if attempt.round("missing", is_gone, operator.and_) else None
    dissenter = diagnosis.dissenter(attempt, attempt.root.ranks[0], lambda: bool(_look(step)))
    if dissenter is not None:
        raise combine(
            f"{damage_error(step.path, problem)}\nRank {dissenter} finds nothing wrong with it, so"
            " it may be whole. The first rank's host may have a stale cache, or be failing."
        )
    return problem


def _look(step: Step) -> Problem | None:
    with suppress(OSError):  # That proves nothing, and the trainer will meet it too.
        verdict = judge.examine(step, judge.Depth.FILES, lambda folder, _: Report(folder))
        return verdict.needed.damage
    return None
