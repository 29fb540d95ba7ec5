"""Uses the plans of an earlier save again, for as long as no rank's structure has changed.

Upstream's strategies cache plans too, and go on using them when the structure changes. Their caches
also decide which collectives run, so we empty them on all ranks or on none.

Our own memos keep only descriptions, never data. Upstream still runs, but is not shown the plain
tensors: the writer adds them from the earlier plan, and the earlier index describes the whole.
"""

import copy
import operator
import sys
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.checkpoint.planner import SavePlan, WriteItem

from ...checkpoint.save import State
from ...checkpoint.writer import Resolved
from ...distributed.attempt import Attempt, current_attempt
from ...distributed.calls import Group
from ...distributed.channel import Channel
from ...errors import Retryable
from ...patching.patch import Patch, wraps
from ...patching.wrappers import Call, is_defined_in
from ...transfer.segments import is_plain
from .. import context
from .common import layers, leaves

TORCH_STRATEGY = Patch()
VALIDATION = Patch()
FULLY_PARALLEL = Patch()

_STRATEGY_MODULE = "megatron.core.dist_checkpointing.strategies.torch"
#: The caches of a strategy, and their values when they are empty.
_CACHES = {
    "cached_central_plan": None,
    "cached_local_plan": None,
    "cached_global_metadata": None,
    "validated_cache_reuse": False,
    "validated_loaded_metadata_reuse": False,
    "cached_distribution": None,
    "_metadata_cache": None,
}
#: Beside those caches, the structure that they were made from. It is kept on each layer, because
#: callers may keep one layer and make the other anew for each save.
_PLANNED_FOR = "_nemo_ckpt_fix_planned_for"
#: A job may take turns among several states: verl saves three for its actor, and its critic.
_MAX_MEMOS = 8
_PLAIN = torch.Tensor, torch.nn.Parameter


def _structure(shards: Iterable[Any], *, with_data: bool = False) -> tuple[object, ...]:
    """Describe Megatron's sharded objects by all but their values."""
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


def _are_equal(first: object, second: object) -> bool:
    with suppress(Exception):  # Tensors and arrays refuse to say.
        return first == second
    return False


# Upstream's caches


def forget(strategy: object) -> None:
    """Empty a strategy's caches."""
    for layer in layers(strategy):
        for name, empty in _CACHES.items():
            if name in vars(layer):  # A wrapper's property only shows its base's.
                setattr(layer, name, empty)
        # A rank that missed this call still has its caches, and hears of it in the next one.
        vars(layer)[_PLANNED_FOR] = None


def forget_if_stale(strategy: object, state: object, attempt: Attempt) -> None:
    """Empty a strategy's caches if any rank's structure has changed. This is a collective."""
    caching = [
        layer
        for layer in layers(strategy)
        if getattr(layer, "use_cached_ckpt_structure", False)
        or getattr(layer, "do_cache_distribution", False)
    ]
    if not caching:
        return
    structure = attempt.root.rank, attempt.root.size, _structure(_shards_in(state))
    is_stale = any(_is_stale(layer, structure) for layer in caching)
    if attempt.round("cached plans", is_stale, operator.or_):
        forget(strategy)
    for layer in caching:
        vars(layer)[_PLANNED_FOR] = structure


def _is_stale(layer: object, structure: object) -> bool:
    if _PLANNED_FOR in vars(layer):
        return not _are_equal(vars(layer)[_PLANNED_FOR], structure)
    # Metadata alone comes from a loaded checkpoint, and upstream checks that before reusing it.
    made = ("cached_local_plan", "cached_distribution", "_metadata_cache")
    return any(getattr(layer, name, None) is not None for name in made)


def _shards_in(state: object) -> Iterator[object]:
    from megatron.core.dist_checkpointing.mapping import ShardedBase, ShardedTensorFactory

    for value in leaves(state):
        if isinstance(value, ShardedTensorFactory):
            yield from _shards_in([value.build()])
        elif isinstance(value, ShardedBase):
            yield value


# Our memos


@dataclass
class Memo:
    """Something that the ranks have worked out together."""

    #: The same on all ranks, and on no other memo.
    name: str
    #: What this rank put into it.
    signature: object
    #: None until the work has succeeded.
    value: Any = None


def recall(attempt: Attempt, channel: Channel, step: str, signature: object) -> Memo:
    """Return a memo that has a value on all ranks, or on none. This is a collective.

    A signature of None matches nothing.
    """
    memos: list[Memo] = channel.memos.setdefault(step, [])
    if attempt.number:
        memos.clear()
    filled = [each for each in memos if signature is not None and each.value is not None]
    own = {each.name for each in filled if _are_equal(each.signature, signature)}
    shared, fresh = attempt.round(
        step, (own, uuid.uuid4().hex), lambda a, b: (a[0] & b[0], a[1]), channel=channel
    )
    memo = next((each for each in memos if each.name == min(shared, default="")), None)
    memo = memo or Memo(fresh, signature if _is_immutable(signature) else None)
    memos[:] = [memo, *(each for each in memos if each is not memo)][:_MAX_MEMOS]
    return memo


def _is_immutable(signature: object) -> bool:
    """Say whether a signature can be hashed. If not, it could change and still equal itself."""
    with suppress(TypeError):
        hash(signature)
        return True
    return False


