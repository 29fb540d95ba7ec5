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
from dataclasses import dataclass, field
from queue import Empty
from typing import Any, NamedTuple

import torch

from .. import settings, threads
from ..format import parser, records
from ..format.parser import WRONG_CRC, Damage, Layout
from ..progress import STORAGE, Ticker
from ..storage.source import Source
from ..storage.verify import past_the_end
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
    #: The ReadItems that it serves.
    items: list[Any] = field(default_factory=list)
    layout: Layout | None = None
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
        self._second_look = False
        #: Of the record whose boxes are arriving.
        self._target: Target | None = None
        self._crc = 0
        self._gpus: set[torch.device | None] = set()

    def read(self, wanted: list[Record]) -> None:
        """Sets each record's `problem` or `delivered`. A problem has been seen twice."""
        self._pass(sorted(wanted, key=lambda record: (record.file, record.offset)))
        self._second_look = True
        self._pass([record for record in wanted if record.problem])

    def _pass(self, wanted: list[Record]) -> None:
        total, done = sum(record.length for record in wanted), 0
        gpu = torch.cuda.is_initialized() and any(record.is_tensor for record in wanted)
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
                if self._second_look:
                    source.drop_cache(record.offset, record.length)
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
        try:
            with parser.Record(source.read, record.offset, record.length) as parsed:
                layout = self._understand(record, parsed.layout() if record.is_tensor else None)
                if layout is None:
                    record.has_crc = parsed.check(STORAGE.note)
                    return
        except Damage as damage:
            record.problem = str(damage)
            return
        width = records.DTYPES[layout.dtype][1]
        # Once for each, because planners keep state from one item's resolve until its commit.
        for item in record.items:
            offset = record.offset + len(layout.head)
            for box in boxes.cut(layout.shape, SLAB // width):
                length = math.prod(box.sizes) * width
                yield _Part(record, offset, length, 0, box, item)
                offset += length

    @staticmethod
    def _understand(record: Record, layout: Layout | None) -> Layout | None:
        if layout and layout.size and all(boxes.holds(layout.shape, each) for each in record.items):
            record.layout, record.has_crc = layout, layout.crc is not None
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
        record = part.record
        if part.box is not None:
            return records.checksum(view)
        layouts = parser.Layouts() if self._second_look else self._layouts
        try:
            if layout := self._understand(record, layouts.of(view) if record.is_tensor else None):
                return records.checksum(view[len(layout.head) : len(layout.head) + layout.size])
            with parser.Record.of(view) as parsed:
                record.has_crc = parsed.check()
        except Damage as damage:
            record.problem = record.problem or str(damage)
        return 0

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
        first = not any(box.starts)
        last = part.offset + part.length >= record.offset + len(layout.head) + layout.size
        self._crc = crc if first else records.join_crcs(self._crc, crc, part.length)
        if last and layout.crc not in (None, self._crc):
            record.problem = record.problem or WRONG_CRC
        values = slab.values(part.at + (0 if part.box else len(layout.head)), dtype, box.sizes)
        for item in [part.item] if part.box else record.items:
            target = self._target = self._target or Target(self._planner, item, dtype)
            self._gpus.add(target.copy(box, values))
            if last:
                self._target, record.delivered = None, True
                target.commit()
