"""Turns what a save wrote into the destination's one checkpoint, safely against kill and power cut.

docs/guarantees.md gives the steps and the format. They rest on two rules: the marker is absent
whenever the destination's files are being changed, and it is removed only after a journal that
can finish the job is on disk. One process does all of it, with rename and fsync alone.
"""

import json
import os
import shutil
import time
import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import CheckpointError
from ..format import layout
from ..format.layout import JOURNAL, JOURNAL_VERSION, MARKER
from ..log import logger
from . import durable


@dataclass(frozen=True)
class Stage:
    destination: Path
    name: str
    #: The destination was empty, so only the marker is held back.
    direct: bool

    @property
    def root(self) -> Path:
        return self.destination / self.name

    @property
    def new(self) -> Path:
        return self.root / "new"

    @property
    def folder(self) -> Path:
        """Where the save writes."""
        return self.destination if self.direct else self.new

    def create(self) -> None:
        # Not with parents: a destination that was deleted meanwhile must not come back.
        for folder in (self.root, self.new):
            folder.mkdir(exist_ok=True)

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
        if self.new.is_dir():
            for name in os.listdir(self.new):
                if not layout.is_shard(name):
                    durable.sync(self.new / name)

    def commit(self, shards: Collection[str]) -> None:
        written = os.listdir(self.folder)
        # A stat as well, because NFS may list a directory from its cache.
        missing = [n for n in set(shards) - set(written) if not (self.folder / n).exists()]
        if missing:
            raise FileNotFoundError(
                f"{len(missing)} data files, such as {str(self.folder / min(missing))!r}, are not"
                " there: was the directory deleted, or is it not shared by all ranks?"
            )
        if self.direct:
            _seal(self.root)
        else:
            self._replace(sorted({*written, *shards} - {MARKER}))
        with suppress(PermissionError):
            durable.sync(self.destination.parent)
        _remove_stage(self.root)

    def _replace(self, names: list[str]) -> None:
        destination, old = self.destination, self.root / "old"
        present = os.listdir(destination)
        retiring = {*layout.own_files(destination, present), *(set(names) & set(present))}
        journal = {
            "version": JOURNAL_VERSION,
            "install": {name: _identity(self.new / name) for name in names},
            "remove": sorted(retiring - {*names, MARKER}),
        }
        old.mkdir()
        durable.sync(self.new)
        durable.write(self.root / "draft", lambda out: out.write(json.dumps(journal).encode()))
        _move(self.root / "draft", self.root / JOURNAL)
        durable.sync(self.root)
        durable.sync(destination)
        try:
            _move(destination / MARKER, old / MARKER)
            durable.sync(destination)
            for name in sorted(retiring - {MARKER}):
                _move(destination / name, old / name)
            _install(self.root, journal)
        except OSError:
            self._put_back(names)
            raise

    def _put_back(self, names: list[str]) -> None:
        """If this fails too the journal stays, and the next save or load goes forward."""
        destination, old = self.destination, self.root / "old"
        if not (self.new / MARKER).exists():
            return
        retired = os.listdir(old)
        for name in names:
            if not os.path.lexists(self.new / name):
                _move(destination / name, self.new / name)
        for name in set(retired) - {MARKER}:
            _move(old / name, destination / name)
        durable.sync(destination)
        _move(old / MARKER, destination / MARKER)
        durable.sync(destination)
        os.unlink(self.root / JOURNAL)

    def discard(self, *, keep_destination: bool = False) -> None:
        """Remove what a save that will not be committed wrote, as far as storage allows."""
        with suppress(OSError):
            complete = (self.destination / MARKER).exists()
            if not complete and (self.root / JOURNAL).exists():
                return
            if self.direct and not complete and not keep_destination:
                for name in layout.own_files(self.destination, os.listdir(self.destination)):
                    os.unlink(self.destination / name)
            _remove_stage(self.root)


