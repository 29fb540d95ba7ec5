"""A note, inside a checkpoint, that a load has proved it damaged. For the next start to read."""

import json
import os
from contextlib import suppress
from pathlib import Path

from ..format.layout import INDEX, MARKER, NOTE
from . import durable
from .report import Problem

VERSION = 1
_MAX_BYTES = 1 << 16


def identities(folder: Path, problem: Problem) -> list[list[int] | None]:
    """These change when the checkpoint is replaced, or its damaged file is."""
    found: list[list[int] | None] = []
    for name in (problem.file, INDEX, MARKER):
        try:
            status = os.stat(folder / name)
            found.append([status.st_size, status.st_mtime_ns, status.st_ctime_ns])
        except FileNotFoundError:
            found.append(None)
    return found


def write(folder: Path, problem: Problem) -> None:
    note = {"version": VERSION, **problem._asdict(), "files": identities(folder, problem)}
    durable.replace(folder / NOTE, lambda path: Path(path).write_text(json.dumps(note)))


def read(folder: Path) -> Problem | None:
    """A note that is stale, garbled or of another version does not count: the load decides."""
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
        with open(folder / NOTE, "rb") as stream:
            note = json.loads(stream.read(_MAX_BYTES))
        problem = Problem(note["file"], note["tensor"], note["message"])
        if note["version"] == VERSION and note["files"] == identities(folder, problem):
            return problem
    return None
