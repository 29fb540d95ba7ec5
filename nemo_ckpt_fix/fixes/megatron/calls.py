"""What the wrappers of save() and load() share: their error, inputs and strategies."""

import copy
import functools
import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...errors import CheckpointError

_local = threading.local()


@functools.cache
def error_class() -> type[CheckpointError]:
    """A CheckpointError that code which catches Megatron's own exception catches too."""
    try:
        from megatron.core.dist_checkpointing.core import CheckpointingException
    except ImportError:  # nvidia-resiliency-ext is also used without Megatron.
        return CheckpointError

    def reduce(error: CheckpointError) -> tuple[Any, ...]:
        return _rebuild, (str(error), error.ranks)

    members = {"__module__": "nemo_ckpt_fix", "__reduce__": reduce}
    return type("CheckpointError", (CheckpointError, CheckpointingException), members)


def _rebuild(message: str, ranks: tuple[int, ...]) -> CheckpointError:
    return error_class()(message, ranks)


def outermost_only(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """For a function bound in two modules, where we may be on both sides of another tool."""

    @functools.wraps(wrapper)
    def guarded(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        if getattr(_local, wrapper.__name__, False):
            return wrapped(*args, **kwargs)
        setattr(_local, wrapper.__name__, True)
        try:
            with collector_paused():
                return wrapper(wrapped, instance, args, kwargs)
        finally:
            setattr(_local, wrapper.__name__, False)

    return guarded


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


def is_remote(path: object) -> bool:
    return "://" in str(path)


def shown(path: Any) -> str:
    return repr(str(path) if is_remote(path) else os.fspath(path))


def fresh_copy(state: Any, change: Callable[[Any], None] | None = None) -> Any:
    """New containers and new Sharded* objects around the same data.

    Upstream changes both as it goes, so a second attempt could not start from the first one's.
    """
    from megatron.core.dist_checkpointing.mapping import ShardedBase

    def walk(node: Any) -> Any:
        if isinstance(node, ShardedBase):
            clone = object.__new__(type(node))
            vars(clone).update(vars(node))
            if change:
                change(clone)
            return clone
        if not isinstance(node, dict | list):
            return node
        clone = copy.copy(node)
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            if (new := walk(value)) is not value:
                clone[key] = new
        return clone

    return walk(state)


def layers(strategy: Any) -> list[Any]:
    """A strategy and those that it wraps."""
    return [] if strategy is None else [strategy, *layers(getattr(strategy, "base_strategy", None))]


def subgroups(strategy: Any) -> list[Any]:
    """The groups of the fully parallel wrappers."""
    groups = (getattr(layer, "parallelization_group", None) for layer in layers(strategy))
    return [group for group in groups if group is not None]
