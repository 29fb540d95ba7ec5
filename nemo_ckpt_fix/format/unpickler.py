"""A restricted unpickler: nothing that a pickle names is imported or called."""

import pickle
from collections.abc import Collection
from typing import IO, Any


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


class _Restricted(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], plain: Collection[str]) -> None:
        super().__init__(stream)
        self._plain = plain
        self._classes: dict[str, type] = {"torch.Size": tuple}

    def find_class(self, module: str, name: str) -> type:
        if (path := f"{module}.{name}") not in self._classes:
            # Classes of its own, because a pickle can set attributes on whatever it is given.
            self._classes[path] = type(name, () if name in self._plain else (Stub,), {"name": path})
        return self._classes[path]

    def persistent_load(self, identity: Any) -> Any:
        return identity


def load(stream: IO[bytes], plain: Collection[str] = ()) -> Any:
    """Objects of the `plain` classes get their attributes as usual, which runs no Python code."""
    return _Restricted(stream, plain).load()
