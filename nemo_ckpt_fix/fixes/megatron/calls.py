"""What the wrappers of save() and load() share: their error, inputs and strategies."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from ...errors import CheckpointError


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


def restorer(state: Any) -> Callable[[], None]:
    """A function that puts the containers and Sharded* objects back as they are now.

    For a load, whose caller looks for the results in the very objects that it gave.
    """
    from megatron.core.dist_checkpointing.mapping import ShardedBase

    saved: list[tuple[Any, Any]] = []

    def walk(node: Any) -> None:
        if isinstance(node, ShardedBase):
            saved.append((vars(node), dict(vars(node))))
        elif isinstance(node, dict | list):
            saved.append((node, copy.copy(node)))
            for value in node.values() if isinstance(node, dict) else node:
                walk(value)

    def restore() -> None:
        for node, content in saved:
            node.clear()
            (node.update if isinstance(node, dict) else node.extend)(content)

    walk(state)
    return restore


def layers(strategy: Any) -> list[Any]:
    """A strategy and those that it wraps."""
    if not hasattr(strategy, "__dict__"):  # None, or the name and version of a format.
        return []
    return [strategy, *layers(getattr(strategy, "base_strategy", None))]


def subgroups(strategy: Any) -> list[Any]:
    """The groups of the fully parallel wrappers."""
    groups = (getattr(layer, "parallelization_group", None) for layer in layers(strategy))
    return [group for group in groups if group is not None]
