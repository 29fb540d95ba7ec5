"""Is this directory one whole checkpoint? Reads only, in bounded memory, without torch."""

import io
import json
import math
import os
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from . import commit, inert
from .layout import COMMON, INDEX, MARKER

_CHUNK = 4 << 20
_MOST_PROBLEMS = 100
_STORAGE_OF = {
    "float64": "Double", "float32": "Float", "float16": "Half", "bfloat16": "BFloat16",
    "int64": "Long", "int32": "Int", "int16": "Short", "int8": "Char", "uint8": "Byte",
    "bool": "Bool",
}  # fmt: skip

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


class _Record(NamedTuple):
    offset: int
    length: int
    tensor: str | None
    #: What the index says of a tensor. None for an object.
    shape: tuple[int, ...] | None = None
    dtype: str = ""
    #: Written through a stream extension, so not readable as a zip archive.
    opaque: bool = False


class _Slice(io.RawIOBase):
    """Part of a file, as if it were all of it."""

    def __init__(self, stream: IO[bytes], offset: int, length: int) -> None:
        self._descriptor, self._offset, self._length, self._at = stream.fileno(), offset, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = 0) -> int:
        position += (0, self._at, self._length)[whence]
        if position < 0:
            raise OSError("seek before the start of the record")
        self._at = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(self._length - self._at, 0)
        data = os.pread(
            self._descriptor, left if size < 0 else min(size, left), self._offset + self._at
        )
        self._at += len(data)
        return data


def verify(path: Path, *, quick: bool = False, progress: Progress = lambda *_: None) -> Report:
    report = Report(path)
    backend = _backend(report)
    if backend is None:
        return report
    files: dict[str, list[_Record]] = defaultdict(list)
    if backend != "torch_dist":
        report.note(f"the {backend} format has no checksums: only its completeness was checked")
    else:
        try:
            for name, record in _index(report):
                files[name].append(record)
        except Exception as error:  # A damaged pickle can raise anything.
            report.add(INDEX, None, f"cannot be read ({type(error).__name__}: {error})")
            return report
    _add_common(report, files)
    total = sum(record.length for records in files.values() for record in records)
    for name, records in sorted(files.items()):
        _check_file(report, name, records, quick, lambda done: progress(report.bytes + done, total))
    return report


def _backend(report: Report) -> str | None:
    try:
        return str(json.loads((report.path / MARKER).read_bytes())["sharded_backend"])
    except FileNotFoundError:
        cause = "the save did not finish"
        if commit.cut_short(report.path):
            cause = "a commit was cut short; a load or save with nemo_ckpt_fix will finish it"
        report.add(MARKER, None, f"is missing: {cause}")
    except (OSError, ValueError, KeyError, TypeError) as error:
        report.add(MARKER, None, f"cannot be read ({type(error).__name__}: {error})")
    return None


def _index(report: Report) -> Iterator[tuple[str, _Record]]:
    def mapping(value: Any) -> dict[Any, Any]:
        return dict(value.entries if isinstance(value, inert.Inert) else value)

    def sizes(value: Any) -> tuple[int, ...] | None:
        return None if value is None else tuple(value.args[0])

    with open(report.path / INDEX, "rb") as stream:
        index = inert.load(stream)
    places = {
        (key.field("fqn"), sizes(key.field("offset"))): place
        for key, place in mapping(index.field("storage_data")).items()
    }
    for tensor, entry in mapping(index.field("state_dict_metadata")).items():
        chunks, dtype = entry.field("chunks"), ""
        if chunks is not None:
            properties = entry.field("properties")
            dtype = (properties.field("dtype") or properties.state[0]).name.rpartition(".")[2]
        for chunk in [None] if chunks is None else chunks:
            offsets = sizes(chunk.field("offsets")) if chunk else None
            place = places.get((tensor, offsets))
            if place is None:
                report.add(INDEX, tensor, f"no file holds its part at {offsets or 'all'}")
                continue
            yield str(place.field("relative_path")), _Record(
                int(place.field("offset")), int(place.field("length")), tensor,
                sizes(chunk.field("sizes")) if chunk else None, dtype,
                bool(place.field("transform_descriptors")),
            )  # fmt: skip


def _add_common(report: Report, files: dict[str, list[_Record]]) -> None:
    names = (record.tensor or "" for records in files.values() for record in records)
    in_shards = any(name.startswith("common_state/") for name in names)
    common = report.path / COMMON
    if common.exists() and in_shards:
        report.add(COMMON, None, "is left from another save, and would be loaded in its place")
    elif common.exists():
        files[COMMON].append(_Record(0, common.stat().st_size, None))
    elif not in_shards:
        report.add(COMMON, None, "is missing")


def _check_file(
    report: Report, name: str, records: list[_Record], quick: bool, tick: Callable[[int], None]
) -> None:
    if os.path.isabs(name) or ".." in Path(name).parts or not (report.path / name).is_file():
        report.add(name, records[0].tensor, f"the file is missing, with {len(records)} records")
        return
    try:
        with open(report.path / name, "rb", buffering=0) as stream:
            size, previous_end = os.fstat(stream.fileno()).st_size, 0
            for record in sorted(records, key=lambda each: each.offset):
                end = record.offset + record.length
                problem: str | None
                if end > size:
                    problem = f"ends at byte {end}, past the end of the file ({size} bytes)"
                elif record.offset < previous_end:
                    problem = "overlaps the record before it"
                else:
                    problem = _check_record(report, stream, record, quick, tick)
                if problem:
                    report.add(name, record.tensor, problem)
                previous_end = end
                report.records += 1
                report.bytes += record.length
                tick(0)
    except OSError as error:
        report.add(name, None, f"cannot be read ({error})")


def _check_record(
    report: Report, stream: IO[bytes], record: _Record, quick: bool, tick: Callable[[int], None]
) -> str | None:
    if record.opaque:
        report.note("records written through a stream extension were not opened")
        return None
    try:
        with zipfile.ZipFile(_Slice(stream, record.offset, record.length)) as archive:
            entries = archive.infolist()
            if min(entry.header_offset for entry in entries):
                return "the index points at the wrong bytes: it may belong to another save"
            if not any(entry.CRC for entry in entries):
                report.note("some records were saved without CRCs, and were not read")
                return None
            done = 0
            for entry in entries:
                with archive.open(entry) as content:  # Raises on a wrong CRC, at its end.
                    while not quick and (chunk := content.read(_CHUNK)):
                        tick(done := done + len(chunk))
            return _compare(archive, record)
    except Exception as error:  # So can a damaged archive.
        if "Bad CRC" in str(error):
            return "its data is corrupt (wrong CRC)"
        return f"no whole record at byte {record.offset}: damaged, or another save's ({error})"


def _compare(archive: zipfile.ZipFile, record: _Record) -> str | None:
    if record.shape is None:
        return None
    with archive.open(next(n for n in archive.namelist() if n.endswith("/data.pkl"))) as content:
        tensor = inert.load(content)
    if not getattr(tensor, "name", "").startswith("torch._utils._rebuild_tensor"):
        return None if isinstance(tensor, inert.Inert) else "holds an object, not a tensor"
    (_, storage, *_), _, shape = tensor.args[:3]
    kind = _STORAGE_OF.get(record.dtype)
    if kind and storage.name != f"torch.{kind}Storage":
        return f"holds a {storage.name} where the index says {record.dtype}"
    if math.prod(shape) != math.prod(record.shape):
        return f"holds shape {tuple(shape)} where the index says {record.shape}"
    return None