def begin(destination: Path, in_flight: Collection[str], *, always_stage: bool) -> Stage:
    """Settle what earlier saves left, except the stages named, and choose where to write."""
    recover(destination)
    names = os.listdir(destination)
    abandoned = [name for name in layout.stages(names) if name not in in_flight]
    for name in abandoned:
        _remove_stage(destination / name)
    direct = not (names or in_flight or always_stage)
    stage = Stage(destination, layout.STAGE_PREFIX + uuid.uuid4().hex[:16], direct)
    if not direct:
        stage.create()
    return stage


def cut_short(destination: Path) -> Path | None:
    """The stage of a commit that has begun to change the destination and not ended."""
    if (destination / MARKER).exists() or not destination.is_dir():
        return None
    roots = (destination / name for name in layout.stages(os.listdir(destination)))
    # A journal may outlive its commit, if removing it failed. The marker has moved by then.
    return next(
        (r for r in roots if (r / JOURNAL).exists() and (r / "new" / MARKER).exists()), None
    )


def recover(destination: Path, *, defer: bool = False) -> None:
    """Finish a commit that was cut short. Several processes, and its owner, may do so at once.

    With `defer`, first give another process time to, so that a whole job does not all do it.
    """
    root = cut_short(destination)
    if root is None:
        return
    try:
        journal = json.loads((root / JOURNAL).read_bytes())
        if journal["version"] != JOURNAL_VERSION:
            raise ValueError(f"its format {journal['version']} needs a newer nemo_ckpt_fix")
        if not all(map(_is_plain_name, [*journal["install"], *journal["remove"]])):
            raise ValueError("its journal names files outside the checkpoint")
        give_up = time.monotonic() + (5 + len(journal["install"]) / 100 if defer else 0)
        while time.monotonic() < give_up and not (destination / MARKER).exists():
            time.sleep(0.2)
        if not (destination / MARKER).exists():
            logger.warning("%r: finishing a commit that was cut short", str(destination))
            _finish(root, journal)
    except (OSError, ValueError, KeyError) as error:
        if not (destination / MARKER).exists():
            raise CheckpointError(
                f"a save to {str(destination)!r} was cut short in its commit, which cannot be"
                f" finished: {error}. Its files are in {str(root)!r}."
            ) from error


def _finish(root: Path, journal: dict[str, Any]) -> None:
    for name, identity in journal["install"].items():
        if identity not in (_identity(root / "new" / name), _identity(root.parent / name)):
            raise ValueError(f"{name} has been changed since")
    # Stops an owner that is still alive from retiring the files that we are about to install.
    _move(root / "old", root / "retired")
    _install(root, journal)
    _remove_stage(root)


def _install(root: Path, journal: dict[str, Any]) -> None:
    for name in journal["install"]:
        _move(root / "new" / name, root.parent / name)
    for name in journal["remove"]:
        (root.parent / name).unlink(missing_ok=True)
    for name in set(journal["install"]) - set(os.listdir(root.parent)):
        os.lstat(root.parent / name)  # _move() takes a missing file for one already moved.
    _seal(root)


def _seal(root: Path) -> None:
    durable.sync(root.parent)
    _move(root / "new" / MARKER, root.parent / MARKER)
    os.lstat(root.parent / MARKER)
    durable.sync(root.parent)


def _move(source: Path, target: Path) -> None:
    # Gone already: another process moved it, or NFS lost the reply to a rename that worked.
    with suppress(FileNotFoundError):
        durable.with_retries(lambda: os.replace(source, target), source)


def _identity(path: Path) -> list[int] | None:
    with suppress(FileNotFoundError):
        found = os.lstat(path)
        return [found.st_size, found.st_mtime_ns]
    return None


def _is_plain_name(name: str) -> bool:
    return os.path.basename(name) == name and name not in ("", ".", "..")


def _remove_stage(root: Path) -> None:
    with suppress(OSError):
        (root / JOURNAL).unlink(missing_ok=True)  # First: it must never outlive its files.
        shutil.rmtree(root, ignore_errors=True)
