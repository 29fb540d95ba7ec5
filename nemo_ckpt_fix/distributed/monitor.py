"""Names the ranks that a round waits for. It touches the store only once a wait is long."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from ..log import logger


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


class Monitor:
    def __init__(self, store: Any, ranks: Sequence[int], rank: int, timeout: float) -> None:
        self._store, self._ranks, self._rank, self._timeout = store, ranks, rank, timeout
        self._warn_every = min(60.0, timeout / 3)
        self._watching = False
        #: The round that this rank is in, if any.
        self.wait: Wait | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch from a thread, since gloo cannot interrupt a wait without closing the link."""
        stop = threading.Event()
        thread = threading.Thread(target=self._watch, args=(stop,), name="ckpt-watch", daemon=True)
        if self._watching or not try_to_start(thread):
            yield
            return
        self._watching = True
        try:
            yield
        finally:
            self._watching = False
            stop.set()
            thread.join(1)

    def verdict(self, wait: Wait, own: str) -> str:
        """Why the round broke. The first to notice knows best: the others only see it leave."""

        def ask() -> str:
            if self._store.check([f"late/{wait.round}"]):
                return str(self._store.get(f"late/{wait.round}").decode())
            return str(self._store.compare_set("verdict", "", own).decode())

        return within(3, ask) or own

    def _watch(self, stop: threading.Event) -> None:
        tick = self._warn_every / 4
        answered, warnings, pause = None, 0, tick
        while not stop.wait(pause):
            wait, pause = self.wait, tick
            if wait is None or (waited := time.monotonic() - wait.since) < tick:
                continue
            pause = min(tick, abs(self._timeout - waited) + 0.01)
            with suppress(RuntimeError):  # A dead store is for the waiting thread to report.
                if answered != wait.round:
                    answered, warnings = wait.round, 0
                    self._store.append(f"here/{wait.round}", f"{self._rank},")
                if waited >= self._timeout and not self._store.check([f"late/{wait.round}"]):
                    late = f"gave up after {self._timeout:g} s {self._describe(wait)}"
                    self._store.compare_set(f"late/{wait.round}", "", late)
                elif waited >= (warnings + 1) * self._warn_every:
                    warnings += 1
                    # One rank speaks for all that wait.
                    if self._store.add(f"warned/{wait.round}/{warnings}", 1) == 1:
                        logger.warning(
                            "rank %d: %.0f s %s", self._rank, waited, self._describe(wait)
                        )

    def _describe(self, wait: Wait) -> str:
        here = {int(rank) for rank in self._store.get(f"here/{wait.round}").split(b",") if rank}
        missing = set(self._ranks) - here
        text = f"waiting for {name_ranks(missing) if missing else 'the network'} at {wait.step!r}"
        if wait.round == 1:
            text += "; is nemo_ckpt_fix loaded there, with the same fixes (mpirun needs -x)?"
        return text


def try_to_start(thread: threading.Thread) -> bool:
    """A save may be finalized while Python exits, when starting a thread fails or hangs."""
    if not sys.is_finalizing():
        with suppress(RuntimeError):
            thread.start()
    return thread.ident is not None


def within(seconds: float, ask: Callable[[], str | None]) -> str | None:
    """Ask the store, whose host may be the very rank that died, without waiting for it long."""
    answers: list[str | None] = []

    def run() -> None:
        with suppress(RuntimeError):
            answers.append(ask())

    thread = threading.Thread(target=run, name="ckpt-ask", daemon=True)
    if try_to_start(thread):
        thread.join(seconds)
    return answers[0] if answers else None
