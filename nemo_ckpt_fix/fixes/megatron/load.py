"""dist_checkpointing.load() and its siblings: one checkpoint, in lock-step, over the host."""

from contextlib import suppress
from types import ModuleType
from typing import Any

import torch.distributed as dist

from ...checkpoint.calls import collector_paused, shown
from ...checkpoint.load import Fingerprint, read_alone, unchanged
from ...distributed.attempt import Attempt
from ...distributed.lockstep import ALONE, LockStep
from ...patching import gates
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
    path = gates.only_argument(args, kwargs)
    return read_alone(path, lambda _: wrapped(*args, **kwargs), calls.error_class())


def read(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    """The functions that read a part of a checkpoint, and need no other rank."""
    path = gates.bind(wrapped, args, kwargs).arguments.get("checkpoint_dir")

    def once(found: Fingerprint) -> Any:
        plans.forget_index_unless(found)
        return wrapped(*args, **kwargs)

    return read_alone(path, once, calls.error_class())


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
        return read_alone(path, once, calls.error_class())
    with collector_paused():
        return LockStep(
            f"loading {shown(path)}",
            given.get("process_group") if _is_collective(given) else ALONE,
            calls.subgroups(strategy),
            retry=True,
            rollback=lambda: plans.forget(strategy),
            error=calls.error_class(),
        ).run(body)


def _is_collective(given: dict[str, Any]) -> bool:
    """Later releases can load without any collective, and then one rank may load by itself."""
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy

    strict = given.get("strict", "")
    return (
        given.get("validate_access_integrity", True)
        or given.get("verify_integrity", False)
        or str(getattr(strict, "value", strict)).endswith("_all")
        or len(calls.layers(given["sharded_strategy"])) > 1
        or "no_dist" not in gates.words(TorchDistLoadShardedStrategy.load)
    )
