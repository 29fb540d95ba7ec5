"""A load in any format, from top to bottom. It sees one checkpoint, even while a save replaces it.

    begin     all ranks   "arrive"      they are in one call, after the job's earlier saves
              each rank                 finishes a commit that was cut short, and notes the index
              all ranks   "load"        every rank has seen the same save
    check     each rank                 the index and the common state, against the seal
    plan      all ranks   upstream's
    read      each rank                 its records, checked on threads (reader.py)
              each rank                 the index is still the one that it noted, or all try again
    end       all ranks   "tally"       bytes read, and how many of them had no check

After a failure the ranks meet once more, to decide whether it is damage (diagnosis.py). A call
that upstream lets one rank make alone goes the same way, with a group of one.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch.distributed as dist

from .. import log, settings
from ..distributed.attempt import Aborted, Attempt
from ..distributed.calls import ALONE, Group, Ticket, numbered
from ..distributed.channel import add_up
from ..distributed.failures import interruption
from ..distributed.lockstep import LockStep
from ..errors import DamagedCheckpointError, Retryable, combine
from ..format import seal as seals
from ..format.index import Entry
from ..format.layout import COMMON, INDEX, Format
from ..format.seal import Seal
from ..runs import frameworks, notes
from ..runs.history import HISTORY
from ..runs.run import Run
from ..storage import small_files
from ..storage.commit import recover
from ..storage.paths import StoragePath
from ..storage.report import Problem, Report, check_twice, problem_in
from ..undo import collector_paused, interruptible
from . import diagnosis
from .diagnosis import Evidence, Sighting
from .reader import CheckedReader

T = TypeVar("T")


class Replaced(Retryable):
    def __str__(self) -> str:
        return "the checkpoint was replaced while it was being read, so what was read may be a mix"


class Version(NamedTuple):
    """Tells one checkpoint at a path from the next."""

    #: From its seal, or else the index's size and time.
    identity: object
    #: How many ranks saved it, if it is sealed.
    ranks: int = 0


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

    @property
    def version(self) -> Version | None:
        """Return what the latest attempt has found at the path. None if there is no index."""
        return self._version

    @property
    def touched(self) -> set[str]:
        """Return the keys of the tensors that the latest attempt has filled, even in failing."""
        return {key for reader in self._readers.values() for key in reader.keys}

    @interruptible
    def run(
        self, read: Callable[[Attempt], T], group: Group = ALONE, *, is_partial: bool = False,
        subgroups: Iterable[dist.ProcessGroup] = (), rollback: Callable[[], object] | None = None,
    ) -> T:  # fmt: skip
        """Make the load with upstream's function `read`. This is a collective.

        A partial load reads only the index or the common state, and is no event.
        """
        began = time.monotonic()

        def body(attempt: Attempt) -> tuple[T, log.LoadRecord]:
            self._begin_attempt()
            with self._unchanged(attempt):
                result = read(attempt)
            size, unchecked = attempt.round("tally", self._tally(), add_up)
            seconds, seal = time.monotonic() - began, self._seal()
            return result, log.LoadRecord(
                str(self.path), size, unchecked, seconds, attempt.number, seal.id if seal else None
            )

        def in_lock_step(ticket: Ticket) -> tuple[T, log.LoadRecord]:
            step = LockStep(
                f"loading {str(self.path)!r}", group, subgroups, True, rollback, errors=self.errors,
                path=self.path, ticket=ticket,
            )  # fmt: skip
            with collector_paused(), self._explained(group):
                return step.run(body)

        result, record = numbered(group, lambda: (self.folder, None), in_lock_step)
        if not is_partial:
            seal = self._seal()
            HISTORY.note_load(self.folder, seal, is_resume=self.is_resume)
            if seal and seal.nan and log.rank() == 0:
                log.logger.warning("%r was saved with NaN in %r", str(self.path), seal.nan)
            log.publish_load(record)
        return result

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
        if len(steps) > 1:
            raise combine(
                f"the ranks have chosen different steps to resume from, {steps[0]!r} and"
                f" {steps[1]!r}: their hosts do not see the same files. Start the job again"
            )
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

    def _tally(self) -> tuple[int, int]:
        """Count the bytes that were read, and those of them that were not checked."""
        records = [each for reader in self._readers.values() for each in reader.records.values()]
        unchecked = (length for length, is_checked in records if not is_checked)
        return sum(length for length, _ in records), sum(unchecked)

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
        evidence = Evidence(None, None, self.is_checked and may_fall_back)
        with suppress(OSError):
            if (missing or self._damage) and self._look(recovers=False) == self.version:
                absence = missing and Sighting(log.rank(), missing)
                return evidence._replace(damage=self._damage, missing=absence)
        return evidence

    def _is_to_note(self, error: DamagedCheckpointError) -> bool:
        step = frameworks.step_of(self.folder)
        falls_back_later = step and step.framework not in (frameworks.MEGATRON, frameworks.SWIFT)
        return bool(self.leaves_notes and falls_back_later and log.rank() in error.ranks)


def _first_two(first: list[T], second: list[T]) -> list[T]:
    return list(dict.fromkeys(first + second))[:2]
