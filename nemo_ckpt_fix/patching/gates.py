"""Questions about upstream's code. Containers ship commits, so a version number tells nothing."""

import inspect
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ..errors import GateError
from . import ledger

#: Whose functions are originals rather than another tool's wrappers. The catalog fills it.
upstream_packages: set[str] = set()
#: What those build on, decorators included.
_LIBRARIES = frozenset({"torch", "multistorageclient", "contextlib"})


def innermost(function: Any) -> Any:
    """Upstream's own function, under decorators and other tools' wrappers."""
    function = inspect.unwrap(function)
    if not _is_catch_all(function):
        return function
    # A wrapper written without functools.wraps keeps the original in a cell or a global.
    held = inspect.getclosurevars(function)
    inner = [f for f in (*held.nonlocals.values(), *held.globals.values()) if inspect.isfunction(f)]
    upstream = (f for f in inner if f.__module__.partition(".")[0] in upstream_packages)
    return next(map(inspect.unwrap, upstream), function)


def _is_catch_all(function: Any) -> bool:
    return inspect.isfunction(function) and bool(function.__code__.co_flags & inspect.CO_VARARGS)


def is_defined_in(function: Any, module: ModuleType) -> bool:
    """Whether it is that module's own code, and no wrapper that merely carries its name."""
    source = getattr(getattr(function, "__code__", None), "co_filename", None)
    return source == module.__file__ and not hasattr(function, "__wrapped__")


def words(function: Any) -> set[str]:
    """Every name and string that a function's code mentions."""

    def walk(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from walk(constant)
            parts = constant if isinstance(constant, tuple) else (constant,)
            yield from (part for part in parts if isinstance(part, str))

    code = getattr(innermost(function), "__code__", None)
    return set(walk(code)) if code else set()


def source(function: Any) -> str:
    """Empty where only the compiled code is installed."""
    with suppress(OSError):
        return inspect.getsource(innermost(function))
    return ""


def need(found: Collection[str], wanted: str, where: str) -> None:
    missing = [name for name in wanted.split() if name not in found]
    if missing:
        raise GateError(f"{where} has no {', '.join(missing)}")


def need_parameters(function: Any, wanted: str) -> None:
    need(inspect.signature(innermost(function)).parameters, wanted, f"{function.__qualname__}()")


def bind(function: Any, args: Any, kwargs: Any) -> inspect.BoundArguments:
    """Name a call's arguments, `self` and defaults too: releases differ in order and number."""
    if inspect.ismethod(function):
        function, args = function.__func__, (function.__self__, *args)
    bound = inspect.signature(innermost(function)).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound


def first_argument(function: Any, args: Any, kwargs: Any) -> Any:
    """Return a call's first argument after `self`, whether it came by position or by name."""
    if args:
        return args[0]
    given = list(bind(function, args, kwargs).arguments.values())
    return given[1] if inspect.ismethod(function) else given[0]


def substitute(args: Any, kwargs: Any, old: object, new: object) -> tuple[Any, Any]:
    """Return a call's arguments with one of them replaced, however it was passed."""
    positional = tuple(new if each is old else each for each in args)
    return positional, {name: new if each is old else each for name, each in kwargs.items()}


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
    if package not in {*_LIBRARIES, *upstream_packages}:
        return True
    return is_changed(getattr(function, "__wrapped__", None))


def changed(owner: object, *names: str) -> list[str]:
    """Pick the attributes that another tool has replaced: on an object, its class or a module."""
    return [name for name in names if is_changed(inspect.getattr_static(owner, name, None))]
