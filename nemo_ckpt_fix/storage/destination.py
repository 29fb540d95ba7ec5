"""What may be deleted from a destination: before a save, and after one that is not committed."""

import os
import uuid
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ..format import index, layout
from ..format.layout import COMMON, INDEX, MARKER
from . import commit
from .stage import Stage, exists, pending, stages


def new_name() -> str:
    return layout.STAGE_PREFIX + uuid.uuid4().hex[:16]


def begin(
    destination: Path, in_flight: Collection[Stage], *, always_stage: bool = False, hint: str = ""
) -> Stage:
    """Choose where to write."""
    direct = not (clear(destination, in_flight, hint) or in_flight or always_stage)
    stage = Stage(destination, new_name(), direct)
    if not direct:
        stage.create()
    return stage


def clear(destination: Path, in_flight: Collection[Stage], hint: str) -> list[str]:
    """Delete what dead saves left. Returns the names that were there before."""
    complete = commit.recover(destination)
    names = os.listdir(destination)
    for stage in stages(destination, names):
        if stage.name not in {each.name for each in in_flight}:
            discard(stage)
    in_use = complete or MARKER in names or any(each.direct for each in in_flight)
    if not in_use and not _may_be_whole_without_a_marker(destination, names):
        _delete_own_files(destination, hint)
    return names


def discard(stage: Stage, *, files_in_place: bool = False) -> None:
    """Remove a stage, and perhaps what its save wrote in the destination, as storage allows."""
    with suppress(OSError):
        if stage.is_pending():
            return
        destination = stage.destination
        if files_in_place and not pending(destination) and not exists(destination / MARKER):
            _delete_own_files(destination)
        stage.remove()


def _may_be_whole_without_a_marker(destination: Path, names: list[str]) -> bool:
    """torch's own checkpoints have the same shards and index, and never a marker."""
    if COMMON in names or not any(name.endswith(INDEX) for name in names):
        return False
    return not index.holds_common_state(destination)


def _delete_own_files(destination: Path, hint: str = "") -> None:
    for name in layout.own_files(destination, os.listdir(destination), hint):
        with suppress(FileNotFoundError):
            os.unlink(destination / name)
