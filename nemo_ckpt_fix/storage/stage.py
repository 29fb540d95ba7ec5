"""A stage: the folder, inside the destination, that holds what a save has not committed yet."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..format import layout
from ..format.layout import MARKER
from . import durable


@dataclass(frozen=True)
class Stage:
    destination: Path
    name: str
    #: The destination was empty, so only the marker is held back.
    direct: bool = False

    @property
    def root(self) -> Path:
        return self.destination / self.name

    @property
    def new(self) -> Path:
        return self.root / "new"

    @property
    def old(self) -> Path:
        return self.root / "old"

    @property
    def journal(self) -> Path:
        return self.root / "commit.json"

    @property
    def folder(self) -> Path:
        """Where the save writes."""
        return self.destination if self.direct else self.new

    def create(self) -> None:
        # Not with parents: a destination that was deleted meanwhile must not come back.
        for folder in (self.root, self.new):
            with suppress(FileExistsError):
                os.mkdir(folder)

    def flush(self) -> None:
        """Sync the small files that upstream has written so far. The commit relies on it.

        A failed fsync may have dropped the data, so this belongs in the step that wrote them:
        repeating that step is the only safe way to write them again.
        """
        if self.direct:
            # By name: the destination may hold thousands of shards, and files that are not ours.
            for name in layout.SMALL_FILES:
                with suppress(FileNotFoundError):
                    durable.sync(self.destination / name)
        if exists(self.new):
            for name in os.listdir(self.new):
                if not layout.is_shard(name):
                    durable.sync(self.new / name)

    def is_pending(self) -> bool:
        """Whether its commit has begun to change the destination, and has not ended."""
        # The marker last: seen absent before the journal was there, it says nothing of this commit.
        return (
            exists(self.journal)
            and exists(self.new / MARKER)
            and not exists(self.destination / MARKER)
        )

    def remove(self) -> None:
        """Once this returns, no process that was helping with its commit can move a file."""
        with suppress(FileNotFoundError):
            os.unlink(self.new / MARKER)  # First, so that half a stage is never committed.
        remove_tree(self.new)
        with suppress(FileNotFoundError):
            os.unlink(self.journal)
            durable.sync(self.root)
        shutil.rmtree(self.root, ignore_errors=True)


def stages(destination: Path, names: list[str]) -> list[Stage]:
    return [Stage(destination, name) for name in layout.stages(names)]


def pending(destination: Path) -> Stage | None:
    found = stages(destination, os.listdir(destination))
    return next((stage for stage in found if stage.is_pending()), None)


def exists(path: Path) -> bool:
    """Unlike os.path.exists, it does not take a failure of storage for absence."""
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def remove_tree(folder: Path) -> None:
    """Others may be removing it too. Raises if it is still there."""
    shutil.rmtree(folder, ignore_errors=True)
    if exists(folder):
        os.rmdir(folder)
