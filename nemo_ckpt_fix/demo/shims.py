"""Lets any megatron-core run without a GPU and on a newer torch than its own.

Only for the demo, the tests and the benchmarks, stock and patched alike. A real job needs none.
"""

import functools
import importlib
import importlib.util
import inspect
import os
import sys
import typing
from contextlib import AbstractContextManager
from pathlib import PosixPath
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import filesystem

from .. import install
from ..fixes import catalog

_PACKAGE = "megatron.core.dist_checkpointing"
NVRX = "nvidia_resiliency_ext.checkpointing.async_ckpt"


def without_gpu() -> None:
    vars(torch.cuda).update(current_device=lambda: "cpu", synchronize=lambda *_: None)


def without_starting_cuda() -> AbstractContextManager[object]:
    """Answer an import that asks which GPU this is, to tune kernels that no test runs."""
    unknown = SimpleNamespace(name="", major=0, minor=0)
    return mock.patch.object(torch.cuda, "get_device_properties", lambda *_: unknown)


def import_megatron() -> Any:
    """Import megatron.core.dist_checkpointing with the shims that it needs, and return it."""
    import numpy

    vars(numpy).setdefault("product", numpy.prod)
    vars(typing).setdefault("override", lambda method: method)
    os.environ.setdefault("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    # Asking CUDA itself whether it is there would keep forked ranks from using it.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    try:
        with without_starting_cuda():
            package = importlib.import_module(_PACKAGE)
    except (ImportError, AttributeError, NameError):
        if importlib.util.find_spec("triton") or not importlib.util.find_spec("megatron"):
            raise
        package = _import_again()
    strategy = importlib.import_module(f"{_PACKAGE}.strategies.torch")
    if has_own_async():
        importlib.import_module(f"{_PACKAGE}.strategies.filesystem_async")
    # Only upstream's writers call it, and they are forked from a rank.
    os.register_at_fork(
        after_in_child=lambda: adapt_write_item() if dist.is_initialized() else None
    )
    safe = getattr(sys.modules.get("megatron.core.safe_globals"), "SafeDCPUnpickler", None)
    if safe:  # On Python 3.13, stock needs this to read the index that it has written.
        safe._SAFE_CLASSES |= {(PosixPath.__module__, "PosixPath")}
    planner = strategy.MCoreSavePlanner
    if hasattr(planner, "_add_non_coordinator_iobytes_request") and torch.__version__ >= "2.4":
        planner._add_non_coordinator_iobytes_request = lambda *_: None
    return package


def has_own_async() -> bool:
    """Say whether Megatron has async saves of its own. From 0.20 it uses only nvrx's."""
    return importlib.util.find_spec(f"{_PACKAGE}.strategies.async_utils") is not None


def forking_queue() -> Any:
    """Return a queue of async saves that, on stock, forks a process for each."""
    if has_own_async():
        return importlib.import_module(f"{_PACKAGE}.strategies.async_utils").AsyncCallsQueue()
    return importlib.import_module(f"{NVRX}.core").AsyncCallsQueue(persistent=False)


def import_without_triton(module: str) -> Any:
    """Import a module with a stand-in for triton, whose kernels nothing here runs."""
    importlib.import_module("torch._dynamo")  # It would take the stand-in for the real thing.
    names = () if importlib.util.find_spec("triton") else ("triton", "triton.language")
    sys.modules.update(dict.fromkeys(names, mock.MagicMock(__version__="3.0.0")))
    try:
        return importlib.import_module(module)
    finally:
        for name in names:
            del sys.modules[name]


def _import_again() -> Any:
    for name in [name for name in sys.modules if name.startswith("megatron")]:
        del sys.modules[name]
    try:
        return import_without_triton(_PACKAGE)
    finally:
        if catalog.ENGINE.installed:
            install()  # The hooks have fired once, for the modules that were dropped.


def adapt_write_item() -> None:
    """Let releases to 0.12 call torch's _write_item, which has a new argument at each end."""
    writer: Any = sys.modules.get(f"{_PACKAGE}.strategies.filesystem_async")
    if not writer or "transforms" not in inspect.signature(filesystem._write_item).parameters:
        return
    write_item = writer._write_item
    extra = {}
    if hasattr(filesystem, "SerializationFormat"):
        extra["serialization_format"] = filesystem.SerializationFormat.TORCH_SAVE

    @functools.wraps(write_item)
    def adapted(*args: Any, **kwargs: Any) -> Any:
        first = [filesystem._StorageWriterTransforms()] if len(args) == 4 else []
        return write_item(*first, *args, **(extra | kwargs))

    writer._write_item = adapted
