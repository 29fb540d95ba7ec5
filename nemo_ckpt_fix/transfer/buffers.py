"""Host memory for copies from the GPU: equal slabs, pinned where possible, and a bounded pool."""

import ctypes
import functools
import mmap
import os
import threading
import weakref
from typing import Any

import torch

from .. import log, settings, threads
from ..format import records
from ..settings import MIB
from ..undo import holding
from . import memory

SLAB = 16 * MIB
_PORTABLE = 1  # cudaHostRegisterPortable


class Slab:
    """Not from torch's pinned allocator, which rounds sizes up and never gives memory back."""

    pinned = False

    def __init__(self) -> None:
        # Shared, as CUDA's own pinned memory is: after a data loader's fork, a private mapping
        # would be copied on write and the GPU would go on filling the old pages.
        self._memory = mmap.mmap(-1, SLAB)
        with torch.inference_mode(False):  # Or a later save outside that mode could not fill it.
            self.tensor = torch.frombuffer(self._memory, dtype=torch.uint8)
        self.view = memoryview(self._memory)
        self._typed = functools.cache(self.tensor.view)

    def values(self, at: int, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
        """A tensor of the bytes from `at` on, which has to be a multiple of the dtype's size."""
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


class Pool:
    """Pinning is slower than copying, so pinned slabs are kept for the next save."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        # A child must not reuse slabs: they are the very memory that its parent will reuse.
        self._lock = threading.RLock()  # A signal's handler may save.
        self._free: list[Slab] = []
        self._largest = 0

    def take(self, count: int, device: torch.device | None) -> list[Slab]:
        """Slabs that nobody else can see, pinned for `device` if it is a GPU."""
        with holding(self._lock):
            self._largest = max(self._largest, count)
            kept, self._free = self._free[:count], self._free[count:]
        fresh = [Slab() for _ in range(count - len(kept))]
        if device is not None and device.type == "cuda" and fresh:
            _pin(fresh, device)
        return kept + fresh

    def give(self, slabs: list[Slab]) -> None:
        """Only for slabs that no thread and no GPU copy can still reach."""
        pinned, keep_mb = [slab for slab in slabs if slab.pinned], settings.current().keep_mb
        with holding(self._lock):
            limit = self._largest if keep_mb is None else keep_mb * MIB // SLAB
            self._free += pinned[: max(limit - len(self._free), 0)]
        if self._free and memory.is_short():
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
    threads.run_all("pin", [functools.partial(pin, slab) for slab in slabs], thread_count())
    if failed.is_set():
        log.logger.warning("rank %d: cannot pin host memory; copying without it", log.rank())


POOL = Pool()

_RANKS_ON_NODE = (
    "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE",
)  # fmt: skip


def thread_count() -> int:
    """This rank's share of the node's cores, from 2 to 16."""
    # Slurm writes "8(x4)" or "8,7".
    counts = (os.environ.get(name, "").split("(")[0].split(",")[0] for name in _RANKS_ON_NODE)
    neighbours = next((int(count) for count in counts if count.isdigit()), 1) or 1
    share = min(len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // neighbours)
    return settings.current().threads or min(max(share, 2), 16)


def ring_size() -> int:
    """How many slabs a streaming copy may use."""
    return min(thread_count(), settings.current().staging_mb * MIB // SLAB)


def mark(gpu: torch.device) -> torch.cuda.Event:
    """An event behind the copies started so far. Waiting for it sleeps rather than spins."""
    event = torch.cuda.Event(blocking=True)
    event.record(torch.cuda.current_stream(gpu))
    return event


def detached(tensor: torch.Tensor) -> torch.Tensor:
    """Any call into torch hands the GIL over, and most tensors need none."""
    return tensor if type(tensor) is torch.Tensor and not tensor.requires_grad else tensor.detach()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's memory as a flat uint8 view."""
    flat = tensor if tensor.stride() == (1,) else tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8)


def host_view(tensor: torch.Tensor) -> memoryview:
    """A contiguous CPU tensor's memory. The caller keeps the tensor alive."""
    size = tensor.numel() * tensor.element_size()
    return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr())).cast("B")


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A compact CPU copy that is made without allocating on the GPU."""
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
