"""Carries out a LoadPlan: every record is checked, whoever then delivers it."""

import dataclasses
import functools
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import wrapt
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, ReadItem

from .. import log, settings
from ..deadlines import STORAGE
from ..errors import Damage, Unknown
from ..format import index, safetensors
from ..format.index import Entry
from ..format.seal import Seal
from ..storage.local import LocalPath
from ..storage.paths import StoragePath
from ..storage.report import MISSING, Problem, Report
from ..transfer.reader import Reader, Record
from ..undo import overriding


class CheckedReader:
    """This rank's reads from one checkpoint, in one attempt at a load."""

    def __init__(self, report: Report, on_damage: Callable[[Problem, Entry | None], None]) -> None:
        #: Of the index.
        self.report, self._folder, self._on_damage = report, report.path, on_damage
        #: A file that it could not find, and a tensor in it.
        self.missing: Problem | None = None
        #: By file and offset, each record's length and whether it has passed a check.
        self.records: dict[tuple[str, int], tuple[int, bool]] = {}
        #: The keys of the tensors that have been read.
        self.keys: set[str] = set()

    def read(self, reader: FileSystemReader, plan: LoadPlan, planner: Any) -> LoadPlan:
        """Deliver what we understand. Returns a plan of the rest, checked, for upstream."""
        self._warn_of_tiling(planner)
        plain: list[ReadItem] = []
        rest: list[ReadItem] = []
        for item in plan.items:
            place = reader.storage_data[item.storage_index]
            (rest if getattr(place, "transform_descriptors", None) else plain).append(item)
        self.check(reader, rest)
        records = self._records_of(reader, plain)
        self._read(planner, records)
        for record in records:
            if record.problem:
                _salvage(record, planner)
            elif not record.delivered:
                rest += record.items
        return dataclasses.replace(plan, items=rest)

    def check(self, reader: FileSystemReader, items: list[ReadItem]) -> None:
        """Check the records of these items without delivering them."""
        # A file system that shows an index that we cannot recognize may encode the records too.
        if not items or not self.report.ok:
            return
        records = self._records_of(reader, items)
        fresh = [each for each in records if (each.file, each.offset) not in self.records]
        for record in fresh:
            record.items = []
        self._read(None, fresh)

    def check_shards(self, reader: Any, plan: LoadPlan, planner: Any) -> None:
        """Check the tensors that a reader of safetensors is about to read, if they are sealed."""
        self._check_that_no_shard_is_missed(getattr(planner, "metadata", None))
        seal, records = self.report.seal, []
        tensors_in = functools.cache(self._tensors_in)
        for key in {item.storage_index for item in plan.items}:
            place = reader.storage_data[key]
            file = os.path.basename(place.relative_path)
            # Automodel's reader may rename the keys, but then it knows the offsets.
            if hasattr(place, "offset"):
                offset, length = place.offset, place.length
            else:
                offset, length = tensors_in(file).get(key.fqn, (0, 1))
            if seal and (crc := seal.crc_of(file, offset, length)) is not None:
                records.append(Record(file, offset, length, key.fqn, False, crc, is_bare=True))
            else:
                self.records[file, offset] = length, False
        self._read(None, records)

    def _tensors_in(self, file: str) -> dict[str, tuple[int, int]]:
        with suppress(Damage, Unknown):
            return safetensors.read_header((self._folder / file).source()).tensors
        return {}

    def _check_that_no_shard_is_missed(self, metadata: Any) -> None:
        """Fail if a missing file leaves a gap in a tensor. A reader would not fill that part."""
        damage = self.report.damage
        if not (damage and damage.is_absence and self.report.shards):
            return
        if key := index.badly_tiled(metadata, getattr(metadata, "state_dict_metadata", ())):
            self._on_damage(damage._replace(tensor=key), None)
        elif log.rank() == 0:
            log.warn_once("%r: %s, but no tensor that is read has a gap", str(self._folder), damage)

    def _records_of(self, reader: FileSystemReader, items: list[ReadItem]) -> list[Record]:
        records = records_of(reader, items, self.report.seal)
        self.keys |= {each.key for each in records if each.is_tensor}
        return records

    def _read(self, planner: Any, records: list[Record]) -> None:
        if settings.current().salvage:
            names = {record.file for record in records}
            gone = {name for name in names if not (self._folder / name).exists()}
            for record in records:
                record.problem = MISSING if record.file in gone else ""
        try:
            Reader(self._folder, planner).read([each for each in records if not each.problem])
        except FileNotFoundError as error:
            for record in records:
                if str(self._folder / record.file) == error.filename:
                    self.missing = Problem(record.file, record.key, MISSING)
                    break
            raise
        for record in records:
            is_checked = record.has_crc and not record.problem
            self.records[record.file, record.offset] = record.length, is_checked
            if record.problem:
                entry = Entry(record.file, record.offset, record.length, record.key, record.crc)
                self._on_damage(Problem(record.file, record.key, record.problem), entry)
        if log.rank() == 0 and not all(record.has_crc for record in records):
            log.warn_once(
                "%r was saved without CRCs, so its data is not checked", str(self._folder)
            )

    def _warn_of_tiling(self, planner: Any) -> None:
        if self.report.seal:
            return
        wanted = getattr(planner, "state_dict", None) or ()
        if key := index.badly_tiled(getattr(planner, "metadata", None), wanted):
            log.warn_once(
                "in %r the chunks of %r overlap or leave a gap. It is loaded as on stock, but"
                " unless it was saved so, the index is damaged", str(self._folder), key,
            )  # fmt: skip


