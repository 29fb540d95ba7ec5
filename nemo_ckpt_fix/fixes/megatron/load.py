"""Runs dist_checkpointing.load() and its siblings as loads of ours: checked, and in lock-step."""

import copy
import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from ... import log
from ...checkpoint.load import Load
from ...distributed.attempt import Attempt
from ...distributed.calls import ALONE, Group
from ...errors import CheckpointError, combine
from ...format import layout
from ...format.layout import MARKER, Refused
from ...patching import gates
from ...patching.patch import Patch, wraps
from ...patching.wrappers import Call
from ...storage.commit import recover
from ...storage.paths import StoragePath
from ...undo import collector_paused
from .. import catalog, context
from ..dcp.load import check_index, new_load, run_load
from . import common, plans

_MAX_LOOKS = 100

#: Upstream's words, and what they mean. None of these is damage.
ERROR_HINTS = {
    r"(Missing key in checkpoint state_dict: |KeyError: )\S*_extra_state": (
        "The model has an _extra_state that the checkpoint lacks, as after a change of Transformer"
        " Engine's version or of the layer spec. To skip such keys, load with strict='log_all'"
        " (--dist-ckpt-strictness log_all)."
    ),
    r"Weights only load failed": (
        "From torch 2.6, torch.load refuses classes that it has not been told of. If you trust the"
        " checkpoint, give the class to torch.serialization.add_safe_globals, or set"
        " TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1."
    ),
    r"no attribute 'mcore_data'": (
        "The index lacks Megatron's mcore_data, which torch 2.9 drops when megatron-core up to 0.14"
        " saves. It describes flattened optimizer state: load without that (--no-load-optim)."
    ),
    r"(Missing key in checkpoint state_dict: |for key |KeyError: .?)(chained_\d+\.)?optimizer\.": (
        "The optimizer state was saved in another layout: by another optimizer, sharding type or"
        " parallel size. Resume with the settings of the save, or without it (--no-load-optim)."
    ),
}


SERIALIZATION = Patch()
PACKAGE = Patch()
CORE = Patch()


def _refuse_an_absurd_marker(folder: StoragePath) -> None:
    """Raise if upstream, which reads the marker whole, would fill the memory or wait for ever."""
    try:
        (folder / MARKER).source()
    except Refused as refusal:
        raise combine(str(refusal), (), common.own_errors()) from None
    except OSError:
        return  # Upstream has its own words for that.


@wraps("maybe_load_config", CORE, parameters="checkpoint_dir")
def maybe_load_config(call: Call) -> object:
    """Finish a commit that has taken the marker away. Every way of opening a checkpoint asks."""
    path = call.first_argument
    if path:
        _refuse_an_absurd_marker(common.folder_of(path))
    for _ in range(_MAX_LOOKS):
        # A commit may also take it away between upstream's look for it and its open().
        with suppress(FileNotFoundError):
            if (config := call.run()) is not None:
                return config
        try:
            if not (path and recover(common.folder_of(path), defer=log.rank() != 0)):
                return None
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
        except CheckpointError as error:
            raise combine(str(error), (), common.own_errors()) from error.__cause__
    return call.run()


@wraps("load_common_state_dict", SERIALIZATION)
@wraps("load_tensors_metadata", SERIALIZATION)
@wraps("load_sharded_metadata", SERIALIZATION, optional=True)
def read(call: Call) -> object:
    """Wrap the functions that read a part of a checkpoint, and need no other rank."""

    def read_part(load: Load, _: Attempt | None) -> object:
        is_common_state = call.function.__name__ == "load_common_state_dict"
        if is_common_state:
            _check_common_state(load)
        if not is_common_state or _release().has_common_state_in_index:
            check_index(load)
        return call.run()

    return run_load(_new_load(call.arguments.get("checkpoint_dir")), read_part, is_partial=True)


@wraps(
    "load", SERIALIZATION, PACKAGE, parameters="sharded_state_dict checkpoint_dir sharded_strategy"
)
@collector_paused()
def load(call: Call) -> object:
    """Load and check a checkpoint, in lock-step among the ranks that upstream would wait for."""
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

    given = call.arguments
    strategy, state = given["sharded_strategy"], given["sharded_state_dict"]
    restore = _restorer(state)

    def read_all(own: Load, attempt: Attempt | None) -> object:
        restore()
        if attempt:
            attempt.shares_objects = True
            plans.forget_if_stale(strategy, state, attempt)
        _check_common_state(own)
        check_index(own)
        return call.run()

    if resume := context.get().resume:
        kinds = ShardedTensor, ShardedTensorFactory
        resume.note_touched("asked", (e.key for e in common.leaves(state) if isinstance(e, kinds)))
    return run_load(
        _new_load(given["checkpoint_dir"]),
        read_all,
        _who_loads(given) if dist.is_initialized() else ALONE,
        subgroups=common.subgroups(strategy),
        rollback=functools.partial(plans.forget, strategy),
    )


def _restorer(state: object) -> Callable[[], None]:
    """Return a function that puts the containers and Sharded* objects back as they are now.

    A load cannot work on a copy: its caller looks for the results in the objects that it gave.
    """
    from megatron.core.dist_checkpointing.mapping import ShardedBase

    saved: list[tuple[Any, Any]] = []

    def walk(node: object) -> None:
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


def _new_load(path: object) -> Load:
    return new_load(
        path, common.folder_of(path), layout.MEGATRON, errors=common.own_errors(),
        is_checked=catalog.ENGINE.is_applied(catalog.READER), error_hints=ERROR_HINTS,
    )  # fmt: skip


def _check_common_state(own: Load) -> None:
    if own.is_checked:
        own.check_common_state(may_be_in_index=_release().has_common_state_in_index)


class _Release(NamedTuple):
    """How this release loads."""

    has_common_state_in_index: bool
    skips_an_empty_state: bool
    plans_collectively: bool


@functools.cache
def _release() -> _Release:
    from megatron.core.dist_checkpointing import serialization
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy

    return _Release(
        "common_state" in gates.words(serialization.load_common_state_dict),
        "if not sharded_state_dict" in gates.source(serialization.load),
        "no_dist" not in gates.words(TorchDistLoadShardedStrategy.load),
    )


def _who_loads(given: dict[str, Any]) -> Group:
    """Return the group that upstream is certain to wait for. In doubt nobody, as on stock."""
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy

    if not given["sharded_state_dict"] and _release().skips_an_empty_state:
        return ALONE
    strict = str(getattr(given.get("strict"), "value", given.get("strict")))
    if given.get("validate_access_integrity", True) or strict.endswith("_all"):
        return given.get("process_group")
    *wrappers, base = common.layers(given["sharded_strategy"]) or [None]
    if base is None:
        torch_dist = _backend(given) == "torch_dist"
    else:
        torch_dist = isinstance(base, TorchDistLoadShardedStrategy)
    if given.get("verify_integrity") or (torch_dist and _release().plans_collectively):
        return None
    for wrapper in wrappers:
        if dist.get_world_size(group := getattr(wrapper, "parallelization_group", None)) > 1:
            objects = "exchange_loaded_objects_gather_object" in gates.words(wrapper.load)
            return None if objects and not getattr(wrapper, "per_rank_object_load", 0) else group
    return ALONE


def _backend(given: dict[str, Any]) -> str:
    from megatron.core.dist_checkpointing.core import maybe_load_config

    if isinstance(given["sharded_strategy"], tuple):
        return str(given["sharded_strategy"][0])
    with suppress(Exception):  # The load meets this again, where its peers hear of it.
        return str(maybe_load_config(str(given["checkpoint_dir"])).sharded_backend)
    return "torch_dist"
