"""A restricted unpickler: nothing that a pickle names is imported or called."""

import functools
import pickle
from typing import IO, Any

from ..errors import Unknown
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
        if isinstance(state, dict):
            vars(self).update(state)
        else:
            self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.entries is None:
            self.entries = {}
        self.entries[key] = value

    def extend(self, values: Any) -> None:
        """Lets a subclass of list be read. Its items are not needed."""


def _stand_in(module: str, name: str) -> type:
    if (module, name) == ("torch", "Size"):
        return tuple
    # A class of its own, because a pickle can set attributes on whatever it is given.
    return type(name, (Stub,), {"name": f"{module}.{name}"})


class _Restricted(pickle.Unpickler):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        self._stand_in = functools.cache(_stand_in)

    def find_class(self, module: str, name: str) -> type:
        return self._stand_in(module, name)

    def persistent_load(self, identity: Any) -> Any:
        return identity


def load(stream: IO[bytes]) -> Any:
    """Unpickle into stubs. Raises Damage if it is not well-formed, and else at worst Unknown."""
    opcodes.find_end(stream)
    stream.seek(0)
    try:
        return _Restricted(stream).load()
    except (OSError, MemoryError):
        raise
    except Exception as error:  # Stubs cannot do all that the real classes can.
        raise Unknown(f"its pickle is not one that we can read ({error!r:.200})") from None
