"""Which steps a framework's clean-up must not delete. Storage's errors are raised."""

from collections.abc import Callable
from typing import NamedTuple

from ..storage.paths import StoragePath
from . import choose, frameworks, judge, trackers
from .frameworks import Step


class Needed(NamedTuple):
    """The numbers of the steps to keep."""

    #: From the oldest whole one that is needed, onwards.
    recent: set[int]
    #: By a tracker. One that its framework no longer writes may name a very old step.
    named: set[int]

    def includes(self, step: Step) -> bool:
        return step.number in self.recent or step.number in self.named


def needed_for_a_restart(
    run: StoragePath, is_damaged: Callable[[StoragePath], object], count: int = 1
) -> Needed:
    """Find the steps to keep, so that `count` whole ones remain.

    A checkpoint may go once a later one is whole, as far as can be known without reading data.
    Even a damaged one has to stay while the pointer names it: an absent step is no proof.
    """
    run = run.resolve()
    whole: list[Step] = []
    untouched = None
    for step in choose.ancestry(frameworks.candidates(run)):
        if is_damaged(step.path) or not step.path.exists() or not judge.looks_whole(step):
            continue
        whole.append(step)
        if untouched is None and judge.is_untouched(step):
            untouched = step
        if untouched and len(whole) >= count:
            break
    # A copy of a run may have touched every step.
    oldest = min((step.number for step in (*whole[:count], untouched) if step), default=0)
    recent = [step for step in frameworks.steps(run) if step.number >= oldest]
    # Of a format that we do not know, no step would ever count as whole. That is left to upstream.
    kept = {step.number for step in recent if step.path.exists() and judge.has_weights(step)}
    return Needed(kept, {each.pointer.step for each in trackers.read(run) if each.pointer})
