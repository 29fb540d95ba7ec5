"""Spares a save the planning that an earlier one did, if no rank's structure has changed since.

Only descriptions are kept, never data. Upstream still runs, but is not shown the plain tensors:
the writer adds them from the earlier plan, and the earlier index describes the whole.
"""

import copy
import sys
from collections import Counter
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from ...checkpoint import load, transaction
from ...checkpoint.transaction import State
from ...checkpoint.writer import Resolved
from ...distributed import attempt as attempts
from ...distributed import memo
from ...errors import Retryable
from ...patching.patch import Patch, wraps
from ...patching.wrappers import Call, is_defined_in
from ...transfer.segments import is_plain
from ...undo import setting
from . import calls

TORCH_STRATEGY, VALIDATION, FULLY_PARALLEL = Patch(), Patch(), Patch()


@dataclass
class _Plan:
    #: For each key that can be held back, and each of its shards: the WriteItem and the shape.
    items: dict[str, list[tuple[Any, torch.Size]]] = field(default_factory=dict)
    #: These two only on the coordinator.
    index: Any = None
    local_plans: list[Any] = field(default_factory=list)


@dataclass
class _Planning:
    """One call to a strategy's save or async_save."""

    allowed: bool
    entry: memo.Entry | None = None
    plan: _Plan = field(default_factory=_Plan)
    #: Each key's tensors, as the caller gave them.
    data: dict[str, list[Any]] = field(default_factory=dict)
    reached_writer: bool = False

    @property
    def reusing(self) -> bool:
        return self.entry is not None and self.entry.value is not None


_PLAIN = torch.Tensor, torch.nn.Parameter
_planning: ContextVar[_Planning | None] = ContextVar("planning", default=None)


def _describe(shards: Iterable[Any], *, with_data: bool = False) -> tuple[Any, ...]:
    """All but the values."""
    found = []
    for shard in shards:
        fields = shard.__dict__.copy()
        data, fields["data"] = fields.get("data"), type(shard)
        if with_data and type(data) in _PLAIN and data.layout is torch.strided:
            fields["data"] = type(shard), data.dtype, data.shape, data.is_contiguous()
        if span := fields.get("flattened_range"):
            fields["flattened_range"] = span.start, span.stop
        found.append(tuple(fields.values()))
    return tuple(found)


def _recall(step: str, signature: object, group: Any = None) -> memo.Entry | None:
    """Find an earlier result, but only in a transaction: its failures are repeated."""
    attempt, save = attempts.current(), transaction.current()
    if attempt is None or save is None or save.state is not State.OPEN:
        return None
    channel = None if load.current() else attempt.channel(group)
    return memo.recall(attempt, channel, step, signature) if channel else None


@wraps("determine_global_metadata", VALIDATION, optional=True)
def determine_global_metadata(call: Call) -> object:
    """In a save its result is only validated, and what was valid is valid again."""
    state, group = _state_and_group(*call.args, **call.kwargs)
    save = transaction.current()
    entry = save and _recall(
        f"validation {len(save.once_planned)}", _describe(calls.leaves(state)), group
    )
    if not (save and entry):
        return call.run()
    save.once_planned.append(lambda: setattr(entry, "value", True))
    return ([], [[]]) if entry.value else call.run()


def _state_and_group(
    sharded_state_dict: Any, process_group: Any = None, *_: Any, **__: Any
) -> tuple[Any, Any]:
    return sharded_state_dict, process_group


@wraps("determine_main_replica_uniform_distribution", FULLY_PARALLEL, optional=True)
def determine_distribution(call: Call) -> object:
    """Which rank of a fully parallel group writes which replica."""
    state, group, *options = call.arguments.values()
    if transaction.current() is None or any(options):
        return call.run()
    entry = _recall("distribution", _describe(calls.leaves(state)), group)
    if entry is None:
        return call.run()
    entry.value = entry.value or [call.run()]
    return entry.value[0]


