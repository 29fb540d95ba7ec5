"""Carries each save's results from whoever writes it to whoever finalizes it.

There is a slot per save, so overlapping saves cannot swap results. Our threads put theirs in
memory. A writer that a caller has forked or spawned leaves a temporary file, which holds any size,
outlasts that writer, and needs no helper process.
"""

import os
import pickle
import queue
import tempfile
import uuid
import weakref
from contextlib import suppress
from typing import Any

_EMPTY = object()
_slots: "weakref.WeakValueDictionary[str, Slot]" = weakref.WeakValueDictionary()


class Slot:
    """Has what upstream uses of a queue. Reading does not empty it, so a retry can read again."""

    def __init__(self) -> None:
        self._path, self._owner = "", os.getpid()
        self._value: Any = _EMPTY
        with suppress(FileNotFoundError):  # Our own threads need no temporary directory.
            self._path = os.path.join(tempfile.gettempdir(), f"ckpt-results-{uuid.uuid4().hex}")
            _slots[self._path] = self
            weakref.finalize(self, _remove, self._path, self._owner)

    def put(self, value: Any) -> None:
        if os.getpid() == self._owner:
            self._value = value
            return
        with tempfile.NamedTemporaryFile(dir=os.path.dirname(self._path), delete=False) as stream:
            pickle.dump(value, stream)
        os.replace(stream.name, self._path)

    def get_nowait(self) -> Any:
        if self._value is _EMPTY:
            try:
                with open(self._path, "rb") as stream:
                    self._value = pickle.load(stream)
            except FileNotFoundError:
                raise queue.Empty from None
            _remove(self._path, self._owner)
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self._path, self._owner)


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            os.unlink(path)


def _find(path: str, owner: int) -> Slot:
    slot = _slots.get(path)
    if slot is None:
        slot = Slot.__new__(Slot)
        slot._path, slot._owner, slot._value = path, owner, _EMPTY
    return slot
