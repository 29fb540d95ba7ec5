"""Reads one rank's share of one load. Threads read and check, while the caller's thread copies.

The planner is only ever called on the caller's thread, and so on the caller's CUDA stream. A tensor
that is larger than a slab is read in boxes.
"""

import functools
import io
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .. import settings
from ..deadlines import STORAGE, Progress
from ..errors import Damage, Unknown
from ..format import parser, records
from ..format.parser import Layout, past_the_end
from ..format.records import checksum, join_crcs
from ..settings import MIB
from ..storage.paths import Source, StoragePath
from ..storage.report import Problem, log_passing_fault
from . import buffers
from .buffers import SLAB, Pipeline, Slab, detached


class Box(NamedTuple):
    starts: tuple[int, ...]
    sizes: tuple[int, ...]


def cut_into_boxes(shape: tuple[int, ...], most: int) -> Iterator[Box]:
    """Cut a shape into contiguous boxes of at most that many elements, in the order of memory."""
    if math.prod(shape) <= most:
        yield Box((0,) * len(shape), shape)
        return
    axis = next(each for each in range(len(shape)) if math.prod(shape[each + 1 :]) <= most)
    inner = shape[axis + 1 :]
    step = most // math.prod(inner)
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            sizes = (*[1] * axis, min(step, shape[axis] - start), *inner)
            yield Box((*outer, start, *[0] * len(inner)), sizes)


def _lies_within(shape: tuple[int, ...], item: Any) -> bool:
    """Say whether what a ReadItem asks for lies within a tensor of that shape."""
    if not len(shape) == len(item.storage_offsets) == len(item.lengths):
        return False
    spans = zip(item.storage_offsets, item.lengths, shape, strict=True)
    return all(0 <= start <= start + length <= extent for start, length, extent in spans)


class _LoadTarget:
    """One ReadItem, from the planner's resolve_tensor to its commit_tensor."""

    def __init__(self, planner: Any, item: Any, dtype: torch.dtype) -> None:
        self._planner, self._item = planner, item
        self._wanted = Box(tuple(item.storage_offsets), tuple(item.lengths))
        self._tensor = self._into = detached(planner.resolve_tensor(item))
        if self._tensor.shape != self._wanted.sizes:
            raise AssertionError(
                f"{item.storage_index}: the target is {self._tensor.shape}, not {item.lengths}"
            )
        if type(self._tensor) is not torch.Tensor or self._tensor.is_quantized:
            # A quantized tensor takes its scale from all the values at once.
            self._into = torch.empty(self._wanted.sizes, dtype=dtype, device="cpu")

    def copy(self, box: Box, values: torch.Tensor) -> torch.device | None:
        """Copy the wanted part of a box into the target.

        Returns the GPU that may still be reading it.
        """
        into = self._into
        if box != self._wanted:
            for axis, (start, size, at, length) in enumerate(zip(*box, *self._wanted, strict=True)):
                low, high = max(start, at), min(start + size, at + length)
                if low >= high:
                    return None
                values = values.narrow(axis, low - start, high - low)
                into = into.narrow(axis, low - at, high - low)
        # A blocking copy converts on the host, as stock's does, and so needs no GPU memory.
        direct = into.is_cuda and into.dtype == values.dtype and into.is_contiguous()
        direct = direct and values.is_contiguous()
        into.copy_(values, non_blocking=direct)
        return into.device if direct else None

    def commit(self) -> None:
        if self._into is not self._tensor:
            self._tensor.copy_(self._into)
        self._planner.commit_tensor(self._item, self._tensor)


#: A record's data is aligned to this from the record's start.
_ALIGNMENT = 64


@dataclass
class Record:
    file: str
    offset: int
    length: int
    key: str
    is_tensor: bool
    #: Of all its bytes, if it is sealed.
    crc: int | None = None
    #: The ReadItems that it serves. Without any, it is only checked.
    items: list[Any] = field(default_factory=list)
    layout: Layout | None = None
    #: What is wrong with it.
    problem: str = ""
    has_crc: bool = True
    #: Its targets are filled. If not, and it has no problem, it is checked but not understood.
    delivered: bool = False
    #: It is a tensor's bytes and nothing else, as in a safetensors file.
    is_bare: bool = False


class _Part(NamedTuple):
    record: Record
    #: In the file.
    offset: int
    length: int
    #: In the slab.
    at: int = 0
    #: None for a whole record, framing and all.
    box: Box | None = None
    #: The one ReadItem that a box is read for.
    item: Any = None


