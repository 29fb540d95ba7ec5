"""Is this directory one whole checkpoint? Reads only, in bounded memory, without torch."""

import itertools
import mmap
import os
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..format import index, layout, parser
from ..format.index import Entry
from ..format.layout import COMMON, INDEX, MARKER
from ..format.marker import backend
from .source import Source
from .stage import pending

MISSING = "is missing"
_MOST_PROBLEMS = 100
_THREADS = 16
#: What one thread takes at a time.
_BATCH_BYTES = 32 << 20
_CHUNK = 4 << 20

Progress = Callable[[int, int], None]
Tick = Callable[[int], None]


class Problem(NamedTuple):
    file: str
    tensor: str | None
    message: str

    def __str__(self) -> str:
        return ": ".join(str(part) for part in self if part)


@dataclass
class Report:
    path: Path
    #: The first few of `problem_count`.
    problems: list[Problem] = field(default_factory=list)
    problem_count: int = 0
    notes: list[str] = field(default_factory=list)
    records: int = 0
    bytes: int = 0
    #: Storage has failed, so that the problems are no proof of damage.
    storage_failed: bool = False

    @property
    def ok(self) -> bool:
        return not self.problem_count

    def add(self, file: str, tensor: str | None, message: str) -> None:
        self.problem_count += 1
        if len(self.problems) < _MOST_PROBLEMS:
            self.problems.append(Problem(file, tensor, message))

    def add_error(self, file: str, error: Exception) -> None:
        if isinstance(error, FileNotFoundError):
            self.add(file, None, MISSING)
            return
        self.storage_failed |= isinstance(error, OSError | MemoryError)
        key = error.key if isinstance(error, index.Inconsistent) else None
        self.add(file, key, f"cannot be read ({type(error).__name__}: {str(error)[:300]})")

    def merge(self, part: "Report", folder: str = ".") -> None:
        for file, tensor, message in part.problems:
            self.add(file if folder == "." else f"{folder}/{file}", tensor, message)
        self.problem_count += part.problem_count - len(part.problems)
        self.storage_failed |= part.storage_failed
        for note in part.notes:
            self.note(note)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)


def holds_a_save(folder: Path, names: list[str]) -> bool:
    """Whether it is a checkpoint's directory, whole or not."""
    if set(layout.own_files(folder, names)) - {MARKER} or layout.stages(names):
        return True
    # Other tools also call files metadata.json, so its name alone proves nothing.
    if MARKER not in names:
        return False
    with open(folder / MARKER, "rb") as stream:
        return b"sharded_backend" in stream.read(4096)


def verify(path: Path, *, quick: bool = False, progress: Progress = lambda *_: None) -> Report:
    report = Report(path)
    files = _listed(report, marker=True)
    total = sum(entry.length for entries in files.values() for entry in entries)
    lock, stop, done = threading.Lock(), threading.Event(), 0

    def tick(size: int) -> None:
        nonlocal done
        if stop.is_set():
            raise KeyboardInterrupt
        with lock:
            done += size
            progress(done, total)

    def check(batch: list[Entry]) -> Report:
        return _check_records(Report(path), batch, quick, tick)

    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            for part in pool.map(check, _batches(report, files)):
                report.merge(part)
        finally:
            stop.set()
    return report


def small_files(folder: Path, *, marker: bool) -> Problem | None:
    """Damage to the index, or perhaps the marker, or the lack of the common state."""
    report = Report(folder)
    _listed(report, marker)
    return report.problems[0] if report.problems and not report.storage_failed else None


def whole_file(path: Path, *, afresh: bool = False, quick: bool = False) -> Problem | None:
    """Damage to a file that torch.save wrote."""
    source = Source(str(path))
    if afresh:
        source.drop_cache(0, source.size)
    try:
        with parser.Record(source.read, 0, source.size) as record:
            record.check(skip="data/" if quick else "")
    except parser.Damage as damage:
        return Problem(path.name, None, str(damage))
    return None


