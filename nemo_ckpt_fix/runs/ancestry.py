"""Finds which of a run's steps lead to its newest, by the lineage in their seals.

Two steps are in a fork if their seals show a common past, and neither descends from the other.
Steps without a seal, or without a common past, prove nothing about each other.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from ..format.seal import Lineage, Seal
from ..storage import small_files
from . import files
from .frameworks import MAX_DEPTH, Step, part_of

#: By each checkpoint's part of a step. verl's actor and critic are saved by different jobs.
Seals = dict[str, Seal]
Relation = Callable[[Lineage, Lineage], bool]


def seals_of(step: Step) -> Seals:
    """Read a step's seals, without their lists of files. Storage's errors are raised."""
    found = {}
    with suppress(FileNotFoundError, NotADirectoryError):  # Clean-up may be deleting it.
        for folder, is_checkpoint in files.walk(step.path, MAX_DEPTH, into_checkpoints=False):
            if is_checkpoint and (seal := small_files.seal_in(folder)):
                seal.data_files = {}
                found[part_of(step, folder)] = seal
    return found


def nan_in(seals: Seals) -> str | None:
    """Return a parameter that held NaN, "" if none did, or None if that is not known."""
    return max((seal.nan for seal in seals.values() if seal.nan is not None), default=None)


class Line:
    """The steps from a run's pointer backwards, less those that a seal proves abandoned.

    The first step's seal is the guide. Without `has_pointer`, the first is merely the highest, and
    the guide is the highest step from which the run cannot have gone back.
    """

    def __init__(self, steps: Sequence[Step], *, has_pointer: bool = True) -> None:
        self._steps = steps
        self._has_pointer = has_pointer
        #: The guide, and the last of its ancestors that has been passed.
        self._guides: list[Step] = []
        self.seals = functools.cache(seals_of)

    def __iter__(self) -> Iterator[Step]:
        """Yield the steps, the highest first. No seal is read before it is needed."""
        self._guides = []
        for step in self._steps:
            # Whoever needs a step that cannot be read meets the error again, in rival_of().
            with suppress(OSError):
                if self.has_left(step):
                    continue
            yield step
            with suppress(OSError):
                if self._leads_to_a_guide(step):
                    self._guides[1:] = [step]
                elif not self._guides and (self._has_pointer or not self.successor_of(step)):
                    self._guides = [step]

    def has_left(self, step: Step) -> bool:
        """Say whether a seal on this line proves that step abandoned."""
        return any(self.is_fork(guide, step) for guide in self._guides)

    def rival_of(self, step: Step) -> Step | None:
        """Find a step in a fork with this one, if no seal says which of the two the run took."""
        if step == self._steps[0] or self._leads_to_a_guide(step):
            return None
        if not self._guides:
            return self.successor_of(step)
        return next((each for each in self._forks_with(step) if not self.has_left(each)), None)

    def successor_of(self, step: Step) -> Step | None:
        """Find a lower step that the run may have saved after going back from this one."""
        lower = (each for each in self._forks_with(step) if each.number <= step.number)
        return next((each for each in lower if not self.is_later(step, each)), None)

    def is_later(self, first: Step, second: Step) -> bool:
        return any(self._compare(first, second, Lineage.is_later_than))

    def is_fork(self, first: Step, second: Step) -> bool:
        """Say whether the first step's seals show that the second is not on its line."""
        answers = self._compare(first, second, self._is_off_the_line)
        return bool(answers) and all(answers)

    def _leads_to_a_guide(self, step: Step) -> bool:
        return any(any(self._compare(guide, step, Lineage.descends_from)) for guide in self._guides)

    def _forks_with(self, step: Step) -> Iterator[Step]:
        for other in self._readable() if self.seals(step) else ():
            if self.is_fork(step, other) or self.is_fork(other, step):
                yield other

    def _compare(self, first: Step, second: Step, relation: Relation) -> list[bool]:
        ours = self.seals(first)
        theirs = self.seals(second) if ours else {}
        return [relation(ours[part].lineage, theirs[part].lineage) for part in ours & theirs.keys()]

    def _is_off_the_line(self, own: Lineage, other: Lineage) -> bool:
        if own.branch == other.branch or own.descends_from(other) or other.descends_from(own):
            return False
        if other.branch in own.ancestors:
            return True
        common = own.past & other.past
        if common and not (own.within_run or other.within_run):
            common &= self._branches  # Any other may be a teacher's, which both jobs had loaded.
        return bool(common)

    @functools.cached_property
    def _branches(self) -> set[str]:
        return {
            seal.lineage.branch for step in self._readable() for seal in self.seals(step).values()
        }

    def _readable(self) -> Iterator[Step]:
        """Yield the steps whose seals can be looked at. The others may never be needed."""
        for step in self._steps:
            try:
                self.seals(step)
            except OSError:
                continue
            yield step
