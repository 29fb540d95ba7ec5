"""Finds where a pickle ends, and whether it is well-formed, without unpickling it.

One flipped bit can turn an opcode into one that makes the unpickler fill tens of gigabytes.
"""

import functools
import os
import pickle
import pickletools
import re
from typing import IO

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
    """A run of opcodes that need no second thought. A loop in Python would take minutes."""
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
