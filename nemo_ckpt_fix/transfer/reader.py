"""Reads one rank's share of one load. Threads read and check, while the caller's copies.

The planner is only ever called on the caller's thread, and so on the caller's CUDA stream.
"""

import functools
import io
import itertools
import math
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty
from typing import Any, NamedTuple

import torch

from .. import settings, threads
from ..errors import Damage, Unknown
from ..format import parser, records
from ..format.parser import Layout, past_the_end
from ..progress import STORAGE, Ticker
from ..storage.report import Problem, log_passing_fault
from ..storage.source import Source, refresh
from . import boxes, buffers
from .boxes import Box, Target
from .buffers import POOL, SLAB, Slab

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
    #: What follows the data of a sealed record that is read in boxes.
    tail: bytes = b""
    #: What is wrong with it.
    problem: str = ""
    has_crc: bool = True
    #: Its targets are filled. If not, and it has no problem, it is checked but not understood.
    delivered: bool = False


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
    def __init__(self, folder: str, planner: Any, stall: float) -> None:
        self._folder, self._planner, self._stall = folder, planner, stall
        self._layouts = parser.Layouts()
        self._ticker = Ticker(f"loading {folder!r}: rank 0 has read")
        #: Of the record whose boxes are arriving.
        self._target: Target | None = None
        self._crc = 0
        self._gpus: set[torch.device | None] = set()

    def read(self, wanted: list[Record]) -> None:
        """Sets each record's `problem` or `delivered`. A problem has been seen twice."""
        self._pass(sorted(wanted, key=lambda record: (record.file, record.offset)))
        failed = [(record, record.problem) for record in wanted if record.problem]
        for name in {record.file for record, _ in failed}:
            refresh(os.path.join(self._folder, name))
        self._pass([record for record, _ in failed])
        if cured := [Problem(r.file, r.key, problem) for r, problem in failed if not r.problem]:
            log_passing_fault(self._folder, cured[0])

    def _pass(self, wanted: list[Record]) -> None:
        total, done = sum(record.length for record in wanted), 0
        gpu = torch.cuda.is_initialized() and any(each.is_tensor and each.items for each in wanted)
        device = torch.device("cuda", torch.cuda.current_device()) if gpu else None
        # Two more than the threads: one to start copies from, and one that the GPU is reading.
        most = min(buffers.thread_count() + 2, settings.current().staging_mb * settings.MIB // SLAB)
        free = POOL.take(min(most, max(total, 0) // SLAB + 1) if wanted else 0, device)
        copying: deque[tuple[Slab, list[torch.cuda.Event]]] = deque()
        busy: deque[tuple[Slab, list[_Part], threads.Outcome]] = deque()

        def deliver_oldest() -> None:
            nonlocal done
            STORAGE.note(sum(part.length for _, parts, _ in busy for part in parts))
            slab, parts, outcome = busy.popleft()
            for part, crc in zip(parts, self._wait(outcome), strict=True):
                STORAGE.note(part.length)
                self._deliver(part, crc, slab)
                done += part.length
            copying.append((slab, [buffers.mark(each) for each in self._gpus if each]))
            self._gpus.clear()
            self._ticker.tick(done, total)

        def free_oldest() -> None:
            while busy and len(copying) < 2:
                deliver_oldest()
            slab, events = copying.popleft()
            for event in events:
                event.synchronize()
            free.append(slab)

        with threads.pool(min(len(free), buffers.thread_count()), "read") as submit:
            for source, parts in self._plan(wanted):
                if not free:
                    free_oldest()
                fill = functools.partial(self._fill, source, parts, slab := free.pop())
                busy.append((slab, parts, submit(fill)))
            while busy or copying:
                free_oldest()
        POOL.give(free)  # Not after an error, when a thread or the GPU may still be using them.

    def _wait(self, outcome: threads.Outcome) -> Any:
        deadline = STORAGE.until + self._stall
        try:
            return threads.collect(outcome, lambda: deadline)
        except Empty:
            raise TimeoutError(
                f"nothing read from {self._folder!r} for {self._stall:g} s"
            ) from None

    def _plan(self, wanted: list[Record]) -> Iterator[tuple[Source, list[_Part]]]:
        """What goes into each slab: small records of one file, or one box of a large one."""
        for name, in_file in itertools.groupby(wanted, lambda record: record.file):
            source = Source(os.path.join(self._folder, name))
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
        parsed = parser.Record(source.read, record.offset, record.length)
        with suppress(Damage, Unknown), parsed:
            self._understand(record, parsed.layout() if record.is_tensor else None)
        if (layout := record.layout) is None:
            self._check_slowly(record, source.read, record.offset)
            return
        if record.crc is not None:
            end = len(layout.head) + layout.size
            record.tail = source.read(record.offset + end, record.length - end)
        width = records.DTYPES[layout.dtype][1]
        # Once for each, because planners keep state from one item's resolve until its commit.
        for item in record.items or [None]:
            offset = record.offset + len(layout.head)
            for box in boxes.cut(layout.shape, SLAB // width):
                length = math.prod(box.sizes) * width
                yield _Part(record, offset, length, 0, box, item)
                offset += length

    @staticmethod
    def _understand(record: Record, layout: Layout | None) -> Layout | None:
        if layout and layout.size and all(boxes.holds(layout.shape, each) for each in record.items):
            record.layout, record.has_crc = layout, (record.crc, layout.crc) != (None, None)
        return record.layout

    def _fill(self, source: Source, parts: list[_Part], slab: Slab) -> list[int]:
        """On a thread. Returns the CRC of each part's data."""
        views = [slab.view[part.at : part.at + part.length] for part in parts]
        first = 0
        for last, part in enumerate(parts, 1):
            if last == len(parts) or parts[last].offset != part.offset + part.length:
                end = parts[first].offset + source.fill(parts[first].offset, views[first:last])
                for each in parts[first:last] if end < part.offset + part.length else ():
                    each.record.problem = past_the_end(part.offset + part.length, end)
                first = last
        return [self._check(part, view) for part, view in zip(parts, views, strict=True)]

    def _check(self, part: _Part, view: memoryview) -> int:
        """Return the CRC of a box. A whole record is checked here."""
        record = part.record
        if part.box is not None:
            return records.checksum(view)
        with suppress(Damage, Unknown):
            self._understand(record, self._layouts.of(view) if record.is_tensor else None)
        if record.crc is not None:
            passes = records.checksum(view) == record.crc
        elif layout := record.layout:
            data = view[len(layout.head) : len(layout.head) + layout.size]
            passes = layout.crc is None or records.checksum(data) == layout.crc
        else:
            passes = False
        if not passes:
            self._check_slowly(record, lambda at, size: bytes(view[at : at + size]), 0)
        return 0

    @staticmethod
    def _check_slowly(record: Record, read: parser.Read, offset: int) -> None:
        try:
            record.has_crc = parser.check_record(read, offset, record.length, record.crc)
        except Damage as damage:
            record.problem = record.problem or str(damage)
        except Unknown:
            record.has_crc = False

    def _check_boxes(self, record: Record, layout: Layout) -> None:
        """Check a large record, once the CRC of all its data is known."""
        problem = "" if layout.crc in (None, self._crc) else parser.WRONG_CRC
        if record.crc is not None:
            crc = records.record_crc(layout.head, layout.size, self._crc, record.tail)
            problem = "" if crc == record.crc else problem or parser.NOT_AS_SEALED
        record.problem = record.problem or problem

    def _deliver(self, part: _Part, crc: int, slab: Slab) -> None:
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
            self._crc = records.join_crcs(self._crc, crc, part.length) if any(box.starts) else crc
            if last:
                self._check_boxes(record, layout)
        if not record.items:
            return
        values = slab.values(part.at + (0 if part.box else len(layout.head)), dtype, box.sizes)
        for item in [part.item] if part.box else record.items:
            target = self._target = self._target or Target(self._planner, item, dtype)
            self._gpus.add(target.copy(box, values))
            if last:
                self._target, record.delivered = None, True
                target.commit()
