"""Finds other tools' changes to how files are written and read. Ours would pass them by."""

import inspect
import sys
from types import FunctionType
from typing import Any

import wrapt
from torch.distributed.checkpoint import filesystem

from ...log import warn_once
from ...patching import gates, ledger

_METHODS = (
    "preload_tensors", "write_preloaded_data", "write_preloaded_data_multiproc",
    "write_preloaded_data_multithread", "write_preloaded_data_proc", "_write_bucket_to_storage",
    "write_data", "_write_data",
)  # fmt: skip
_FUNCTIONS = ("_write_item", "_write_files_from_queue")
#: Whose code only moves a record to or from a file, as ours does. Some of it is under contextlib's
#: decorators.
_KNOWN = frozenset({"torch", "multistorageclient", "contextlib"})


def writer_changes(writer: Any) -> list[str]:
    """Of a writer or its class: by a subclass, on the class or the object, or in its module."""
    kind = writer if isinstance(writer, type) else type(writer)
    modules = [sys.modules.get(each.__module__) for each in kind.__mro__]
    places = [(writer, name) for name in _METHODS]
    places += [(module, name) for module in {filesystem, *modules} for name in _FUNCTIONS]
    found = {name for at, name in places if is_changed(inspect.getattr_static(at, name, None))}
    if getattr(getattr(writer, "transforms", None), "extensions", None):
        found.add("stream extensions")
    if getattr(writer, "open_file", open) is not open:
        found.add("open_file")
    return sorted(found)


def reader_changes(reader: Any, read_data: Any) -> list[str]:
    """Of the read_data that we wrap, and of whichever methods it calls in this release of torch."""
    found = {
        name: inspect.getattr_static(reader, name)
        for name in gates.words(read_data) & vars(filesystem.FileSystemReader).keys()
    }
    found["read_data"] = read_data
    found["file system"] = getattr(getattr(reader, "fs", None), "create_stream", None)
    return sorted(name for name, function in found.items() if is_changed(function))


def writes_its_own_way(writer: Any) -> bool:
    if found := writer_changes(writer):
        text = "%s has its own %s, so it writes its own way, on our threads and at its own speed"
        warn_once(text, type(writer).__qualname__, ", ".join(found))
    return bool(found)


def warn_of_wrappers(writer: Any, wrapped: Any) -> None:
    """Around prepare_write_data they still run, but upstream's own is given no tensors."""
    outermost = inspect.getattr_static(writer, "prepare_write_data")
    if is_changed(wrapped) or not isinstance(outermost, wrapt.FunctionWrapper):
        warn_once(
            "%s has its own prepare_write_data. It runs, but finds write_buckets empty; if it"
            " needs them, set NEMO_CKPT_FIX_DISABLE=filesystem_async", type(writer).__qualname__,
        )  # fmt: skip


def is_changed(function: Any) -> bool:
    """Whether any layer of it is another tool's. By their globals: wraps() copies __module__."""
    if ledger.is_wrapper(function):
        return is_changed(function.__wrapped__)
    if type(function) in (staticmethod, classmethod) or inspect.ismethod(function):
        return is_changed(function.__func__)
    if function is None or isinstance(function, property):
        return False
    if type(function) is not FunctionType:  # Such as a partial, or wrapt's wrapper.
        return True
    package = function.__globals__.get("__name__", "").partition(".")[0]
    if package not in {*_KNOWN, *gates.upstream_packages}:
        return True
    return is_changed(getattr(function, "__wrapped__", None))
