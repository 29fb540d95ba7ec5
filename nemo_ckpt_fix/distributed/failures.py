"""A rank's failure as data: what it was, whether it can pass, and how it reads on other ranks."""

import pickle
import re
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import NotRetryable, Retryable, is_transient_io_error

_ALLOCATION = re.compile(
    r"Failed to CUDA (calloc|malloc|host alloc)|Cuda failure (\d+ )?'out of memory'"
    r"|CUDA (error: )?out of memory|cudaErrorMemoryAllocation|unhandled cuda error",
    re.IGNORECASE,
)
#: The context is lost, or the communicator is. These often come inside an "unhandled cuda error".
_FATAL = re.compile(
    r"illegal (memory access|instruction|address)|misaligned address|device-side assert"
    r"|\bECC\b|uncorrectable|launch failure|watchdog|collective operation timeout",
    re.IGNORECASE,
)
_MOST_DETAILS = 4
_MOST_TEXT = 4000


class InsideCollective(Exception):
    """Raised from an error of a device collective, which peers may believe to have succeeded."""


class RemoteTraceback(Exception):
    """The traceback of an error on another rank."""


class Failure(NamedTuple):
    rank: int
    text: str
    trace: str = ""
    pickled: bytes = b""

    def rebuild(self) -> BaseException:
        """The original error, as far as it can cross processes."""
        remote = RemoteTraceback(f"on rank {self.rank}:\n{self.trace or self.text}")
        with suppress(Exception):
            error: BaseException = pickle.loads(self.pickled)
            error.__cause__ = remote
            return error
        return remote


@dataclass(frozen=True)
class FailureReport:
    """All that went wrong in one round. Its size is bounded however many ranks failed."""

    failures: tuple[Failure, ...]
    transient: bool = False
    #: How deeply nested the outermost failing call is. That call deals with it.
    depth: int = 0
    #: How many ranks failed inside a device collective.
    inside: int = 0

    def __or__(self, other: "FailureReport") -> "FailureReport":
        # What prevents a retry must not be crowded out by errors that a retry would have cured.
        first, second = sorted((self, other), key=lambda each: each.transient)
        distinct = {(each.rank, each.text): each for each in first.failures + second.failures}
        return FailureReport(
            tuple(distinct.values())[:_MOST_DETAILS],
            self.transient and other.transient,
            min(self.depth, other.depth),
            self.inside + other.inside,
        )

    def __str__(self) -> str:
        return "; ".join(f"rank {each.rank}: {each.text}" for each in self.failures) or "unknown"

    @classmethod
    def of(cls, error: BaseException, rank: int, depth: int) -> "FailureReport":
        # torch's CheckpointException repeats other ranks' errors, or on some ranks holds none.
        # The ranks that failed are in the same round with the details.
        held = getattr(error, "failures", None)
        if isinstance(held, dict):
            relayed = cls((), True, depth)
            for culprit, (cause, _) in held.items():
                # In a load without collectives every rank calls itself 0. Only an error that was
                # raised in this process has a traceback.
                own = culprit == 0 and cause.__traceback__ is not None
                relayed |= cls.of(cause, rank if own else culprit, depth)
            return relayed
        cause = original(error)
        pickled = b""
        with suppress(Exception):
            pickled = pickle.dumps(cause)
        trace = "".join(traceback.format_exception(cause))[-_MOST_TEXT:]
        failure = Failure(rank, _describe(cause), trace, pickled if len(pickled) < 1 << 16 else b"")
        return cls((failure,), is_transient(error), depth, isinstance(error, InsideCollective))


def original(error: BaseException) -> BaseException:
    """The error without our own markings."""
    while isinstance(error, NotRetryable | Retryable | InsideCollective) and error.__cause__:
        error = error.__cause__
    return error


def _chain(error: BaseException) -> Iterator[BaseException]:
    pending, seen = [error], set()
    while pending:
        link = pending.pop()
        if id(link) not in seen:
            seen.add(id(link))
            yield link
            # Not __context__: whatever a caller is handling when it saves would be found there.
            pending += [link.__cause__] if link.__cause__ else []
            held = getattr(link, "failures", None)
            pending += [each[0] for each in held.values()] if isinstance(held, dict) else []


def is_transient(error: BaseException) -> bool:
    links = list(_chain(error))
    if any(isinstance(link, NotRetryable) or _FATAL.search(str(link)) for link in links):
        return False
    return any(
        isinstance(link, Retryable)
        or is_transient_io_error(link)
        or type(link).__name__ == "OutOfMemoryError"
        or _ALLOCATION.search(str(link))
        for link in links
    )


def _describe(error: BaseException) -> str:
    text = f"{type(error).__name__}: {str(error).strip()[:_MOST_TEXT]}"
    for link in _chain(error):
        if isinstance(link, OSError) and str(link) not in text:
            return f"{text} ({link})"
    return text
