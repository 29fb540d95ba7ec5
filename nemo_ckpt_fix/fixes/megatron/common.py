"""What the adapters for Megatron share: its error, its paths, its states and its strategies."""

import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from ...errors import GateError
from ...storage.paths import StoragePath, locate
from .. import catalog


def need_pytorch(module: ModuleType) -> None:
    """Check, as a gate, that the name `torch` in a module is what we stand in for."""
    if hasattr(module, "torch") and module.torch.__name__ != "torch":
        raise GateError("its `torch` is not PyTorch")


def own_errors() -> list[type]:
    """List Megatron's exception, which all of ours are too. nvrx is also used without Megatron."""
    core = sys.modules.get("megatron.core.dist_checkpointing.core")
    return [core.CheckpointingException] if core else []


def folder_of(path: object) -> StoragePath:
    """Find the storage that Megatron means by a path."""
    feature = getattr(sys.modules.get("megatron.core.msc_utils"), "MultiStorageClientFeature", None)
    return locate(path, through_client=feature is not None and feature.is_enabled())


def state_for_nan_check(state: object) -> object:
    """Return the state dict, unless the look for NaN is switched off with the fix that uses it."""
    return state if catalog.RESUME in catalog.ENGINE.chosen else None


def leaves(state: object) -> Iterable[Any]:
    """Return the values in a state dict's nested dicts and lists."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    found: Iterable[object] = nested_values(state)
    return found


def layers(strategy: object) -> list[Any]:
    """List a strategy and those that it wraps."""
    if not hasattr(strategy, "__dict__"):  # It is None, or the name and version of a format.
        return []
    return [strategy, *layers(getattr(strategy, "base_strategy", None))]


def subgroups(strategy: object) -> list[Any]:
    """List the process groups of a strategy's fully parallel wrappers."""
    groups = (getattr(layer, "parallelization_group", None) for layer in layers(strategy))
    return [group for group in groups if group is not None]
