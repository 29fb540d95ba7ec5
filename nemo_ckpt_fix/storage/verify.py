"""Checks that a directory is one whole checkpoint.

It only reads, in bounded memory, without torch.
"""

import functools
import itertools
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import deadlines
from ..errors import Damage, Unknown
from ..format import index, layout, parser, pickles, safetensors
from ..format.index import Entry
from ..format.layout import INDEX, MANIFEST, MARKER, NOTE
from ..format.seal import SealedFile
from . import small_files
from .paths import Source, StoragePath, locate
from .report import Report, check_twice

_THREADS = 16
#: What one thread takes at a time.
_BATCH_BYTES, _BATCH_RECORDS = 32 << 20, 4096
#: A quick look reads a sealed record that is no plain tensor only up to this size.
_MAX_QUICK_BYTES = 1 << 20
#: A large index is unpickled once, not by each thread.
_reading_keys = threading.Lock()

OnProgress = Callable[[int, int], None]
Tick = Callable[[int], None]


def holds_a_save(folder: StoragePath, names: list[str]) -> bool:
    """Say whether a folder with these entries is a checkpoint's directory, whole or not."""
    if set(layout.own_files(names)) - {MARKER, NOTE} or layout.stages(names):
        return True
    return MARKER in names and small_files.has_marker(folder)


def verify(
    checkpoint: Path | StoragePath, *, quick: bool = False, progress: OnProgress = lambda *_: None
) -> Report:
    """Check a checkpoint's small files and every record. `quick` skips the tensors' data."""
    report, files = check_sizes(path := locate(checkpoint))
    lock, stop, done = threading.Lock(), threading.Event(), 0

    def tick(size: int) -> None:
        nonlocal done
        if stop.is_set():
            raise KeyboardInterrupt
        with lock:
            done += size
            progress(done, report.bytes)

    def check(batch: list[Entry]) -> Report:
        return check_twice(path, lambda part: check_records(part, batch, quick, tick))

    with deadlines.Pool("verify", _THREADS) as pool:
        try:
            for batch in _batches(files.values()):
                pool.submit(functools.partial(check, batch))
                if pool.pending > 4 * _THREADS:
                    report.merge(pool.next_result())
            for part in pool.results():
                report.merge(part)
        finally:
            stop.set()
    if files:
        with report.checking(""):
            report.unchecked += _unread_files(report, files)
    return report


def _unread_files(report: Report, read: Collection[str]) -> list[str]:
    """List the files that look like a checkpoint's own, but that its index does not lead to."""
    names = report.path.listdir()
    listed = report.seal.data_files if report.seal else read
    own = {*layout.data_files(names), MANIFEST}.intersection(names)
    if INDEX in names:
        own.update(layout.shards(names), layout.indexes_of_ranks(names))
    return sorted(own.difference(listed))


def check_sizes(path: StoragePath) -> tuple[Report, dict[str, Iterable[Entry]]]:
    """Check all that takes no reading of data. Returns also the records, by file."""
    files: dict[str, Iterable[Entry]] = {}

    def check(report: Report) -> None:
        files.clear()
        if small_files.check(report):
            with report.checking(INDEX):
                files.update(_sealed_records(report) if report.seal else _indexed_records(report))

    return check_twice(path, check), files


def records_in(report: Report, is_wanted: Callable[[str], bool]) -> Iterator[Entry]:
    """Yield the records of some data files, by the report's seal or else by the index."""
    if report.seal:
        for name, file in report.seal.data_files.items():
            if is_wanted(name):
                yield from sealed_entries(file)
        return
    with report.checking(INDEX):
        listed = index.entries(_load_index(report.path))
        yield from (each for each in listed if layout.data_name(each.file) and is_wanted(each.file))


def _sealed_records(report: Report) -> Iterator[tuple[str, Iterable[Entry]]]:
    assert report.seal is not None
    for name, file in sorted(report.seal.data_files.items()):
        report.records += len(file.crcs) // 4
        report.bytes += file.size
        # No load opens an empty file, which torch's writer makes for a thread that has no items.
        if file.size and _check_size(report, name, file.size, exactly=True):
            yield name, sealed_entries(file)


def sealed_entries(file: SealedFile) -> Iterator[Entry]:
    return (Entry(file.name, span.offset, span.length, crc=span.crc) for span in file.spans())


def _indexed_records(report: Report) -> Iterator[tuple[str, Iterable[Entry]]]:
    listed = sorted(_listed_records(report), key=lambda entry: (entry.file, entry.offset))
    for name, in_file in itertools.groupby(listed, lambda entry: entry.file):
        entries = list(in_file)
        report.records += len(entries)
        report.bytes += sum(entry.length for entry in entries)
        last = max(entries, key=lambda entry: entry.offset + entry.length)
        if not name:
            report.add_doubt(INDEX, last.key, "no file holds a part of it")
        elif _check_size(report, name, last.offset + last.length, key=last.key):
            yield name, entries


