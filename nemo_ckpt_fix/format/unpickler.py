"""A restricted unpickler: nothing that a pickle names is imported or called."""

import functools
import pickle
from collections.abc import Callable
from typing import IO, Any

from . import opcodes


class Stub:
    """Stands for an object of any class, and keeps what it would have been built from."""

    name = ""
    args: tuple[Any, ...] = ()
    state: Any = None
    #: Its items, if it is a subclass of dict.
    entries: dict[Any, Any] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args = args

    def __call__(self, *args: Any) -> "Stub":
        return Stub(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __getattr__(self, name: str) -> Any:
        """Its attributes, so that a subclass of a plain class reads as that class does."""
        if isinstance(self.state, dict) and name in self.state and not name.startswith("__"):
            return self.state[name]
        raise AttributeError(f"{self.name} has no {name}")

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.entries is None:
            self.entries = {}
        self.entries[key] = value

    def extend(self, values: Any) -> None:
        """Lets a subclass of list be read. Its items are not needed."""


#: For a module and a name in it, what is to stand for that. It may raise on the name.
Lookup = Callable[[str, str], Any]


def stub_class(module: str, name: str) -> Any:
    # A class of its own, because a pickle can set attributes on whatever it is given.
    return type(name, (Stub,), {"name": f"{module}.{name}"})


class _Restricted(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], lookup: Lookup) -> None:
        super().__init__(stream)
        self._lookup = functools.cache(lookup)

    def find_class(self, module: str, name: str) -> Any:
        return self._lookup(module, name)

    def persistent_load(self, identity: Any) -> Any:
        return identity


def load(stream: IO[bytes], lookup: Lookup = stub_class, *, just_written: bool = False) -> Any:
    if not just_written:
        opcodes.check(stream)
    return _Restricted(stream, lookup).load()
