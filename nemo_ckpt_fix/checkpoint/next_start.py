"""Falls back for a framework that picks its step before its ranks have met, or without them.

The load that finds damage fails, and leaves a note. The next start goes by that.
"""

import functools
from collections.abc import Sequence

from ..runs import choose, judge
from ..runs.frameworks import Step
from ..runs.judge import Depth, Verdict
from . import diagnosis, fallback

_reported: set[tuple[Step, Step]] = set()


def on_every_rank(steps: Sequence[Step]) -> Step:
    """Return the first step, or a whole one before it, so that all ranks are sure to agree.

    Only a note or a seal counts against the first. One host may see damage that is not there.
    """

    def examine(step: Step) -> Verdict:
        verdict = fallback.examine(step, defer=True)
        if step == steps[0]:
            verdict.needed.damage = verdict.needed.error = None
        return verdict

    choice = choose.newest_valid(steps, examine)
    if choice.step is None:
        raise diagnosis.nothing_whole(choice.skipped, ())
    return _report(choice.step, choice.skipped)


def on_the_driver(steps: Sequence[Step]) -> Step:
    """Return the first step, or a whole one before it, for workers that will be told which.

    If none looks whole, this host may not share the workers' disks, and their load decides.
    """
    try:
        choice = choose.newest_valid(steps, functools.partial(judge.examine, depth=Depth.SIZES))
    except OSError:
        return steps[0]
    return _report(choice.step, choice.skipped) if choice.step else steps[0]


def _report(chosen: Step, skipped: choose.Skipped) -> Step:
    if skipped and (chosen, skipped[0][0]) not in _reported:  # Some ask more than once.
        _reported.add((chosen, skipped[0][0]))
        fallback.report_fallback(skipped, chosen.number, chosen.path.parent)
    return chosen
