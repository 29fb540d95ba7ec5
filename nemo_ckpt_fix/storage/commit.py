"""The leader's part in a save: it claims the destination, and switches the small files.

Data files never move. They have names that no other save has, and are nothing until the index
names them. docs/architecture.md gives the steps. They rest on five rules:

1. A save makes its claim, and then revokes every other job's. So at most one job can commit.
2. Every change to the checkpoint is a move into or out of the stage. So it happens once however
   many make it, and not at all for a job that wakes up after its claim was revoked.
3. If more than the index changes, the marker is absent meanwhile. It leaves only after a journal
   that can finish the commit is on storage, and from then on the commit only goes forward.
4. A data file is deleted only once its save cannot commit, and the index does not name it.
5. Stock's names for data files are taken only where no other save can still be using them.
"""

import errno
import functools
import pickle
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from ..errors import Damage, Retryable, Unknown
from ..format import layout, seal
from ..format.journal import Journal
from ..format.layout import COMMON, INDEX, MARKER, DataName
from ..format.seal import Checksum
from .paths import StoragePath
from .stage import Stage, gone, recover, stages

_NO_FOLDERS = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class Garbage(NamedTuple):
    """Data files to delete."""

    files: Collection[str] = ()
    #: Of saves that never committed. A rank with a disk of its own has files that nobody listed.
    tags: Collection[str] = ()


