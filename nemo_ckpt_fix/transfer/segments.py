"""Partitions a rank's items into files, and cuts each file into segments of at most one slab."""

import ctypes
import heapq
import io
import itertools
import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch

from .. import settings
from ..format import records
from ..format.records import checksum
from ..settings import MIB
from . import buffers
from .buffers import SLAB, Slab


class Deferred(NamedTuple):
    """A tensor that takes memory to make, and so is made only when its turn to be written comes."""

    make: Callable[[], torch.Tensor | bytes]
    size: int
    #: What it makes is a copy on the host, which nobody else sees.
    is_copy: bool = False


class Copied(NamedTuple):
    """A plain tensor that lies in a snapshot already."""

    framing: records.Framing
    #: Its bytes, in one stretch for each slab that has some.
    views: list[memoryview | bytes]


#: A tensor, or a record that is already serialized.
Item = torch.Tensor | Deferred | Copied | bytes
#: A plain tensor or some of its bytes; any other tensor, for torch.save; a finished record; or,
#: once copied to the host, where in a slab it lies.
Data = Item | slice | memoryview
#: Starts copying tensors into a slab, end to end. They are of these sizes.
Copy = Callable[[list[Any], list[int], Slab], None]

_DTYPES = {getattr(torch, name): name for name in records.DTYPES}
_MAX_IN_A_BATCH = 8
_MIN_FILE = 64 * MIB
_MAX_FILES = 8
_MAX_FILES_IN_ALL = 8192

_making = threading.Lock()


@dataclass(slots=True)
class Piece:
    """Some or all of one item."""

    key: object
    source: Data
    #: None if the source is, or becomes, a whole record.
    framing: records.Framing | None = None
    size: int = 0
    first: bool = True
    last: bool = True


class Prepared(NamedTuple):
    piece: Piece
    data: memoryview | bytes
    crc: int


@dataclass
class Segment:
    pieces: list[Piece] = field(default_factory=list)
    #: Bytes of plain tensors, which is what a slab has to hold.
    size: int = 0
    #: The GPU that some of those are on.
    gpu: torch.device | None = None
    #: The snapshot. If the pieces have their own views of it, only the first of those.
    memory: memoryview | bytes = b""

    @property
    def needs_slab(self) -> bool:
        """Say whether it has plain tensors that lie in no snapshot."""
        return bool(self.size) and not self.memory

    @property
    def needs_gpu(self) -> bool:
        sources = (piece.source for piece in self.pieces)
        return any(isinstance(each, Deferred) or getattr(each, "is_cuda", 0) for each in sources)

    def flatten(self) -> None:
        """View the plain tensors as bytes, as a copy needs them.

        A snapshot does this while the copies of earlier segments are running.
        """
        for piece in self.pieces:
            if piece.framing and piece.first and piece.last:
                piece.source = buffers.as_bytes(cast(torch.Tensor, piece.source))

    def snapshot(self, slab: Slab | None, copy: Copy) -> None:
        """Start copying every value, and drop the tensors. The caller waits for the GPU."""
        plain = [piece for piece in self.pieces if piece.framing]
        if slab:
            self.flatten()
            for piece, place in zip(plain, _place(plain, slab, copy), strict=True):
                piece.source = place
            self.memory = slab.view[: self.size]
        for piece in self.pieces:
            if isinstance(piece.source, torch.Tensor):
                piece.source = buffers.to_host(piece.source)

    def prepare(self, slab: Slab | None) -> list[Prepared]:
        """Return each piece's bytes and CRC.

        Without a snapshot, plain tensors are first copied to `slab`, even from the host: another
        thread may change them between the CRC and the write.
        """
        sources = [piece.source for piece in self.pieces]
        memory = self.memory
        if self.needs_slab:
            assert slab is not None
            plain = [each for each in self.pieces if each.framing]
            places = iter(_place(plain, slab, copy_now if self.gpu else _copy_on_the_host))
            sources = [next(places) if piece.framing else piece.source for piece in self.pieces]
            memory = slab.view
            if self.gpu:
                buffers.mark(self.gpu).synchronize()
        prepared = []
        for piece, source in zip(self.pieces, sources, strict=True):
            if isinstance(source, slice | memoryview):
                data = memory[source] if isinstance(source, slice) else source
                prepared.append(Prepared(piece, data, checksum(data)))
            else:
                prepared.append(_serialize(piece, _private_copy(source)))
        return prepared

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "memory": bytes(self.memory)}


def copy_now(sources: list[Any], sizes: list[int], slab: Slab) -> None:
    """Start copying tensors into a slab, in one call: each would have to win the GIL back."""
    torch._foreach_copy_(slab.tensor[: sum(sizes)].split(sizes), sources, non_blocking=True)


def _copy_on_the_host(sources: list[Any], sizes: list[int], slab: Slab) -> None:
    """Copy host tensors into a slab.

    copy_() would start a team of OpenMP threads from each of ours.
    """
    at = slab.tensor.data_ptr()
    for source, size in zip(sources, sizes, strict=True):
        ctypes.memmove(at, source.data_ptr(), size)
        at += size


def _place(plain: list[Piece], slab: Slab, copy: Copy) -> list[slice]:
    sizes = [piece.size for piece in plain]
    copy([piece.source for piece in plain], sizes, slab)
    ends = list(itertools.accumulate(sizes))
    return list(map(slice, [0, *ends], ends))


