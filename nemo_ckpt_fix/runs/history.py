"""Gives each save its lineage, from what this job has saved and loaded in the same run.

A job has gone back when it resumes, or saves a step that is no later than its last. No other load
means anything. A run's steps are looked at only when a branch starts, and never written to.
"""

import os
import uuid
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from ..format.seal import Lineage, Seal
from ..storage.paths import StoragePath
from . import ancestry, frameworks, trackers
from .frameworks import Step

#: One is added each time that a run is resumed. The oldest are forgotten.
MAX_ANCESTORS = 1000


class _Place(NamedTuple):
    """Where one row of checkpoints goes."""

    #: A run, and the directory of its non-persistent steps.
    runs: frozenset[StoragePath]
    part: str


class _Point(NamedTuple):
    step: Step
    #: None if it has no seal.
    lineage: Lineage | None


@dataclass
class _Position:
    """What this job has done in one place."""

    last_number: int = 0
    last_saved: Lineage | None = None
    #: By number, the steps that it has loaded since that save.
    loaded: dict[int, _Point] = field(default_factory=dict)


class History:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._positions: dict[_Place, _Position] = {}
        self._runs: dict[StoragePath, frozenset[StoragePath]] = {}
        #: The runs in which this job has found nothing to resume from.
        self._begun_afresh: set[frozenset[StoragePath]] = set()
        #: The step with NaN from which this job knows its run to have gone back, or 0.
        self.nan_at = 0

    def join_runs(self, runs: Collection[StoragePath]) -> None:
        """Note that the steps in these directories belong to one run."""
        self._runs |= dict.fromkeys(runs, frozenset(runs))

    def note_fresh_start(self, runs: Collection[StoragePath]) -> None:
        self._begun_afresh.add(frozenset(runs))

    def note_load(self, checkpoint: StoragePath, seal: Seal | None, *, is_resume: bool) -> None:
        if (found := self._find(checkpoint)) is None:
            return
        step, place = found
        if is_resume or place not in self._positions:
            self._positions[place] = _Position()
        self._positions[place].loaded[step.number] = _Point(step, seal.lineage if seal else None)

    def next_save(self, checkpoint: StoragePath) -> Lineage:
        """Return the lineage of a save that is about to be made there. On the leader."""
        if (found := self._find(checkpoint)) is None:
            return _new_branch({}, 0)
        step, place = found
        position = self._positions.get(place, _Position())
        # NeMo's "last" need not have a number.
        number = step.number or max([position.last_number, *position.loaded])
        earlier = [each for each in position.loaded if each <= number]
        parent = position.loaded[max(earlier)] if earlier else None
        is_twin = number == position.last_number and parent is None
        if position.last_saved and (number > position.last_number or is_twin):
            lineage = position.last_saved._replace(number=position.last_saved.number + 1)
        elif parent and parent.step == step and step.number:
            # A step that is loaded and saved again, as by a converter, keeps its place.
            return parent.lineage or _new_branch({}, 0)
        else:
            lineage = self._branch_off(parent, place, number)
        self._positions[place] = _Position(number, lineage)
        return lineage

    def _branch_off(self, parent: _Point | None, place: _Place, number: int) -> Lineage:
        """Start a branch that descends from the parent, and has left the steps above it."""
        inherited = parent.lineage if parent else None
        ancestors = {}
        if inherited:
            ancestors = dict(inherited.ancestors) if inherited.within_run else {}
            ancestors[inherited.branch] = inherited.number
        first_left = parent.step.number + 1 if parent and parent.step.number else number
        if parent is None and place.runs in self._begun_afresh and place not in self._positions:
            first_left = 1
        with_nan = []
        for step, seal in _sealed_from(first_left, place) if first_left else ():
            # Without a parent's seal, the earlier saves of that branch may be ancestors.
            left = seal.lineage
            ancestors.setdefault(left.branch, 0 if inherited else left.number - 1)
            if seal.nan:
                with_nan.append(step.number)
        nan_at = self.nan_at or min(with_nan, default=inherited.nan_at if inherited else 0)
        self.nan_at = 0
        return _new_branch(dict(list(ancestors.items())[-MAX_ANCESTORS:]), nan_at)

    def _find(self, checkpoint: StoragePath) -> tuple[Step, _Place] | None:
        for path in (checkpoint.absolute(), checkpoint.resolve()):
            final = frameworks.final_path(path)
            if step := frameworks.step_of(final):
                run = step.path.parent.resolve()
                main = run.parent if run.name == trackers.NON_PERSISTENT else run
                runs = self._runs.get(run, frozenset({main, main / trackers.NON_PERSISTENT}))
                place = _Place(runs, frameworks.part_of(step, final))
                return step._replace(path=run / step.path.name), place
        return None


def _new_branch(ancestors: dict[str, int], nan_at: int) -> Lineage:
    return Lineage(uuid.uuid4().hex[:16], 1, ancestors, within_run=True, nan_at=nan_at)


def _sealed_from(number: int, place: _Place) -> Iterator[tuple[Step, Seal]]:
    """Yield the sealed steps from that number upwards. Trouble with one of them stops no save."""
    steps: list[Step] = []
    for run in place.runs:
        with suppress(OSError):
            steps += (step for step in frameworks.steps(run) if step.number >= number)
    for step in sorted(steps, key=lambda step: step.number):
        with suppress(OSError):
            if seal := ancestry.seals_of(step).get(place.part):
                yield step, seal


HISTORY = History()
os.register_at_fork(after_in_child=HISTORY.forget)