def _listed_records(report: Report) -> Iterator[Entry]:
    """Yield the records that the index lists, or else those that the ranks' own indexes list."""
    if not (report.path / INDEX).exists():
        for name in layout.indexes_of_ranks(report.path.listdir()):
            with report.checking(name):
                yield from index.entries(_load_index(report.path, name))
        return
    stubs = _load_index(report.path)
    listed = index.entries(stubs)
    if key := index.badly_tiled(stubs, {entry.key for entry in listed}):
        report.note(f"the chunks of {key!r} overlap or leave a gap", unrecognized=True)
    yield from listed


def _load_index(folder: StoragePath, name: str = INDEX) -> Any:
    with (folder / name).open() as stream:
        return pickles.load(stream)


def _check_size(
    report: Report, name: str, needed: int, *, exactly: bool = False, key: str | None = None
) -> bool:
    """Check a data file's size. Returns whether it is there to be read."""
    size = None
    with report.checking(name, key):
        if os.path.isabs(name) or ".." in Path(name).parts or "\0" in name:
            raise Unknown("it lies outside the checkpoint, and was not opened")
        size = (report.path / name).stat().size
        if size < needed:
            raise Damage(parser.past_the_end(needed, size))
        if size > needed and exactly:
            raise Damage(f"it has {size} bytes, and was saved with {needed}")
    return size is not None


def _batches(files: Iterable[Iterable[Entry]]) -> Iterator[list[Entry]]:
    for entries in files:
        for _, nearby in itertools.groupby(entries, lambda entry: entry.offset // _BATCH_BYTES):
            while batch := list(itertools.islice(nearby, _BATCH_RECORDS)):
                yield batch


def check_records(
    report: Report, batch: list[Entry], quick: bool = False, tick: Tick = lambda _: None
) -> None:
    """Check some records of one file."""
    name = batch[0].file
    with report.checking(name):
        source = (report.path / name).source()
        source.on_progress = tick
        for entry in batch:
            tick(0)
            try:
                _check_entry(report, source, entry, quick)
            except (Damage, Unknown):
                with report.checking(name, entry.key or _key_of(report.path, entry)):
                    raise


def _check_entry(report: Report, source: Source, entry: Entry, quick: bool) -> None:
    offset, length, sealed = entry.offset, entry.length, entry.crc
    if not 0 <= offset <= offset + length <= source.size:
        raise Damage(parser.past_the_end(offset + length, source.size))
    if sealed is None and entry.opaque:
        report.note("records in safetensors or a stream extension were not opened")
        report.unchecked.append(entry.file)
        return
    if entry.file.endswith(safetensors.SUFFIX):
        if not quick:
            parser.check_record(source, offset, length, sealed, is_bare=True)
        return
    plain = None
    if quick or sealed is None:
        with suppress(Damage, Unknown), parser.ZipRecord(source.read, offset, length) as record:
            plain = (
                record.layout() if entry.shape is None else record.plain(entry.dtype, entry.shape)
            )
    # The data's CRC stands in the record, so that even a quick look finds another save's file.
    data_crc = plain.crc if plain and quick else None
    if quick and sealed is not None and data_crc is None and length > _MAX_QUICK_BYTES:
        return
    if not parser.check_record(
        source, offset, length, sealed, plain, data_crc=data_crc, skip_data=quick
    ):
        report.note("some records were saved without CRCs, and were not read")
        report.unchecked.append(entry.file)
    elif plain is None and entry.shape is not None:
        with parser.ZipRecord(source.read, offset, length) as record:
            record.check_holds(entry.dtype, entry.shape)


def _key_of(folder: StoragePath, entry: Entry) -> str | None:
    """Name the tensor in a sealed record. Only the index knows it, or a shard's header."""
    if entry.file.endswith(safetensors.SUFFIX):
        with suppress(OSError, Damage, Unknown):
            tensors = safetensors.read_header((folder / entry.file).source()).tensors
            return {place: key for key, place in tensors.items()}.get((entry.offset, entry.length))
    with suppress(OSError), _reading_keys:
        changed = (folder / INDEX).stat().ctime_ns
        return _keys(folder, changed).get((entry.file, entry.offset))
    return None


@functools.lru_cache(1)
def _keys(folder: StoragePath, changed: int) -> dict[tuple[str, int], str | None]:
    with suppress(Damage, Unknown):
        return {(each.file, each.offset): each.key for each in index.entries(_load_index(folder))}
    return {}
