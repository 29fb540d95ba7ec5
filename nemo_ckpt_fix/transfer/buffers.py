"""The host memory through which tensors move between the GPU and storage.

It comes in equal slabs, pinned where possible, which a pool keeps for the next save while memory
allows. A pipeline passes a ring of slabs between threads, in either direction. The functions that
wait for the GPU keep those copies in order with the caller's own work.
"""

import ctypes
import functools
import mmap
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, cast

import torch

from .. import deadlines, log, settings
from ..deadlines import Progress
from ..format import records
from ..settings import MIB
from ..undo import holding

SLAB = 16 * MIB
_PORTABLE = 1  # cudaHostRegisterPortable


class Slab:
    """A block of host memory.

    torch's pinned allocator would round its size up, and never give it back.
    """

    pinned = False

    def __init__(self) -> None:
        # Shared, as CUDA's own pinned memory is: after a data loader's fork, a private mapping
        # would be copied on write and the GPU would go on filling the old pages.
        self._memory = mmap.mmap(-1, SLAB)
        with torch.inference_mode(False):  # A later save may fill it outside that mode.
            self.tensor = torch.frombuffer(self._memory, dtype=torch.uint8)
        self.view = memoryview(self._memory)
        self._typed = functools.cache(self.tensor.view)

    def values(self, at: int, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
        """Return a tensor of the bytes from `at` on, which is a multiple of the dtype's size."""
        return self._typed(dtype).as_strided(shape, records.strides(shape), at // dtype.itemsize)

    def pin(self) -> bool:
        address = self.tensor.data_ptr()
        ctypes.memset(address, 0, SLAB)  # The driver would fault the pages in under its lock.
        self.pinned = int(torch.cuda.cudart().cudaHostRegister(address, SLAB, _PORTABLE)) == 0
        if self.pinned:
            held = self._memory, address, os.getpid(), torch.cuda.current_device()
            weakref.finalize(self, _unpin, *held).atexit = False
        return self.pinned


def _unpin(keep_mapped: Any, address: int, owner: int, gpu: int) -> None:
    if os.getpid() == owner:
        with torch.cuda.device(gpu):  # Any thread may drop a slab.
            torch.cuda.cudart().cudaHostUnregister(address)


class SlabPool:
    """Keeps pinned slabs for the next save, because pinning is slower than copying."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        # A child must not reuse slabs: they are the very memory that its parent will reuse.
        self._lock = threading.RLock()  # A signal's handler may save.
        self._free: list[Slab] = []
        self._largest = 0

    def take(self, count: int, device: torch.device | None) -> list[Slab]:
        """Take slabs that nobody else can see, pinned for `device` if it is a GPU."""
        with holding(self._lock):
            self._largest = max(self._largest, count)
            kept, self._free = self._free[:count], self._free[count:]
        fresh = [Slab() for _ in range(count - len(kept))]
        if device is not None and device.type == "cuda" and fresh:
            _pin(fresh, device)
        return kept + fresh

    def give(self, slabs: list[Slab]) -> None:
        """Keep slabs for the next save.

        No thread and no GPU copy may still be able to reach them.
        """
        pinned, keep_mb = [slab for slab in slabs if slab.pinned], settings.current().keep_mb
        with holding(self._lock):
            limit = self._largest if keep_mb is None else keep_mb * MIB // SLAB
            self._free += pinned[: max(limit - len(self._free), 0)]
        if self._free and is_memory_short():
            log.warn_once("rank %d: memory is short, so no buffers are kept", log.rank())
            self.release()

    def release(self) -> int:
        with holding(self._lock):
            freed, self._free, self._largest = self._free, [], 0
        return len(freed) * SLAB


def _pin(slabs: list[Slab], device: torch.device) -> None:
    failed = threading.Event()

    def pin(slab: Slab) -> None:
        try:
            with torch.cuda.device(device):
                if failed.is_set() or not slab.pin():
                    failed.set()
        except RuntimeError:
            failed.set()

    # On other threads even for one slab: CUDA keeps a failure as the calling thread's last
    # error, and the training loop's next kernel launch would report it as its own.
    deadlines.run_all("pin", [functools.partial(pin, slab) for slab in slabs], thread_count())
    if failed.is_set():
        log.logger.warning("rank %d: cannot pin host memory; copying without it", log.rank())


POOL = SlabPool()

_RANKS_ON_NODE = (
    "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE",
)  # fmt: skip


def thread_count() -> int:
    """Return this rank's share of the node's cores, from 2 to 16."""
    # Slurm writes "8(x4)" or "8,7".
    counts = (os.environ.get(name, "").split("(")[0].split(",")[0] for name in _RANKS_ON_NODE)
    neighbours = next((int(count) for count in counts if count.isdigit()), 1) or 1
    share = min(len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // neighbours)
    return settings.current().threads or min(max(share, 2), 16)


def ring_size() -> int:
    """Return how many slabs a streaming copy may use."""
    return min(thread_count(), settings.current().staging_mb * MIB // SLAB)


def mark(gpu: torch.device) -> torch.cuda.Event:
    """Record an event behind the copies started so far. Waiting for it sleeps rather than spins."""
    event = torch.cuda.Event(blocking=True)
    event.record(torch.cuda.current_stream(gpu))
    return event


def detached(tensor: torch.Tensor) -> torch.Tensor:
    """Detach a tensor only if it needs it, since any call into torch hands the GIL over."""
    return tensor if type(tensor) is torch.Tensor and not tensor.requires_grad else tensor.detach()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a contiguous tensor's memory as a flat uint8 view."""
    flat = tensor if tensor.stride() == (1,) else tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8)


def host_view(tensor: torch.Tensor) -> memoryview:
    """Return a contiguous CPU tensor's memory. The caller keeps the tensor alive."""
    size = tensor.numel() * tensor.element_size()
    return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr())).cast("B")


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a compact CPU copy that is made without allocating on the GPU."""
    tensor = tensor.detach()
    if type(tensor) is not torch.Tensor:
        # Quantized subclasses, such as Transformer Engine's, cannot be moved to the CPU.
        quantized = tensor.is_cuda and "dequantize" in vars(type(tensor))
        # Their kernels run on the thread's current GPU, wherever the tensor is.
        with torch.cuda.device_of(tensor):
            host = (tensor.dequantize() if quantized else tensor).to("cpu", copy=True)
        # A subclass need not honour `copy`.
        return host.clone() if tensor.is_cpu and type(host) is torch.Tensor else host
    if tensor.is_cuda and tensor.layout == torch.strided and not tensor.is_contiguous():
        span = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        flat = tensor.as_strided((span,), (1,)).cpu()
        return flat.as_strided(tensor.shape, tensor.stride()).contiguous()
    return tensor.to("cpu", copy=True)


class Pipeline(deadlines.Pool):
    """Threads, and a ring of slabs that they and the caller pass between them.

    Every wait ends once `work` has stood still for the deadline, with `stalled` as its message.
    """

    def __init__(
        self, name: str, size: int, work: Progress, stalled: str, slabs: int = 0,
        device: torch.device | None = None,
    ) -> None:  # fmt: skip
        self._work, self._stalled = work, stalled
        self._free: SimpleQueue[tuple[Slab, Sequence[torch.cuda.Event]]] = SimpleQueue()
        for slab in POOL.take(slabs, device):
            self.release(slab)
        work.note()
        super().__init__(name, size, work.deadline)

    @property
    def free(self) -> int:
        return self._free.qsize()

    def acquire(self) -> Slab:
        """Wait for a slab that neither a thread nor a GPU is using."""
        slab, copies = self._wait(functools.partial(deadlines.collect, self._free, self._deadline))
        for copy in copies:
            copy.synchronize()
        return cast(Slab, slab)

    def release(self, slab: Slab, copies: Sequence[torch.cuda.Event] = ()) -> None:
        """Give a slab back. `copies` are those that a GPU has yet to make from it."""
        self._free.put((slab, copies))

    def next_result(self) -> Any:
        return self._wait(super().next_result)

    def finish(self) -> None:
        """Wait for all work, and keep the slabs. After an error they may be in use, and are not."""
        self.results()
        POOL.give([self.acquire() for _ in range(self.free)])
        self._work.note()

    def _wait(self, wait: Callable[[], Any]) -> Any:
        try:
            return wait()
        except Empty:
            raise TimeoutError(f"{self._stalled} for {deadlines.timeout():g} s") from None


_CAPTURE_MODE_RELAXED = 2


def wait_for_gpus() -> None:
    """Wait for every stream of every GPU that this process uses.

    Where a tensor lies does not say what is producing it: one in host memory may be the target of
    a copy that is still queued. That may be behind a collective which never ends.
    """
    if not torch.cuda.is_initialized():
        return
    try:
        deadlines.within(deadlines.timeout(), _synchronize)
    except TimeoutError as error:
        raise TimeoutError(f"the GPU has not finished its queued work: {error}") from None


def _synchronize() -> None:
    # Waiting for a GPU that has no context would make one. torch has no public way to ask.
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", torch.cuda.memory_reserved)
    for gpu in filter(has_context, range(torch.cuda.device_count())):
        torch.cuda.synchronize(gpu)


def current_gpu() -> int | None:
    """Return the caller's GPU, for a thread of ours that would otherwise make a context on 0."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None