def _private_copy(item: Any) -> torch.Tensor | bytes:
    """Bring an item to host memory that nobody else sees."""
    if isinstance(item, Deferred):
        if item.is_copy:
            return item.make()
        # One at a time, as planners expect and as a full GPU needs. The job has the deadline.
        with _making:
            return _private_copy(item.make())
    return item if isinstance(item, bytes) else buffers.to_host(item)


def _serialize(piece: Piece, copy: torch.Tensor | bytes) -> Prepared:
    """Make a record of an item that was no plain tensor. Its private copy is used up."""
    if isinstance(copy, bytes):
        return Prepared(piece, copy, checksum(copy))
    if is_plain(copy):
        data = buffers.host_view(copy)
        return Prepared(piece_of(piece.key, copy), data, checksum(data))
    # torch.save may leave the stream and the tensor in a reference cycle, and the collector is
    # paused. So both are emptied.
    with io.BytesIO() as stream:
        torch.save(copy, stream)
        record = stream.getvalue()
    if type(copy) is torch.Tensor and copy.layout == torch.strided:
        copy.untyped_storage().resize_(0)
    return Prepared(piece, record, checksum(record))


def piece_of(key: object, item: Item, shape: tuple[int, ...] | None = None) -> Piece:
    """Make one piece of all of an item.

    `shape` is the one to save a tensor with, if not its own.
    """
    if isinstance(item, bytes):
        return Piece(key, item, None, len(item))
    if isinstance(item, Deferred):
        return Piece(key, item, None, item.size)
    if isinstance(item, Copied):
        return Piece(key, item, item.framing, sum(map(len, item.views)))
    item = buffers.detached(item)
    if not is_plain(item):
        size = item.numel() * item.element_size()
        return Piece(key, item if shape is None else item.view(shape), None, size)
    framing = records.framing(_DTYPES[item.dtype], item.shape if shape is None else shape)
    return Piece(key, item, framing, item.nbytes)


def file_count(nbytes: int, world: int) -> int:
    """Return how many files to write.

    Writes to one file take turns, but a file system wants few files.
    """
    threads = buffers.thread_count()
    most = min(max(threads // 2, min(threads, 4), 2), _MAX_FILES, _MAX_FILES_IN_ALL // world)
    return settings.current().files or max(min(most, nbytes // _MIN_FILE), 1)


def partition(pieces: Sequence[Piece], files: int) -> list[list[Piece]]:
    """Share the pieces out evenly. Where there are too few, some shares are empty."""
    shares: list[list[Piece]] = [[] for _ in range(files)]
    loads = [(0, index) for index in range(files)]
    for piece in sorted(pieces, key=operator.attrgetter("size"), reverse=True):
        load, index = loads[0]
        shares[index].append(piece)
        heapq.heapreplace(loads, (load + piece.size, index))
    return shares


def is_plain(tensor: torch.Tensor) -> bool:
    """Say whether the tensor's memory, as it lies, is all there is to save."""
    return (
        type(tensor) is torch.Tensor
        and tensor.dtype in _DTYPES
        and tensor.layout == torch.strided
        and (tensor.is_cuda or tensor.is_cpu)
        and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and tensor.is_contiguous()
        and tensor.numel() > 0
    )


def cut(pieces: Sequence[Piece]) -> list[Segment]:
    segments, unusual = [last := Segment()], []
    copied = _group_copied([piece for piece in pieces if type(piece.source) is Copied])
    for piece in pieces:
        source: Any = piece.source
        if type(source) is Copied:
            continue
        if piece.framing is None:
            if isinstance(source, bytes):
                last.pieces.append(piece)
            else:
                # A segment each, so that no thread holds more than one serialized tensor.
                unusual.append(Segment([piece]))
            continue
        gpu, start = source.device if source.is_cuda else None, 0
        while start < piece.size:
            if last.size == SLAB or (gpu and last.gpu and gpu != last.gpu):
                segments.append(last := Segment())
            stop, part = min(start + SLAB - last.size, piece.size), piece
            if stop - start < piece.size:
                ends = start == 0, stop == piece.size
                source = source if start else buffers.as_bytes(source)
                part = Piece(piece.key, source[start:stop], piece.framing, stop - start, *ends)
            last.pieces.append(part)
            last.size += part.size
            last.gpu, start = gpu or last.gpu, stop
    # Even a file of nothing needs a segment, with which it is created.
    return copied + [segment for segment in segments if segment.pieces] + unusual or [Segment()]


def _group_copied(pieces: list[Piece]) -> list[Segment]:
    """Put tensors that lie in a snapshot into segments of about one slab."""
    segments: list[Segment] = []
    for piece in pieces:
        views = cast(Copied, piece.source).views
        for number, view in enumerate(views):
            if not segments or segments[-1].size >= SLAB:
                segments.append(Segment(memory=view))
            ends = number == 0, number == len(views) - 1
            segments[-1].pieces.append(Piece(piece.key, view, piece.framing, len(view), *ends))
            segments[-1].size += len(view)
    return segments


def batches(segments: list[Segment]) -> list[list[Segment]]:
    """Group segments into writes.

    Each write costs training a turn at the GIL, so a snapshot goes in large batches. Anything else
    holds a slab or a serialized tensor meanwhile, and goes alone.
    """
    found: list[list[Segment]] = []
    for segment in segments:
        if found and found[-1][0].memory and segment.memory and len(found[-1]) < _MAX_IN_A_BATCH:
            found[-1].append(segment)
        else:
            found.append([segment])
    return found