def _recall_in_save(step: str, signature: object, group: Group = None) -> Memo | None:
    """Return a memo, but only while a save is planning, because a save repeats what fails."""
    attempt, now = current_attempt(), context.get()
    if attempt is None or now.save is None or now.save.state is not State.OPEN or now.load:
        return None
    channel = attempt.channel(group)
    return recall(attempt, channel, step, signature) if channel else None


@wraps("determine_global_metadata", VALIDATION, optional=True)
def determine_global_metadata(call: Call) -> object:
    """Skip the gather for a validation, since a state that was valid is valid again."""
    if (own := context.get().megatron_save) is None:
        return call.run()
    step, structure = f"validation {len(own.validations)}", _structure(leaves(call.first_argument))
    if (memo := _recall_in_save(step, structure, call.argument(1, "process_group"))) is None:
        return call.run()
    own.validations.append(memo)
    return ([], [[]]) if memo.value else call.run()


@wraps("determine_main_replica_uniform_distribution", FULLY_PARALLEL, optional=True)
def determine_distribution(call: Call) -> object:
    """Remember which rank of a fully parallel group writes which replica."""
    state, group, *options = call.arguments.values()
    if context.get().save is None or any(options):
        return call.run()
    if (memo := _recall_in_save("distribution", _structure(leaves(state)), group)) is None:
        return call.run()
    memo.value = memo.value or [call.run()]
    return memo.value[0]


#: For each key that can be held back from upstream, and each of its shards: its item and its shape.
_Items = dict[str, list[tuple[WriteItem, torch.Size]]]


@dataclass
class _Plan:
    items: _Items = field(default_factory=dict)
    #: Only the coordinator has these two.
    index: object = None
    local_plans: list[SavePlan] = field(default_factory=list)


@dataclass
class Planning:
    """One call to a strategy's save or async_save."""

    may_reuse: bool
    memo: Memo | None = None
    plan: _Plan = field(default_factory=_Plan)
    #: Each key's tensors, as the caller gave them.
    data: dict[str, list[torch.Tensor]] = field(default_factory=dict)
    has_reached_writer: bool = False

    @property
    def is_reusing(self) -> bool:
        return self.memo is not None and self.memo.value is not None

    def complete(self, resolved: list[Resolved]) -> list[Resolved]:
        """Add to the writer's items those that upstream has not been shown."""
        if self.memo is None or self.has_reached_writer:
            return resolved
        self.has_reached_writer = True
        if not self.is_reusing:
            self.plan.items = _items_to_hold_back(self.data, resolved)
            return resolved
        return resolved + [
            (item, data, shape)
            for key, items in self.plan.items.items()
            for (item, shape), data in zip(items, self.data[key], strict=True)
        ]


@wraps("TorchDistSaveShardedStrategy.save", TORCH_STRATEGY)
@wraps("TorchDistSaveShardedStrategy.async_save", TORCH_STRATEGY)
def save(call: Call) -> object:
    """Plan with the help of a memo, and keep the plan once our writer has been given it."""
    if context.get().save is None:
        return call.run()
    strategy, is_async = call.instance, call.function.__name__ != "save"
    # Upstream's own cache, and another tool's wrapper, have to see every tensor.
    planning = Planning(
        is_defined_in(call.function, sys.modules[_STRATEGY_MODULE])
        and not (is_async and getattr(strategy, "use_cached_ckpt_structure", False))
        and strategy.keep_only_main_replica
    )
    with context.within(planning=planning):
        request = call.run()
    if planning.is_reusing and not planning.has_reached_writer:
        raise Retryable from RuntimeError("the writer has been replaced since the last save")
    if planning.memo and planning.has_reached_writer:
        planning.memo.value = planning.plan
    return request


@wraps("mcore_to_pyt_state_dict", TORCH_STRATEGY, parameters="state_dict is_loading")
def mcore_to_pyt_state_dict(call: Call) -> object:
    """Look for an earlier plan, and hold back from upstream the tensors that it covers."""
    planning = context.get().planning
    if planning is None or planning.memo:
        return call.run()
    state, signature = call.arguments["state_dict"], None
    if planning.may_reuse and is_defined_in(call.function, sys.modules[_STRATEGY_MODULE]):
        shards = (shard for each in state.values() for shard in each)
        signature = tuple(state), _structure(shards, with_data=True)
    planning.memo = _recall_in_save("plan", signature)
    if planning.memo is None:
        return call.run()
    planning.data = {key: [shard.data for shard in each] for key, each in state.items()}
    planning.plan = planning.memo.value or planning.plan
    shown = {key: shards for key, shards in state.items() if key not in planning.plan.items}
    return call.replacing(state, shown).run()


@wraps("MCoreSavePlanner.create_global_plan", TORCH_STRATEGY)
def create_global_plan(call: Call) -> object:
    """Give upstream the earlier index, which also has the tensors that were held back."""
    planning, local_plans = context.get().planning, call.first_argument
    if planning is None or planning.memo is None:
        return call.run()
    plan = planning.plan
    if planning.is_reusing:
        shown = list(local_plans)
        local_plans[:] = plan.local_plans  # Upstream goes on to put this list into the index.
        return shown, copy.copy(plan.index)
    plans, index = call.run()
    plan.index, plan.local_plans = copy.copy(index), list(local_plans)
    return plans, index


def _items_to_hold_back(given: dict[str, list[torch.Tensor]], resolved: list[Resolved]) -> _Items:
    """Pick the keys for which upstream writes each shard's own memory, as it lies, exactly once."""

    def place(key: str, data: torch.Tensor) -> object:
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
