"""What a save and a load have in common."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .. import metrics
from ..errors import CheckpointError

_has_paused: ContextVar[bool] = ContextVar("has paused the collector", default=False)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the cycle collector. Planning makes so many objects that it would take much time."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    token = _has_paused.set(True)
    try:
        yield
    finally:
        _has_paused.reset(token)
        gc.enable()


@contextmanager
def collector_running() -> Iterator[None]:
    """Lift our pause while data moves through code that may leave tensors in reference cycles."""
    if gc.isenabled() or not _has_paused.get():
        yield
        return
    gc.enable()
    try:
        yield
    finally:
        gc.disable()


@contextmanager
def recording_failure(kind: metrics.Kind, path: object) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        metrics.failed(kind, path, error)
        raise
