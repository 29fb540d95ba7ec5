"""A call to load. It sees one checkpoint, even while a save replaces it.

The marker leaves before any file changes, and never comes back as it was. So whatever is read
between two looks that find the same marker belongs to one checkpoint.
"""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from .. import log, metrics, settings
from ..distributed.attempt import Aborted, Attempt
from ..distributed.channel import add_up
from ..distributed.failures import interruption
from ..distributed.lockstep import ALONE, LockStep
from ..errors import CheckpointError, DamagedCheckpointError, Retryable
from ..format.index import Entry
from ..format.layout import COMMON, INDEX, MARKER
from ..format.seal import Seal
from ..stock_errors import combine
from ..storage import commit, small_files
from ..storage.report import Problem, Report, check_twice
from ..storage.stage import exists
from . import diagnosis, resume
from .calls import collector_paused, is_remote, shown
from .diagnosis import Evidence, Finding
from .lineage import HISTORY

T = TypeVar("T")
Fingerprint = tuple[int, ...] | None

_MAX_LOOKS = 100


class Replaced(Retryable):
    def __str__(self) -> str:
        return "the checkpoint was replaced while it was being read, so what was read may be a mix"


def fingerprint(path: Any) -> Fingerprint:
    """Tells one checkpoint at this path from the next, once any commit has ended. None if none."""
    if not path or is_remote(path):
        return None
    with suppress(OSError):  # It cannot be read, and upstream will say so in its own way.
        for _ in range(_MAX_LOOKS):
            # Opened, because NFS answers a bare stat from its cache.
            with suppress(FileNotFoundError), open(Path(path, MARKER), "rb") as marker:
                found = os.fstat(marker.fileno())
                # Not the inode's number, which some mounts make up anew.
                return found.st_size, found.st_mtime_ns, found.st_ctime_ns
            if not commit.recover(Path(path), defer=log.rank() != 0):
                break
    return None


@contextmanager
def unchanged(path: Any) -> Iterator[Fingerprint]:
    """Raises Replaced, also in place of the error that a half-replaced checkpoint has caused."""
    before = fingerprint(path)
    try:
        yield before
    except BaseException as error:  # torch's CheckpointException is no Exception.
        if interruption(error, log.rank()) or fingerprint(path) == before:
            raise
        raise Replaced from None
    if fingerprint(path) != before:
        raise Replaced


def read_alone(path: Any, read: Callable[[Fingerprint], T], error: Sequence[type]) -> T:
    """For a read that needs no other rank."""
    for retry in itertools.count():
        try:
            with unchanged(path) as found:
                return read(found)
        except Replaced as replaced:
            if retry >= settings.current().retries:
                raise combine(f"reading {shown(path)} failed: {replaced}", (), error) from None
        except CheckpointError as own:
            raise combine(str(own), own.ranks, [own, *error]) from own.__cause__
    raise AssertionError("unreachable")


#: Checkpoints whose damage is to be noted, for their framework's next start.
watched: set[str] = set()
_current: ContextVar["Load | None"] = ContextVar("load", default=None)


def current() -> "Load | None":
    return _current.get()


