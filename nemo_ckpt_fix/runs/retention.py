"""Which steps a framework's clean-up must not delete. Storage's errors are raised."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from ..format import layout
from ..format.layout import INDEX, MARKER
from ..storage.paths import StoragePath
from . import choose, frameworks, judge, trackers
from .frameworks import Step
from .judge import Depth, Verdict


class Needed(NamedTuple):
    #: Any step from this number on may be a part of what a restart needs, or be in flight.
    since: int
    #: Older ones: those to which NaN may send a run back, and those that a tracker names.
    numbers: set[int]

    def includes(self, step: Step) -> bool:
        if step.number in self.numbers:
            return True
        if step.number < self.since or not step.path.is_dir():
            return False
        # Of a format that we do not know, no step would ever count as whole. That is upstream's.
        return judge.examine(step, Depth.SMALL_FILES).has_weights


def needed_for_a_restart(
    run: StoragePath, is_damaged: Callable[[StoragePath], object], count: int = 1
) -> Needed:
    """Find the steps to keep, so that `count` whole ones remain, and one without NaN.

    A checkpoint may go once a later one is whole, as far as can be known without reading data.
    Even a damaged one has to stay while the pointer names it: an absent step is no proof.
    """
    run = run.resolve()
    steps = [step for step in frameworks.candidates(run) if step.path.is_dir()]
    whole: list[Step] = []
    untouched = unsuspected = clean = None
    for verdict in choose.verdicts(steps, functools.partial(judge.examine, depth=Depth.SIZES)):
        if is_damaged(verdict.step.path) or verdict.noted or verdict.needed.verdict != "whole":
            continue
        whole.append(verdict.step)
        if not verdict.nan:
            unsuspected = unsuspected or verdict.step
        if verdict.nan == "" or _is_unsealed(verdict):
            clean = clean or verdict.step
        if _is_untouched(verdict):
            untouched = untouched or verdict.step
        if untouched and clean and len(whole) >= count:
            break
    # A copy of a run may have touched every step.
    since = min((step.number for step in (*whole[:count], untouched) if step), default=0)
    named = {each.pointer.step for each in trackers.read(run) if each.pointer}
    return Needed(since, named | {step.number for step in (unsuspected, clean) if step})


def _is_unsealed(verdict: Verdict) -> bool:
    """Whether stock has saved it, whose steps are all alike to us: the last will have to do."""
    return not any(report.seal for report in verdict.checkpoints.values())


def _is_untouched(verdict: Verdict) -> bool:
    """Whether no file is newer than those that its save wrote last. That is doubt, not proof."""
    for folder in verdict.checkpoints:
        names = set(layout.own_files(folder.listdir())) - {layout.MANIFEST}
        times = {name: (folder / name).stat().mtime_ns for name in names}
        if max(times.values(), default=0) > max(times.get(MARKER, 0), times.get(INDEX, 0)):
            return False
    return True
