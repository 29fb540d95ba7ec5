"""Finds a whole checkpoint beside a damaged one, for a job that will not fall back by itself."""

import re
from contextlib import suppress

from ..format.layout import INDEX
from ..runs import notes
from ..storage import shards, small_files
from ..storage.paths import StoragePath

_NUMBER = re.compile(r"\d{1,18}")
#: A step's number may be in the checkpoint's own name, or in that of a folder just above it.
_LEVELS = 2
#: Each one takes as long to check as to load.
_MOST = 3


def candidates(damaged: StoragePath, ranks: int) -> list[StoragePath]:
    """List the checkpoints whose paths differ from this one's in a number, the highest first.

    Those without an index, with NaN or with a note of damage are left out. The list ends before one
    that this job cannot check, because it is unsealed or another number of ranks has saved it.
    """
    step, inside = damaged.absolute(), ""
    for _ in range(_LEVELS):
        if _NUMBER.search(step.name):
            break
        step, inside = step.parent, f"/{step.name}{inside}"
    else:
        return []
    found: list[StoragePath] = []
    with suppress(OSError):
        alike = [name for name in step.parent.listdir() if _form(name) == _form(step.name)]
        for name in sorted(set(alike) - {step.name}, key=_numbers, reverse=True):
            seal = small_files.seal_in(other := step.parent / (name + inside))
            if seal is None and not ((other / INDEX).exists() or shards.names_in(other)):
                continue
            if seal is None or seal.ranks != ranks or len(found) == _MOST:
                break
            if not (seal.nan or notes.read(other)):
                found.append(other)
    return found


def _form(name: str) -> list[str]:
    return _NUMBER.split(name)


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in _NUMBER.findall(name)]
