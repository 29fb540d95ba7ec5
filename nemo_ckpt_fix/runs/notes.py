"""A note, inside a checkpoint, that a load has proved it damaged. For the next start to read."""

import json
from contextlib import suppress

from ..format.layout import INDEX, MARKER, NOTE
from ..storage.paths import StoragePath
from ..storage.report import Problem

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
    """A note that is stale, garbled or of another version does not count: the load decides."""
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
        note = json.loads((folder / NOTE).source().read(0, _MAX_BYTES))
        problem = Problem(note["file"], note["tensor"], note["message"])
        if note["version"] == VERSION and note["files"] == identities(folder, problem):
            return problem
    return None
