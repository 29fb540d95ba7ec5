"""The leader's part in a save: it claims the destination, and switches the small files.

Data files never move. They have names that no other save has, and are nothing until the index
names them. docs/architecture.md gives the steps. They rest on five rules:

1. A save makes its claim, and then revokes every other job's. So at most one job can commit.
2. Every change to the checkpoint is a move into or out of the stage. So it happens once however
   many make it, and not at all for a job that wakes up after its claim was revoked.
3. If more than the index changes, the marker is absent meanwhile. It leaves only after a journal
   that can finish the commit is on storage, and from then on the commit only goes forward.
4. A data file is deleted only if an index or a stage accounts for it, once its save cannot commit,
   and if the index in place does not name it.
5. Stock's names for data files pass from one save to the next. A save deletes such a file only by
   way of its scratch folder, and takes such a name only once every other job has lost its own.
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
from ..format.layout import INDEX, MARKER
from ..format.limits import Refused
from ..format.seal import Checksum
from .data_files import DataFiles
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
        self.stage = Stage.of_save(destination, save_id)
        #: What this save's data files carry in their names.
        self.tag = layout.tag_of_stage(self.stage.name)
        self.has_links = False
        #: The small files that it has put into the stage.
        self.staged: dict[str, Checksum] = {}
        self._revoked: list[Stage] = []
        #: The stages of the saves that this job had in flight when this one began.
        self._in_flight: Collection[str] = ()
        #: No other job can delete a file with stock's name any more.
        self._has_shut_out_all = True
        self._may_have_switched = False

    @property
    def may_take_stock_names(self) -> bool:
        """Whether its files have a tag, which they can lose once it has committed."""
        return bool(self.tag) and self.has_links and self._has_shut_out_all

    def begin(self, in_flight: Collection[str], *, may_use_stock_names: bool) -> Garbage:
        """Claim the destination, and return what dead saves have left there.

        `in_flight` names the stages of this job's other saves. Raises Unknown if the storage
        cannot hold a stage.
        """
        self._in_flight = in_flight
        try:
            return self._begin(may_use_stock_names)
        except OSError as error:
            if error.errno in _NO_ROOM and not in_flight and self._make_room():
                raise Retryable from error  # With another stage: a name is claimed only once.
            raise

    def _begin(self, may_use_stock_names: bool) -> Garbage:
        self._claim()
        names = [name for name in self.destination.listdir() if name != self.stage.name]
        others = [each for each in stages(self.destination, names) if self._is_anothers(each)]
        if others:
            self.check_claim()  # Or a job that has lost would take the winner with it.
        is_unused = not (
            INDEX in names or layout.stages(names) or any(map(layout.data_name, names))
        )
        tag = "" if may_use_stock_names and is_unused else self.tag
        self.stage.account_for(tag)
        self.tag = tag
        self._revoke(others)
        return self._left_by(others)

    def _is_anothers(self, stage: Stage) -> bool:
        return stage.name != self.stage.name and stage.name not in self._in_flight

    def _claim(self) -> None:
        stage = self.stage
        try:
            # Not with parents: a destination that was deleted meanwhile must not come back.
            stage.root.mkdir()
        except FileNotFoundError as error:
            raise FileNotFoundError(error.errno, error.strerror, str(self.destination)) from None
        except OSError as error:
            if error.errno in _NO_FOLDERS:
                raise Unknown(f"no folder can be made there ({error.strerror})") from None
            raise
        try:
            stage.claim.write()
            stage.new.mkdir()
            stage.scratch.mkdir()
            # After the scratch folder: whoever revokes the claim from here on will find that too.
            self.has_links = _try_to_link(stage.claim, stage.link)
        except FileNotFoundError:
            raise gone(self.destination) from None

    def _make_room(self) -> bool:
        """Delete what dead saves have left, without a claim. Returns whether there was anything."""
        has_found = False
        for stage in filter(
            self._is_anothers, stages(self.destination, self.destination.listdir())
        ):
            stage.revoke()
            garbage = self._left_by([stage]).files
            DataFiles(stage, has_links=True).delete(garbage)
            has_found = has_found or bool(garbage)
        return has_found

    def check_claim(self) -> None:
        self.stage.claim.refresh()
        if not self.stage.claim.exists():
            raise gone(self.destination)

    def _revoke(self, others: list[Stage]) -> None:
        for stage in others:
            stage.revoke()
            stage.scratch.remove_tree()
            self._has_shut_out_all &= not stage.scratch.exists()
            self._revoked.append(stage)

    def _left_by(self, dead: list[Stage]) -> Garbage:
        """Pick the files that these stages account for. None of their saves can commit any more."""
        garbage = self._unless_named(_tags_of(dead)) or Garbage()
        if garbage.files:
            with suppress(OSError):  # A save may have been killed before it had synced its index.
                self.destination.sync()
        return garbage

    def _unless_named(self, tags: set[str]) -> Garbage | None:
        """Pick the files with these tags that are no checkpoint's. None if that cannot be told."""
        if not tags:
            return Garbage()
        names = self.destination.listdir()
        named, is_all = self._named_by_the_index(names)
        if not is_all or (MARKER in names and not named):
            return None
        kept = {parts.tag for parts in map(layout.data_name, named) if parts}
        if layout.has_an_index_for_each_rank(names):
            kept.add("")
        return Garbage(layout.files_with_tags(names, tags - kept, self._hint), sorted(tags - kept))

    def _named_by_the_index(self, names: list[str]) -> tuple[set[str], bool]:
        """List the data files of the checkpoint in place, and say whether that is all of them."""
        index = self.destination / INDEX
        try:
            with index.open() as stream, suppress(Damage, Unknown):
                if sealed := seal.read(stream):
                    return set(filter(layout.data_name, sealed.data_files)), True
            data = index.read()
        except FileNotFoundError:
            return set(), True
        except (Refused, MemoryError):
            return set(), False
        # Searching its bytes spares us unpickling it.
        plain = {found.decode() for found in re.findall(rb"__\d+_\d+\.distcp", data)}
        prefixed = (name for name in names if (parts := layout.data_name(name)) and parts.prefix)
        found = plain | {name for name in prefixed if name.encode() in data}
        return found, data.startswith(pickle.PROTO) and data.endswith(pickle.STOP)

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
        self.staged[name] = Checksum.of(*parts)

    def old_files(self, new: Collection[str]) -> list[str]:
        """List the files of the checkpoint that this save replaces. Call it before switch()."""
        if self._in_flight:  # One of them may have failed in the middle of its commit.
            recover(self.destination)
        if not self.tag and not (self.destination / INDEX).exists():
            return []
        old = self._named_by_the_index(self.destination.listdir())[0].difference(new)
        # Once its index is gone, nothing else says whose they are.
        for tag in sorted({parts.tag for parts in map(layout.data_name, old) if parts}):
            self.stage.account_for(tag)
        return sorted(old)

    def sweep(self, in_flight: Collection[str]) -> Garbage:
        """List what other saves have left, after switch(). `in_flight` are those that go on."""
        ended = sorted(set(self._in_flight) - set(in_flight))
        self._revoke([Stage(self.destination, name) for name in ended])
        return self._left_by(self._revoked)

    def replace(self, name: str, data: bytes) -> None:
        """Replace one small file after the commit, unless another job has begun a save since."""
        draft = self.stage.scratch / name
        draft.write(data)
        self.check_claim()  # Whoever revokes it after this will find the draft, and delete it.
        if not draft.move(self.destination / name):
            raise gone(self.destination)
        self.destination.sync()

    def switch(self, retire: Iterable[str], on_commit: Callable[[], object]) -> None:
        """Install the staged files, and remove those in `retire`.

        `on_commit` is called once there is no way back. An error may still follow.
        """
        stage, marker = self.stage, self.destination / MARKER
        journal = Journal(
            {name: list(each) for name, each in self.staged.items() if name != MARKER},
            {name: None for name in retire if (self.destination / name).exists()},
        )
        old_marker = None
        if MARKER in self.staged and marker.exists():
            old_marker = b""
            with suppress(Refused):
                old_marker = marker.read()
        only_the_index = journal.install.keys() == {INDEX} and not journal.retire
        is_kept = old_marker is not None and Checksum.of(old_marker) == self.staged[MARKER]
        if MARKER not in self.staged or (only_the_index and is_kept):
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
        self._may_have_switched = True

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

    def abort(self) -> Garbage | None:
        """Give up the claim, and list the data files that are to go. None if that cannot be told.

        They are those of dead saves, and this one's or, if it has committed, those it replaced.
        """
        had_claim = self.stage.revoke()
        if not self.destination.exists():
            return Garbage()
        tags = {self.tag} | _tags_of([self.stage, *self._revoked])
        # Without the claim, and with no checkpoint here, stock's names may be a later save's.
        if not (had_claim or (self.destination / INDEX).exists()):
            tags.discard("")
        garbage = self._unless_named(tags)
        if self._may_have_switched and garbage and garbage.files:
            self.destination.sync()  # Or a power cut could bring back the index that names them.
        return garbage

    def end(self) -> None:
        """Remove the stage, once the data files that had to go are gone."""
        self.stage.root.remove_tree()
        # Until there is a checkpoint, these keep saves from names that their jobs may still use.
        if self._revoked and (self.destination / INDEX).exists():
            for stage in self._revoked:
                stage.root.remove_tree()


def _tags_of(stages: list[Stage]) -> set[str]:
    """Return the tags that these stages account for. Those of 0.3.0 have only their own."""
    own = {layout.tag_of_stage(stage.name) for stage in stages}
    return own.union(*(stage.accounts() for stage in stages))


def _try_to_link(file: StoragePath, name: StoragePath) -> bool:
    try:
        file.link(name)
    except OSError as error:
        if error.errno in (errno.ENOENT, *_NO_ROOM):
            raise
        return error.errno == errno.EEXIST  # NFS has lost the reply to a first try that worked.
    return True
