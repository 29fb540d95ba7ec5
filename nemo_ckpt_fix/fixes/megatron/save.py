"""Runs dist_checkpointing.save() as a save of ours, which holds its small files back."""

import copy
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
import wrapt

from ...checkpoint.save import Request, Save, State
from ...distributed.attempt import Attempt, current_attempt
from ...distributed.calls import Ticket, numbered, resolved
from ...distributed.failures import os_error_behind
from ...format import layout
from ...format.layout import COMMON, MANIFEST, MARKER
from ...patching import gates
from ...patching.patch import Patch, replaces, wraps
from ...patching.wrappers import Call, Function, changed, is_changed
from ...storage.paths import name_file
from ...transfer import buffers
from .. import context
from ..dcp import known
from . import common, plans


def _gate(module: ModuleType) -> None:
    wanted = "sharded_state_dict checkpoint_dir sharded_strategy async_sharded_save"
    gates.need_parameters(module.save, wanted)
    gates.need_words(module.save, "save_config finalize_fns")
    gates.need_parameters(module.save_config, "config checkpoint_dir")
    known.need_registry_of_groups()


SERIALIZATION = Patch(_gate)
PACKAGE = Patch(lambda package: _gate(package.serialization))
COMMON_STRATEGY = Patch()
TORCH_IN_SERIALIZATION = Patch(common.need_pytorch)
TORCH_IN_COMMON_STRATEGY = Patch(common.need_pytorch)


@dataclass(frozen=True)
class MegatronSave:
    """What only Megatron's wrappers need to know about one attempt at a save."""

    save: Save
    attempt: Attempt
    #: The caller has asked for hashes of all files.
    needs_manifest: bool
    #: The wrapped functions through which it has come.
    entry_points: list[Function]
    #: The states that upstream is validating. They are valid if the attempt gets past that.
    validations: list[plans.Memo] = field(default_factory=list)

    def commit_if_complete(self) -> None:
        """Commit the save, if upstream has written its last file. This is a collective."""
        staging = self.save.staging
        has_manifest = staging.has_drafted(MANIFEST) or not self.needs_manifest
        if self.attempt.round("drafted", staging.has_drafted(MARKER) and has_manifest, max):
            self.save.commit(self.attempt)


@wraps("save", SERIALIZATION, PACKAGE)
def save(call: Call) -> object:
    """Give the call its ticket, and take it over."""
    if not dist.is_initialized() or _is_entered_again(call):
        return call.run()
    return numbered(None, lambda: _path_and_state(call), functools.partial(_take_over, call))


def _path_and_state(call: Call) -> tuple[object, object]:
    given = call.arguments
    return given["checkpoint_dir"], given["sharded_state_dict"]


def _is_entered_again(call: Call) -> bool:
    """Say whether we are on both sides of another tool's wrapper, as save has two names."""
    outer = context.get().megatron_save
    if outer is None or outer.save.state is not State.OPEN or call.function in outer.entry_points:
        return False
    if not outer.save.writes_to(common.folder_of(call.arguments["checkpoint_dir"])):
        return False
    outer.entry_points.append(call.function)
    return True


def _take_over(call: Call, ticket: Ticket) -> object:
    if resolved(None) is None:  # A dry run, on the fake backend.
        return call.run()
    given = call.arguments
    state, strategy = given["sharded_state_dict"], given["sharded_strategy"]
    own = Save(_request_of(call, given), ticket)

    def upstream(attempt: Attempt) -> Any:
        attempt.shares_objects = True
        megatron = MegatronSave(own, attempt, bool(given.get("verify_integrity")), [call.function])
        with context.saving(own, megatron):
            copied = fresh_copy(state, off_the_gpu=attempt.number > 0)
            plans.forget_if_stale(strategy, copied, attempt)
            result = call.replacing(state, copied).run()
        for memo in megatron.validations:
            memo.value = True
        return result

    request = own.run(common.state_for_nan_check(state), upstream)
    if not own.request.blocking and request is not None:
        # Ours is the request's first finalizer, so that any of another tool's run after the commit.
        count = _count_upstreams(request.finalize_fns, call.module)
        finalizers = functools.partial(_run_finalizers, own, request.finalize_fns[:count])
        request.finalize_fns[:count] = [functools.partial(own.finalize, finalizers)]
    return request


def _request_of(call: Call, given: dict[str, Any]) -> Request:
    path, strategy = given["checkpoint_dir"], given["sharded_strategy"]
    layers = common.layers(strategy)
    backend = strategy[0] if isinstance(strategy, tuple) else getattr(strategy, "backend", None)
    is_supported = backend in (None, "torch_dist")
    return Request(
        path,
        common.folder_of(path),
        layout.MEGATRON,
        blocking=not given["async_sharded_save"],
        subgroups=common.subgroups(strategy),
        hint=next(filter(None, (getattr(each, "separation_hint", None) for each in layers)), ""),
        parts=context.get().parts,
        errors=common.own_errors(),
        unsupported_reason="" if is_supported else f"the {backend} format has its own writer",
        has_third_party=is_changed(call.function)
        or any(changed(layer, "save", "async_save") for layer in layers),
        reset=functools.partial(plans.forget, strategy),
    )


