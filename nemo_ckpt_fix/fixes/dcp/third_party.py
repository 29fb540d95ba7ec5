"""Finds other tools' changes to how files are written and read. Ours would pass them by."""

import inspect
import sys
from typing import Any

import wrapt
from torch.distributed.checkpoint import filesystem

from ...log import warn_once
from ...patching import gates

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
    """List those made by a subclass, on the class or the object, or in a module."""
    kind = type(writer)
    modules = [sys.modules.get(each.__module__) for each in kind.__mro__]
    found = set(gates.changed(writer, *_METHODS))
    for module in {filesystem, *modules}:
        found.update(gates.changed(module, *_FUNCTIONS))
    if getattr(getattr(writer, "transforms", None), "extensions", None):
        found.add("stream extensions")
    if getattr(writer, "open_file", open) is not open:
        found.add("open_file")
    return sorted(found)


def reader_changes(reader: Any) -> list[str]:
    """List those to read_data, and to whichever methods it calls in this release of torch."""
    torchs = filesystem.FileSystemReader
    called = gates.words(torchs.read_data) & vars(torchs).keys()
    found = {*gates.changed(reader, "read_data", *called), *gates.changed(torchs, "read_data")}
    if gates.changed(getattr(reader, "fs", None), "create_stream"):
        found.add("file system")
    return sorted(found)


def has_changed(storage: Any) -> bool:
    """Say whether another tool has replaced a function that moves this one's bytes."""
    if isinstance(storage, filesystem.FileSystemReader):
        return bool(reader_changes(storage) or gates.changed(storage, "read_metadata"))
    changes = gates.changed(storage, "finish") + gates.changed(storage.fs, "create_stream")
    return bool(changes or writer_changes(storage))


def has_stocks_values(planner: Any) -> bool:
    """Say whether only upstream's code runs when a planner is asked for data, or is given some.

    Any other may depend on the thread and the order, or hand out one buffer again and again.
    """
    state = getattr(planner, "__dict__", {}).get("state_dict")
    is_plain = isinstance(state, dict) and type(state).__getitem__ is dict.__getitem__
    return is_plain and not gates.changed(planner, *_PLANNER_METHODS)


def writes_its_own_way(writer: Any) -> bool:
    if found := writer_changes(writer):
        text = "%s has its own %s, so it writes its own way, on our threads and at its own speed"
        warn_once(text, type(writer).__qualname__, ", ".join(found))
    return bool(found)


def warn_of_wrappers(writer: Any, wrapped: Any) -> None:
    """Around prepare_write_data they still run, but upstream's own is given no tensors."""
    outermost = inspect.getattr_static(type(writer), "prepare_write_data")
    if gates.is_changed(wrapped) or not isinstance(outermost, wrapt.FunctionWrapper):
        warn_once(
            "%s has its own prepare_write_data. It runs, but finds write_buckets empty; if it"
            " needs them, set NEMO_CKPT_FIX_DISABLE=filesystem_async", type(writer).__qualname__,
        )  # fmt: skip
