"""Judges one step, for a resuming job, for clean-up and for the commands alike."""

import functools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum

from ..errors import Unknown
from ..format.layout import MARKER
from ..storage import small_files, verify
from ..storage.archive import ArchivePath
from ..storage.paths import StoragePath
from ..storage.report import MISSING, Problem, Report, check_twice
from . import files, notes
from .frameworks import MAX_DEPTH, Step

NO_WEIGHTS = "holds no weights"


class Depth(IntEnum):
    """How much of a step is read."""

    #: Enough for a job whose load will check the rest, and whose hosts may not share their disks.
    SMALL_FILES = 1
    SIZES = 2
    #: Also all data of the files that every rank reads, and that no load of ours will check.
    FILES = 3
    #: Each record's headers. From here on, the files that no resume reads are checked too.
    HEADERS = 4
    DATA = 5


#: Checks one checkpoint.
Check = Callable[[StoragePath, Depth], Report]


@dataclass
class Verdict:
    step: Step
    #: On all that a resume reads, which alone decides.
    needed: Report
    #: On its other files, whether a resume reads them or not.
    files: Report
    checkpoints: dict[StoragePath, Report] = field(default_factory=dict)
    #: In a format that we know, whole or not.
    has_weights: bool = False
    #: What a load has proved, on all of its ranks.
    noted: Problem | None = None
    #: A parameter that held NaN when it was saved, "" if none did, or None if that is not known.
    nan: str | None = None
    #: The step with NaN from which the run had last gone back when it saved this one, or 0.
    nan_at: int = 0

    @property
    def damage(self) -> Problem | None:
        return self.noted or self.needed.damage


def check_checkpoint(
    folder: StoragePath, depth: Depth, progress: verify.OnProgress = lambda *_: None
) -> Report:
    if depth >= Depth.HEADERS:
        return verify.verify(folder, quick=depth < Depth.DATA, progress=progress)
    if depth >= Depth.SIZES:
        return verify.check_sizes(folder)[0]
    return check_twice(folder, _check_marker)


def _check_marker(report: Report) -> None:
    """Leave the index to the load, unless there is no marker: an unsealed one is slow to check."""
    with report.checking(MARKER):
        has_marker = small_files.has_marker(report.path)
    if not report.ok:
        return
    if not has_marker:
        small_files.check(report)
        return
    with report.checking(MARKER):
        small_files.check_marker(report)
    report.seal = small_files.seal_in(report.path)


def examine(step: Step, depth: Depth, check: Check = check_checkpoint) -> Verdict:
    """Judge a step by the parts that its framework reads. Storage's errors may be raised."""
    look = _Look(Verdict(step, Report(step.path), Report(step.path)), depth, check)
    for name, is_needed in step.framework.parts(step.path).items():
        look.at_part(name, is_needed)
    is_marked = step.unfinished_mark.exists()
    if depth >= Depth.HEADERS or is_marked:
        found = files.walk(step.path, MAX_DEPTH, into_checkpoints=True)
        look.at_all(found, is_read=is_marked, is_needed=False)
    if is_marked:
        look.at_mark()
    if step.path not in look.verdict.checkpoints:
        look.verdict.noted = look.verdict.noted or notes.read(step.path)
    return look.verdict