def ignore_graph_captures() -> None:
    """Keep this thread's CUDA calls from failing a graph capture on another thread."""
    if torch.cuda.is_initialized() and torch.version.cuda:
        mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


MEMINFO, OWN_CGROUPS, CGROUPS = map(Path, ("/proc/meminfo", "/proc/self/cgroup", "/sys/fs/cgroup"))

#: Memory is short once less than this share of it can be had.
_RESERVE = 0.1
#: By a cgroup's controllers: its files of the limit and the usage, and how its totals' names begin.
_VERSIONS = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def is_memory_short() -> bool:
    return any(available < _RESERVE * total for available, total in (*_host(), *_cgroups()))


def _numbers(file: Path) -> dict[str, int]:
    found = re.findall(r"^(\w+):? +(\d+)", file.read_text(), re.MULTILINE)
    return {name: int(value) for name, value in found}


def _host() -> Iterator[tuple[int, int]]:
    with suppress(OSError, KeyError):
        numbers = _numbers(MEMINFO)
        yield numbers["MemAvailable"], numbers["MemTotal"]


def _cgroups() -> Iterator[tuple[int, int]]:
    """Yield what is available and the limit, for each cgroup that holds us and has one."""
    with suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in _VERSIONS:
                # Slurm limits a parent, and a container sees its own cgroup as the root.
                for each in (own := Path(path.lstrip("/")), *own.parents):
                    yield from _cgroup(CGROUPS / controllers / each, *_VERSIONS[controllers])


def _cgroup(folder: Path, limit: str, usage: str, prefix: str) -> Iterator[tuple[int, int]]:
    with suppress(OSError, ValueError, KeyError):  # A limit of "max" is no number.
        total, used = (int((folder / name).read_text()) for name in (limit, usage))
        numbers = _numbers(folder / "memory.stat")
        cached = numbers[f"{prefix}active_file"] + numbers[f"{prefix}inactive_file"]
        yield total - used + cached, total