def _listed(report: Report, marker: bool) -> dict[str, list[Entry]]:
    """The records that the checkpoint should have, by file."""
    folder, kind = report.path, "torch_dist"
    files: dict[str, list[Entry]] = defaultdict(list)
    try:
        kind = backend(folder) if marker else kind
    except FileNotFoundError:
        kind = ""
    except (OSError, ValueError) as error:
        report.add_error(MARKER, error)
        return {}
    try:
        for entry in index.read(folder) if kind in ("torch_dist", "") else ():
            if entry.file:
                files[entry.file].append(entry)
            else:
                report.add(INDEX, entry.key, f"no file holds its part at {entry.at or 'all'}")
    except Exception as error:  # A damaged pickle can raise anything.
        if kind or (not isinstance(error, FileNotFoundError) and not (folder / COMMON).exists()):
            report.add_error(INDEX, error)
            return {}
    in_shards = any(index.holds_common_state(entries) for entries in files.values())
    common = folder / COMMON
    if not kind:
        waiting = folder.is_dir() and pending(folder)
        if files and not (in_shards or common.exists() or waiting):
            report.note("it is in torch's own format, which has no marker")
            return files
        cause = "a commit was cut short; a load or save with nemo_ckpt_fix will finish it"
        report.add(MARKER, None, f"{MISSING}: {cause if waiting else 'the save did not finish'}")
        return {}
    if kind != "torch_dist":
        report.note(f"the {kind} format has no checksums: only its completeness was checked")
    if common.exists() and in_shards:
        report.add(COMMON, None, "is left from another save, and would be loaded in its place")
    elif common.exists():
        files[COMMON].append(Entry(None, None, COMMON, 0, common.stat().st_size))
    elif not in_shards:
        report.add(COMMON, None, MISSING)
    return files


def _batches(report: Report, files: dict[str, list[Entry]]) -> Iterator[list[Entry]]:
    """The records that lie where a record can. The others are reported."""
    for name, entries in sorted(files.items()):
        path = report.path / name
        try:
            if os.path.isabs(name) or ".." in Path(name).parts or "\0" in name:
                raise FileNotFoundError
            size = path.stat().st_size
        except FileNotFoundError:
            report.add(name, entries[0].key, f"the file is missing, with {len(entries)} records")
            continue
        except OSError as error:
            report.add_error(name, error)
            continue
        previous_end, possible = 0, []
        for entry in sorted(entries, key=lambda each: each.offset):
            end = entry.offset + entry.length
            if end > size:
                report.add(name, entry.key, past_the_end(end, size))
            elif entry.offset < previous_end:
                report.add(name, entry.key, "overlaps the record before it")
            else:
                possible.append(entry)
            previous_end = end
            report.records += 1
            report.bytes += entry.length
        for _, batch in itertools.groupby(possible, lambda each: each.offset // _BATCH_BYTES):
            yield list(batch)


def past_the_end(end: int, size: int) -> str:
    return f"ends at byte {end}, past the end of the file ({size} bytes)"


def _check_records(report: Report, batch: list[Entry], quick: bool, tick: Tick) -> Report:
    name = batch[0].file
    try:
        tick(0)
        source = Source(str(report.path / name))
        buffer = None if quick else memoryview(mmap.mmap(-1, _CHUNK))
        for entry in batch:
            if problem := _check_record(report, source, entry, buffer, tick):
                report.add(name, entry.key, problem)
    except OSError as error:
        report.add_error(name, error)
    return report


def _check_record(
    report: Report, source: Source, entry: Entry, buffer: memoryview | None, tick: Tick
) -> str | None:
    """Without a buffer, all but the data."""
    if entry.opaque or entry.file.endswith(".safetensors"):
        report.note("records in safetensors or a stream extension were not opened")
        return None
    try:
        with parser.Record(source.read, entry.offset, entry.length) as record:
            plain = entry.shape is not None and record.plain(entry.dtype, entry.shape)
            if plain and plain.crc is not None:
                start = entry.offset + len(plain.head)
                sound = not buffer or _crc(source, start, plain.size, buffer, tick) == plain.crc
                return None if sound else parser.WRONG_CRC
            if not record.check(tick, skip="" if buffer else "data/"):
                report.note("some records were saved without CRCs, and were not read")
            elif entry.shape is not None:
                return record.mismatch(entry.dtype, entry.shape)
    except parser.Damage as damage:
        return str(damage)
    return None


def _crc(source: Source, start: int, size: int, buffer: memoryview, tick: Tick) -> int:
    """zipfile would copy every byte while it holds the GIL."""
    crc = 0
    for at in range(0, size, len(buffer)):
        chunk = buffer[: source.fill(start + at, [buffer[: size - at]])]
        crc = zlib.crc32(chunk, crc)
        tick(len(chunk))
    return crc
