"""The commit, which replaces one checkpoint by another so that either is whole at every moment.

A stage is the folder, inside the destination, that holds a save's small files until its commit.
`Commit` is the leader's part: it claims the destination, and switches the small files. `Stage` has
what any process may do, which is to finish a commit or to revoke a claim. `DataFiles` has what each
rank does to its own files.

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
import re
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import Damage, Retryable, Unknown, combine
from ..format import journal as journals
from ..format import layout, seal
from ..format.index import is_one_pickle
from ..format.journal import Identity, Journal
from ..format.layout import INDEX, MANIFEST, MARKER, DataName, Refused
from ..format.seal import Checksum
from ..log import logger
from .paths import StoragePath

_POLL = 0.1
_ACCOUNT = "tag-"
#: How long the owner of a commit gets to finish it, where this process cannot or should not.
_OWNER_TIMEOUT = 5.0


class Stage:
    def __init__(self, destination: StoragePath, name: str) -> None:
        self.destination, self.name, self.root = destination, name, destination / name
        self.new, self.old = self.root / "new", self.root / "old"
        self.claim, self.journal = self.root / "claim", self.root / "commit.json"
        #: What its save does to files with stock's names passes through here.
        self.scratch = self.root / "scratch"
        #: A second name of the claim, which shows that the storage has hard links.
        self.link = self.root / "link"

    @classmethod
    def of_save(cls, destination: StoragePath, save_id: str) -> "Stage":
        return cls(destination, layout.STAGE_PREFIX + save_id[:16])

    def account_for(self, tag: str) -> None:
        """Record that the data files with this tag are to go, unless the index names them."""
        try:
            (self.root / f"{_ACCOUNT}{tag}").write()
        except FileNotFoundError:
            raise gone(self.destination) from None

    def accounts(self) -> set[str]:
        """Return the tags that it has recorded."""
        with suppress(FileNotFoundError, NotADirectoryError):
            names = self.root.listdir()
            return {name.removeprefix(_ACCOUNT) for name in names if name.startswith(_ACCOUNT)}
        return set()

    def is_pending(self) -> bool:
        """Say whether this commit has taken the marker away, and not yet put the new one in."""
        if not (self.journal.exists() and (self.new / MARKER).exists()):
            return False
        # The marker last: seen absent before the commit began, it says nothing of this one.
        has_begun = (self.old / MARKER).exists() or self._is_of_another_version()
        return has_begun and not (self.destination / MARKER).exists()

    def check_journal(self) -> None:
        """Raise OSError if no load could finish its commit."""
        try:
            journals.parse(self.journal.read())
        except (Damage, Unknown) as error:
            raise OSError(f"a commit was cut short, and cannot be finished: {error}") from None

    def _is_of_another_version(self) -> bool:
        try:
            return journals.parse(self.journal.read()).version != journals.VERSION
        except (FileNotFoundError, Damage):  # Its owner had not finished writing it.
            return False
        except (Unknown, Refused):
            return True

    def revoke(self) -> bool:
        """See to it that its save has committed, or never will. True if it still had its claim."""
        self.root.rmdir()  # Its claim comes first, so after this it has one, or never will.
        had_claim = self.claim.delete()
        self.old.rmdir()  # The marker is moved into it, so only one of the two can succeed.
        if self.is_pending():
            _finish_pending_commit(self, defer=False)
        (self.new / MARKER).delete()  # First, so that half a stage is never committed.
        with suppress(FileNotFoundError):
            for name in self.new.listdir():
                (self.new / name).remove_tree()
            if self.journal.delete():
                self.root.sync()
        for name in (INDEX, MANIFEST):
            (self.scratch / name).delete()
        return had_claim

    def install(self, journal: Journal, source: StoragePath) -> None:
        """Move the files of a journal into the destination, and the marker after them."""
        for name in sorted(journal.retire.keys() - journal.install.keys()):
            (self.destination / name).move(self.new / name)
        for name in sorted(journal.install, key=lambda name: name == INDEX):
            target = self.destination / name
            # If it is gone, another process may have moved it.
            is_moved = (source / name).move(target)
            if not is_moved and _identity(target, journal.version) != journal.install[name]:
                raise gone(self.destination)
        self.destination.sync()

    def install_marker(self, source: StoragePath) -> None:
        marker = self.destination / MARKER
        if not (source / MARKER).move(marker) and not marker.exists():
            raise gone(self.destination)


def gone(destination: StoragePath) -> FileNotFoundError:
    return FileNotFoundError(
        f"this save's files in {str(destination)!r} are gone: has another job begun a save there,"
        " or was the directory deleted?"
    )


def stages(destination: StoragePath, names: list[str]) -> list[Stage]:
    return [Stage(destination, name) for name in layout.stages(names)]


def pending(destination: StoragePath) -> Stage | None:
    found = stages(destination, destination.listdir())
    return next((stage for stage in found if stage.is_pending()), None)


def recover(destination: StoragePath, *, defer: bool = False) -> bool:
    """Finish a commit that is under way, or was cut short. Returns whether there is a marker.

    Any number of processes may do so at once. With `defer`, first give another one time to, so
    that a whole job does not all do it.
    """
    seen = None
    while not (destination / MARKER).exists():
        names = destination.listdir()
        if stage := next((each for each in stages(destination, names) if each.is_pending()), None):
            _finish_pending_commit(stage, defer)
            seen = None
        elif MARKER in names:
            break
        elif layout.stages(names) == seen:  # One look could fall between two commits.
            return False
        else:
            seen = layout.stages(names)
    return True


def _finish_pending_commit(stage: Stage, defer: bool) -> None:
    try:
        journal = journals.parse(stage.journal.read())
        give_up = time.monotonic() + _OWNER_TIMEOUT + len(journal.install) / 100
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
    except (OSError, Damage, Unknown) as error:
        if stage.is_pending():
            raise combine(
                f"a save to {str(stage.destination)!r} is in the middle of its commit, or was cut"
                f" short there, and this process cannot finish it: {error}. Its files are in"
                f" {str(stage.root)!r}."
            ) from error


def _finish(stage: Stage, journal: Journal) -> None:
    source = stage.new
    # The owner of a version 2 may be alive. Whoever renames this file chooses the direction.
    if journal.version == 2 and _is_intact(stage, journal, source):
        (stage.root / "undecided").move(stage.root / "forward")
    if (stage.root / "back").exists():
        source = stage.old
        journal = journal._replace(install=journal.retire, retire=journal.install)
    if not _is_intact(stage, journal, source):
        raise Unknown("a file has been changed since")
    if journal.version == 2 and source == stage.new:
        stage.old.remove_tree()  # So that its owner cannot retire the files that we install.
    stage.install(journal, source)
    if not (source / MARKER).move(stage.destination / MARKER):
        (stage.new / MARKER).delete()  # What it was going back to had none.
    stage.destination.sync()
    logger.warning("%r: finished a commit that had not ended", str(stage.destination))
    with suppress(OSError):
        (stage.new / MARKER).delete()
        if not stage.accounts():  # Else its owner, or the next save, has files to delete first.
            stage.root.remove_tree()


def _is_intact(stage: Stage, journal: Journal, source: StoragePath) -> bool:
    """Say whether each file is as the journal has it.

    A file is looked for in the order in which it moves.
    """
    return all(
        any(_identity(at / name, journal.version) == identity for at in (source, stage.destination))
        for name, identity in journal.install.items()
    )


def _identity(file: StoragePath, version: int) -> Identity:
    with suppress(FileNotFoundError):
        if version == journals.VERSION:
            source = file.source()
            return [source.size, source.crc(0, source.size)]
        return list(file.stat()[:2])
    return None


@dataclass(frozen=True)
class DataFiles:
    #: Of the save on whose behalf it acts.
    stage: Stage
    #: The storage may have hard links, with which a later save gives stock's names to its files.
    has_links: bool
    #: It is not the leader, so the stage may be on a disk that it cannot see.
    is_follower: bool = False

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            self.delete_one(name)

    def delete_one(self, name: str) -> bool:
        """Delete a data file, unless it may be a later save's. Returns whether it did.

        One with stock's name goes by way of the stage's scratch folder. A later job removes that
        folder before it takes any such name, so a job that has slept meanwhile deletes nothing.
        """
        stage = self.stage
        file = stage.destination / name
        if not self.has_links or layout.stock_name(name) != name:
            return file.delete()
        if file.move(stage.scratch / name):
            (stage.scratch / name).delete()
            return True
        # On the leader's disk a stage stays until there is an index. This one is the rank's own.
        if (
            self.is_follower
            and not stage.root.exists()
            and not (stage.destination / INDEX).exists()
        ):
            return file.delete()
        return False

    def delete_unlisted(self, rank: int, tags: Iterable[str], hint: str) -> None:
        """Delete a rank's files by counting up. Thousands of ranks must not list one folder."""
        for tag in tags:
            kinds = [DataName(prefix, rank, tag) for prefix in {"", hint}]
            number = 0
            while any(self.delete_one(kind.numbered(number)) for kind in kinds):
                number += 1

    def link_to_stock_names(self, names: Iterable[str]) -> None:
        """Give each of these files stock's name too, in place of any file that has it."""
        folder = self.stage.destination
        for name in names:
            target = layout.stock_name(name)
            try:
                (folder / name).link(folder / target)
            except FileExistsError:
                self.delete_one(target)
                (folder / name).link(folder / target)
        folder.sync()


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
        """Say whether the save's files have a tag, which they can lose once it has committed."""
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
            self.check_claim()  # A job that has lost its claim must not revoke the winner's.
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
        if layout.indexes_of_ranks(names):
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
        return found, is_one_pickle(data)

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
            self.destination.sync()  # A power cut must not bring back an index that names them.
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
