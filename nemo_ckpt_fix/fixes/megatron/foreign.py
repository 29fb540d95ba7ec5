"""Finds other tools' changes to how files are written and read. Ours would pass them by."""

import inspect
import sys
from types import FunctionType
from typing import Any

import wrapt
from torch.distributed.checkpoint import filesystem

from ...log import warn_once
from ...patching import gates

_METHODS = (
    "preload_tensors", "write_preloaded_data", "write_preloaded_data_multiproc",
    "write_preloaded_data_multithread", "write_data", "_write_data",
)  # fmt: skip
_FUNCTIONS = ("_write_item", "_write_files_from_queue")
#: Whose code only writes a record to a file, as ours does.
_KNOWN = frozenset({"torch", "multistorageclient", __name__.partition(".")[0]})


def changes(writer: Any) -> list[str]:
    """Of a writer or its class: by a subclass, on the class or the object, or in its module."""
    kind = writer if isinstance(writer, type) else type(writer)
    modules = [sys.modules.get(each.__module__) for each in kind.__mro__]
    places = [(writer, name) for name in _METHODS]
    places += [(module, name) for module in {filesystem, *modules} for name in _FUNCTIONS]
    found = {name for at, name in places if _is_foreign(inspect.getattr_static(at, name, None))}
    if getattr(getattr(writer, "transforms", None), "extensions", None):
        found.add("stream extensions")
    if getattr(writer, "open_file", open) is not open:
        found.add("open_file")
    return sorted(found)


def reader_changes(reader: Any, read_data: Any) -> list[str]:
    """A subclass's read_data is no obstacle: it has run, and has called the one that we wrap."""
    found = {
        "read_data": read_data,
        "_slice_file": getattr(reader, "_slice_file", None),
        "file system": getattr(getattr(reader, "fs", None), "create_stream", None),
    }
    return [name for name, function in found.items() if _is_foreign(function)]


def writes_its_own_way(writer: Any) -> bool:
    if found := changes(writer):
        text = "%s has its own %s, so it writes its own way, which may start processes"
        warn_once(text, type(writer).__qualname__, ", ".join(found))
    return bool(found)


def warn_of_wrappers(writer: Any, wrapped: Any) -> None:
    """Around prepare_write_data they still run, but upstream's own is given no tensors."""
    outermost = inspect.getattr_static(writer, "prepare_write_data")
    if _is_foreign(wrapped) or not isinstance(outermost, wrapt.FunctionWrapper):
        warn_once(
            "%s has its own prepare_write_data. It runs, but finds write_buckets empty; if it"
            " needs them, set NEMO_CKPT_FIX_DISABLE=filesystem_async", type(writer).__qualname__,
        )  # fmt: skip


def _is_foreign(function: Any) -> bool:
    """By each layer's globals: functools.wraps copies __module__."""
    function = getattr(function, "__func__", function)
    if function is None:
        return False
    if type(function) is not FunctionType:  # Such as a partial, or wrapt's wrapper.
        return True
    package = function.__globals__.get("__name__", "").partition(".")[0]
    # Upstream decorates some with contextlib's help.
    if package not in {*_KNOWN, *gates.upstream_packages, "contextlib"}:
        return True
    return _is_foreign(getattr(function, "__wrapped__", None))