@dataclass
class Load:
    path: Any
    error: Sequence[type] = ()
    evidence: Evidence = field(default_factory=Evidence)

    def check_index(self, folder: str) -> Report:
        """Check an index, once in each attempt. The report has its seal."""
        if folder not in self.evidence.indexes:
            self.evidence.indexes[folder] = self._check(folder, small_files.check_index)
        return self.evidence.indexes[folder]

    def check_common_state(self, *, may_be_in_index: bool) -> None:
        """Check common.pt, once in each attempt.

        With `may_be_in_index`, upstream would take the state from the index, but for that file.
        """
        if self.evidence.has_checked_common or not os.path.isfile(Path(self.path, COMMON)):
            return
        self.evidence.has_checked_common = True

        def check(report: Report) -> None:
            if exists(report.path / INDEX):
                small_files.find_seal(report)
            in_index = may_be_in_index and small_files.is_common_state_in_index(report)
            small_files.check_common(report, in_index=in_index)

        for problem in self._check(os.fspath(self.path), check).problems:
            if problem.message == small_files.NOT_ITS_OWN:
                self._refuse(f"{problem}. If an earlier save has left it there, remove it")

    def _check(self, folder: str, check: Callable[[Report], None]) -> Report:
        report = check_twice(Path(folder), check)
        if report.error:
            raise report.error
        # Upstream has its own words for a file that is missing.
        if report.damage and not report.damage.is_absence:
            self.found(report.damage)
        if report.unrecognized and log.rank() == 0:
            log.warn_once("%r: %s", folder, report.notes[0])
        return report

    def found(self, problem: Problem, record: Entry | None = None) -> None:
        """Fail the load for what this rank has seen twice. Other ranks decide if it is damage."""
        if not settings.current().salvage:
            seal = self._seal()
            self.evidence.damage = Finding(log.rank(), problem, record, seal.id if seal else None)
        self._refuse(str(problem))

    def _refuse(self, why: str) -> None:
        if not settings.current().salvage:
            raise CheckpointError(f"{shown(self.path)} has failed a check: {why}")
        log.logger.warning(
            "rank %d: %s is damaged, and is loaded all the same (NEMO_CKPT_FIX_SALVAGE): %s",
            log.rank(), shown(self.path), why,
        )  # fmt: skip

    def _seal(self) -> Seal | None:
        return next((each.seal for each in self.evidence.indexes.values()), None)

    def alone(self, read: Callable[[Fingerprint], T]) -> T:
        """Read a part of the checkpoint that needs no other rank."""
        if (outer := current()) and str(outer.path) == str(self.path):
            return read(fingerprint(self.path))

        def once(found: Fingerprint) -> T:
            self.evidence = Evidence()
            return read(found)

        if getattr(resume.current(), "collective", False):
            return self._in_lock_step(lambda found, _: read(found), None, (), lambda: None)[0]
        with self._explained(ALONE):
            return read_alone(self.path, once, self.error)

    def collective(
        self,
        read: Callable[[Fingerprint, Attempt], T],
        group: Any,
        subgroups: Iterable[Any],
        rollback: Callable[[], object],
    ) -> T:
        if group is ALONE and getattr(resume.current(), "collective", False):
            group = None
        result, record = self._in_lock_step(read, group, subgroups, rollback)
        if seal := self._seal():
            HISTORY.note_load(seal.lineage)
        metrics.publish_load(record)
        return result

    def _in_lock_step(
        self,
        read: Callable[[Fingerprint, Attempt], T],
        group: Any,
        subgroups: Iterable[Any],
        rollback: Callable[[], object],
    ) -> tuple[T, metrics.LoadRecord]:
        began = time.monotonic()

        def body(attempt: Attempt) -> tuple[T, metrics.LoadRecord]:
            self.evidence = Evidence()
            with unchanged(self.path) as found:
                # No rank reads before all have looked, so all have seen the same checkpoint.
                attempt.round("load")
                result = read(found, attempt)
            size, unchecked = attempt.round("tally", self.evidence.tally(), add_up)
            seconds = time.monotonic() - began
            return result, metrics.LoadRecord(
                str(self.path), size, unchecked, seconds, attempt.number
            )

        what = f"loading {shown(self.path)}"
        with collector_paused(), self._explained(group):
            step = LockStep(
                what, group, subgroups, True, rollback, error=self.error, path=self.path
            )
            return step.run(body)

    @contextmanager
    def _explained(self, group: Any) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        except BaseException as error:  # torch's CheckpointException is no Exception.
            if isinstance(error, Aborted) or interruption(error, log.rank()):
                raise
            explained = diagnosis.explain(self.path, self.evidence, error, group)
            metrics.failed("load_failed", self.path, explained)
            if isinstance(explained, DamagedCheckpointError) and self._is_to_note(explained):
                resume.leave_note(Path(self.path), diagnosis.problem_of(explained))
            if explained is error:
                raise
            raise explained from error
        finally:
            _current.reset(token)

    def _is_to_note(self, error: DamagedCheckpointError) -> bool:
        return log.rank() in error.ranks and os.path.realpath(self.path) in watched
