"""Decides whose a call to torch.distributed.checkpoint is, from a list of what we know.

A call is taken over only if its writer or reader, their options, its arguments and its backend
are all on these lists. Whatever we have not thought of is thus left to stock.
"""

import inspect
import sys
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import torch.distributed as dist
import wrapt
from torch.distributed.checkpoint import FileSystemWriter, filesystem
from torch.distributed.checkpoint.filesystem import FileSystem

from ...distributed.calls import ALONE, Group
from ...log import warn_once
from ...patching import gates
from ...patching.wrappers import Call, changed, innermost, is_changed
from ...storage.paths import StoragePath, locate
from .. import catalog, context

CACHING_READERS = (
    "megatron.core.dist_checkpointing.strategies.cached_metadata_filesystem_reader",
    "nvidia_resiliency_ext.checkpointing.async_ckpt.cached_metadata_filesystem_reader",
)
_CLASSES = {
    "torch.distributed.checkpoint.filesystem.FileSystemWriter",
    "torch.distributed.checkpoint.filesystem.FileSystemReader",
    "multistorageclient.contrib.torch.filesystem.MultiStorageFileSystemWriter",
    "multistorageclient.contrib.torch.filesystem.MultiStorageFileSystemReader",
    *(f"{module}.CachedMetadataFileSystemReader" for module in CACHING_READERS),
}
_TORCH_SHARDS = "torch.distributed.checkpoint.hf_storage"
_AUTOMODEL_SHARDS = "nemo_automodel.components.checkpoint._backports.hf_storage"
#: The writers and readers of safetensors. A writer has to have that attribute set: without it, it
#: writes an export, which stays as stock makes it.
_SHARD_CLASSES = {
    f"{_TORCH_SHARDS}.HuggingFaceStorageWriter": "save_distributed",
    f"{_TORCH_SHARDS}.HuggingFaceStorageReader": "path",
    f"{_AUTOMODEL_SHARDS}._HuggingFaceStorageWriter": "_save_sharded",
    f"{_AUTOMODEL_SHARDS}._HuggingFaceStorageReader": "path",
}
#: The attributes of a writer or reader that may have any value. All others need their defaults.
_ATTRIBUTES = {
    "path", "single_file_per_rank", "sync_files", "thread_count", "per_thread_copy_ahead",
    "overwrite", "cache_staged_state_dict", "type_check", "_cache_metadata", "_cache_key",
    # What an earlier call leaves in it.
    "save_id", "load_id", "rank", "use_collectives", "state_dict_cache", "storage_data",
}  # fmt: skip
#: Likewise, the arguments of a save or a load.
_ARGUMENTS = {
    "state_dict", "storage_writer", "storage_reader", "planner", "process_group",
    "coordinator_rank", "no_dist",
}  # fmt: skip
#: A group that was made without naming a backend has "undefined".
_BACKENDS = {"gloo", "nccl", "mpi", "ucc", "xccl", "undefined"}


class Owner(Enum):
    #: It is a part of a save or a load of Megatron's, and belongs to the fixes for those.
    MEGATRON = auto()
    #: We take it over.
    US = auto()
    #: Stock runs it, at its own paths.
    STOCK = auto()


def owner_of(call: Call, *, is_async_plan: bool = False) -> Owner:
    """Say whose a save or a load is. The async plan is Megatron's own, whoever calls it."""
    given = call.arguments
    storage = given["storage_writer" if "storage_writer" in given else "storage_reader"]
    is_megatrons = type(given["planner"]).__module__.startswith("megatron.core.dist_checkpointing.")
    if is_megatrons or (writes_records(storage) and context.save_to(folder_of(storage))):
        return Owner.MEGATRON
    if is_async_plan:
        is_known = writes_records(storage)
    else:
        is_known_storage = is_for_shards(storage) or _is_known_storage(storage)
        is_known = is_known_storage and _has_known_arguments(call)
    is_real = given.get("no_dist") or has_known_backend(given["process_group"])
    is_ours = is_known and is_real and catalog.DCP in catalog.ENGINE.chosen
    return Owner.US if is_ours else Owner.STOCK


def group_of(arguments: Mapping[str, Any]) -> Group:
    """Return the ranks that make a save or a load together, given its arguments."""
    return ALONE if arguments.get("no_dist") else arguments.get("process_group")


def need_registry_of_groups() -> None:
    """Check, for a gate, that we can find a process group's store and backend."""
    gates.need(dir(dist.distributed_c10d._world), "pg_map", "torch's registry of groups")


def writes_records(writer: Any) -> bool:
    """Say whether a writer writes torch.save records and an index, to storage that we know."""
    files = getattr(writer, "fs", None)
    form = getattr(getattr(writer, "serialization_format", None), "value", "torch_save")
    is_known = isinstance(files, FileSystem) or is_from_storage_client(files)
    return isinstance(writer, FileSystemWriter) and is_known and form == "torch_save"


def is_for_shards(storage: Any) -> bool:
    """Say whether this is a writer or a reader of sharded safetensors in a local directory.

    Its own code moves the bytes, so its other options do not matter.
    """
    kind = type(storage)
    attribute = _SHARD_CLASSES.get(f"{kind.__module__}.{kind.__qualname__}")
    if not (attribute and getattr(storage, attribute, None)) or ":/" in str(storage.path):
        return False
    names_its_files = hasattr(sys.modules[kind.__module__], "_gen_file_name")
    return attribute == "path" or (names_its_files and hasattr(kind, "_split_by_storage_plan"))


