"""A channel makes rounds among the ranks of a group, over a binomial tree on the host.

A round goes up the tree and comes back down. It carries a value, the call and the step that each
rank believes it is at, and any failure, so a rank that failed can answer whichever round is next.

A generation is one life of a channel in the rendezvous store, from its opening until it is closed.
The store outlives restarts, destroyed groups and closed channels, and ranks need not have seen the
same number of those. So they count nothing: each joins the first generation that is not over, and
one that finds its own seat taken there ends that generation for all.

A monitor names the ranks that a long round waits for, and tells a slow rank from a dead one. It
touches the store only once a call is long.
"""

import itertools
import json
import operator
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial, reduce
from queue import Empty
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist

from ..deadlines import STORAGE, Outcome, collect, deliver, try_to_start, within
from ..log import logger
from ..undo import Finally
from .failures import Failure, FailureReport

#: How long a store gets for a question that has a fallback. Its host may be the rank that died.
BRIEFLY = 3.0


class CloseReason(NamedTuple):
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
    def __init__(self, shared: dist.Store, name: int | str, rank: int) -> None:
        self._shared, self._name, self._rank = shared, name, rank
        self.store = dist.PrefixStore(str(name), shared)

    @classmethod
    def join(cls, shared: dist.Store, rank: int) -> "Generation":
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

    def end(self, own: CloseReason) -> CloseReason:
        """End this generation, and return the first rank's reason.

        Later ranks only see that rank leave.
        """

        def ask() -> CloseReason:
            if self.store.add("verdicts", 1) == 1:
                self.store.set("verdict", json.dumps(own))
            self.store.set("over", "1")
            self.store.set(f"left/{self._rank}", "1")
            return CloseReason(*json.loads(self.store.get("verdict")))

        with suppress(RuntimeError, OSError):
            return within(BRIEFLY, ask)
        return own

    def is_stale(self) -> bool:
        """Say whether this generation has turned out to be an earlier job's or channel's."""
        return self._appears(self.store, "stale", 0)

    def has_left(self, rank: int) -> bool:
        """Say whether that rank has closed the channel itself, which shows that it is alive."""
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
    def _appears(store: dist.Store, key: str, seconds: float) -> bool:
        give_up = time.monotonic() + seconds
        with suppress(RuntimeError, OSError):
            while not within(BRIEFLY, lambda: store.check([key])):
                if time.monotonic() >= give_up:
                    return False
                time.sleep(0.1)
            return True
        return False


