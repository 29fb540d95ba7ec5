"""Names the ranks that a long round waits for, and tells a slow rank from a dead one.

It touches the store only once a call is long.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import Empty
from typing import Any, NamedTuple

from ..log import logger
from ..progress import STORAGE
from ..threads import Outcome, try_to_start, within
from ..undo import Finally
from .generation import BRIEFLY


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0-7, 12", kept short."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    names = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:16]]
    one = len(runs) == 1 and runs[0][0] == runs[0][1]
    return f"{'rank' if one else 'ranks'} {', '.join(names)}{', ...' if len(runs) > 16 else ''}"


class Wait(NamedTuple):
    round: int
    step: str
    since: float


def _arrives(signal: Outcome, seconds: float) -> bool:
    with suppress(Empty):
        signal.get(timeout=seconds)
        return True
    return False


class Monitor:
    def __init__(self, store: Any, ranks: Sequence[int], rank: int) -> None:
        self._store, self._ranks, self._rank = store, ranks, rank
        self._watching = False
        self._beats = 0
        #: The round that this rank is in, if any.
        self.wait: Wait | None = None
        #: When a peer last said that it was still at work.
        self.heard_at = 0.0

    @contextmanager
    def watching(self, timeout: float) -> Iterator[None]:
        if self._watching or len(self._ranks) == 1:
            yield
            return
        stop = Outcome()

        def end() -> None:
            self._watching = False
            stop.put(None)

        with Finally(end):
            self._watching = True
            thread = try_to_start(lambda: self._watch(stop, min(60.0, timeout / 3)), "watch")
            yield
        if thread:
            thread.join(1)

    def describe(self, wait: Wait) -> str:
        def arrived() -> bytes:
            key = f"here/{wait.round}"
            return bytes(self._store.get(key)) if self._store.check([key]) else b""

        try:
            here = {self._rank, *map(int, within(BRIEFLY, arrived).split())}
            missing = set(self._ranks) - here
            awaited = name_ranks(missing) if missing else "the network"
        except (RuntimeError, OSError):
            awaited = "its peers and the rendezvous store"
        text = f"waiting for {awaited} at {wait.step!r}"
        if wait.round == 1:
            text += "; is nemo_ckpt_fix loaded there, with the same fixes (mpirun needs -x)?"
        return text

    def _watch(self, stop: Outcome, warn_every: float) -> None:
        tick, answered, warnings = warn_every / 4, None, 0
        while not _arrives(stop, tick):
            wait, now = self.wait, time.monotonic()
            with suppress(RuntimeError, OSError):  # For the waiting thread to report.
                if wait is None and now < STORAGE.until + tick:
                    self._store.add("heartbeats", 1)
                if wait is None or (waited := now - wait.since) < tick:
                    continue
                if (beats := self._store.add("heartbeats", 0)) != self._beats:
                    self._beats, self.heard_at = beats, now
                if answered != wait.round:
                    answered, warnings = wait.round, 0
                    self._store.append(f"here/{wait.round}", f"{self._rank} ")
                if waited >= (warnings + 1) * warn_every:
                    warnings += 1
                    # One rank speaks for all that wait.
                    if self._store.add(f"warned/{wait.round}/{warnings}", 1) == 1:
                        logger.warning(
                            "rank %d: %.0f s %s", self._rank, waited, self.describe(wait)
                        )
