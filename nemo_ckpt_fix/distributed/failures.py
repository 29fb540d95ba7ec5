"""Describes a rank's failure as data: what it was, whether to retry, and how peers raise it."""

import re
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from torch.distributed.checkpoint.api import CheckpointException

from .. import errors
from ..errors import TRANSIENT_ERRNOS, NotRetryable, Retryable

_MAX_DETAILS = 4
_MAX_TEXT = 4000


class InsideCollective(Exception):
    """Raised from an error of a device collective, which peers may believe to have succeeded."""


class RemoteTraceback(Exception):
    """The traceback of an error on another rank."""


class Failure(NamedTuple):
    rank: int
    text: str
    trace: str = ""
    packed: bytes = b""
    #: The classes in which stock hands such an error to its caller, if not in its own.
    stock: tuple[type, ...] = ()

    def rebuild(self) -> BaseException:
        """Return the original error, as far as it can cross processes."""
        remote = RemoteTraceback(f"on rank {self.rank}:\n{self.trace or self.text}")
        with suppress(Exception):
            error = errors.unpack(self.packed)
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
            tuple(distinct.values())[:_MAX_DETAILS],
            self.transient and other.transient,
            min(self.depth, other.depth),
            self.inside + other.inside,
        )

    def __str__(self) -> str:
        return "; ".join(f"rank {each.rank}: {each.text}" for each in self.failures) or "unknown"

    def as_on_stock(self) -> list[BaseException | type]:
        """Return what stock would have raised, for a rank that has not seen that itself."""
        causes = {each.rank: each.rebuild() for each in self.failures}
        kinds = [kind for each in self.failures for kind in each.stock]
        own = [causes[each.rank] for each in self.failures if each.stock != (CheckpointException,)]
        held = {rank: (cause, traceback.StackSummary()) for rank, cause in causes.items()}
        wrapped = [CheckpointException(str(self), held)] if CheckpointException in kinds else []
        ordinary = [e for e in own if isinstance(e, Exception) and type(e) is not RemoteTraceback]
        return [*ordinary, *wrapped, *kinds]

    @classmethod
    def of(
        cls, error: BaseException, rank: int, depth: int, stock: tuple[type, ...] = ()
    ) -> "FailureReport":
        # torch's CheckpointException repeats other ranks' errors, or on some ranks holds none.
        # The ranks that failed are in the same round with the details.
        if isinstance(error, CheckpointException):
            relayed = cls((), True, depth)
            for culprit, (cause, _) in error.failures.items():
                # In a load without collectives every rank calls itself 0. Only an error that was
                # raised in this process has a traceback.
                own = culprit == 0 and cause.__traceback__ is not None
                relayed |= cls.of(cause, rank if own else culprit, depth, (CheckpointException,))
            return relayed
        if isinstance(error, NotRetryable):
            # From our writer. Stock's raises one of these, depending on the release and the file.
            stock = CheckpointException, RuntimeError
        cause = original(error)
        trace = "".join(traceback.format_exception(cause))[-_MAX_TEXT:]
        failure = Failure(rank, _describe(cause), trace, errors.pack(cause), stock)
        return cls((failure,), is_transient(error), depth, isinstance(error, InsideCollective))


def interruption(error: BaseException | None, rank: int) -> BaseException | None:
    """Return this rank's KeyboardInterrupt, SystemExit or the like, even if torch has held it."""
    if isinstance(error, CheckpointException):
        for culprit, (cause, _) in error.failures.items():
            if culprit == rank or cause.__traceback__ is not None:
                return interruption(cause, rank)
        return None
    return None if isinstance(error, Exception) else error


def original(error: BaseException) -> BaseException:
    """Return the error without our own markings."""
    while isinstance(error, NotRetryable | Retryable | InsideCollective) and error.__cause__:
        error = error.__cause__
    return error


def os_error_behind(error: BaseException) -> OSError | None:
    """Return the OS's error behind torch.save's, which says no more than "unexpected pos"."""
    link: BaseException | None = error
    while isinstance(link, RuntimeError):
        link = link.__cause__ or link.__context__
    return link if isinstance(link, OSError) else None


def _describe(error: BaseException) -> str:
    text = f"{type(error).__name__}: {str(error).strip()[:_MAX_TEXT]}"
    for link in chain(error):
        if isinstance(link, OSError) and str(link) not in text:
            return f"{text} ({link})"
    return text


_ALLOCATION = re.compile(
    r"Failed to (CUDA|HIP) (calloc|malloc|host alloc)|(Cuda|HIP) failure:? (\d+ )?'out of memory'"
    r"|(CUDA|HIP) (error: )?out of memory|unhandled cuda error",
    re.IGNORECASE,
)
#: The context is lost, or the communicator is. These often come inside an "unhandled cuda error".
#: Whole phrases, because the advice that follows any CUDA error mentions assertions too.
_FATAL = re.compile(
    r"illegal (memory access|instruction)|misaligned address|device-side assert triggered"
    r"|uncorrectable (ECC|NVLink) error|unspecified launch failure|launch timed out"
    r"|watchdog caught|collective operation timeout",
    re.IGNORECASE,
)
#: Quoted or not. An unquoted one may hold spaces, so it runs to the line's last slash.
_PATH = re.compile(r"""'[^'\n]*/[^'\n]*'|"[^"\n]*/[^"\n]*"|/(.*/)?\S*""")
_MAX_SEARCHED = 20_000


def chain(error: BaseException) -> Iterator[BaseException]:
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
    links = list(chain(error))
    # torch raises all of CUDA's and NCCL's errors as RuntimeError, with no code in most releases.
    words = "\n".join(
        _PATH.sub("", str(link)[:_MAX_SEARCHED])
        for link in links
        if isinstance(link, RuntimeError) and not hasattr(link, "failures")
    )
    if any(isinstance(link, NotRetryable) for link in links) or _FATAL.search(words):
        return False
    return _ALLOCATION.search(words) is not None or any(
        isinstance(link, Retryable)
        or (isinstance(link, OSError) and link.errno in TRANSIENT_ERRNOS)
        or type(link).__name__ == "OutOfMemoryError"
        for link in links
    )
