"""Remembers what the ranks have worked out together, for as long as no rank's input changes."""

import uuid
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .attempt import Attempt
from .channel import Channel

#: A job may take turns among several states: verl saves three for its actor, and its critic.
_MAX_ENTRIES = 8


@dataclass
class Entry:
    #: The same on all ranks, and on no other entry.
    name: str
    #: This rank's input.
    signature: object
    #: None until the work has succeeded.
    value: Any = None


_entries: "weakref.WeakKeyDictionary[Channel, dict[str, list[Entry]]]" = weakref.WeakKeyDictionary()


def recall(attempt: Attempt, channel: Channel, step: str, signature: object) -> Entry:
    """An entry that has a value on all ranks, or on none. A signature of None matches nothing."""
    entries = _entries.setdefault(channel, {}).setdefault(step, [])
    if attempt.number:
        entries.clear()
    usable = signature is not None
    own = {
        e.name for e in entries if usable and e.value is not None and _same(e.signature, signature)
    }
    shared, fresh = attempt.round(
        step, (own, uuid.uuid4().hex), lambda a, b: (a[0] & b[0], a[1]), channel=channel
    )
    entry = next((e for e in entries if e.name == min(shared, default="")), None)
    entry = entry or Entry(fresh, signature if _is_immutable(signature) else None)
    entries[:] = [entry, *(each for each in entries if each is not entry)][:_MAX_ENTRIES]
    return entry


def _same(first: object, second: object) -> bool:
    with suppress(Exception):  # Tensors and arrays refuse to say.
        return first == second
    return False


def _is_immutable(signature: object) -> bool:
    """Anything else could be changed in place, and would still equal itself."""
    with suppress(TypeError):
        hash(signature)
        return True
    return False
