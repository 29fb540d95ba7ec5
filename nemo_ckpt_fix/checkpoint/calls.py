"""What a save and a load have in common."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import metrics
from ..errors import CheckpointError


@contextmanager
def collector_paused() -> Iterator[None]:
    """Planning makes so many objects that the cycle collector would take much of its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def recording_failure(kind: metrics.Kind, path: object) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        metrics.failed(kind, path, error)
        raise


def is_remote(path: object) -> bool:
    return "://" in str(path)


def shown(path: Any) -> str:
    return repr(
        os.fspath(path) if isinstance(path, os.PathLike) and not is_remote(path) else str(path)
    )