def _has_known_arguments(call: Call) -> bool:
    given, parameters = call.arguments, inspect.signature(innermost(call.function)).parameters
    others = given.keys() - _ARGUMENTS
    return all(_are_alike(given[name], parameters[name].default) for name in others)


def _is_known_storage(storage: Any) -> bool:
    kind = type(storage)
    if f"{kind.__module__}.{kind.__qualname__}" not in _CLASSES:
        return False
    own, default = (
        {name: value for name, value in vars(each).items() if name not in _ATTRIBUTES}
        for each in (storage, kind(storage.path))
    )
    if not _are_alike(own, default) or has_changed(storage):
        return False
    return not folder_of(storage).has_replicas()


def _are_alike(first: Any, second: Any) -> bool:
    """Compare two options. An object such as a file system is compared by its attributes."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_are_alike(first[k], second[k]) for k in first)
    if hasattr(first, "__dict__") and not callable(first):
        return _are_alike(vars(first), vars(second))
    return (first == second) is True


def has_known_backend(group: dist.ProcessGroup | None) -> bool:
    """Say whether a group's ranks are real ones, on a backend that we know."""
    try:
        # Such as "nccl", or "cpu:gloo,cuda:nccl".
        backends = str(dist.get_backend(group)).lower().split(",")
    except (ValueError, RuntimeError):  # torch does not know the group.
        return False
    return all(each.rpartition(":")[2] in _BACKENDS for each in backends)


def is_from_storage_client(instance: object) -> bool:
    """Say whether an object's class is one of multi-storage-client's."""
    return type(instance).__module__.startswith("multistorageclient.")


def folder_of(storage: Any) -> StoragePath:
    """Return where a writer or a reader has its files."""
    through_client = getattr(storage, "use_msc", False) or is_from_storage_client(
        getattr(storage, "fs", None)
    )
    # Megatron's async writer keeps the path as it was given, since a Path would spoil a URL.
    is_async_writer = hasattr(storage, "prepare_write_data")
    path = getattr(storage, "checkpoint_dir", storage.path) if is_async_writer else storage.path
    return locate(path, through_client=through_client)


def plan_and_planner(call: Call) -> tuple[Any, Any]:
    """Return the two arguments that every method has which writes or reads data."""
    return call.argument(0, "plan"), call.argument(1, "planner")


_METHODS = (
    "preload_tensors", "write_preloaded_data", "write_preloaded_data_multiproc",
    "write_preloaded_data_multithread", "write_preloaded_data_proc", "_write_bucket_to_storage",
    "write_data", "_write_data",
)  # fmt: skip
_PLANNER_METHODS = (
    "resolve_data", "lookup_object", "transform_object", "load_bytes", "resolve_tensor",
    "lookup_tensor", "transform_tensor", "commit_tensor",
)  # fmt: skip
_FUNCTIONS = ("_write_item", "_write_files_from_queue")


def writer_changes(writer: Any) -> list[str]:
    """List other tools' changes to a writer: by a subclass, on its class, on it, or in a module."""
    kind = type(writer)
    modules = [sys.modules.get(each.__module__) for each in kind.__mro__]
    found = set(changed(writer, *_METHODS))
    for module in {filesystem, *modules}:
        found.update(changed(module, *_FUNCTIONS))
    if getattr(getattr(writer, "transforms", None), "extensions", None):
        found.add("stream extensions")
    if getattr(writer, "open_file", open) is not open:
        found.add("open_file")
    return sorted(found)


def reader_changes(reader: Any) -> list[str]:
    """List other tools' changes to a reader's read_data, and to the methods which that calls."""
    torchs = filesystem.FileSystemReader
    called = gates.words(torchs.read_data) & vars(torchs).keys()
    found = {*changed(reader, "read_data", *called), *changed(torchs, "read_data")}
    if changed(getattr(reader, "fs", None), "create_stream"):
        found.add("file system")
    return sorted(found)


def has_changed(storage: Any) -> bool:
    """Say whether another tool has replaced a function that moves this one's bytes."""
    if isinstance(storage, filesystem.FileSystemReader):
        return bool(reader_changes(storage) or changed(storage, "read_metadata"))
    changes = changed(storage, "finish") + changed(storage.fs, "create_stream")
    return bool(changes or writer_changes(storage))


def is_stock_planner(planner: Any) -> bool:
    """Say whether only upstream's code runs when a planner is asked for data, or is given some.

    Any other may depend on the thread and the order, or hand out one buffer again and again.
    """
    state = getattr(planner, "__dict__", {}).get("state_dict")
    is_plain = isinstance(state, dict) and type(state).__getitem__ is dict.__getitem__
    return is_plain and not changed(planner, *_PLANNER_METHODS)


def values_of(planner: Any) -> Mapping[str, object]:
    """Return the values that a planner saves by their keys, or none if it may save others."""
    return planner.state_dict if is_stock_planner(planner) else {}


def writes_its_own_way(writer: Any) -> bool:
    if found := writer_changes(writer):
        text = "%s has its own %s, so it writes its own way, on our threads and at its own speed"
        warn_once(text, type(writer).__qualname__, ", ".join(found))
    return bool(found)


def warn_of_wrappers(writer: Any, wrapped: Any) -> None:
    """Warn if another tool wraps prepare_write_data.

    It still runs, but upstream's is given no tensors.
    """
    outermost = inspect.getattr_static(type(writer), "prepare_write_data")
    if is_changed(wrapped) or not isinstance(outermost, wrapt.FunctionWrapper):
        warn_once(
            "%s has its own prepare_write_data. It runs, but finds write_buckets empty; if it"
            " needs them, set NEMO_CKPT_FIX_DISABLE=filesystem_async", type(writer).__qualname__,
        )  # fmt: skip
