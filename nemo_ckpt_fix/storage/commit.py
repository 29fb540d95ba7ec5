"""Turns what a save wrote into the destination's one checkpoint, with rename and fsync alone.

docs/guarantees.md gives the steps and the format. They rest on four rules:

1. The marker is absent whenever the destination's files are being changed.
2. It is removed only after a journal that can finish the job is on disk.
3. A commit has one direction. Whoever first renames the file `undecided` chooses it: a reader
   may choose forward, and only the owner back.
4. Every step is a rename into or out of the stage. So it happens once however many processes
   make it, and not at all for one that wakes up after the stage is gone.
"""

import errno
import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from ..errors import CheckpointError
from ..format import journal as journals
from ..format import layout
from ..format.journal import Identity, Journal
from ..format.layout import MARKER
from ..log import logger
from . import durable
from .stage import Stage, exists, remove_tree, stages

_UNDECIDED, _FORWARD, _BACK = "undecided", "forward", "back"
_POLL = 0.1


def commit(stage: Stage, shards: Collection[str], on_marker: Callable[[], object]) -> None:
    """Calls `on_marker` once the new marker is in place. It can still raise after that."""
    destination, written = stage.destination, os.listdir(stage.folder)
    # A stat as well, because NFS may list a directory from its cache.
    missing = [name for name in set(shards) - set(written) if not exists(stage.folder / name)]
    if missing:
        raise FileNotFoundError(
            f"{len(missing)} data files, such as {str(stage.folder / min(missing))!r}, are not"
            " there: was the directory deleted, or is it not shared by all ranks?"
        )
    journal = None if stage.direct else _prepare(stage, {*written, *shards})
    own = _identity(stage.new / MARKER)

    def moved_by_another() -> bool:
        gone = own is not None and not exists(stage.new / MARKER)
        return gone and _identity(destination / MARKER) == own

    try:
        moved = _replace(stage, journal) if journal else _seal(stage)
    except OSError:
        if (journal and _roll_back_if_undecided(stage, journal)) or not moved_by_another():
            raise
        moved = True
    if not (moved or moved_by_another()):
        raise FileNotFoundError(f"{str(stage.new / MARKER)!r} was deleted before the commit")
    on_marker()
    durable.sync(destination)
    with suppress(PermissionError):
        durable.sync(destination.parent)
    with suppress(OSError):
        stage.remove()


def _prepare(stage: Stage, names: set[str]) -> Journal:
    """Changes nothing that a reader sees."""
    destination = stage.destination
    recover(destination)
    present = os.listdir(destination)
    for earlier in stages(destination, present):
        # Without a marker its commit would look unfinished again, and someone may still be at it.
        if exists(earlier.journal):
            earlier.remove()
    retiring = {*layout.own_files(destination, present), *names.intersection(present)}
    journal = Journal(
        {name: _identity(stage.new / name) for name in sorted(names - {MARKER})},
        {name: _identity(destination / name) for name in sorted(retiring - {MARKER})},
    )
    _make_newer(stage.new / MARKER, than=destination / MARKER)
    with suppress(FileExistsError):  # NFS lost the reply to a first try that worked.
        durable.with_retries(lambda: os.mkdir(stage.old), stage.old)
    durable.write(stage.root / _UNDECIDED, lambda _: None)
    durable.write(stage.root / "draft", lambda stream: stream.write(journal.encode()))
    durable.sync(stage.new)
    durable.sync(stage.root)
    return journal


def _replace(stage: Stage, journal: Journal) -> bool:
    _move(stage.root / "draft", stage.journal)
    durable.sync(stage.root)
    durable.sync(stage.destination)
    _move(stage.destination / MARKER, stage.old / MARKER)
    durable.sync(stage.destination)
    for name in journal.retire:
        _move(stage.destination / name, stage.old / name)
    return _install(stage, journal)


def _install(stage: Stage, journal: Journal) -> bool:
    destination = stage.destination
    for name in journal.install:
        _move(stage.new / name, destination / name)
    for name in sorted(journal.retire.keys() - journal.install.keys()):
        _move(destination / name, stage.new / name)
    for name in sorted(journal.install.keys() - set(os.listdir(destination))):
        os.lstat(destination / name)  # _move() takes a missing file for one already moved.
    return _seal(stage)


def _seal(stage: Stage) -> bool:
    durable.sync(stage.destination)
    return _move(stage.new / MARKER, stage.destination / MARKER)


