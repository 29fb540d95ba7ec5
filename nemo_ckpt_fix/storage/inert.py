"""Reads a pickle as data. Nothing that it names is imported or called."""

import functools
import pickle
from typing import IO, Any


class Inert:
    """Stands for an object of any class, and keeps what it would have been built from."""

    name = ""
    args: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> "Inert":
        self = super().__new__(cls)
        self.args, self.state, self.entries = args, None, {}
        return self

    def __call__(self, *args: Any) -> "Inert":
        return Inert(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, values: Any) -> None:
        """Lets a subclass of list be read. Its items are not needed."""

    def field(self, name: str) -> Any:
        """An attribute, or None. A class with slots has its state in a pair."""
        parts = self.state if isinstance(self.state, tuple) else (self.state,)
        return next((part[name] for part in parts if isinstance(part, dict) and name in part), None)


class _Reader(pickle.Unpickler):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        # Classes of its own, because a pickle can set attributes on whatever it is given.
        self._class = functools.cache(lambda name: type("Inert", (Inert,), {"name": name}))

    def find_class(self, module: str, name: str) -> type:
        return self._class(f"{module}.{name}")

    def persistent_load(self, identity: Any) -> Any:
        return identity


def load(stream: IO[bytes]) -> Any:
    return _Reader(stream).load()
