"""dist_checkpointing.load() and its siblings: one checkpoint, in lock-step, over the host."""

from contextlib import suppress
from types import ModuleType
from typing import Any

import torch.distributed as dist
import wrapt

from ...checkpoint.calls import collector_paused, shown
from ...checkpoint.load import Fingerprint, read_alone, unchanged
from ...distributed.attempt import Attempt, current
from ...distributed.lockstep import ALONE, LockStep
from ...patching import gates
from ...progress import STORAGE
from . import calls, plans


def gate(module: ModuleType) -> None:
    gates.need_parameters(module.load, "sharded_state_dict checkpoint_dir sharded_strategy")


def reader_gate(module: ModuleType) -> None:
    gates.need_parameters(module.checkpoint.FileSystemReader.read_data, "plan planner")


def config_gate(module: ModuleType) -> None:
    gates.need_parameters(module.maybe_load_config, "checkpoint_dir")


def maybe_load_config(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    """Every way of opening a checkpoint asks this first."""
    # A commit may take the marker away between upstream's look for it and its open().
    with suppress(FileNotFoundError):
        if (config := wrapped(*args, **kwargs)) is not None:
            return config
    path = gates.only_argument(args, kwargs)
    return read_alone(path, lambda _: wrapped(*args, **kwargs), calls.own_errors())


def read(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    """The functions that read a part of a checkpoint, and need no other rank."""
    path = gates.bind(wrapped, args, kwargs).arguments.get("checkpoint_dir")

    def once(found: Fingerprint) -> Any:
        plans.forget_index_unless(found)
        return wrapped(*args, **kwargs)

    return read_alone(path, once, calls.own_errors())


def load(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    given = gates.bind(wrapped, args, kwargs).arguments
    path, strategy = given["checkpoint_dir"], given["sharded_strategy"]
    state = given["sharded_state_dict"]
    restore = calls.restorer(state)

    def once(found: Fingerprint) -> Any:
        restore()
        plans.forget_index_unless(found)
        return wrapped(*args, **kwargs)

    def body(attempt: Attempt) -> Any:
        with unchanged(path) as found:
            # No rank reads before all have looked, so all have seen the same checkpoint.
            attempt.round("load")
            restore()
            plans.forget_if_stale(strategy, state, attempt)
            plans.forget_index_unless(found)
            return wrapped(*args, **kwargs)

    if not dist.is_initialized():
        return read_alone(path, once, calls.own_errors())
    with collector_paused():
        return LockStep(
            f"loading {shown(path)}",
            _who_loads(given, wrapped),
            calls.subgroups(strategy),
            retry=True,
            rollback=lambda: plans.forget(strategy),
            error=calls.own_errors(),
        ).run(body)


def _who_loads(given: dict[str, Any], load: Any) -> Any:
    """The group that upstream is certain to wait for. In doubt nobody, which is as on stock."""
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy

    if not given["sharded_state_dict"] and "if not sharded_state_dict" in gates.source(load):
        return ALONE
    strict = str(getattr(given.get("strict"), "value", given.get("strict")))
    if given.get("validate_access_integrity", True) or strict.endswith("_all"):
        return given.get("process_group")
    *wrappers, base = calls.layers(given["sharded_strategy"]) or [None]
    if base is None:
        torch_dist = _backend(given) == "torch_dist"
    else:
        torch_dist = isinstance(base, TorchDistLoadShardedStrategy)
    plans_together = "no_dist" not in gates.words(TorchDistLoadShardedStrategy.load)
    if given.get("verify_integrity") or (torch_dist and plans_together):
        return None
    for wrapper in wrappers:
        if dist.get_world_size(group := getattr(wrapper, "parallelization_group", None)) > 1:
            objects = "exchange_loaded_objects_gather_object" in gates.words(type(wrapper).load)
            return None if objects and not getattr(wrapper, "per_rank_object_load", 0) else group
    return ALONE


def _backend(given: dict[str, Any]) -> str:
    from megatron.core.dist_checkpointing.core import maybe_load_config

    if isinstance(given["sharded_strategy"], tuple):
        return str(given["sharded_strategy"][0])
    with suppress(Exception):  # The load meets this again, where its peers hear of it.
        return str(maybe_load_config(str(given["checkpoint_dir"])).sharded_backend)
    return "torch_dist"


class _NotingProgress(wrapt.ObjectProxy):  # type: ignore[misc]
    """A planner, which the reader calls after each record."""

    def __init__(self, planner: Any, largest: int) -> None:
        super().__init__(planner)
        self._self_largest = largest

    def load_bytes(self, *args: Any, **kwargs: Any) -> Any:
        STORAGE.note(self._self_largest)
        return self.__wrapped__.load_bytes(*args, **kwargs)

    def commit_tensor(self, *args: Any, **kwargs: Any) -> Any:
        STORAGE.note(self._self_largest)
        return self.__wrapped__.commit_tensor(*args, **kwargs)


def read_data(wrapped: Any, reader: Any, args: Any, kwargs: Any) -> Any:
    """Tells this rank's peers that it is slow and not dead."""
    if current() is None:
        return wrapped(*args, **kwargs)
    plan, planner = calls.plan_and_planner(*args, **kwargs)
    places = (reader.storage_data.get(item.storage_index) for item in plan.items)
    largest = max((place.length for place in places if place), default=0)
    STORAGE.note(largest)
    try:
        return wrapped(plan, _NotingProgress(planner, largest))
    finally:
        STORAGE.note()
