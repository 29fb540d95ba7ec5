"""dist_checkpointing.save(), as a transaction that holds its small files back."""

import functools
import json
import os
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from ...checkpoint.save import Save
from ...checkpoint.transaction import Request, State, Transaction, current, writing_to
from ...distributed.attempt import Attempt
from ...distributed.calls import NumberedCall, numbered, resolved
from ...format.layout import COMMON, MANIFEST, MARKER
from ...patching import gates
from ...patching.patch import Patch, wraps
from ...patching.wrappers import Call, changed, innermost, is_changed
from ...transfer import buffers
from . import calls, plans


def _gate(module: ModuleType) -> None:
    wanted = "sharded_state_dict checkpoint_dir sharded_strategy async_sharded_save"
    gates.need_parameters(module.save, wanted)
    gates.need(gates.words(module.save), "save_config finalize_fns", "save()")
    gates.need_parameters(module.save_config, "config checkpoint_dir")
    gates.need(dir(dist.distributed_c10d._world), "pg_map", "torch's registry of groups")


def _package_gate(package: ModuleType) -> None:
    _gate(package.serialization)


SERIALIZATION, PACKAGE, COMMON_STRATEGY = Patch(_gate), Patch(_package_gate), Patch()


@wraps("save", SERIALIZATION, PACKAGE)
def save(call: Call) -> object:
    if not dist.is_initialized() or _is_entered_again(call):
        return call.run()
    return numbered(
        None,
        lambda: _path_and_state(call),
        lambda own: _save(own, call),
    )


def _path_and_state(call: Call) -> tuple[object, object]:
    given = call.arguments
    return given["checkpoint_dir"], given["sharded_state_dict"]


def _is_entered_again(call: Call) -> bool:
    """save is bound in two modules, so we may be on both sides of another tool's wrapper."""
    if current() is None:
        return False
    path, _ = _path_and_state(call)
    outer = writing_to(calls.folder_of(path))
    if outer is None or outer.state is not State.OPEN or call.function in outer.entry_points:
        return False
    outer.entry_points.append(call.function)
    return True


def _save(numbered_call: NumberedCall, call: Call) -> Any:
    if resolved(None) is None:  # A dry run, on the fake backend.
        return call.run()
    given = call.arguments
    path, strategy = given["checkpoint_dir"], given["sharded_strategy"]
    folder, layers = calls.folder_of(path), calls.layers(strategy)

    def upstream(transaction: Transaction, attempt: Attempt) -> Any:
        def barrier() -> None:
            has_manifest = bool(transaction.once_sealed) or not given.get("verify_integrity")
            whole.commit_if(MARKER in transaction.drafts and has_manifest, attempt)

        attempt.shares_objects = True
        transaction.barrier = barrier if transaction.request.blocking else None
        transaction.entry_points.append(call.function)
        transaction.has_third_party = is_changed(call.function) or any(
            changed(layer, "save", "async_save") for layer in layers
        )
        state = calls.fresh_copy(
            given["sharded_state_dict"], _off_the_gpu if attempt.number else None
        )
        plans.forget_if_stale(strategy, state, attempt)
        try:
            return call.replacing(given["sharded_state_dict"], state).run()
        finally:
            transaction.barrier = None

    hint = next(filter(None, (getattr(layer, "separation_hint", None) for layer in layers)), "")
    whole = Save(
        Request(folder, blocking=not given["async_sharded_save"], has_marker=True, hint=hint),
        path,
        numbered_call,
        subgroups=calls.subgroups(strategy),
        reset=functools.partial(plans.forget, strategy),
        error=calls.own_errors(),
        unsupported_reason=_unsupported_reason(strategy),
        state=calls.to_search(given["sharded_state_dict"]),
    )
    request = whole.run(upstream)
    if not whole.request.blocking and request is not None:
        # The request's first finalizer, so that any of another tool's run after the commit.
        count = _count_upstreams(request.finalize_fns, innermost(call.function).__module__)
        finalize = functools.partial(whole.finalize, request.finalize_fns[:count])
        request.finalize_fns[:count] = [finalize]
    return request


def _count_upstreams(finalizers: list[Any], module: str) -> int:
    """Count those up to the last that save() itself has added. All, if none is recognized."""
    own = [n for n, each in enumerate(finalizers, 1) if getattr(each, "__module__", "") == module]
    return max(own, default=len(finalizers))


@wraps("next", SERIALIZATION)
def next_entry(call: Call) -> object:
    """Hide the destination's entries, our stage among them, from the check that it is empty."""
    entry = call.run()
    return None if current() and isinstance(entry, os.PathLike) else entry


@wraps("save_config", SERIALIZATION)
def save_config(call: Call) -> None:
    _draft(MARKER, call)


@wraps("save_common", SERIALIZATION, optional=True)
@wraps("_save_common_dict", SERIALIZATION, optional=True)
@wraps("TorchCommonSaveStrategy.save_common", COMMON_STRATEGY, optional=True)
def save_common(call: Call) -> None:
    _draft(COMMON, call)


def _draft(name: str, call: Call) -> None:
    """Call a function that writes one small file, with the leader's stage for its directory."""
    path = call.arguments["checkpoint_dir"]
    transaction = writing_to(calls.folder_of(path))
    if transaction is None or transaction.commit is None:
        call.run()
        return

    def write(folder: str) -> None:
        own = call.replacing(path, type(path)(folder))
        own.run()

    transaction.draft(name, write)


@wraps("save_integrity_manifest", SERIALIZATION, optional=True)
def save_integrity_manifest(call: Call) -> None:
    """Put off Megatron's hashes of every file until the index has its seal."""
    from megatron.core.dist_checkpointing.validation import _compute_file_hash

    path = call.first_argument
    transaction = writing_to(calls.folder_of(path))
    if transaction is None or (commit := transaction.commit) is None:
        call.run()
        return

    def hash_small_files(folder: str) -> None:
        own = call.replacing(path, folder)
        own.run()

    def hash_all(data_files: list[str]) -> None:
        # Upstream hashes one folder, and the destination still holds the old checkpoint.
        manifest = json.loads(commit.draft(MANIFEST, hash_small_files))
        for file in (commit.destination / name for name in data_files):
            if file.exists():  # Stock, too, sees only what is on the leader's disk.
                manifest["files"][file.name] = _compute_file_hash(str(file))
        commit.put(MANIFEST, json.dumps(manifest, indent=2).encode())

    transaction.once_sealed = hash_all


def _unsupported_reason(strategy: Any) -> str:
    backend = strategy[0] if isinstance(strategy, tuple) else getattr(strategy, "backend", None)
    return "" if backend in (None, "torch_dist") else f"the {backend} format has its own writer"


def _off_the_gpu(sharded: Any) -> None:
    """Upstream makes a strided tensor contiguous where it lies, which a full GPU refuses."""
    data = sharded.data
    if isinstance(data, torch.Tensor) and data.is_cuda and not data.is_contiguous():
        sharded.data = buffers.to_host(data)
