"""The channel that carries each save's results from whoever writes it to whoever finalizes it.

There is one per process, with a slot per save, so overlapping saves cannot swap results. A slot
is a file in memory: it holds any size, keeps it after the writer has ended, and needs no helper
process. A forked or spawned writer reaches it through /proc.
"""

import os
import pickle
import queue
import uuid
import weakref
from typing import Any

_EMPTY = object()
_slots: "weakref.WeakValueDictionary[str, Slot]" = weakref.WeakValueDictionary()


class Slot:
    """Has what upstream uses of a queue. Reading does not empty it, so a retry can read again."""

    def __init__(self) -> None:
        self._name = f"ckpt-results-{uuid.uuid4().hex}"
        self._owner = os.getpid()
        self._descriptor = os.memfd_create(self._name)
        self._value: Any = _EMPTY
        _slots[self._name] = self
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def put(self, value: Any) -> None:
        if os.getpid() == self._owner:
            self._value = value
            return
        path = f"/proc/{self._owner}/fd/{self._descriptor}"
        # Opened first and checked after: the number may by now belong to any other file.
        with open(path, "r+b") as stream:
            if self._name in os.readlink(f"/proc/self/fd/{stream.fileno()}"):
                pickle.dump(value, stream)

    def get_nowait(self) -> Any:
        if self._value is _EMPTY:
            try:
                with open(f"/proc/self/fd/{self._descriptor}", "rb") as stream:
                    self._value = pickle.load(stream)
            except (EOFError, pickle.UnpicklingError):
                raise queue.Empty from None
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self._name, self._owner, self._descriptor)


def _find(name: str, owner: int, descriptor: int) -> Slot:
    slot = _slots.get(name)
    if slot is None:
        slot = Slot.__new__(Slot)
        slot._name, slot._owner, slot._descriptor = name, owner, descriptor
    return slot
