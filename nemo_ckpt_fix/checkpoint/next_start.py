"""Falls back for a framework that picks its step before its ranks have met, or without them.

The load that finds damage fails, and leaves a note. The next start goes by that.
"""

import functools
from collections.abc import Sequence

from ..format.layout import NOTE
from ..runs import choose, frameworks, judge
from ..runs.frameworks import Step
from ..runs.judge import Depth, Verdict
from ..storage import small_files
from ..storage.paths import StoragePath
from ..storage.report import Report
from . import diagnosis, fallback

#: The step that this rank has chosen in each run, without the other ranks.
_chosen: dict[StoragePath, str] = {}
_reported: set[tuple[Step, Step]] = set()


def on_every_rank(steps: Sequence[Step]) -> Step:
    """Return the first step, or a whole one before it, on a rank that cannot ask its peers.

    One host may see damage that is not there. So a checkpoint counts as damaged only by its note,
    and nothing else counts against the first step.
    """

    def read_seal(checkpoint: StoragePath, _: Depth) -> Report:
        (checkpoint / NOTE).refresh()
        return Report(checkpoint, small_files.seal_in(checkpoint))

    def examine(step: Step) -> Verdict:
        verdict = fallback.examine(step, defer=True, check=read_seal)
        if step == steps[0]:
            verdict.needed.damage = verdict.needed.error = None
        return verdict

    choice = choose.newest_valid(steps, examine)
    if choice.step is None:
        raise diagnosis.no_step(choice.skipped, (), choice.dead_end)
    _chosen[choice.step.path.parent.resolve()] = choice.step.path.name
    return _report(choice.step, choice)


def chosen(checkpoint: StoragePath) -> list[str]:
    """List the step that this rank has chosen alone, if the checkpoint is a part of it."""
    step = frameworks.step_of(checkpoint) if _chosen else None
    if step and _chosen.get(step.path.parent.resolve()) == step.path.name:
        return [step.path.name]
    return []


def on_the_driver(steps: Sequence[Step]) -> Step:
    """Return the first step, or a whole one before it, for workers that will be told which.

    If none looks whole, this host may not share the workers' disks, and their load decides.
    """
    try:
        choice = choose.newest_valid(steps, functools.partial(judge.examine, depth=Depth.SIZES))
    except OSError:
        return steps[0]
    if choice.dead_end:
        raise diagnosis.no_step(choice.skipped, (), choice.dead_end)
    return _report(choice.step, choice) if choice.step else steps[0]


def _report(step: Step, choice: choose.Choice) -> Step:
    fallback.report_warning(choice.warning)
    if choice.skipped and (step, choice.skipped[0][0]) not in _reported:  # Some ask more than once.
        _reported.add((step, choice.skipped[0][0]))
        fallback.report_fallback(choice.skipped, step.number, step.path.parent)
    return step
