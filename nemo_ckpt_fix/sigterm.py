"""Does something on SIGTERM, within a deadline, and then whatever the signal would have done.

On a thread, which the signal itself wakes: the main one may be inside a collective, waiting for a
peer that has stopped for the same signal, and Python would not run a handler until it returns.
"""

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .deadlines import try_to_start, within
from .log import logger, rank


class _Handler:
    def __init__(
        self, task: Callable[[], None], seconds: float, may_wait: Callable[[], bool]
    ) -> None:
        self._task, self._seconds, self._may_wait = task, seconds, may_wait
        self._arrived, self._released = False, threading.Event()
        self._previous: Any = signal.signal(signal.SIGTERM, self)
        self._woken, wake = os.pipe()
        os.set_blocking(wake, False)
        self._their_wake = signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=self._leave)
        try_to_start(self._watch, "sigterm")

    def __call__(self, number: int, frame: Any) -> None:
        if not self._released.is_set():
            # Training stands still, because it might begin another save on only some ranks.
            if self._may_wait():
                self._released.wait(self._seconds + 1)
            return
        self._released.clear()
        if callable(self._previous):
            self._previous(number, frame)

    def _is_installed(self) -> bool:
        return signal.getsignal(signal.SIGTERM) is self

    def _leave(self) -> None:
        """Put the previous handler back in a forked child, whose signals are its own."""
        if self._is_installed():
            signal.signal(signal.SIGTERM, self._previous)
        signal.set_wakeup_fd(self._their_wake)

    def _watch(self) -> None:
        while number := os.read(self._woken, 1):
            ours = number[0] == signal.SIGTERM and self._is_installed()
            if ours and not self._arrived:
                self._arrived = True
                self._serve()
                continue
            self._arrived &= not ours
            if self._their_wake >= 0:
                with suppress(OSError):
                    os.write(self._their_wake, number)

    def _serve(self) -> None:
        try:
            within(self._seconds, self._task)
        except TimeoutError:
            logger.warning("rank %d: SIGTERM: gave up after %g s", rank(), self._seconds)
        finally:
            if self._previous == signal.SIG_DFL:
                # Python changes handlers only on the main thread.
                ctypes.CDLL(None).signal(signal.SIGTERM, None)
            self._released.set()
            os.kill(os.getpid(), signal.SIGTERM)


def before(task: Callable[[], None], seconds: float, may_wait: Callable[[], bool]) -> None:
    """Run a task before SIGTERM takes effect. Call this once in a process.

    `may_wait` says whether the main thread can stand still without holding the task up.
    """
    in_main = threading.current_thread() is threading.main_thread()
    if in_main and signal.getsignal(signal.SIGTERM) is not None:
        _Handler(task, seconds, may_wait)
    else:
        logger.warning("NEMO_CKPT_FIX_SIGTERM needs saves on the main thread, and no handler in C")
