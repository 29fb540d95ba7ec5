"""Lets a whole training loop run on the CPU, and Bridge import without Transformer Engine.

Nothing here touches the code that saves, finds or loads a checkpoint.
"""

import builtins
import collections
import contextlib
import functools
import importlib.util
import linecache
import sys
import types
from unittest import mock

import torch

_FACTORIES = (
    "tensor", "as_tensor", "zeros", "ones", "empty", "full", "arange", "rand", "randn",
    "zeros_like", "empty_like",
)  # fmt: skip
_COUNTERS = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")


def _on_the_cpu(value):
    is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "cpu" if is_cuda else value


def _redirected(function):
    def call(*args, pin_memory=False, **kwargs):
        return function(*map(_on_the_cpu, args), **{k: _on_the_cpu(v) for k, v in kwargs.items()})

    return call


class _Idle(contextlib.nullcontext):
    """A stream or an event."""

    def __init__(self, *_, **__):
        super().__init__()

    def __getattr__(self, name):
        return lambda *_, **__: 0.0


def answer_cuda_with_the_cpu():
    """On a rank."""
    for name in _FACTORIES:
        setattr(torch, name, _redirected(getattr(torch, name)))
    torch.Tensor.to = _redirected(torch.Tensor.to)
    torch.Tensor.cuda = torch.Tensor.pin_memory = torch.nn.Module.cuda = lambda self, *_, **__: self
    type_of = torch.Tensor.type
    torch.Tensor.type = lambda self, *args, **kwargs: (
        type_of(self, *args, **kwargs)
        if args or kwargs
        else type_of(self).replace("torch.", "torch.cuda.")
    )
    cuda = vars(torch.cuda)
    cuda |= dict.fromkeys(("Stream", "Event", "stream", "current_stream", "default_stream"), _Idle)
    cuda |= dict.fromkeys(("set_device", "reset_peak_memory_stats", *_COUNTERS), lambda *_, **__: 0)
    cuda.update(
        get_rng_state=lambda *_, **__: torch.get_rng_state(),
        set_rng_state=lambda state, *_, **__: torch.set_rng_state(state),
        manual_seed=torch.default_generator.manual_seed,
        is_current_stream_capturing=lambda: False,
        memory_stats=lambda *_: collections.defaultdict(int),
        FloatTensor=torch.FloatTensor,
        LongTensor=torch.LongTensor,
    )
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None


class _Anything(type):
    """A class whose every attribute is another, to derive from or to annotate with."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(cls, name, _Anything(name, (), {"__init__": lambda *_, **__: None}))
        return getattr(cls, name)


def _bare_package(name, folder):
    """Enter a package without its __init__, which imports every model that Bridge knows."""
    spec = importlib.util.spec_from_file_location(
        name, f"{folder}/__init__.py", submodule_search_locations=[folder]
    )
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    module.__getattr__ = functools.partial(getattr, _Anything(name, (), {}))
    parent, _, own = name.rpartition(".")
    setattr(sys.modules[parent], own, module)


@contextlib.contextmanager
def importing_bridge():
    """Meanwhile, a package that Bridge imports outright but that is absent gets a stand-in."""
    (root,) = importlib.util.find_spec("megatron.bridge").submodule_search_locations
    for inner in ("", ".models", ".recipes"):
        _bare_package(f"megatron.bridge{inner}", root + inner.replace(".", "/"))
    real = builtins.__import__

    def lenient(name, globals=None, locals=None, fromlist=(), level=0):
        try:
            return real(name, globals, locals, fromlist, level)
        except ModuleNotFoundError as error:
            caller = sys._getframe(1)
            line = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
            is_bridges = (globals or {}).get("__name__", "").startswith("megatron.bridge")
            if not (is_bridges and name.startswith(error.name) and not line.startswith(" ")):
                raise
            stand_in = types.ModuleType(name)
            stand_in.__getattr__ = functools.partial(getattr, _Anything(name, (), {}))
            return stand_in

    with mock.patch.object(builtins, "__import__", lenient):
        yield