class Commit:
    def __init__(self, destination: StoragePath, save_id: str, hint: str = "") -> None:
        self.destination, self._hint = destination, hint
        self.stage = Stage(destination, layout.STAGE_PREFIX + save_id[:16])
        #: What this save's data files carry in their names.
        self.tag = layout.tag_of_stage(self.stage.name)
        #: The small files that wait in the stage.
        self._staged: dict[str, Checksum] = {}
        #: What was here before the claim, unless other saves were in flight.
        self._found: list[str] = []
        self._revoked: list[Stage] = []

    def begin(self, in_flight: Collection[str], *, may_use_stock_names: bool) -> Garbage:
        """Claim the destination, and return what dead saves have left there.

        `in_flight` names the stages of this job's other saves. Raises Unknown if the storage
        cannot hold a stage.
        """
        # Before the claim: whoever has written one of these has a stage by then.
        found = self.destination.listdir()
        try:
            self._claim()
        except OSError as error:
            if error.errno in _NO_FOLDERS:
                raise Unknown(f"no folder can be made there ({error.strerror})") from None
            if error.errno in _NO_ROOM and not in_flight and self._make_room(found):
                raise Retryable from error  # With another stage: a name is claimed only once.
            raise
        names = [name for name in self.destination.listdir() if name != self.stage.name]
        if layout.stages(names):
            self.check_claim()  # Or a job that has lost would take the winner with it.
        dead = self._revoke_others(names, in_flight)
        is_unused = not (
            INDEX in names or layout.stages(names) or any(map(layout.data_name, names))
        )
        if may_use_stock_names and is_unused:
            self.tag = ""
        self._found = [] if in_flight else found
        # A checkpoint that nothing has disturbed is left alone until the commit.
        return self._left_by(dead, self._found) if dead or INDEX not in found else Garbage()

    def _claim(self) -> None:
        # Not with parents: a destination that was deleted meanwhile must not come back.
        self.stage.root.mkdir()
        try:
            self.stage.claim.write()
            self.stage.new.mkdir()
        except FileNotFoundError:
            raise gone(self.destination) from None

    def _make_room(self, found: list[str]) -> bool:
        garbage = self._left_by(self._revoke_others(self.destination.listdir(), ()), found)
        delete(self.destination, garbage.files)
        return bool(garbage.files)

    def check_claim(self) -> None:
        self.stage.claim.refresh()
        if not self.stage.claim.exists():
            raise gone(self.destination)

    def _revoke_others(self, names: list[str], in_flight: Collection[str]) -> list[str]:
        """Returns the tags of their data files."""
        kept = {self.stage.name, *in_flight}
        others = [stage for stage in stages(self.destination, names) if stage.name not in kept]
        for stage in others:
            stage.root.rmdir()  # Its claim comes first, so after this it has one, or never will.
            stage.revoke()
        self._revoked = others
        return [layout.tag_of_stage(stage.name) for stage in others]

    def _left_by(self, dead: Iterable[str], names: list[str]) -> Garbage:
        """Pick the files of saves that are proved to have ended without their checkpoint in place.

        Rank 0's files lie beside the index. Any other's may belong to an index on another disk.
        """
        files = layout.data_files(names, self._hint)
        tags = {*dead, *(parts.tag for parts in files.values() if parts.rank == 0)}
        if COMMON in names and INDEX not in names:
            tags.add("")
        return self._unless_named(tags, names)

    def _unless_named(self, tags: set[str], names: list[str]) -> Garbage:
        named = self._named_by_the_index(names) if tags else None
        if named is None or _has_other_indexes(names) or (MARKER in names and not named):
            return Garbage()
        tags -= {parts.tag for parts in map(layout.data_name, named) if parts}
        files = layout.data_files(names, self._hint)
        return Garbage([name for name, parts in files.items() if parts.tag in tags], sorted(tags))

    def _named_by_the_index(self, names: list[str]) -> set[str] | None:
        """List the data files of the checkpoint in place. None if its index cannot tell."""
        index = self.destination / INDEX
        try:
            with index.open() as stream, suppress(Damage, Unknown):
                if sealed := seal.read(stream):
                    return set(filter(layout.data_name, sealed.data_files))
            data = index.read()
        except FileNotFoundError:
            return set()
        if not (data.startswith(pickle.PROTO) and data.endswith(pickle.STOP)):
            return None
        # Searching its bytes spares us unpickling it.
        plain = {found.decode() for found in re.findall(rb"__\d+_\d+\.distcp", data)}
        prefixed = (name for name in names if (parts := layout.data_name(name)) and parts.prefix)
        return plain | {name for name in prefixed if name.encode() in data}

    def draft(self, name: str, write: Callable[[str], object]) -> bytes:
        """Have upstream write a small file in the folder that it is given, and return that."""
        folder = self.stage.new
        try:
            folder.with_timeout(functools.partial(write, str(folder)))
            return (folder / name).read()
        except Exception:
            self.check_claim()
            raise

    def adopt_other_drafts(self) -> None:
        """Have the commit install what another tool has written beside upstream's drafts."""
        for name in set(self.stage.new.listdir()) - set(layout.SMALL_FILES):
            self.put(name, (self.stage.new / name).read())

    def put(self, name: str, *parts: bytes) -> None:
        """Put a small file into the stage, for the commit to install."""
        try:
            (self.stage.new / name).write(*parts)
        except FileNotFoundError:
            raise gone(self.destination) from None
        self._staged[name] = Checksum.of(*parts)

    def old_files(self, new: Collection[str], in_flight: Collection[str]) -> list[str]:
        """List the data files that this save makes useless. Call it before switch()."""
        if in_flight:  # One of them may have failed in the middle of its commit.
            recover(self.destination)
        old = self._named_by_the_index(self._found) or set()
        if not _has_other_indexes(self._found):
            old |= layout.data_files(self._found, self._hint).keys()
        return sorted(old.difference(new))

    def switch(self, retire: Iterable[str], on_commit: Callable[[], object]) -> None:
        """Install the staged files, and remove those in `retire`.

        `on_commit` is called once there is no way back. An error may still follow.
        """
        stage, marker = self.stage, self.destination / MARKER
        journal = Journal(
            {name: list(each) for name, each in self._staged.items() if name != MARKER},
            {name: None for name in retire if (self.destination / name).exists()},
        )
        old_marker = None
        if MARKER in self._staged and marker.exists():
            old_marker = marker.read()
        only_the_index = journal.install.keys() == {INDEX} and not journal.retire
        is_kept = old_marker is not None and Checksum.of(old_marker) == self._staged[MARKER]
        if MARKER not in self._staged or (only_the_index and is_kept):
            self._prepare()
            stage.install(journal, stage.new)
            on_commit()
        elif old_marker is None and not (self.destination / INDEX).exists():
            self._prepare()
            stage.install(journal, stage.new)
            stage.install_marker(stage.new)
            on_commit()
            self.destination.sync()
        else:
            self._replace(journal, old_marker, on_commit)
        with suppress(PermissionError):
            self.destination.parent.sync()

    def _prepare(self) -> None:
        """Make sure of the data files' names and of the claim, before the index points at them."""
        self.destination.sync()
        self.check_claim()

    def _replace(
        self, journal: Journal, old_marker: bytes | None, on_commit: Callable[[], object]
    ) -> None:
        """Switch several files of a checkpoint, with no moment in which both are mixed or lost."""
        stage, marker = self.stage, self.destination / MARKER
        try:
            stage.old.mkdir()
            stage.journal.write(journal.encode())
            stage.new.sync()
            stage.root.sync()
            self._prepare()
            if old_marker is None:  # It is in torch's own format.
                (stage.old / MARKER).write()
                stage.old.sync()
            elif not marker.move(stage.old / MARKER) and not (stage.old / MARKER).exists():
                raise gone(self.destination)
        except FileNotFoundError:
            raise gone(self.destination) from None
        on_commit()
        self.destination.sync()
        try:
            stage.install(journal, stage.new)
            stage.install_marker(stage.new)
        except FileNotFoundError:
            # In a bucket a move is a copy and a delete, and a rival may have come between the two.
            if old_marker and not recover(self.destination) and (self.destination / INDEX).exists():
                marker.put(old_marker)
            raise
        self.destination.sync()

    def abort(self) -> Garbage:
        """Give up the claim, and return this save's data files, unless it has committed."""
        had_claim = self.stage.revoke()
        names = self.destination.listdir() if self.destination.exists() else []
        # Without the claim, and with no checkpoint here, stock's names may be a later save's.
        if not (self.tag or had_claim or INDEX in names):
            return Garbage()
        return self._unless_named({self.tag}, names)

    def end(self) -> None:
        """Remove the stage, once the data files that had to go are gone."""
        self.stage.root.remove_tree()
        # Until there is a checkpoint, these keep saves from names that their jobs may still use.
        if self._revoked and (self.destination / INDEX).exists():
            for stage in self._revoked:
                stage.root.remove_tree()


def _has_other_indexes(names: list[str]) -> bool:
    """torch can write one for each rank."""
    return any(name.endswith(INDEX) and name != INDEX for name in names)


def delete(folder: StoragePath, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).delete()


def delete_unlisted(folder: StoragePath, rank: int, tags: Iterable[str], hint: str) -> None:
    """Delete a rank's files by counting up, since thousands of ranks must not list one folder."""
    for tag in tags:
        kinds = [DataName(prefix, rank, tag) for prefix in {"", hint}]
        number = 0
        while any((folder / kind.numbered(number)).delete() for kind in kinds):
            number += 1
