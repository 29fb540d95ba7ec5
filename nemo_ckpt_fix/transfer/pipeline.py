"""The one way in which data moves between tensors and storage: through slabs, on threads."""

import functools
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Any, cast

import torch

from .. import progress, threads
from ..progress import Progress
from .buffers import POOL, Slab


class Pipeline(threads.Pool):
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
        slab, copies = self._wait(functools.partial(threads.collect, self._free, self._deadline))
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
            raise TimeoutError(f"{self._stalled} for {progress.timeout():g} s") from None
