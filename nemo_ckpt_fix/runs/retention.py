"""Which steps a framework's clean-up must not delete. Storage's errors are raised."""

import functools
import itertools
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
    whole: list[Verdict] = []
    untouched = clean = None
    for verdict in choose.verdicts(steps, functools.partial(judge.examine, depth=Depth.SIZES)):
        if is_damaged(verdict.step.path) or verdict.noted or verdict.needed.verdict != "whole":
            continue
        whole.append(verdict)
        if verdict.nan == "":
            clean = clean or verdict
        if _is_untouched(verdict):
            untouched = untouched or verdict
        if untouched and clean and len(whole) >= count:
            break
    # A copy of a run may have touched every step.
    since = min((each.step.number for each in (*whole[:count], untouched) if each), default=0)
    named = {each.pointer.step for each in trackers.read(run) if each.pointer}
    return Needed(since, named | {each.step.number for each in _kept_for_nan(whole)})


def _kept_for_nan(whole: list[Verdict]) -> list[Verdict]:
    """Return the steps that may be the last good one. `whole` has the newest first."""
    doubtful = list(itertools.takewhile(lambda each: each.nan != "", whole))
    clean = whole[len(doubtful) : len(doubtful) + 1]
    with_nan = [place for place, each in enumerate(doubtful) if each.nan]
    if not with_nan:
        return clean + doubtful[:1]
    # Where nobody could look, as in stock's steps, any before the first NaN may be the last good
    # one. A step with NaN stays too, to tell the next clean-up so.
    return [*clean, *doubtful[with_nan[-1] + 1 :], doubtful[with_nan[0]]]


def _is_untouched(verdict: Verdict) -> bool:
    """Whether no file is newer than those that its save wrote last. That is doubt, not proof."""
    for folder in verdict.checkpoints:
        names = set(layout.own_files(folder.listdir())) - {layout.MANIFEST}
        times = {name: (folder / name).stat().mtime_ns for name in names}
        if max(times.values(), default=0) > max(times.get(MARKER, 0), times.get(INDEX, 0)):
            return False
    return True
