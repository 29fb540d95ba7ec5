"""torch's FileSystemReader, within Megatron's loads: upstream plans, and a Reader reads.

Where another tool does the reading, a Reader first checks the records that it is about to read.
"""

import dataclasses
import functools
import inspect
import io
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt
from torch.distributed.checkpoint.planner import LoadItemType

from ... import log, settings
from ...checkpoint import resume, writers
from ...checkpoint.calls import collector_running
from ...checkpoint.load import Load, current
from ...format import index
from ...patching import gates
from ...progress import STORAGE
from ...storage.report import MISSING, Problem
from ...transfer.reader import Reader, Record
from . import calls, third_party


def gate(module: ModuleType) -> None:
    reader = module.checkpoint.FileSystemReader
    gates.need_parameters(module.checkpoint.StorageReader.read_data, "plan planner")
    gates.need(gates.words(reader.set_up_storage_reader), "storage_data", reader.__name__)


def _load_of(reader: Any) -> Load | None:
    """Return the load that the calling code is a part of, if the reader's files can be checked."""
    load = current()
    return None if load is None or calls.goes_to_remote_storage(reader.path) else load


def read_metadata(wrapped: Any, reader: Any, args: Any, kwargs: Any) -> Any:
    """Check the index first: a garbled one can make the unpickler fill the host's memory."""
    if load := _load_of(reader):
        load.check_index(os.fspath(reader.path))
    return wrapped(*args, **kwargs)


def set_up_storage_reader(wrapped: Any, reader: Any, args: Any, kwargs: Any) -> Any:
    """Get ahead of another tool's read_data, which may never call ours, or on other threads."""
    if load := _load_of(reader):
        load.check_index(os.fspath(reader.path))  # It may have come from a cache.
        outermost = inspect.getattr_static(reader, "read_data")
        if not isinstance(outermost, _CheckedFirst) and third_party.is_changed(outermost):
            reader.read_data = _CheckedFirst(_check_first, reader.read_data, reader)
    return wrapped(*args, **kwargs)


class _CheckedFirst(functools.partial[Any]):
    """Of a class of its own, so that a reader that is used again is not wrapped again."""


def _check_first(theirs: Any, reader: Any, *args: Any, **kwargs: Any) -> Any:
    if load := _load_of(reader):
        plan, _ = calls.plan_and_planner(*args, **kwargs)
        _check(load, reader, plan.items)
    return read_as_upstream(theirs, reader, args, kwargs)


def read_data(wrapped: Any, reader: Any, args: Any, kwargs: Any) -> Any:
    if (load := _load_of(reader)) is None:
        if current() and log.rank() == 0:
            log.warn_once("%r is on remote storage, so its data is not checked", str(reader.path))
        return read_as_upstream(wrapped, reader, args, kwargs)
    plan, planner = calls.plan_and_planner(*args, **kwargs)
    changes = third_party.reader_changes(reader, wrapped)
    if changes or len(args) + len(kwargs) > 2:
        if log.rank() == 0:
            log.warn_once(
                "%s has its own %s, so it reads its own way, once we have checked the records",
                type(reader).__qualname__, ", ".join(changes) or "arguments",
            )  # fmt: skip
        return _check_first(wrapped, reader, *args, **kwargs)
    _warn_of_tiling(load, reader, planner)
    plain: list[Any] = []
    rest: list[Any] = []
    for item in plan.items:
        place = reader.storage_data[item.storage_index]
        (rest if getattr(place, "transform_descriptors", None) else plain).append(item)
    _check(load, reader, rest)
    records = _records(load, reader, plain)
    _read(load, reader, planner, records)
    for record in records:
        if record.problem:
            _salvage(record, planner)
        elif not record.delivered:
            rest += record.items
    return read_as_upstream(wrapped, reader, (dataclasses.replace(plan, items=rest), planner), {})


