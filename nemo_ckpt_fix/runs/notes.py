"""Reads and writes the note by which a load tells a later start that a checkpoint is damaged."""

import functools
import json

from ..format.layout import INDEX, MARKER, NOTE, Refused
from ..log import logger
from ..storage import verify
from ..storage.paths import StoragePath
from ..storage.report import Problem, check_twice
from . import files

VERSION = 1


def identities(folder: StoragePath, problem: Problem) -> list[list[int] | None]:
    """Return the sizes and times that change when a checkpoint or its damaged file is replaced."""
    found = ((folder / name).find() for name in (problem.file, INDEX, MARKER))
    return [list(status[:3]) if status else None for status in found]


def write(folder: StoragePath, problem: Problem) -> None:
    """Leave a note in a checkpoint, or else log why not."""
    try:
        note = {"version": VERSION, **problem._asdict(), "files": identities(folder, problem)}
        (folder / NOTE).put(json.dumps(note).encode())
    except OSError as error:
        logger.warning("cannot note that %r is damaged: %s", str(folder), error)


def read(folder: StoragePath) -> Problem | None:
    """Return the damage that a note records.

    One that is garbled or of another version does not count.
    """
    try:
        note = json.loads((folder / NOTE).read())
        problem = Problem(note["file"], note["tensor"], note["message"])
        if note["version"] != VERSION:
            return None
        if note["files"] == identities(folder, problem):
            return problem
    except (FileNotFoundError, Refused, ValueError, LookupError, TypeError, RecursionError):
        return None
    # A repair looks just like a change of group, or a copy.
    return problem if _is_still_damaged(folder, problem.file) else None


def _is_still_damaged(folder: StoragePath, name: str) -> bool:
    if not verify.holds_a_save(folder, folder.listdir()):  # It is a step, with files of its own.
        check = functools.partial(files.check, name=name, needed=True, skip_data=False)
        return not (folder / name).exists() or bool(check_twice(folder, check).damage)
    report, by_file = verify.check_sizes(folder)
    if report.damage and report.damage.file == name:
        return True
    if records := list(by_file.get(name, ())):
        return bool(check_twice(folder, lambda part: verify.check_records(part, records)).damage)
    return False
