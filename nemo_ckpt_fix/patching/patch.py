"""Declares a patch, in the adapter that has its wrappers.

    SERIALIZATION = Patch()

    @wraps("save", SERIALIZATION, parameters="checkpoint_dir")
    def save(call: Call) -> object:
        return call.run()

The catalog says which of upstream's modules each patch is for.
"""

import builtins
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple, TypeVar

import wrapt

from ..errors import GateError
from . import gates
from .wrappers import Change, Function, Wrapper

W = TypeVar("W", bound=Wrapper)
F = TypeVar("F", bound=Function)


class Target(NamedTuple):
    #: An attribute of the patched module, such as "save" or "AsyncCallsQueue.close".
    name: str
    ours: Function
    is_factory: bool
    #: Only some releases have it.
    is_optional: bool
    #: The parameters that the function has to have, separated by spaces.
    parameters: str = ""


class Patch:
    """The changes to one of upstream's modules. All of them are made, or none."""

    def __init__(self, gate: Callable[[ModuleType], None] = lambda _: None) -> None:
        """Make a patch. Its `gate` raises GateError unless the module has the right shape."""
        self._gate = gate
        self.targets: list[Target] = []

    def changes_to(self, module: ModuleType) -> Iterator[Change]:
        """Yield the changes, without making them. Raises GateError if the patch does not fit."""
        self._gate(module)
        for target in self.targets:
            *path, name = target.name.split(".")
            owner: object = module
            for part in path:
                owner = getattr(owner, part, None)
                # An earlier patch may have put a proxy there, whose own dict has no such name.
                while isinstance(owner, wrapt.ObjectProxy):
                    owner = owner.__wrapped__
            if hasattr(owner, name) or (owner is module and hasattr(builtins, name)):
                if target.parameters:
                    gates.need_parameters(getattr(owner, name), target.parameters)
                yield Change(owner, name, target.ours, target.is_factory)
            elif not target.is_optional:
                raise GateError(f"it has no {target.name}")


def wraps(
    name: str, *patches: Patch, optional: bool = False, parameters: str = ""
) -> Callable[[W], W]:
    """Make a function the wrapper of that attribute, in these patches. It is given each Call."""
    return _declare(patches, lambda ours: Target(name, ours, False, optional, parameters))


def replaces(name: str, *patches: Patch, optional: bool = False) -> Callable[[F], F]:
    """Make a class or a factory take the place of that attribute. It is given the original."""
    return _declare(patches, lambda ours: Target(name, ours, True, optional))


def _declare(patches: tuple[Patch, ...], target: Callable[[F], Target]) -> Callable[[F], F]:
    def add(ours: F) -> F:
        for patch in patches:
            patch.targets.append(target(ours))
        return ours

    return add