@dataclass
class _Look:
    verdict: Verdict
    depth: Depth
    check: Check
    _seen: set[StoragePath] = field(default_factory=set)

    def at_part(self, name: str, is_needed: bool) -> None:
        step = self.verdict.step.path
        part = step if name == "." else step / name
        if not is_needed and self.depth is Depth.SMALL_FILES and files.holds_weights(part):
            return  # Every rank may be looking, and there may be such a file for each.
        if is_needed and not part.exists():
            part.refresh()
        if (status := part.find()) is None:
            if is_needed:
                self._add_damage(name, MISSING)
        elif not status.is_dir:
            self.at_all([(part, False)], is_read=True, is_needed=is_needed)
        else:
            unread = self.verdict.step.framework.unread
            found = [
                (path, is_checkpoint)
                for path, is_checkpoint in files.walk(part, MAX_DEPTH, into_checkpoints=False)
                if path.parent.name != unread or not unread
            ]
            self.at_all(found, is_read=True, is_needed=False)
            kinds = {is_checkpoint or files.holds_weights(path) for path, is_checkpoint in found}
            if is_needed and kinds <= {False}:
                self._add_damage(name, NO_WEIGHTS)
            elif is_needed and True not in kinds:
                for report in (self.verdict.needed, self.verdict.files):
                    report.note("it holds no weights in a format that we know", unrecognized=True)

    def at_all(
        self, found: Iterable[tuple[StoragePath, bool]], *, is_read: bool, is_needed: bool
    ) -> None:
        for path, is_checkpoint in found:
            if path not in self._seen:
                self._seen.add(path)
                name = os.path.relpath(path.path, self.verdict.step.path.path)
                if is_checkpoint:
                    self._at_checkpoint(path, name, is_read)
                else:
                    self._at_file(path, name, is_read, is_needed)

    def _at_checkpoint(self, folder: StoragePath, name: str, is_read: bool) -> None:
        verdict = self.verdict
        report = verdict.checkpoints[folder] = self.check(folder, self.depth)
        if not is_read:
            return
        verdict.has_weights = True
        verdict.needed.merge(report, name)
        if not verdict.noted and (noted := notes.read(folder)):
            verdict.noted = noted._replace(file=os.path.normpath(f"{name}/{noted.file}"))
        if report.seal and report.seal.nan is not None:
            verdict.nan = verdict.nan or report.seal.nan
            verdict.nan_at = max(verdict.nan_at, report.seal.lineage.nan_at)

    def _at_file(self, file: StoragePath, name: str, is_read: bool, is_needed: bool) -> None:
        verdict = self.verdict
        holds_weights = bool(files.holds_weights(file))
        verdict.has_weights |= holds_weights and is_read
        if holds_weights and self.depth is Depth.SMALL_FILES:
            return
        is_for_every_rank = "/" not in name and "rank" not in name
        reads_data = self.depth is Depth.DATA or (self.depth is Depth.FILES and is_for_every_rank)
        check = functools.partial(
            files.check, name=name, needed=is_needed, skip_data=not reads_data
        )
        report = check_twice(verdict.step.path, check)
        verdict.files.merge(report)
        if is_read:
            verdict.needed.merge(report)

    def at_mark(self) -> None:
        """Count the mark of an unfinished step as damage, unless seals prove it whole."""
        verdict = self.verdict
        seals = [report.seal for report in verdict.checkpoints.values()]
        is_whole = bool(seals) and all(seals) and verdict.needed.verdict == "whole"
        problem = mark_problem(verdict.step.unfinished_mark, verdict.needed.ok)
        verdict.files.add_damage(*problem)
        if not (is_whole and verdict.step.is_last):
            verdict.needed.add_damage(*problem)

    def _add_damage(self, name: str, message: str) -> None:
        for report in (self.verdict.needed, self.verdict.files):
            report.add_damage("" if name == "." else name, None, message)


def mark_problem(mark: StoragePath, is_whole: bool) -> Problem:
    remark = "; the checkpoint is otherwise whole" if is_whole else ""
    return Problem(mark.name, None, f"stock NeMo will not resume while this marker exists{remark}")


def examine_nemo_file(file: StoragePath, depth: Depth, check: Check) -> Report:
    """Check the weights inside a .nemo file, without unpacking it."""
    combined = Report(file)
    with combined.checking(""):
        inside = ArchivePath.root_of(file)
        for path, is_checkpoint in files.walk(inside, MAX_DEPTH, into_checkpoints=True):
            name = os.path.relpath(path.path, file.path)
            if is_checkpoint:
                combined.merge(report := check(path, depth), name)
                combined.records += report.records
                combined.bytes += report.bytes
                combined.seal = report.seal
            elif name.endswith(".ckpt"):
                skip_data = depth < Depth.DATA
                one = functools.partial(files.check, name=name, needed=True, skip_data=skip_data)
                combined.merge(check_twice(inside, one))
                combined.records += 1
                combined.bytes += path.stat().size
        if combined.ok and not (combined.records or combined.notes):
            raise Unknown("it holds no weights in a format that can be checked")
    return combined
