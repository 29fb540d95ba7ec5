"""Notes the steps that a framework has asked to delete and we have spared, and deletes them later.

Some frameworks ask only once. With a note, any later job can delete the step when it may go.
"""

import json
from contextlib import suppress
from typing import NamedTuple

from ..format.layout import INDEX, SPARED_PREFIX
from ..storage import small_files
from ..storage.paths import StoragePath
from . import frameworks
from .frameworks import Step

VERSION = 1


class Spared(NamedTuple):
    step: Step
    #: How many whole steps the clean-up was to leave.
    leave: int


def note(step: Step, leave: int) -> None:
    if (save := _save_in(step)) and _read(step) != (save, leave):
        fields = {"version": VERSION, "save": save, "leave": leave}
        _note_of(step).put(json.dumps(fields).encode())


def forget(step: Step) -> None:
    _note_of(step).delete()


def in_run(run: StoragePath) -> list[Spared]:
    """List the spared steps, and remove the notes of those that have been replaced since."""
    found = []
    for name in run.listdir():
        if not name.startswith(SPARED_PREFIX):
            continue
        step = frameworks.step_at(run / name.removeprefix(SPARED_PREFIX))
        with suppress(OSError):
            if step and (noted := _read(step)):
                save, leave = noted
                if _save_in(step) == save:
                    found.append(Spared(step, leave))
                else:
                    forget(step)
    return found


def delete(step: Step) -> None:
    """Delete a spared step. Its index goes last, so that a later job can finish after a kill."""
    if step.path.resolve() == step.path:  # The frameworks do not follow a link either.
        for name in sorted(step.path.listdir(), key=lambda name: name == INDEX):
            (step.path / name).remove_tree()
        step.path.rmdir()
    forget(step)


def _note_of(step: Step) -> StoragePath:
    return step.path.parent / f"{SPARED_PREFIX}{step.path.name}"


def _read(step: Step) -> tuple[str, int] | None:
    """Return a note's save and count. One that is garbled or of another version does not count."""
    with suppress(
        FileNotFoundError, ValueError, LookupError, TypeError, ArithmeticError, RecursionError
    ):
        fields = json.loads(_note_of(step).read())
        if fields["version"] == VERSION:
            return str(fields["save"]), max(int(fields["leave"]), 1)
    return None


def _save_in(step: Step) -> str | None:
    """Return what tells the save in a step from a later one there: its id, or its index's CRC."""
    if seal := small_files.seal_in(step.path):
        return seal.id
    with suppress(FileNotFoundError):
        index = (step.path / INDEX).source()
        return f"{index.crc(0, index.size):08x}"
    return None
