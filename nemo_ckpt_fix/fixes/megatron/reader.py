"""torch's FileSystemReader, within Megatron's loads: upstream plans, and a Reader reads."""

import dataclasses
import io
import os
import pickle
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt
from torch.distributed.checkpoint.planner import LoadItemType

from ... import log, settings
from ...checkpoint import resume, writers
from ...checkpoint.load import Load, current
from ...format import index, opcodes
from ...format.layout import COMMON, INDEX
from ...patching import gates
from ...progress import STORAGE
from ...storage import verify
from ...storage.verify import Problem
from ...transfer.reader import Reader, Record
from .. import catalog
from . import calls, foreign


def gate(module: ModuleType) -> None:
    reader = module.checkpoint.FileSystemReader
    gates.need_parameters(module.checkpoint.StorageReader.read_data, "plan planner")
    gates.need(gates.words(reader.set_up_storage_reader), "storage_data", reader.__name__)


def check_common_state() -> None:
    load = current()
    if load is None or not catalog.is_applied("reader") or calls.goes_to_remote_storage(load.path):
        return
    if not load.evidence.has_checked_common and os.path.isfile(file := Path(load.path, COMMON)):
        load.evidence.has_checked_common = True
        if verify.whole_file(file) and (problem := verify.whole_file(file, afresh=True)):
            load.found(problem)


def read_metadata(wrapped: Any, reader: Any, args: Any, kwargs: Any) -> Any:
    """A garbled index must end in an error, and not in the kernel's killing the job."""
    load = current()
    if load and not load.evidence.has_scanned_index and not _obstacle(reader):
        try:
            with suppress(OSError), open(Path(reader.path, INDEX), "rb") as stream:
                opcodes.check(stream)
        except pickle.UnpicklingError:
            if problem := verify.small_files(Path(reader.path), marker=False):
                load.found(problem)
        load.evidence.has_scanned_index = True
    return wrapped(*args, **kwargs)


def read_data(wrapped: Any, reader: Any, args: Any, kwargs: Any) -> Any:
    load = current()
    if load is None:
        return wrapped(*args, **kwargs)
    plan, planner = calls.plan_and_planner(*args, **kwargs)
    load.evidence.has_read = True
    if obstacle := _obstacle(reader, wrapped):
        if log.rank() == 0:
            log.warn_once("loading as stock does, with no CRC checked: %s", obstacle)
        return read_as_upstream(wrapped, reader, args, kwargs)
    if getattr(planner, "metadata", None) and getattr(planner, "state_dict", None):
        _check_index(load, planner)
    records: dict[int, Record] = {}
    rest = []
    for item in plan.items:
        place = reader.storage_data[item.storage_index]
        if getattr(place, "transform_descriptors", None):
            load.evidence.unchecked += place.length
            rest.append(item)
            continue
        if id(place) not in records:
            key, is_tensor = item.storage_index.fqn, item.type != LoadItemType.BYTE_IO
            records[id(place)] = Record(
                place.relative_path, place.offset, place.length, key, is_tensor
            )
        records[id(place)].items.append(item)
    if resuming := resume.current():
        resuming.touched |= {("filled", each.key) for each in records.values() if each.is_tensor}
    _read(load, os.fspath(reader.path), planner, list(records.values()))
    for record in records.values():
        load.evidence.bytes += record.length
        load.evidence.unchecked += record.length * bool(record.problem or not record.has_crc)
        if record.problem:
            load.found(Problem(record.file, record.key, record.problem))
            _salvage(record, planner)
        elif not record.delivered:
            rest += record.items
    if log.rank() == 0 and not all(record.has_crc for record in records.values()):
        log.warn_once("%r was saved without CRCs, so its data is not checked", str(load.path))
    return read_as_upstream(wrapped, reader, (dataclasses.replace(plan, items=rest), planner), {})


def _obstacle(reader: Any, wrapped: Any = None) -> str:
    if calls.goes_to_remote_storage(reader.path):
        return "the storage is remote"
    changes = foreign.reader_changes(reader, wrapped)
    return f"{type(reader).__qualname__} has its own {', '.join(changes)}" if changes else ""


def _check_index(load: Load, planner: Any) -> None:
    try:
        partial = index.check(planner.metadata, planner.state_dict)
    except index.Inconsistent as error:
        load.found(Problem(INDEX, error.key, str(error)))
    else:
        if partial:
            log.warn_once("%r holds only a part of %r", str(load.path), partial[0])


def _read(load: Load, folder: str, planner: Any, records: list[Record]) -> None:
    if settings.current().salvage:
        gone = {name for name in {r.file for r in records} if not Path(folder, name).exists()}
        for record in records:
            record.problem = verify.MISSING if record.file in gone else ""
        records = [record for record in records if not record.problem]
    try:
        Reader(folder, planner, writers.stall_limit()).read(records)
    except FileNotFoundError as error:
        for record in records:
            if os.path.join(folder, record.file) == error.filename:
                load.evidence.missing = Problem(record.file, record.key, verify.MISSING)
                break
        raise


def _salvage(record: Record, planner: Any) -> None:
    """A tensor has what could be read of it. An object keeps the value that the caller gave."""
    for item in record.items if not record.is_tensor else ():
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
    """Tells this rank's peers that it is slow and not dead."""
    if (load := current()) is None:
        return wrapped(*args, **kwargs)
    load.evidence.has_read = True
    plan, planner = calls.plan_and_planner(*args, **kwargs)
    places = (reader.storage_data.get(item.storage_index) for item in plan.items)
    largest = max((place.length for place in places if place), default=0)
    STORAGE.note(largest)
    try:
        return wrapped(plan, _NotingProgress(planner, largest))
    finally:
        STORAGE.note()
