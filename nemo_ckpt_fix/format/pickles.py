"""Reads pickles that may be damaged or hostile. Nothing that they name is imported or called.

One flipped bit can turn an opcode into one that makes the unpickler fill tens of gigabytes. So a
pickle is first scanned, to find where it ends and whether it is well-formed.
"""

import functools
import os
import pickle
import pickletools
import re
from typing import IO, Any

from ..errors import Damage, Unknown

_WINDOW = 64 << 10
_OPCODES = {each.code.encode("latin-1"): each for each in pickletools.opcodes}
#: For those that say how long their argument is: in how many bytes they say so.
_COUNTED = {
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}


@functools.cache
def _harmless() -> re.Pattern[bytes]:
    """Return a pattern for a run of opcodes that need no check.

    A loop in Python would take minutes.
    """
    codes: dict[int, bytes] = {}
    for code, each in _OPCODES.items():
        if each.name not in ("STOP", "PUT", "LONG_BINPUT", "FRAME", "GLOBAL", "INST"):
            size = each.arg.n if each.arg else 0
            codes[size] = codes.get(size, b"") + re.escape(code)
    short = b"|".join(re.escape(bytes([size])) + b".{%d}" % size for size in range(256))
    forms = [b"[%s].{%d}" % (found, size) for size, found in sorted(codes.items()) if size > 0]
    forms += [
        b"[%s](?:%s)" % (codes[pickletools.TAKEN_FROM_ARGUMENT1], short),
        b"[%s][^\n]*\n" % codes[pickletools.UP_TO_NEWLINE],
        b"[ci][^\n]*\n[^\n]*\n|r..\0\0|p[0-9]{1,5}\n",
    ]
    return re.compile(b"(?:[%s]*(?:%s))*[%s]*" % (codes[0], b"|".join(forms), codes[0]), re.DOTALL)


def find_end(stream: IO[bytes]) -> int:
    """Return the length of the pickle that a stream begins with. Raises Damage or Unknown."""
    size, at = stream.seek(0, os.SEEK_END), 0
    stream.seek(0)
    start = stream.read(2)
    is_known = pickle.PROTO <= start <= pickle.PROTO + bytes([pickle.HIGHEST_PROTOCOL])
    if start.strip(b"\0") and not is_known:
        raise Unknown("it does not begin as a pickle that we know")
    while True:
        stream.seek(at)
        window = stream.read(_WINDOW)
        run = _harmless().match(window)
        assert run is not None
        if run.end():
            at += run.end()
            continue
        code = window[:1]
        if code == pickle.STOP:
            return at + 1
        argument = getattr(_OPCODES.get(code), "arg", None)
        special = {pickle.LONG_BINPUT: 4, pickle.FRAME: 8}.get(code)
        width = special or _COUNTED.get(argument.n if argument else 0)
        claimed = int.from_bytes(window[1 : 1 + (width or 0)], "little")
        if not width or claimed > (at if code == pickle.LONG_BINPUT else size - at - width - 1):
            raise Damage(f"the pickle is cut or garbled at byte {at}")
        at += 1 + width + (0 if special else claimed)


class Stub:
    """Stands for an object of any class, and keeps what it would have been built from."""

    name = ""
    args: tuple[Any, ...] = ()
    state: Any = None
    #: Its items, if it is a subclass of dict.
    entries: dict[Any, Any] | None = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.args = args

    def __call__(self, *args: object) -> "Stub":
        return Stub(*args)

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)
        else:
            self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        if self.entries is None:
            self.entries = {}
        self.entries[key] = value

    def extend(self, values: object) -> None:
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

    def persistent_load(self, identity: object) -> Any:
        return identity


def load(stream: IO[bytes]) -> Any:
    """Unpickle into stubs. Raises Damage if it is not well-formed, and else at worst Unknown."""
    find_end(stream)
    stream.seek(0)
    try:
        return _Restricted(stream).load()
    except (OSError, MemoryError):
        raise
    except Exception as error:  # Stubs cannot do all that the real classes can.
        raise Unknown(f"its pickle is not one that we can read ({error!r:.200})") from None
