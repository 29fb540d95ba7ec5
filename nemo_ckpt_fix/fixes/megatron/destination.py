"""One save's claim on its directory, from the ranks' agreement to the commit."""

import itertools
import os
import weakref
from pathlib import Path
from typing import Any

from ... import settings
from ...distributed.attempt import Attempt
from ...errors import NotRetryable
from ...format.layout import MARKER
from ...storage import commit
from ...transfer.writer import WriteJob

#: Spelling of the path -> the first rank that gave it.
_Spellings = dict[str, int]

_numbers = itertools.count()
#: Weak, because a request that its caller drops is never finalized.
_in_flight: "weakref.WeakSet[Claim]" = weakref.WeakSet()


def agree(path: Any, attempt: Attempt) -> Path:
    """The destination, once all ranks have arrived and named the same one.

    Nodes may mount one directory through different links, or link to it from different places.
    """

    def merge(first: list[_Spellings], second: list[_Spellings]) -> list[_Spellings]:
        joined = (
            a | {k: v for k, v in b.items() if k not in a}
            for a, b in zip(first, second, strict=True)
        )
        return [dict(itertools.islice(each.items(), 4)) for each in joined]

    own = [{spell(path): attempt.root.rank} for spell in (os.path.abspath, os.path.realpath)]
    absolute, real = attempt.round("save", own, merge)
    if len(absolute) > 1 and len(real) > 1 and attempt.root.index == 0:
        names = ", ".join(f"{spelling!r} on rank {rank}" for spelling, rank in absolute.items())
        raise ValueError(f"the ranks are saving to different places: {names}")
    # Resolved now: the working directory may change before an async save is finalized.
    return Path(os.path.realpath(path))


class Claim:
    def __init__(
        self, path: Any, jobs: list[WriteJob], attempt: Attempt, *, always_stage: bool
    ) -> None:
        destination = agree(path, attempt)
        self.jobs = jobs
        #: A later save to the same place has been committed.
        self.superseded = False
        self._number, self._destination = next(_numbers), destination
        self._leads = attempt.root.index == 0
        choice = None
        if self._leads:
            stage = self._begin(always_stage)
            choice = stage.name, stage.direct
        self.stage = commit.Stage(destination, *attempt.round("destination", choice))
        _in_flight.add(self)

    def _begin(self, always_stage: bool) -> commit.Stage:
        earlier = [claim.stage.name for claim in self._earlier()]
        if not settings.current().overwrite and (
            earlier or (self._destination / MARKER).exists() or commit.cut_short(self._destination)
        ):
            raise FileExistsError(
                f"{str(self._destination)!r} already holds a checkpoint, and"
                " NEMO_CKPT_FIX_OVERWRITE forbids replacing it"
            )
        return commit.begin(self._destination, earlier, always_stage=always_stage)

    def _earlier(self) -> list["Claim"]:
        return [
            claim
            for claim in list(_in_flight)
            if claim._destination == self._destination and claim._number < self._number
        ]

    def flush(self) -> None:
        if self._leads:
            self.stage.flush()

    def commit(self, attempt: Attempt) -> tuple[int, int]:
        """Returns the bytes that all ranks wrote, and the files that they wrote again."""
        earlier = self._earlier()
        for claim in earlier:
            claim._get_out_of_the_way()
        shards, size, rewrites = tally(self.jobs, attempt)
        if self._leads:
            try:
                self.stage.commit(shards)
            except Exception as error:
                raise NotRetryable from error
        attempt.round("committed")
        _in_flight.discard(self)
        for claim in earlier:
            claim.superseded = True
            claim.stop("a later save replaced it")
        return size, rewrites

    def _get_out_of_the_way(self) -> None:
        """An earlier save that writes in the destination itself must not outlast this commit."""
        if not self.stage.direct or self.superseded:
            return
        if not self.jobs:
            raise RuntimeError(
                "an earlier async save to this directory is in flight with a writer that cannot"
                " be stopped; finalize it first"
            )
        self.stop("a later save to the same directory began its commit")

    def stop(self, why: str = "the save was abandoned") -> None:
        for job in self.jobs:
            job.close(why)

    def give_up(self) -> None:
        _in_flight.discard(self)
        self.stop()

    def discard(self) -> None:
        """Only after every rank has given up."""
        if self._leads:
            self.stage.discard(keep_destination=self.superseded)


def tally(jobs: list[WriteJob], attempt: Attempt) -> tuple[list[str], int, int]:
    """All ranks' file names (on rank 0 only), bytes and rewrites."""
    results = [job.result() for job in jobs]
    locations = [each for records, _ in results for each in records]
    own = (
        list({each.file for each in locations}),
        sum(each.length for each in locations),
        sum(rewrites for _, rewrites in results),
    )
    names, size, rewrites = attempt.round(
        "tally",
        own,
        lambda first, second: tuple(a + b for a, b in zip(first, second, strict=True)),
        lambda total, _: ([], *total[1:]),
    )
    return names, size, rewrites
