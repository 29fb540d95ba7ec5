"""What the wrappers of save() and load() share: their error, inputs and strategies."""

import copy
import sys
from collections.abc import Callable
from typing import Any

from ...storage.paths import StoragePath, locate
from .. import catalog


def own_errors() -> list[type]:
    """Megatron's own exception, which all of ours are too. nvrx is also used without Megatron."""
    core = sys.modules.get("megatron.core.dist_checkpointing.core")
    return [core.CheckpointingException] if core else []


def folder_of(path: object) -> StoragePath:
    """Find the storage that Megatron means by a path."""
    feature = getattr(sys.modules.get("megatron.core.msc_utils"), "MultiStorageClientFeature", None)
    return locate(path, through_client=feature is not None and feature.is_enabled())


def to_search(state: object) -> object:
    """Return the state dict, unless the look for NaN is switched off with the fix that uses it."""
    return state if catalog.RESUME in catalog.ENGINE.chosen else None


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


def leaves(state: Any) -> Any:
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    return nested_values(state)


def tensor_keys(state: Any) -> set[str]:
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

    kinds = ShardedTensor, ShardedTensorFactory
    return {each.key for each in leaves(state) if isinstance(each, kinds)}


def layers(strategy: Any) -> list[Any]:
    """A strategy and those that it wraps."""
    if not hasattr(strategy, "__dict__"):  # None, or the name and version of a format.
        return []
    return [strategy, *layers(getattr(strategy, "base_strategy", None))]


def subgroups(strategy: Any) -> list[Any]:
    """The groups of the fully parallel wrappers."""
    groups = (getattr(layer, "parallelization_group", None) for layer in layers(strategy))
    return [group for group in groups if group is not None]