class Reader:
    def __init__(self, folder: StoragePath, planner: Any) -> None:
        self._folder, self._planner = folder, planner
        self._layouts = parser.Layouts()
        self._progress = Progress(f"loading {str(folder)!r}: rank 0 has read")
        #: Of the record whose boxes are arriving.
        self._target: _LoadTarget | None = None
        self._crc = 0
        self._gpus: set[torch.device | None] = set()

    def read(self, wanted: list[Record]) -> None:
        """Set each record's `problem` or `delivered`. A problem has been seen twice."""
        self._pass(sorted(wanted, key=lambda record: (record.file, record.offset)))
        failed = [(record, record.problem) for record in wanted if record.problem]
        for name in {record.file for record, _ in failed}:
            (self._folder / name).refresh()
        self._pass([record for record, _ in failed])
        if cured := [Problem(r.file, r.key, problem) for r, problem in failed if not r.problem]:
            log_passing_fault(self._folder, cured[0])

    def _pass(self, wanted: list[Record]) -> None:
        if not wanted:
            return
        total, asked, done = sum(record.length for record in wanted), 0, 0
        gpu = torch.cuda.is_initialized() and any(each.is_tensor and each.items for each in wanted)
        device = torch.device("cuda", torch.cuda.current_device()) if gpu else None
        # Two more than the threads: one to start copies from, and one that the GPU is reading.
        slabs = min(buffers.thread_count() + 2, settings.current().staging_mb * MIB // SLAB)
        slabs = min(slabs, max(total, 0) // SLAB + 1)
        threads, stalled = (
            min(slabs, buffers.thread_count()),
            f"nothing read from {str(self._folder)!r}",
        )

        def deliver_oldest() -> None:
            nonlocal done
            STORAGE.note(asked - done)
            source, parts, slab, crcs = pipeline.next_result()
            for part, crc in zip(parts, crcs, strict=True):
                STORAGE.note(part.length)
                self._deliver(source, part, crc, slab)
                done += part.length
            pipeline.release(slab, [buffers.mark(each) for each in self._gpus if each])
            self._gpus.clear()
            self._progress.log(done, total)

        with Pipeline("read", threads, STORAGE, stalled, slabs, device) as pipeline:
            for source, parts in self._plan(wanted):
                while pipeline.pending and pipeline.free < 2:
                    deliver_oldest()
                asked += sum(part.length for part in parts)
                pipeline.submit(functools.partial(self._fill, source, parts, pipeline.acquire()))
            while pipeline.pending:
                deliver_oldest()
            pipeline.finish()

    def _plan(self, wanted: list[Record]) -> Iterator[tuple[Source, list[_Part]]]:
        """Yield what goes into each slab: small records of one file, or a box of a large one."""
        for name, in_file in itertools.groupby(wanted, lambda record: record.file):
            source = (self._folder / name).source()
            parts: list[_Part] = []
            used = 0
            for record in in_file:
                record.problem, record.layout, record.delivered = "", None, False
                if not 0 <= record.offset < record.offset + record.length <= source.size:
                    record.problem = past_the_end(record.offset + record.length, source.size)
                elif record.length > SLAB:
                    yield from ((source, [part]) for part in self._cut(source, record))
                else:
                    if used + record.length > SLAB:
                        yield source, parts
                        parts, used = [], 0
                    parts.append(_Part(record, record.offset, record.length, used))
                    used += record.length + -record.length % _ALIGNMENT
            if parts:
                yield source, parts

    def _cut(self, source: Source, record: Record) -> Iterator[_Part]:
        parsed = parser.ZipRecord(source.read, record.offset, record.length)
        with suppress(Damage, Unknown), parsed:
            self._understand(record, parsed.layout() if record.is_tensor else None)
        if (layout := record.layout) is None:
            self._check(record, source, record.offset)
            return
        width = records.DTYPES[layout.dtype][1]
        # Once for each, because planners keep state from one item's resolve until its commit.
        for item in record.items or [None]:
            offset = record.offset + len(layout.head)
            for box in cut_into_boxes(layout.shape, SLAB // width):
                length = math.prod(box.sizes) * width
                yield _Part(record, offset, length, 0, box, item)
                offset += length

    @staticmethod
    def _understand(record: Record, layout: Layout | None) -> Layout | None:
        if (
            layout
            and layout.size
            and all(_lies_within(layout.shape, each) for each in record.items)
        ):
            record.layout = layout
        return record.layout

    def _fill(
        self, source: Source, parts: list[_Part], slab: Slab
    ) -> tuple[Source, list[_Part], Slab, list[int]]:
        """Read parts into a slab, on a thread. Returns also the CRC of each that is a box."""
        views = [slab.view[part.at : part.at + part.length] for part in parts]
        first = 0
        for last, part in enumerate(parts, 1):
            if last == len(parts) or parts[last].offset != part.offset + part.length:
                end = parts[first].offset + source.fill(parts[first].offset, views[first:last])
                if end < part.offset + part.length:
                    for each in parts[first:last]:
                        each.record.problem = past_the_end(part.offset + part.length, end)
                first = last
        return source, parts, slab, list(map(self._check_part, parts, views))

    def _check_part(self, part: _Part, view: memoryview) -> int:
        """Return the CRC of a box. A whole record is checked here."""
        if part.box is not None:
            return checksum(view)
        with suppress(Damage, Unknown):
            self._understand(part.record, self._layouts.of(view) if part.record.is_tensor else None)
        self._check(part.record, parser.Memory(view), 0)
        return 0

    @staticmethod
    def _check(
        record: Record, source: parser.Readable, offset: int, data_crc: int | None = None
    ) -> None:
        try:
            record.has_crc = parser.check_record(
                source, offset, record.length, record.crc, record.layout, data_crc=data_crc,
                is_bare=record.is_bare,
            )  # fmt: skip
        except Damage as damage:
            record.problem = record.problem or str(damage)
        except Unknown:
            record.has_crc = False

    def _deliver(self, source: Source, part: _Part, crc: int, slab: Slab) -> None:
        record, layout = part.record, part.record.layout
        if layout is None:
            if not record.is_tensor and not record.problem:
                for item in record.items:
                    data = io.BytesIO(slab.view[part.at : part.at + part.length])
                    self._planner.load_bytes(item, data)
                record.delivered = True
            return
        dtype = getattr(torch, layout.dtype)
        box = part.box or Box((0,) * len(layout.shape), layout.shape)
        last = part.offset + part.length >= record.offset + len(layout.head) + layout.size
        if part.box:
            self._crc = join_crcs(self._crc, crc, part.length) if any(box.starts) else crc
            if last:
                self._check(record, source, record.offset, self._crc)
        if not record.items:
            return
        values = slab.values(part.at + (0 if part.box else len(layout.head)), dtype, box.sizes)
        for item in [part.item] if part.box else record.items:
            target = self._target = self._target or _LoadTarget(self._planner, item, dtype)
            self._gpus.add(target.copy(box, values))
            if last:
                self._target, record.delivered = None, True
                target.commit()