def _records(load: Load, reader: Any, items: list[Any]) -> list[Record]:
    seal = load.check_index(os.fspath(reader.path)).seal
    records: dict[tuple[str, int], Record] = {}
    for item in items:
        place = reader.storage_data[item.storage_index]
        file, offset, length = place.relative_path, place.offset, place.length
        if (file, offset) not in records:
            key, is_tensor = item.storage_index.fqn, item.type != LoadItemType.BYTE_IO
            crc = seal.crc_of(file, offset, length) if seal else None
            records[file, offset] = Record(file, offset, length, key, is_tensor, crc)
        records[file, offset].items.append(item)
    if resuming := resume.current():
        resuming.touched |= {("filled", each.key) for each in records.values() if each.is_tensor}
    return list(records.values())


def _check(load: Load, reader: Any, items: list[Any]) -> None:
    """Check the records of these items without delivering them."""
    # A file system that shows an index that we cannot recognize may well encode the records too.
    if not items or not load.check_index(os.fspath(reader.path)).ok:
        return
    records = _records(load, reader, items)
    fresh = [each for each in records if (each.file, each.offset) not in load.evidence.read]
    for record in fresh:
        record.items = []
    _read(load, reader, None, fresh)


def _read(load: Load, reader: Any, planner: Any, records: list[Record]) -> None:
    folder = os.fspath(reader.path)
    if settings.current().salvage:
        gone = {name for name in {r.file for r in records} if not Path(folder, name).exists()}
        for record in records:
            record.problem = MISSING if record.file in gone else ""
    try:
        readable = [record for record in records if not record.problem]
        Reader(folder, planner, writers.stall_limit()).read(readable)
    except FileNotFoundError as error:
        for record in records:
            if os.path.join(folder, record.file) == error.filename:
                load.evidence.missing = Problem(record.file, record.key, MISSING)
                break
        raise
    for record in records:
        is_checked = record.has_crc and not record.problem
        load.evidence.read[record.file, record.offset] = record.length, is_checked
        if record.problem:
            entry = index.Entry(record.file, record.offset, record.length, record.key, record.crc)
            load.found(Problem(record.file, record.key, record.problem), entry)
    if log.rank() == 0 and not all(record.has_crc for record in records):
        log.warn_once("%r was saved without CRCs, so its data is not checked", str(load.path))


def _warn_of_tiling(load: Load, reader: Any, planner: Any) -> None:
    if load.check_index(os.fspath(reader.path)).seal:
        return
    wanted = getattr(planner, "state_dict", None) or ()
    if key := index.badly_tiled(getattr(planner, "metadata", None), wanted):
        log.warn_once(
            "in %r the chunks of %r overlap or leave a gap. It is loaded as on stock, but unless"
            " it was saved so, the index is damaged", str(load.path), key,
        )  # fmt: skip


def _salvage(record: Record, planner: Any) -> None:
    """A tensor has what could be read of it. An object keeps the value that the caller gave."""
    if not record.is_tensor:
        for item in record.items:
            planner.load_bytes(item, io.BytesIO(planner.state_dict[item.dest_index.fqn].getvalue()))


class _NotingProgress(wrapt.ObjectProxy):  # type: ignore[misc]
    """A planner, which the reader calls after each record."""

    def __init__(self, planner: Any, largest: int) -> None:
        super().__init__(planner)
        self._self_largest = largest

    def load_bytes(self, *args: Any, **kwargs: Any) -> Any:
        STORAGE.note(self._self_largest)
        return self.__wrapped__.load_bytes(*args, **kwargs)

    def commit_tensor(self, *args: Any, **kwargs: Any) -> Any:
        STORAGE.note(self._self_largest)
        return self.__wrapped__.commit_tensor(*args, **kwargs)


def read_as_upstream(wrapped: Any, reader: Any, args: Any, kwargs: Any) -> Any:
    """Let upstream or another tool read, and tell this rank's peers that it is slow, not dead."""
    plan, planner = calls.plan_and_planner(*args, **kwargs)
    if current() is None or not plan.items:
        return wrapped(*args, **kwargs)
    places = (reader.storage_data.get(item.storage_index) for item in plan.items)
    largest = max((place.length for place in places if place), default=0)
    args, kwargs = gates.substitute(args, kwargs, planner, _NotingProgress(planner, largest))
    STORAGE.note(largest)
    try:
        with collector_running():
            return wrapped(*args, **kwargs)
    finally:
        STORAGE.note()
