"""The plans that strategies cache, which are right only while the state's structure stays put.

The caches also decide which collectives run, so they are forgotten on all ranks or on none.
"""

import operator
import weakref
from typing import Any

from ...distributed.attempt import Attempt
from .calls import layers, leaves

_CACHES = {
    "cached_central_plan": None,
    "cached_local_plan": None,
    "cached_global_metadata": None,
    "validated_cache_reuse": False,
    "validated_loaded_metadata_reuse": False,
    "cached_distribution": None,
    "_metadata_cache": None,
}
_FIELDS = (
    "key", "dtype", "local_shape", "global_shape", "global_offset", "axis_fragmentations",
    "replica_id", "prepend_axis_num", "flattened_range",
)  # fmt: skip

#: For each layer of a strategy, what its caches were made from. Callers may keep one layer and
#: make the other anew for each save.
_planned_for: "weakref.WeakKeyDictionary[Any, object]" = weakref.WeakKeyDictionary()


def forget(strategy: Any) -> None:
    for layer in layers(strategy):
        for name, empty in _CACHES.items():
            if name in vars(layer):  # A wrapper's property only shows its base's.
                setattr(layer, name, empty)
        # A rank that missed this call still has its caches, and hears of it in the next one.
        _planned_for[layer] = None


def forget_if_stale(strategy: Any, state: Any, attempt: Attempt) -> None:
    caching = [
        layer
        for layer in layers(strategy)
        if getattr(layer, "use_cached_ckpt_structure", False)
        or getattr(layer, "do_cache_distribution", False)
    ]
    if not caching:
        return
    structure = (attempt.root.rank, attempt.root.size, _structure(state))
    stale = any(_is_stale(layer, structure) for layer in caching)
    if attempt.round("cached plans", stale, operator.or_):
        forget(strategy)
    _planned_for.update(dict.fromkeys(caching, structure))


def _is_stale(layer: Any, structure: object) -> bool:
    if layer in _planned_for:
        return _planned_for[layer] != structure
    # Metadata alone comes from a loaded checkpoint, and upstream checks that before reusing it.
    made = ("cached_local_plan", "cached_distribution", "_metadata_cache")
    return any(getattr(layer, name, None) is not None for name in made)


def _structure(state: Any) -> list[tuple[Any, ...]]:
    from megatron.core.dist_checkpointing.mapping import ShardedBase, ShardedTensorFactory

    found = []
    for value in leaves(state):
        if isinstance(value, ShardedTensorFactory):
            found += _structure([value.build()])
        elif isinstance(value, ShardedBase):
            found.append(tuple(map(vars(value).get, _FIELDS)))
    return found