@wraps("TorchDistSaveShardedStrategy.save", TORCH_STRATEGY)
@wraps("TorchDistSaveShardedStrategy.async_save", TORCH_STRATEGY)
def save(call: Call) -> object:
    strategy = call.instance
    if transaction.current() is None:
        return call.run()
    module = sys.modules["megatron.core.dist_checkpointing.strategies.torch"]
    planning = _Planning(
        # Upstream's own cache, and another tool's wrapper, have to see every tensor.
        is_defined_in(call.function, module)
        and (
            call.function.__name__ == "save"
            or not getattr(strategy, "use_cached_ckpt_structure", False)
        )
        and strategy.keep_only_main_replica
    )
    with setting(_planning, planning):
        request = call.run()
    if planning.reusing and not planning.reached_writer:
        raise Retryable from RuntimeError("the writer has been replaced since the last save")
    if planning.entry and planning.reached_writer:
        planning.entry.value = planning.plan
    return request


@wraps("mcore_to_pyt_state_dict", TORCH_STRATEGY, parameters="state_dict is_loading")
def mcore_to_pyt_state_dict(call: Call) -> object:
    planning = _planning.get()
    if planning is None or planning.entry:
        return call.run()
    state = call.arguments["state_dict"]
    module = sys.modules["megatron.core.dist_checkpointing.strategies.torch"]
    allowed = planning.allowed and is_defined_in(call.function, module)
    flat = (shard for each in state.values() for shard in each)
    shards = _describe(flat, with_data=True) if allowed else None
    planning.entry = _recall("plan", None if shards is None else (tuple(state), shards))
    if planning.entry and (outer := transaction.current()):
        outer.complete_items = _complete
        planning.data = {key: [shard.data for shard in each] for key, each in state.items()}
        if planning.reusing:
            planning.plan = planning.entry.value
            held_back = planning.plan.items
            call = call.replacing(state, {k: v for k, v in state.items() if k not in held_back})
    return call.run()


@wraps("MCoreSavePlanner.create_global_plan", TORCH_STRATEGY)
def create_global_plan(call: Call) -> object:
    planning, local_plans = _planning.get(), call.first_argument
    if planning is None or planning.entry is None:
        return call.run()
    plan = planning.plan
    if planning.reusing:
        shown = list(local_plans)
        local_plans[:] = plan.local_plans  # Upstream goes on to put this list into the index.
        return shown, copy.copy(plan.index)
    plans, index = call.run()
    plan.index, plan.local_plans = copy.copy(index), list(local_plans)
    return plans, index


def _complete(resolved: list[Resolved]) -> list[Resolved]:
    """Add to the writer's items those that upstream has not seen."""
    planning = _planning.get()
    if planning is None or planning.entry is None or planning.reached_writer:
        return resolved
    planning.reached_writer = True
    if not planning.reusing:
        planning.plan.items = _learn(planning.data, resolved)
        return resolved
    return resolved + [
        (item, data, shape)
        for key, items in planning.plan.items.items()
        for (item, shape), data in zip(items, planning.data[key], strict=True)
    ]


def _learn(
    given: dict[str, list[Any]], resolved: list[Resolved]
) -> dict[str, list[tuple[Any, torch.Size]]]:
    """The keys for which upstream writes each shard's own memory, as it lies, exactly once."""

    def place(key: str, data: Any) -> object:
        plain = type(data) in _PLAIN and is_plain(data.detach())
        return (key, data.device, data.data_ptr(), data.dtype, data.numel()) if plain else None

    written = {
        place(item.index.fqn, data): (item, data.shape)
        for item, data, _ in resolved
        if isinstance(data, torch.Tensor)
    }
    written.pop(None, None)
    counts = Counter(item.index.fqn for item, _, _ in resolved)
    found = {}
    for key, shards in given.items():
        places = [place(key, data) for data in shards]
        if len(set(places)) == len(places) == counts[key] and written.keys() >= set(places):
            found[key] = [written[each] for each in places]
    return found