def fresh_copy(state: object, *, off_the_gpu: bool) -> object:
    """Return new containers and new Sharded* objects around the same data.

    Upstream changes both as it goes, so a second attempt could not start from the first one's. It
    also makes a strided tensor contiguous where it lies, which a full GPU refuses. With
    `off_the_gpu`, such tensors are copied to the host.
    """
    from megatron.core.dist_checkpointing.mapping import ShardedBase

    def walk(node: Any) -> object:
        if isinstance(node, ShardedBase):
            clone = object.__new__(type(node))
            vars(clone).update(vars(node))
            data = clone.data if off_the_gpu else None
            if isinstance(data, torch.Tensor) and data.is_cuda and not data.is_contiguous():
                clone.data = buffers.to_host(data)
            return clone
        if not isinstance(node, dict | list):
            return node
        clone = copy.copy(node)
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            if (new := walk(value)) is not value:
                clone[key] = new
        return clone

    return walk(state)


def _count_upstreams(finalizers: Sequence[object], module: ModuleType) -> int:
    """Count the finalizers up to the last that save() has added. All, if none is recognized."""
    modules = [getattr(each, "__module__", "") for each in finalizers]
    own = [count for count, name in enumerate(modules, 1) if name == module.__name__]
    return max(own, default=len(finalizers))


def _run_finalizers(own: Save, finalizers: Sequence[Callable[[], object]]) -> None:
    with context.saving(own):
        for finalizer in finalizers:
            finalizer()


@wraps("next", SERIALIZATION)
def next_entry(call: Call) -> object:
    """Hide the destination's entries, our stage among them, from the check that it is empty."""
    entry = call.run()
    return None if context.get().save and isinstance(entry, os.PathLike) else entry


@wraps("save_config", SERIALIZATION)
def save_config(call: Call) -> None:
    _draft(MARKER, call)


@wraps("save_common", SERIALIZATION, optional=True)
@wraps("_save_common_dict", SERIALIZATION, optional=True)
@wraps("TorchCommonSaveStrategy.save_common", COMMON_STRATEGY, optional=True)
def save_common(call: Call) -> None:
    _draft(COMMON, call)


def _draft(name: str, call: Call) -> None:
    """Make a call that writes one small file, with the leader's stage for its directory."""
    path = call.arguments["checkpoint_dir"]
    own = context.save_to(common.folder_of(path))
    if own and own.staging.is_leader:
        own.staging.draft(name, lambda folder: call.replacing(path, type(path)(folder)).run())
    else:
        call.run()


@wraps("save_integrity_manifest", SERIALIZATION, optional=True)
def save_integrity_manifest(call: Call) -> None:
    """Put off Megatron's hashes of every file until the index has its seal."""
    from megatron.core.dist_checkpointing.validation import _compute_file_hash

    path = call.first_argument
    own = context.save_to(common.folder_of(path))
    if own and own.staging.is_leader:
        own.staging.draft_manifest(lambda to: call.replacing(path, to).run(), _compute_file_hash)
    else:
        call.run()


@replaces("torch", TORCH_IN_COMMON_STRATEGY, optional=True)
class SaveByStream(wrapt.ObjectProxy):  # type: ignore[misc]
    """Saves through a stream. Given a path, torch.save calls a full disk "unexpected pos"."""

    def save(self, value: object, path: object, *args: object, **kwargs: object) -> None:
        if current_attempt() is None or not isinstance(path, str | os.PathLike):
            self.__wrapped__.save(value, path, *args, **kwargs)
            return
        try:
            with open(path, "wb") as stream:
                self.__wrapped__.save(value, stream, *args, **kwargs)
        except (RuntimeError, OSError) as error:
            raise name_file(os_error_behind(error) or error, path) from None


class _Distributed(wrapt.ObjectProxy):  # type: ignore[misc]
    def barrier(self, *args: object, **kwargs: object) -> object:
        own = context.get().megatron_save
        is_awaited = own and own.save.request.blocking and own.save.state is not State.COMMITTED
        if own is None or not is_awaited or args or kwargs:
            return self.__wrapped__.barrier(*args, **kwargs)
        own.commit_if_complete()
        return None


@replaces("torch", TORCH_IN_SERIALIZATION, optional=True)
class CommitAtBarrier(SaveByStream):
    """Also commits at the barrier that ends save(), before another tool's wrapper gets control."""

    @property
    def distributed(self) -> object:
        return _Distributed(self.__wrapped__.distributed)
