"""One life of a channel in the rendezvous store, from its opening to its verdict.

The store outlives restarts, destroyed groups and closed channels, and ranks need not have seen the
same number of those. So they count nothing: each joins the first generation that is not over, and
one that finds its own seat taken there ends that generation for all.
"""

import itertools
import json
import time
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from ..threads import within

#: How long a store gets for a question that has a fallback. Its host may be the rank that died.
BRIEFLY = 3.0


class Verdict(NamedTuple):
    """Why a channel is closed."""

    text: str
    #: The rank whose connection dropped without a word, if that is why.
    lost: int | None = None
    #: The call that was given up.
    call: str = ""
    #: A rank has left that call alive and well, as after an interrupt.
    is_abandoned: bool = False

    def is_of_another_call(self, call: str) -> bool:
        """Say whether a rank that has yet to meet its peers in that call should try again."""
        return self.is_abandoned and self.call != call


class Generation:
    def __init__(self, shared: Any, name: int | str, rank: int) -> None:
        self._shared, self._name, self._rank = shared, name, rank
        self.store = dist.PrefixStore(str(name), shared)

    @classmethod
    def join(cls, shared: Any, rank: int) -> "Generation":
        for number in itertools.count():
            found = cls(shared, number, rank)
            if found.has("over"):
                continue
            if found.store.add(f"seat/{rank}", 1) == 1:
                found.store.set("joined", "1")
                return found
            found.store.set("stale", "1")
            found.store.set("over", "1")
        raise AssertionError("unreachable")

    def has(self, key: str) -> bool:
        return bool(self.store.check([key]))

    def end(self, own: Verdict) -> Verdict:
        """The first verdict counts: later ranks only see that first one leave."""

        def ask() -> Verdict:
            if self.store.add("verdicts", 1) == 1:
                self.store.set("verdict", json.dumps(own))
            self.store.set("over", "1")
            self.store.set(f"left/{self._rank}", "1")
            return Verdict(*json.loads(self.store.get("verdict")))

        with suppress(RuntimeError, OSError):
            return within(BRIEFLY, ask)
        return own

    def is_stale(self) -> bool:
        """Whether it turned out to be an earlier job's, or an earlier channel's."""
        return self._appears(self.store, "stale", 0)

    def has_left(self, rank: int) -> bool:
        """A rank that is alive says so when it finds its channel broken."""
        return self._appears(self.store, f"left/{rank}", BRIEFLY)

    def leave_note(self, name: str) -> None:
        """Tell every generation that this rank has given up a call, or an async save."""
        with suppress(RuntimeError, OSError):
            within(BRIEFLY, lambda: self._shared.set(f"given up/{name}", "1"))

    def has_note(self, name: str) -> bool:
        return self._appears(self._shared, f"given up/{name}", 0)

    def has_successor(self, seconds: float) -> bool:
        return self._appears(self._shared, f"{int(self._name) + 1}/joined", seconds)

    @staticmethod
    def _appears(store: Any, key: str, seconds: float) -> bool:
        give_up = time.monotonic() + seconds
        with suppress(RuntimeError, OSError):
            while not within(BRIEFLY, lambda: store.check([key])):
                if time.monotonic() >= give_up:
                    return False
                time.sleep(0.1)
            return True
        return False
