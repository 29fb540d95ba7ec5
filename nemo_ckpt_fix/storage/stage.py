"""A stage: the folder, inside the destination, that holds a save's small files until its commit.

This is what any process may do to one: finish its commit, or revoke its right to begin one.
commit.py has the rules.
"""

import time
from contextlib import suppress

from ..errors import Damage, Unknown
from ..format import journal as journals
from ..format import layout
from ..format.journal import Identity, Journal
from ..format.layout import INDEX, MANIFEST, MARKER
from ..format.limits import Refused
from ..log import logger
from ..stock_errors import combine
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
        """Whether its commit has taken the marker away, and not yet put the new one in."""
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
            _help(self, defer=False)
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
            _help(stage, defer)
            seen = None
        elif MARKER in names:
            break
        elif layout.stages(names) == seen:  # One look could fall between two commits.
            return False
        else:
            seen = layout.stages(names)
    return True


def _help(stage: Stage, defer: bool) -> None:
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
    """Whether each file is as it was. The places are looked at in the order in which it moves."""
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
