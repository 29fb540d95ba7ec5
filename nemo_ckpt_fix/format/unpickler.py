"""A restricted unpickler: nothing that a pickle names is imported or called."""

import functools
import pickle
from collections.abc import Mapping
from types import MappingProxyType
from typing import IO, Any


class Stub:
    """Stands for an object of any class, and keeps what it would have been built from."""

    name = ""
    args: tuple[Any, ...] = ()
    state: Any = None
    #: Its attributes.
    fields: Mapping[str, Any] = MappingProxyType({})
    #: Its items, if it is a subclass of dict.
    entries: dict[Any, Any] | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> "Stub":
        self = object.__new__(cls)
        self.args = args
        return self

    def __call__(self, *args: Any) -> "Stub":
        return Stub(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state
        if type(state) is dict:
            self.fields = state
        elif type(state) is tuple:  # A class with slots has its attributes in a pair.
            self.fields = {k: v for part in state if type(part) is dict for k, v in part.items()}

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.entries is None:
            self.entries = {}
        self.entries[key] = value

    def extend(self, values: Any) -> None:
        """Lets a subclass of list be read. Its items are not needed."""


class _Restricted(pickle.Unpickler):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        # Classes of its own, because a pickle can set attributes on whatever it is given.
        self._class = functools.cache(lambda name: type("Stub", (Stub,), {"name": name}))

    def find_class(self, module: str, name: str) -> type:
        return self._class(f"{module}.{name}")

    def persistent_load(self, identity: Any) -> Any:
        return identity


def load(stream: IO[bytes]) -> Any:
    return _Restricted(stream).load()