def _roll_back_if_undecided(stage: Stage, journal: Journal) -> bool:
    """For the owner, after an error. False only if the commit is known to go forward."""
    try:
        if exists(stage.new / MARKER) and _decide(stage, _BACK) == _BACK:
            _roll_back(stage, journal)
            return True
    except OSError as error:
        logger.warning(
            "%r: cannot undo the commit (%s); the next save or load will finish it",
            str(stage.destination), error,
        )  # fmt: skip
        return True
    with suppress(OSError):
        if stage.is_pending():
            _roll_forward(stage, journal)
    return False


def _decide(stage: Stage, wish: str | None) -> str | None:
    """The commit's direction, which becomes `wish` if it has none yet."""
    if wish and _move(stage.root / _UNDECIDED, stage.root / wish):
        return wish
    return next((each for each in (_BACK, _FORWARD) if exists(stage.root / each)), None)


def _roll_forward(stage: Stage, journal: Journal) -> None:
    # Without old/, an owner that is still alive cannot retire the files that we install.
    remove_tree(stage.old)
    _install(stage, journal)
    durable.sync(stage.destination)


def _roll_back(stage: Stage, journal: Journal) -> None:
    destination, marker = stage.destination, stage.old / MARKER
    durable.sync(stage.root)  # New files are about to be overwritten, so there is no way forward.
    for name in sorted(journal.install.keys() - journal.retire.keys()):
        _move(destination / name, stage.new / name)
    for name in journal.retire:
        _move(stage.old / name, destination / name)
    _make_newer(marker, than=marker)
    durable.sync(destination)
    _move(marker, destination / MARKER)
    durable.sync(destination)
    stage.remove()


def recover(destination: Path, *, defer: bool = False) -> bool:
    """Bring a commit that is under way, or was cut short, to its end. Is there a checkpoint?

    Any number of processes may do so at once. With `defer`, first give another one time to, so
    that a whole job does not all do it.
    """
    seen = None
    while not exists(destination / MARKER):
        names = os.listdir(destination)
        found = stages(destination, names)
        if stage := next((each for each in found if each.is_pending()), None):
            _help(stage, defer)
            seen = None
        elif MARKER in names:
            break
        elif found == seen:  # One look could fall between two commits.
            return False
        else:
            seen = found
    return True


def _help(stage: Stage, defer: bool) -> None:
    try:
        journal = journals.parse(stage.journal.read_bytes())
        give_up = time.monotonic() + 5 + len(journal.install) / 100
        while defer and time.monotonic() < give_up and stage.is_pending():
            time.sleep(_POLL)
        while stage.is_pending():
            try:
                _finish(stage, journal)
            except OSError:
                # We may have no right to write here, and the owner may be alive.
                if time.monotonic() >= give_up:
                    raise
                time.sleep(_POLL)
    except (OSError, ValueError) as error:
        if stage.is_pending():
            raise CheckpointError(
                f"a save to {str(stage.destination)!r} is in the middle of its commit, or was cut"
                f" short there, and this process cannot finish it: {error}. Its files are in"
                f" {str(stage.root)!r}."
            ) from error


def _finish(stage: Stage, journal: Journal) -> None:
    changed = _changed(journal.install, stage.new, stage.destination)
    # Asked after that look, because a rollback changes the files too.
    direction = _FORWARD if journal.version == 1 else _decide(stage, None if changed else _FORWARD)
    if direction == _BACK:
        changed = _changed(journal.retire, stage.old, stage.destination)
    if changed or not direction:
        raise ValueError(f"{changed or 'its stage'} has been changed since")
    back = direction == _BACK
    (_roll_back if back else _roll_forward)(stage, journal)
    done = "undid" if back else "finished"
    logger.warning("%r: %s a commit that had not ended", str(stage.destination), done)
    with suppress(OSError):
        stage.remove()


def _changed(files: dict[str, Identity], source: Path, target: Path) -> str | None:
    """A file that is in neither place as it was. They are looked at in the order that it moves."""
    for name, identity in files.items():
        if identity not in (_identity(source / name), _identity(target / name)):
            return name
    return None


def _make_newer(marker: Path, *, than: Path) -> None:
    """A load tells by the marker's time that files have moved, and Lustre counts whole seconds."""
    try:
        if os.stat(marker).st_mtime_ns <= (previous := os.stat(than).st_mtime_ns):
            os.utime(marker, ns=(previous + 10**9,) * 2)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EPERM, errno.ENOSYS, errno.ENOTSUP):
            raise


def _move(source: Path, target: Path) -> bool:
    try:
        durable.with_retries(lambda: os.replace(source, target), source)
    except FileNotFoundError:
        return False  # Another process moved it, or NFS lost the reply to a rename that worked.
    return True


def _identity(path: Path) -> Identity:
    with suppress(FileNotFoundError):
        found = os.lstat(path)
        return [found.st_size, found.st_mtime_ns]
    return None
