"""Which of a run's steps lead to its newest, by the lineage in their seals."""

import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ..format.layout import ABANDONED
from ..format.seal import Lineage
from ..storage import small_files
from ..storage.paths import StoragePath
from . import files, frameworks, notes
from .frameworks import MAX_DEPTH, Step


class _Saved(NamedTuple):
    time: float
    lineage: Lineage
    id: str
    folder: StoragePath


#: A step's saves, by their paths within it. verl's actor and critic are saved by different jobs.
Saves = dict[str, _Saved]


def ancestry(steps: Sequence[Step]) -> Iterator[Step]:
    """Yield the first step, and then those of the rest that no seal shows to be abandoned."""
    if not steps:
        return
    yield steps[0]
    saves = {step: _saves(step) for step in steps}
    head = saves[steps[0]]
    # The step that was saved last shows which way the run has taken, if the first has no seal,
    # or has only its number to say that it is the newest.
    if not head or steps[0].framework.pointer == "highest":
        saves = {step: own for step, own in saves.items() if not _is_abandoned(own)}
        head = max(saves.values(), key=_time, default={})

    def newer_first(first: Step, second: Step) -> int:
        return _descends(saves[second], saves[first]) - _descends(saves[first], saves[second])

    line = [step for step in steps[1:] if step in saves and _may_descend(head, saves[step])]
    yield from sorted(line, key=functools.cmp_to_key(newer_first))


def note_abandoned(new: Step, lineage: Lineage) -> None:
    """Leave a note in each step that a job's first save in a run does not descend from.

    Its seal says as much, but may be lost once it is the only one left of its line.
    """
    for step in frameworks.up_to(new.path.parent, None, new.framework):
        saves = {} if step.path == new.path else _saves(step)
        if not saves:
            continue
        first = next(iter(saves.values()))
        if not any(lineage.may_descend_from(each.lineage, each.time) for each in saves.values()):
            notes.abandon(first.folder, first.id)
        elif not (first.folder / ABANDONED).delete():
            return  # All before it have been dealt with by the job that saved it.


def _is_abandoned(saves: Saves) -> bool:
    return any(notes.is_abandoned(each.folder, each.id) for each in saves.values())


def not_left_behind(steps: Sequence[Step], by: Step) -> list[Step]:
    """Drop the steps that were saved before one of another directory, but do not lead to it."""
    later = _saves(by)
    saves = ((step, _saves(step)) for step in steps)
    return [step for step, own in saves if _time(own) > _time(later) or _may_descend(later, own)]


def last_saved_first(steps: Sequence[Step]) -> list[Step]:
    """Put the step that a seal shows to be the latest in front, unless a higher one has no seal."""
    times = {step: _time(_saves(step)) for step in steps}
    sealed = list(itertools.takewhile(times.get, steps))
    return sorted(sealed, key=times.__getitem__, reverse=True) + list(steps[len(sealed) :])


def _may_descend(later: Saves, earlier: Saves) -> bool:
    answers = [
        later[part].lineage.may_descend_from(earlier[part].lineage, earlier[part].time)
        for part in later.keys() & earlier.keys()
    ]
    return any(answers) or not answers


def _descends(later: Saves, earlier: Saves) -> bool:
    shared = later.keys() & earlier.keys()
    return any(later[part].lineage.descends_from(earlier[part].lineage) for part in shared)


def _saves(step: Step) -> Saves:
    found = {}
    with suppress(FileNotFoundError):  # Clean-up may be deleting it.
        for folder, is_checkpoint in files.walk(step.path, MAX_DEPTH, into_checkpoints=False):
            if is_checkpoint and (sealed := small_files.seal_in(folder)):
                part = os.path.relpath(folder.path, step.path.path)
                # ms-swift puts the step's number into this path too.
                part = "." if part.startswith("iter_") else part
                found[part] = _Saved(sealed.time, sealed.lineage, sealed.id, folder)
    return found


def _time(saves: Saves) -> float:
    return max((each.time for each in saves.values()), default=0)
