"""What a save and a load have in common."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .. import metrics
from ..errors import CheckpointError
from ..undo import Finally, setting

_has_paused: ContextVar[bool] = ContextVar("has paused the collector", default=False)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the cycle collector. Planning makes so many objects that it would take much time."""
    if not gc.isenabled():
        yield
        return
    with Finally(gc.enable), setting(_has_paused, True):
        gc.disable()
        yield


@contextmanager
def collector_running() -> Iterator[None]:
    """Lift our pause while data moves through code that may leave tensors in reference cycles."""
    if gc.isenabled() or not _has_paused.get():
        yield
        return
    with Finally(gc.disable):
        gc.enable()
        yield


@contextmanager
def recording_failure(kind: metrics.Kind, path: object) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        metrics.failed(kind, path, error)
        raise
