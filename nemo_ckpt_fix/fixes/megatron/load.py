"""dist_checkpointing.load(): in lock-step, over the host, and past a commit that was cut short."""

from pathlib import Path
from types import ModuleType
from typing import Any

import torch.distributed as dist

from ... import log
from ...distributed.attempt import Attempt
from ...distributed.lockstep import ALONE, LockStep
from ...errors import CheckpointError
from ...patching import gates
from ...storage import commit
from . import calls, plans


def gate(module: ModuleType) -> None:
    gates.need_parameters(module.load, "sharded_state_dict checkpoint_dir sharded_strategy")


def package_gate(package: ModuleType) -> None:
    gate(package)


def config_gate(module: ModuleType) -> None:
    gates.need_parameters(module.maybe_load_config, "checkpoint_dir")


def maybe_load_config(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    """Every way of opening a checkpoint asks this first."""
    config = wrapped(*args, **kwargs)
    path = gates.only_argument(args, kwargs)
    if config is not None or not path or calls.is_remote(path):
        return config
    try:
        commit.recover(Path(path), defer=log.rank() != 0)
    except CheckpointError as error:
        raise calls.error_class()(str(error)) from error.__cause__
    except OSError:
        return None  # It cannot be listed, so upstream's answer stands.
    return wrapped(*args, **kwargs)


@calls.outermost_only
def load(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    if not dist.is_initialized():
        return wrapped(*args, **kwargs)
    call = gates.bind(wrapped, args, kwargs)
    given = dict(call.arguments)
    strategy = given["sharded_strategy"]

    def body(attempt: Attempt) -> Any:
        state = call.arguments["sharded_state_dict"] = calls.fresh_copy(given["sharded_state_dict"])
        plans.forget_if_stale(strategy, state, attempt)
        return wrapped(*call.args, **call.kwargs)

    return LockStep(
        f"loading {calls.shown(given['checkpoint_dir'])}",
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