def records_of(reader: FileSystemReader, items: list[ReadItem], seal: Seal | None) -> list[Record]:
    """List the records that a reader's index gives for these items, each once."""
    records: dict[tuple[str, int], Record] = {}
    for item in items:
        place = reader.storage_data[item.storage_index]
        file, offset, length = place.relative_path, place.offset, place.length
        if (file, offset) not in records:
            key, is_tensor = item.storage_index.fqn, item.type != LoadItemType.BYTE_IO
            crc = seal.crc_of(file, offset, length) if seal else None
            records[file, offset] = Record(file, offset, length, key, is_tensor, crc)
        records[file, offset].items.append(item)
    return list(records.values())


def _salvage(record: Record, planner: Any) -> None:
    """Leave an object the value that the caller gave. A planner may be holding it serialized."""
    for item in record.items:
        if isinstance(given := planner.state_dict.get(item.dest_index.fqn), io.BytesIO):
            planner.load_bytes(item, io.BytesIO(given.getvalue()))


class NotingProgress(wrapt.ObjectProxy):  # type: ignore[misc]
    """A planner that tells this rank's peers, after each record, that it is slow and not dead."""

    def __init__(self, planner: Any, reader: FileSystemReader, plan: LoadPlan) -> None:
        super().__init__(planner)
        places = (reader.storage_data.get(item.storage_index) for item in plan.items)
        self._self_largest = max((getattr(place, "length", 0) for place in places), default=0)
        STORAGE.note(self._self_largest)

    def load_bytes(self, *args: object, **kwargs: object) -> object:
        STORAGE.note(self._self_largest)
        return self.__wrapped__.load_bytes(*args, **kwargs)

    def commit_tensor(self, *args: object, **kwargs: object) -> object:
        STORAGE.note(self._self_largest)
        return self.__wrapped__.commit_tensor(*args, **kwargs)


@contextmanager
def reading_ranges(reader: FileSystemReader, folder: StoragePath) -> Iterator[None]:
    """Keep multi-storage-client's reader from fetching whole files from a bucket."""

    def create_stream(path: object, mode: str) -> IO[bytes]:
        return (folder / str(path).removeprefix(f"{reader.path}/")).open()

    if isinstance(folder, LocalPath):
        yield
        return
    with overriding(reader.fs, create_stream=create_stream), overriding(reader, thread_count=1):
        yield
