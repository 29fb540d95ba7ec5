"""A load in any format, from top to bottom. It sees one checkpoint, even while a save replaces it.

    begin     all ranks   "arrive"      they are in one call, after the job's earlier saves
              each rank                 finishes a commit that was cut short, and notes the index
              all ranks   "load"        every rank has seen the same save
    check     each rank                 the index and the common state, against the seal
    plan      all ranks   upstream's
    read      each rank                 its records, checked on threads (reader.py)
              each rank                 the index is still the one that it noted, or all try again
    end       all ranks   "tally"       bytes read, how many had no check, and which entries

After a failure the ranks meet once more, to decide whether it is damage (diagnosis.py). A call
that upstream lets one rank make alone goes the same way, with a group of one.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch.distributed as dist
from torch.distributed.checkpoint import LoadPlan

from .. import log, settings
from ..distributed.attempt import Aborted, Attempt
from ..distributed.calls import ALONE, Group, Ticket, numbered
from ..distributed.failures import interruption
from ..distributed.lockstep import LockStep
from ..errors import DamagedCheckpointError, Retryable, combine
from ..format import layout
from ..format import seal as seals
from ..format.index import Entry
from ..format.layout import COMMON, INDEX, MARKER, Format
from ..format.seal import Seal
from ..runs import frameworks, notes
from ..runs.history import HISTORY
from ..runs.run import Run
from ..storage import small_files
from ..storage.commit import recover
from ..storage.paths import StoragePath
from ..storage.report import Problem, Report, check_twice, problem_in
from ..undo import collector_paused, interruptible
from . import diagnosis, unread
from .diagnosis import Evidence, Sighting
from .reader import CheckedReader

T = TypeVar("T")
_MOST_FILES = 100


class Replaced(Retryable):
    def __str__(self) -> str:
        return "the checkpoint was replaced while it was being read, so what was read may be a mix"


class Version(NamedTuple):
    """Tells one checkpoint at a path from the next."""

    #: From its seal, or else the index's size and time.
    identity: object
    #: How many ranks saved it, if it is sealed.
    ranks: int = 0


class _Tally(NamedTuple):
    """What some ranks have read."""

    size: int = 0
    #: How many of those bytes had no check.
    unchecked: int = 0
    unchecked_files: tuple[str, ...] = ()
    reads: unread.Reads | None = None

    def join(self, other: "_Tally") -> "_Tally":
        both = self.reads and other.reads and self.reads.join(other.reads)
        return _Tally(
            self.size + other.size,
            self.unchecked + other.unchecked,
            self.unchecked_files or other.unchecked_files,
            both or self.reads or other.reads,
        )


@dataclass
class Load:
    """This rank's part in one call to load, through all of its attempts."""

    #: As the caller gave it, for messages and events.
    path: object
    folder: StoragePath
    format: Format
    #: Classes that every error of this load has, besides CheckpointError and stock's.
    errors: Sequence[type] = ()
    #: The job is resuming its own run, and may fall back.
    is_resume: bool = False
    #: False if the user has switched the checks off.
    is_checked: bool = True
    #: Whether to note damage, for a framework that falls back at its next start.
    leaves_notes: bool = False
    #: For words in upstream's errors, what the user might do about them.
    error_hints: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        self._version: Version | None = None
        self._readers: dict[StoragePath, CheckedReader] = {}
        self._damage: Sighting | None = None
        self._has_checked_common = False
        #: torch's Metadata, and the keys in it that this rank has asked for.
        self._index: object = None
        self._keys: set[str] = set()

    @property
    def version(self) -> Version | None:
        """Return what the latest attempt has found at the path. None if there is no index."""
        return self._version

    @property
    def touched(self) -> set[str]:
        """Return the keys of the tensors that the latest attempt has filled, even in failing."""
        return {key for reader in self._readers.values() for key in reader.keys}

    def note_plan(self, index: object, plan: LoadPlan) -> None:
        """Note which entries of the checkpoint's index this rank is about to read."""
        self._index = index
        self._keys.update(item.storage_index.fqn for item in plan.items)

    @interruptible
    def run(
        self, read: Callable[[Attempt], T], group: Group = ALONE, *, is_partial: bool = False,
        subgroups: Iterable[dist.ProcessGroup] = (), rollback: Callable[[], object] | None = None,
    ) -> T:  # fmt: skip
        """Make the load with upstream's function `read`. This is a collective.

        A partial load reads only the index or the common state, and is no event.
        """
        began = time.monotonic()

        def body(attempt: Attempt) -> tuple[T, _Tally, int]:
            self._begin_attempt()
            with self._unchanged(attempt):
                result = read(attempt)
            own = _Tally() if is_partial else self._tally(attempt)
            return result, attempt.round("tally", own, _Tally.join), attempt.number

        def in_lock_step(ticket: Ticket) -> tuple[T, _Tally, int]:
            step = LockStep(
                f"loading {str(self.path)!r}", group, subgroups, True, rollback, errors=self.errors,
                path=self.path, ticket=ticket,
            )  # fmt: skip
            with collector_paused(), self._explained(group):
                return step.run(body)

        result, tally, retries = numbered(group, lambda: (self.folder, None), in_lock_step)
        if not is_partial:
            self._publish(tally, time.monotonic() - began, retries)
        return result

    def _publish(self, tally: _Tally, seconds: float, retries: int) -> None:
        seal = self._seal()
        HISTORY.note_load(self.folder, seal, is_resume=self.is_resume)
        if seal and seal.nan and log.rank() == 0:
            log.logger.warning("%r was saved with NaN in %r", str(self.path), seal.nan)
        record = log.LoadRecord(
            str(self.path), tally.size, tally.unchecked, seconds, retries,
            seal.id if seal else None, tally.unchecked_files,
        )  # fmt: skip
        log.publish_load(record)
        if tally.reads and self._index and (counts := unread.left_behind(self._index, tally.reads)):
            unread.report(self.path, counts)

    @contextmanager
    def _unchanged(self, attempt: Attempt) -> Iterator[None]:
        """Raise Replaced, also in place of the error that a replacement has caused."""
        recovers = self.format.has_marker or attempt.root.index == 0
        self._version = self._look(recovers)
        # Ranks may load a checkpoint each, but not if this very group has saved it together.
        is_shared = self.version and self.version.ranks == attempt.root.size
        own = [(self.folder, self.version)] if is_shared else [], self._chosen_alone()
        seen, steps = attempt.round(
            "load", own, lambda a, b: (_first_two(a[0], b[0]), _first_two(a[1], b[1]))
        )
        if len(seen) > 1 and seen[0][0] == seen[1][0]:
            raise Replaced
        refuse_different_steps(steps)
        try:
            yield
        except BaseException as error:  # torch's CheckpointException is no Exception.
            if (
                interruption(error, log.rank())
                or self._look(self.format.has_marker) == self.version
            ):
                raise
            raise Replaced from None
        if self._look(self.format.has_marker) != self.version:
            raise Replaced

    def _chosen_alone(self) -> list[str]:
        """List the step that this rank has chosen alone, if the checkpoint is a part of it."""
        step = frameworks.step_of(self.folder)
        return [step.path.name] if step and Run.at(step.path.parent).has_chosen_alone(step) else []

    def _look(self, recovers: bool) -> Version | None:
        """Return the checkpoint's version, once any commit has ended. None if it has no index."""
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            if recovers:
                recover(self.folder, defer=log.rank() != 0)
        index = self.folder / INDEX
        # If it cannot be read, upstream will say so in its own way.
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
            header = seals.read_header(index.source())
            return Version(*header) if header else Version(index.stat()[:2])
        return None

    def reader(self, folder: StoragePath) -> CheckedReader:
        """Check an index, once in each attempt: a garbled one can make pickle fill the memory."""
        if folder not in self._readers:
            report = self._check(folder, small_files.check_index)
            self._readers[folder] = CheckedReader(report, self._found)
        return self._readers[folder]

    def check_common_state(self, *, may_be_in_index: bool) -> None:
        """Check common.pt, once in each attempt.

        With `may_be_in_index`, upstream would take the state from the index, but for that file.
        """
        if self._has_checked_common or not (self.folder / COMMON).exists():
            return
        self._has_checked_common = True

        def check(report: Report) -> None:
            if (report.path / INDEX).exists():
                small_files.find_seal(report)
            in_index = may_be_in_index and small_files.is_common_state_in_index(report)
            small_files.check_common(report, in_index=in_index)

        report = self._check(self.folder, check)
        if report.has_stray_common_state:
            self._refuse(f"{report.problems[-1]}. If an earlier save has left it there, remove it")

    def _check(self, folder: StoragePath, check: Callable[[Report], None]) -> Report:
        report = check_twice(folder, check)
        if report.error:
            raise report.error
        # Upstream has its own words for a file that is missing.
        if report.damage and not report.damage.is_absence:
            self._found(report.damage)
        if report.unrecognized and log.rank() == 0:
            log.warn_once("%r: %s", str(folder), report.notes[0])
        return report

    def _found(self, problem: Problem, record: Entry | None = None) -> None:
        """Fail the load for what this rank has seen twice. Other ranks decide if it is damage."""
        if not settings.current().salvage:
            seal = self._seal()
            self._damage = Sighting(log.rank(), problem, record, seal.id if seal else None)
        self._refuse(str(problem))

    def _refuse(self, why: str) -> None:
        if not settings.current().salvage:
            raise combine(f"{str(self.path)!r} has failed a check: {why}")
        diagnosis.warn_of_salvage(self.path, why)

    def _seal(self) -> Seal | None:
        return next((each.report.seal for each in self._readers.values()), None)

    def _tally(self, attempt: Attempt) -> _Tally:
        records = [each for reader in self._readers.values() for each in reader.records.values()]
        unchecked = (length for length, is_checked in records if not is_checked)
        # Ranks outside the group may be reading the rest, by a call of their own.
        is_everyone = not dist.is_initialized() or attempt.root.size == dist.get_world_size()
        reads = None
        if is_everyone and hasattr(self._index, "state_dict_metadata"):
            reads = unread.reads_of(self._index, self._keys, self.version)
        files = self._unchecked_files() if log.rank() == 0 else ()
        return _Tally(sum(length for length, _ in records), sum(unchecked), files, reads)

    def _unchecked_files(self) -> tuple[str, ...]:
        """List what else lies in the checkpoint's folder. The caller may read that by itself."""
        with suppress(OSError):
            names = {name for name in self.folder.listdir() if not name.startswith(".")}
            foreign = () if self.format.has_marker else (MARKER, COMMON)
            names -= {*layout.own_files(list(names))}.difference(foreign)
            names.update(name for each in self._readers.values() for name in each.report.unchecked)
            return tuple(sorted(names)[:_MOST_FILES])
        return ()

    @contextmanager
    def _explained(self, group: Group) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # torch's CheckpointException is no Exception.
            if isinstance(error, Aborted) or interruption(error, log.rank()):
                raise
            explained = diagnosis.explain(self.path, self.folder, self._evidence(), error, group)
            explained = explained or diagnosis.with_hint(error, self.error_hints)
            log.failed("load_failed", self.path, explained)
            if isinstance(explained, DamagedCheckpointError) and self._is_to_note(explained):
                notes.write(self.folder, problem_in(explained))
            if explained is error:
                raise
            raise explained from error

    def _evidence(self) -> Evidence:
        """Return what this rank has met. Files that a later save has deleted prove nothing."""
        missing = next((each.missing for each in self._readers.values() if each.missing), None)
        may_fall_back = self.is_resume and not settings.current().salvage
        falls_back = self.is_resume or bool(self._chosen_alone())
        evidence = Evidence(None, None, self.is_checked and may_fall_back, not falls_back)
        with suppress(OSError):
            if (missing or self._damage) and self._look(recovers=False) == self.version:
                absence = missing and Sighting(log.rank(), missing)
                return evidence._replace(damage=self._damage, missing=absence)
        return evidence

    def _is_to_note(self, error: DamagedCheckpointError) -> bool:
        step = frameworks.step_of(self.folder)
        falls_back_later = step and step.framework != frameworks.MEGATRON
        return bool(self.leaves_notes and falls_back_later and log.rank() in error.ranks)


def refuse_different_steps(names: Sequence[str]) -> None:
    """Raise if the steps that the ranks have each chosen alone are not all the same."""
    if len(names) > 1:
        raise combine(
            f"the ranks have chosen different steps to resume from, {names[0]!r} and"
            f" {names[1]!r}: their hosts do not see the same files. Start the job again"
        )


def _first_two(first: list[T], second: list[T]) -> list[T]:
    return list(dict.fromkeys(first + second))[:2]
