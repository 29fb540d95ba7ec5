"""Notes inside a checkpoint, for a later start: that it is damaged, or has been abandoned."""

import json
from contextlib import suppress

from ..format.layout import ABANDONED, INDEX, MARKER, NOTE
from ..storage import verify
from ..storage.paths import StoragePath
from ..storage.report import Problem, check_twice

VERSION = 1
_MAX_BYTES = 1 << 16


def identities(folder: StoragePath, problem: Problem) -> list[list[int] | None]:
    """These change when the checkpoint is replaced, or its damaged file is."""
    found = ((folder / name).find() for name in (problem.file, INDEX, MARKER))
    return [list(status[:3]) if status else None for status in found]


def write(folder: StoragePath, problem: Problem) -> None:
    note = {"version": VERSION, **problem._asdict(), "files": identities(folder, problem)}
    (folder / NOTE).put(json.dumps(note).encode())


def read(folder: StoragePath) -> Problem | None:
    """A note that is garbled or of another version does not count: the load decides."""
    try:
        note = json.loads((folder / NOTE).head(_MAX_BYTES))
        problem = Problem(note["file"], note["tensor"], note["message"])
        if note["version"] != VERSION:
            return None
        if note["files"] == identities(folder, problem):
            return problem
    except (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
        return None
    # A repair looks just like a change of group, or a copy.
    return problem if _is_still_damaged(folder, problem.file) else None


def _is_still_damaged(folder: StoragePath, name: str) -> bool:
    report, files = verify.check_sizes(folder)
    if report.damage and report.damage.file == name:
        return True
    if records := list(files.get(name, ())):
        return bool(check_twice(folder, lambda part: verify.check_records(part, records)).damage)
    return False


def abandon(folder: StoragePath, save_id: str) -> None:
    (folder / ABANDONED).put(json.dumps({"version": VERSION, "id": save_id}).encode())


def is_abandoned(folder: StoragePath, save_id: str) -> bool:
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
        note = json.loads((folder / ABANDONED).head(_MAX_BYTES))
        return bool(note["version"] == VERSION and note["id"] == save_id)
    return False
