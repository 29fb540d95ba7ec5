"""dist_checkpointing.load() and its siblings: one checkpoint, in lock-step, over the host."""

from contextlib import suppress
from types import ModuleType
from typing import Any

import torch.distributed as dist

from ...checkpoint import resume
from ...checkpoint.calls import collector_paused
from ...checkpoint.load import Fingerprint, Load, current, read_alone
from ...distributed.attempt import Attempt
from ...distributed.lockstep import ALONE
from ...patching import gates
from .. import catalog
from . import calls, plans


def gate(module: ModuleType) -> None:
    gates.need_parameters(module.load, "sharded_state_dict checkpoint_dir sharded_strategy")


def config_gate(module: ModuleType) -> None:
    gates.need_parameters(module.maybe_load_config, "checkpoint_dir")


def maybe_load_config(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    """Every way of opening a checkpoint asks this first."""
    # A commit may take the marker away between upstream's look for it and its open().
    with suppress(FileNotFoundError):
        if (config := wrapped(*args, **kwargs)) is not None:
            return config
    path = gates.first_argument(wrapped, args, kwargs)
    return read_alone(path, lambda _: wrapped(*args, **kwargs), calls.own_errors())


def read(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    """The functions that read a part of a checkpoint, and need no other rank."""
    path = gates.bind(wrapped, args, kwargs).arguments.get("checkpoint_dir")

    def once(found: Fingerprint) -> Any:
        plans.forget_index_unless(found)
        if wrapped.__name__ == "load_common_state_dict":
            _check_common_state()
        return wrapped(*args, **kwargs)

    return Load(path, calls.own_errors()).alone(once)


@collector_paused()
def load(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    given = gates.bind(wrapped, args, kwargs).arguments
    path, strategy = given["checkpoint_dir"], given["sharded_strategy"]
    state = given["sharded_state_dict"]
    restore = calls.restorer(state)

    def once(found: Fingerprint, attempt: Attempt | None = None) -> Any:
        restore()
        if attempt:
            plans.forget_if_stale(strategy, state, attempt)
        plans.forget_index_unless(found)
        _check_common_state()
        return wrapped(*args, **kwargs)

    if resuming := resume.current():
        resuming.touched |= {("asked", key) for key in calls.tensor_keys(state)}
    whole, outer = Load(path, calls.own_errors()), current()
    # load is bound in two modules, so we may be on both sides of another tool's wrapper.
    if not dist.is_initialized() or (outer and str(outer.path) == str(path)):
        return whole.alone(once)
    group = _who_loads(given, wrapped)
    return whole.collective(once, group, calls.subgroups(strategy), lambda: plans.forget(strategy))


def _check_common_state() -> None:
    from megatron.core.dist_checkpointing import serialization

    load = current()
    if load and catalog.is_applied("reader") and not calls.goes_to_remote_storage(load.path):
        reads_index = "common_state" in gates.words(serialization.load_common_state_dict)
        load.check_common_state(may_be_in_index=reads_index)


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
    plans_collectively = "no_dist" not in gates.words(TorchDistLoadShardedStrategy.load)
    if given.get("verify_integrity") or (torch_dist and plans_collectively):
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
