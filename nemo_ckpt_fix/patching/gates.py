"""Checks the shape of upstream's code. Containers ship commits, so a version tells nothing."""

import inspect
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import CodeType

from ..errors import GateError
from .wrappers import Function, innermost


def words(function: Function) -> set[str]:
    """Return every name and string that a function's code mentions."""

    def walk(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from walk(constant)
            parts = constant if isinstance(constant, tuple) else (constant,)
            yield from (part for part in parts if isinstance(part, str))

    code = getattr(innermost(function), "__code__", None)
    return set(walk(code)) if code else set()


def source(function: Function) -> str:
    """Return a function's source, or "" where only the compiled code is installed."""
    with suppress(OSError):
        return inspect.getsource(innermost(function))
    return ""


def need(found: Collection[str], wanted: str, where: str) -> None:
    """Raise GateError unless each of the words in `wanted` is among those that were found."""
    missing = [name for name in wanted.split() if name not in found]
    if missing:
        raise GateError(f"{where} has no {', '.join(missing)}")


def need_parameters(function: Function, wanted: str) -> None:
    need(inspect.signature(innermost(function)).parameters, wanted, f"{function.__qualname__}()")


def need_words(function: Function, wanted: str) -> None:
    need(words(function), wanted, f"{function.__qualname__}()")
