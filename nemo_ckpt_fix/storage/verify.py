"""Is this directory one whole checkpoint? Reads only, in bounded memory, without torch."""

import json
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from ..format import index, records
from ..format.index import Entry
from ..format.layout import COMMON, INDEX, MARKER
from .stage import pending

_MOST_PROBLEMS = 100

Progress = Callable[[int, int], None]


class Problem(NamedTuple):
    file: str
    tensor: str | None
    message: str

    def __str__(self) -> str:
        return ": ".join(part for part in self if part)


@dataclass
class Report:
    path: Path
    #: The first few of `problem_count`.
    problems: list[Problem] = field(default_factory=list)
    problem_count: int = 0
    notes: list[str] = field(default_factory=list)
    records: int = 0
    bytes: int = 0

    @property
    def ok(self) -> bool:
        return not self.problem_count

    def add(self, file: str, tensor: str | None, message: str) -> None:
        self.problem_count += 1
        if len(self.problems) < _MOST_PROBLEMS:
            self.problems.append(Problem(file, tensor, message))

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)


def verify(path: Path, *, quick: bool = False, progress: Progress = lambda *_: None) -> Report:
    report = Report(path)
    backend = _backend(report)
    if backend is None:
        return report
    files: dict[str, list[Entry]] = defaultdict(list)
    if backend != "torch_dist":
        report.note(f"the {backend} format has no checksums: only its completeness was checked")
    else:
        try:
            for entry in index.read(report.path):
                if entry.file:
                    files[entry.file].append(entry)
                else:
                    report.add(INDEX, entry.key, f"no file holds its part at {entry.at or 'all'}")
        except Exception as error:  # A damaged pickle can raise anything.
            report.add(INDEX, None, f"cannot be read ({type(error).__name__}: {error})")
            return report
    _add_common(report, files)
    total = sum(entry.length for entries in files.values() for entry in entries)
    for name, entries in sorted(files.items()):
        _check_file(report, name, entries, quick, lambda done: progress(report.bytes + done, total))
    return report


def _backend(report: Report) -> str | None:
    try:
        return str(json.loads((report.path / MARKER).read_bytes())["sharded_backend"])
    except FileNotFoundError:
        cause = "the save did not finish"
        if report.path.is_dir() and pending(report.path):
            cause = "a commit was cut short; a load or save with nemo_ckpt_fix will finish it"
        report.add(MARKER, None, f"is missing: {cause}")
    except (OSError, ValueError, KeyError, TypeError) as error:
        report.add(MARKER, None, f"cannot be read ({type(error).__name__}: {error})")
    return None


def _add_common(report: Report, files: dict[str, list[Entry]]) -> None:
    in_shards = any(index.holds_common_state(entries) for entries in files.values())
    common = report.path / COMMON
    if common.exists() and in_shards:
        report.add(COMMON, None, "is left from another save, and would be loaded in its place")
    elif common.exists():
        files[COMMON].append(Entry(None, None, COMMON, 0, common.stat().st_size))
    elif not in_shards:
        report.add(COMMON, None, "is missing")


def _check_file(
    report: Report, name: str, entries: list[Entry], quick: bool, tick: Callable[[int], None]
) -> None:
    if os.path.isabs(name) or ".." in Path(name).parts or not (report.path / name).is_file():
        report.add(name, entries[0].key, f"the file is missing, with {len(entries)} records")
        return
    try:
        with open(report.path / name, "rb", buffering=0) as stream:
            size, previous_end = os.fstat(stream.fileno()).st_size, 0
            for entry in sorted(entries, key=lambda each: each.offset):
                end = entry.offset + entry.length
                problem: str | None
                if end > size:
                    problem = f"ends at byte {end}, past the end of the file ({size} bytes)"
                elif entry.offset < previous_end:
                    problem = "overlaps the record before it"
                else:
                    problem = _check_record(report, stream, entry, quick, tick)
                if problem:
                    report.add(name, entry.key, problem)
                previous_end = end
                report.records += 1
                report.bytes += entry.length
                tick(0)
    except OSError as error:
        report.add(name, None, f"cannot be read ({error})")


def _check_record(
    report: Report, stream: IO[bytes], entry: Entry, quick: bool, tick: Callable[[int], None]
) -> str | None:
    if entry.opaque:
        report.note("records written through a stream extension were not opened")
        return None
    try:
        with records.parse(stream.fileno(), entry.offset, entry.length) as record:
            if not records.starts_at_its_offset(record):
                return "the index points at the wrong bytes: it may belong to another save"
            if not records.has_crcs(record):
                report.note("some records were saved without CRCs, and were not read")
                return None
            records.read_through(record, quick, tick)
            if entry.shape is None:
                return None
            return records.mismatch(record, entry.dtype, entry.shape)
    except Exception as error:  # So can a damaged record.
        if "Bad CRC" in str(error):
            return "its data is corrupt (wrong CRC)"
        return f"no whole record at byte {entry.offset}: damaged, or another save's ({error})"