def name_ranks(ranks: Iterable[int]) -> str:
    """Name some ranks briefly, as in "rank 3" or "ranks 0-7, 12"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    names = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:16]]
    one = len(runs) == 1 and runs[0][0] == runs[0][1]
    return f"{'rank' if one else 'ranks'} {', '.join(names)}{', ...' if len(runs) > 16 else ''}"


class Wait(NamedTuple):
    round: int
    step: str
    since: float


def _arrives(signal: Outcome, seconds: float) -> bool:
    with suppress(Empty):
        signal.get(timeout=seconds)
        return True
    return False


class Monitor:
    def __init__(self, store: Any, ranks: Sequence[int], rank: int) -> None:
        self._store, self._ranks, self._rank = store, ranks, rank
        self._watching = False
        self._beats = 0
        #: The round that this rank is in, if any.
        self.wait: Wait | None = None
        #: When a peer last said that it was still at work.
        self.heard_at = 0.0

    @contextmanager
    def watching(self, timeout: float) -> Iterator[None]:
        if self._watching or len(self._ranks) == 1:
            yield
            return
        stop = Outcome()

        def end() -> None:
            self._watching = False
            stop.put(None)

        with Finally(end):
            self._watching = True
            thread = try_to_start(lambda: self._watch(stop, min(60.0, timeout / 3)), "watch")
            yield
        if thread:
            thread.join(1)

    def describe(self, wait: Wait) -> str:
        def arrived() -> bytes:
            key = f"here/{wait.round}"
            return bytes(self._store.get(key)) if self._store.check([key]) else b""

        try:
            here = {self._rank, *map(int, within(BRIEFLY, arrived).split())}
            missing = set(self._ranks) - here
            awaited = name_ranks(missing) if missing else "the network"
        except (RuntimeError, OSError):
            awaited = "its peers and the rendezvous store"
        text = f"waiting for {awaited} at {wait.step!r}"
        if wait.round == 1:
            text += "; is nemo_ckpt_fix loaded there, with the same fixes (mpirun needs -x)?"
        return text

    def _watch(self, stop: Outcome, warn_every: float) -> None:
        tick, answered, warnings = warn_every / 4, None, 0
        while not _arrives(stop, tick):
            wait, now = self.wait, time.monotonic()
            with suppress(RuntimeError, OSError):  # For the waiting thread to report.
                if wait is None and now < STORAGE.until + tick:
                    self._store.add("heartbeats", 1)
                if wait is None or (waited := now - wait.since) < tick:
                    continue
                if (beats := self._store.add("heartbeats", 0)) != self._beats:
                    self._beats, self.heard_at = beats, now
                if answered != wait.round:
                    answered, warnings = wait.round, 0
                    self._store.append(f"here/{wait.round}", f"{self._rank} ")
                if waited >= (warnings + 1) * warn_every:
                    warnings += 1
                    # One rank speaks for all that wait.
                    if self._store.add(f"warned/{wait.round}/{warnings}", 1) == 1:
                        logger.warning(
                            "rank %d: %.0f s %s", self._rank, waited, self.describe(wait)
                        )


Merge = Callable[[Any, Any], Any]
Split = Callable[[Any, range], Any]

#: The caller keeps the deadline, which can move, and closes the link when it has passed.
_UNTIL_CLOSED = 1e7
_PAUSE_AFTER_VOID = 0.01
#: After this long, a rank that waits for its peers to arrive looks for their note in the store.
_FIRST_LOOK = 1.0
#: The step whose round climbs the tree once more, so that the first rank is the last to leave it.
LAST = "last"


class ChannelClosed(BaseException):
    """Says that a peer is dead, late or has other settings.

    It is no Exception, which upstream might swallow.
    """

    def __init__(self, reason: CloseReason) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return self.reason.text


class _Message(NamedTuple):
    #: None if the round is void.
    step: str | None
    value: Any
    report: FailureReport | None
    retry_on_step_mismatch: bool
    #: Which save or load the step belongs to.
    identity: str = ""

    def place(self, *, in_full: bool) -> str:
        return f"{self.step!r} of {self.identity or 'no save'}" if in_full else repr(self.step)


def add_up(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(a + b for a, b in zip(first, second, strict=True))


def whichever(first: Any, second: Any) -> Any:
    return second if first is None else first


def subtrees(index: int, size: int) -> list[range]:
    """Return the ranks under each child of a rank, nearest first.

    Each range starts with the child.
    """
    found = []
    step = 1
    while not index & step and index + step < size:
        found.append(range(index + step, min(index + 2 * step, size)))
        step *= 2
    return found


class Link(Protocol):
    def send(self, peer: int, data: bytes, deadline: float) -> None: ...

    def receive(self, peer: int, deadline: float) -> bytes | bytearray: ...

    def close(self) -> None:
        """Make every peer that waits on this rank fail at once."""


class Channel:
    def __init__(
        self, ranks: Sequence[int], rank: int, timeout: float, generation: Generation, link: Link
    ) -> None:
        self.ranks, self.rank, self.timeout, self.generation = ranks, rank, timeout, generation
        self.index, self.size = ranks.index(rank), len(ranks)
        self.link = link
        self.monitor = Monitor(generation.store, ranks, rank)
        #: "local" for one rank, "gloo", or "nccl" if only the rounds themselves avoid the GPU.
        self.transport = "local"
        self.closed: CloseReason | None = None
        #: What the ranks are doing, such as "saving '/a/b'".
        self.call = ""
        #: While the ranks arrive: the name of the note by which one says that it will not come.
        self.awaited = ""
        self.later_timeout: float | None = None
        self.rounds = 0
        self.bytes_sent = 0
        #: The device collectives that this group has completed, so their buffers exist.
        self.warm: set[str] = set()
        #: The channels of smaller groups, by their ranks. They last as long as this one.
        self.subgroups: dict[tuple[int, ...], Channel] = {}
        #: By step, what the ranks have worked out together in earlier calls.
        self.memos: dict[str, list[Any]] = {}
        self._below = subtrees(self.index, self.size)
        self._queue: deque[tuple[Callable[[float], _Message], Outcome]] = deque()
        self._turn = threading.Lock()
        self._has_hung_up = False

    @property
    def on_host(self) -> bool:
        return self.transport != "nccl"

    def exchange(
        self,
        step: str,
        value: Any = None,
        merge: Merge = whichever,
        split: Split | None = None,
        report: FailureReport | None = None,
        retry_on_step_mismatch: bool = False,
        identity: str = "",
    ) -> tuple[Any, FailureReport | None]:
        """Merge every rank's value in rank order, and give each the result or the failure report.

        `split` cuts the result down to what a range of ranks needs. Ranks at different steps are a
        failure, unless one of them has `retry_on_step_mismatch`. Then the round is void, and all
        make it again.
        """
        give_up = time.monotonic() + self.timeout
        while True:
            if self.closed:
                raise ChannelClosed(self.closed)
            own = _Message(
                step, value, report, retry_on_step_mismatch and time.monotonic() < give_up, identity
            )
            try:
                result = self._await(partial(self._round, own, merge, split), step)
            except ChannelClosed as error:
                raise ChannelClosed(self.close(error)) from None
            except BaseException as error:
                self.close(error)  # Half a round cannot be resumed, whatever interrupted it.
                raise
            if result.report or result.step is not None:
                self.timeout = self.later_timeout or self.timeout
                return result.value, result.report
            time.sleep(_PAUSE_AFTER_VOID)

    def _await(self, round_: Callable[[float], _Message], step: str) -> _Message:
        """Make a round on another thread, and wait for it.

        Neither gloo nor the store can be interrupted, and the peers may be in a signal's handler,
        waiting for this rank to run its own.
        """
        if self.size == 1:
            return round_(0)
        outcome, wait = Outcome(), Wait(self.rounds + 1, step, time.monotonic())
        self._queue.append((round_, outcome))
        if not try_to_start(lambda: self._drain(_UNTIL_CLOSED), "round"):
            self._drain(self.timeout)
        look_after = _FIRST_LOOK

        def deadline() -> float:
            nonlocal look_after
            if self.awaited and time.monotonic() > wait.since + look_after:
                look_after *= 2  # Thousands of ranks may be waiting.
                if self.generation.has_note(self.awaited):
                    raise ChannelClosed(
                        CloseReason("another rank has given it up", is_abandoned=True)
                    )
            return max(wait.since, self.monitor.heard_at) + self.timeout

        try:
            result: _Message = collect(outcome, deadline)
        except Empty:
            text = f"gave up after {self.timeout:g} s {self.monitor.describe(wait)}"
            raise ChannelClosed(CloseReason(text)) from None
        return result

    def _drain(self, limit: float) -> None:
        """Make the queued rounds in order: a handler's follows the one that it has interrupted."""
        if not self._turn.acquire(timeout=limit):
            return
        try:
            while self._queue:
                round_, outcome = self._queue.popleft()
                deliver(outcome, partial(round_, time.monotonic() + limit))
        finally:
            self._turn.release()

    def _round(
        self, message: _Message, merge: Merge, split: Split | None, deadline: float
    ) -> _Message:
        self.rounds += 1
        wait = self.monitor.wait = Wait(self.rounds, str(message.step), time.monotonic())

        def talk(verb: Callable[..., Any], peer: int, *data: bytes) -> Any:
            try:
                return verb(peer, *data, deadline)
            except (RuntimeError, OSError) as error:
                detail = str(error).strip().partition("\n")[0][:200]
            text = f"rank {self.ranks[peer]} died or stopped answering at {wait.step!r} ({detail})"
            raise ChannelClosed(CloseReason(text, lost=self.ranks[peer]))

        def send(peer: int, message: _Message) -> None:
            data = pickle.dumps(tuple(message), pickle.HIGHEST_PROTOCOL)
            self.bytes_sent += len(data)
            talk(self.link.send, peer, data)

        def receive(peer: int) -> _Message:
            return _Message(*pickle.loads(talk(self.link.receive, peer)))

        parent = self.index & (self.index - 1)
        try:
            for child in self._below:
                message = self._join(message, receive(child[0]), child[0], merge)
            if self.index:
                send(parent, message)
                message = receive(parent)
            for child in reversed(self._below):
                if split and message.step is not None and not message.report:
                    send(child[0], message._replace(value=split(message.value, child)))
                else:
                    send(child[0], message)
            if message.step == LAST and not message.report:
                self._acknowledge_to_root(parent, deadline)
        finally:
            self.monitor.wait = None
        return message

    def _acknowledge_to_root(self, parent: int, deadline: float) -> None:
        """Tell the root that this rank has the result.

        A peer that is lost now fails only the next round.
        """
        for child in self._below:
            with suppress(RuntimeError, OSError):
                self.link.receive(child[0], deadline)
        if self.index:
            with suppress(RuntimeError, OSError):
                self.link.send(parent, b".", deadline)

    def _join(self, own: _Message, other: _Message, peer: int, merge: Merge) -> _Message:
        retry_on_step_mismatch = own.retry_on_step_mismatch or other.retry_on_step_mismatch
        reports = [each.report for each in (own, other) if each.report]
        if reports:
            return _Message(own.step, None, reduce(operator.or_, reports), retry_on_step_mismatch)
        if (own.step, own.identity) == (other.step, other.identity) and own.step is not None:
            return own._replace(
                value=merge(own.value, other.value), retry_on_step_mismatch=retry_on_step_mismatch
            )
        if retry_on_step_mismatch:
            return _Message(None, None, None, retry_on_step_mismatch)
        theirs, ours = (each.place(in_full=own.identity != other.identity) for each in (other, own))
        text = f"is at {theirs} while rank {self.rank} is at {ours}"
        return _Message(
            own.step,
            None,
            FailureReport((Failure(self.ranks[peer], text),)),
            retry_on_step_mismatch,
        )

    def close(self, error: BaseException) -> CloseReason:
        """Hang up, so that no peer waits for this rank. Returns what all ranks will say."""
        text = f"rank {self.rank} was interrupted by {type(error).__name__}"
        own = CloseReason(text, is_abandoned=True)
        own = (error.reason if isinstance(error, ChannelClosed) else own)._replace(call=self.call)
        # Not by `closed`: an interrupt may have cut an earlier try short.
        if self.size > 1 and not self._has_hung_up:
            self.closed = self.closed or own
            self.closed = self.generation.end(self.closed)
            with suppress(TimeoutError):
                within(BRIEFLY, self.link.close)
            for each in self.subgroups.values():
                each.close(ChannelClosed(self.closed))
            self._has_hung_up = True
        return self.closed or own
