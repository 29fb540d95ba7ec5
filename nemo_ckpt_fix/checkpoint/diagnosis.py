"""Finds out why a load failed.

Only proof counts as damage, which alone can make a run fall back.
"""

import functools
import itertools
import operator
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import torch.distributed as dist

from .. import log
from ..distributed.attempt import Attempt
from ..distributed.calls import Group
from ..distributed.lockstep import LockStep
from ..errors import CheckpointError, combine
from ..format.index import Entry
from ..format.layout import INDEX, MARKER, shards, writer_of
from ..storage import small_files, verify
from ..storage.paths import StoragePath
from ..storage.report import Problem, Report, check_twice, damage_error
from . import neighbours


class Sighting(NamedTuple):
    """Damage as one rank has seen it twice, with all that another needs to look for itself."""

    rank: int
    problem: Problem
    #: None for a small file, and for one that is missing.
    record: Entry | None = None
    #: The id in the seal that it was checked against.
    save: str | None = None


class Evidence(NamedTuple):
    """What one rank met in its last attempt."""

    damage: Sighting | None
    missing: Sighting | None
    #: If nobody has met anything, the ranks read all of the data to find out.
    is_worth_a_search: bool = False
    #: The job will not fall back by itself, so the error should say where it could resume.
    needs_advice: bool = False


def explain(
    path: object, folder: StoragePath, evidence: Evidence, error: BaseException, group: Group
) -> BaseException | None:
    """Return a better error than one that all of the group have raised, if any.

    This is a collective.
    """
    found = dissenter = None
    if not isinstance(error, dist.DistBackendError | TimeoutError):
        with suppress(CheckpointError):
            found, dissenter = LockStep(f"examining {str(path)!r}", group).run(
                lambda attempt: _examine(folder, evidence, attempt)
            )
    if found is None:
        return None
    if dissenter is None:
        text = f"rank {found.rank}: the checkpoint is damaged: {found.problem}"
        if other := _whole_neighbour(folder, evidence, group):
            text += f"\nThe newest whole checkpoint beside it is {str(other)!r}"
        cause = damage_error(path, found.problem)
        return combine(f"loading {str(path)!r} failed: {text}", (found.rank,), [cause, error])
    text = (
        f"{error}\nRank {dissenter} finds nothing wrong with {found.problem.file}, so it may be"
        f" whole. The host of rank {found.rank} may have a stale cache, or be failing."
    )
    return combine(text, (found.rank,), [error])


def _whole_neighbour(folder: StoragePath, evidence: Evidence, group: Group) -> StoragePath | None:
    """Find the newest checkpoint beside this one that passes every check. This is a collective."""

    def look(attempt: Attempt) -> StoragePath | None:
        is_asked = evidence.needs_advice and attempt.root.index == 0
        listed = neighbours.candidates(folder, attempt.root.size) if is_asked else None
        others: list[StoragePath] = attempt.round("neighbours", listed) or []
        for other in others:
            if attempt.round("neighbour", _is_share_whole(other, attempt), operator.and_):
                return other
        return None

    with suppress(CheckpointError):
        return LockStep(f"looking beside {str(folder)!r}", group).run(look)
    return None


def _is_share_whole(folder: StoragePath, attempt: Attempt) -> bool:
    """Check the data files named after this rank. The first rank also checks the small files."""
    report = Report(folder)
    (small_files.check if attempt.root.index == 0 else small_files.find_seal)(report)
    for record in _own_records(report, attempt):
        if report.ok:
            verify.check_records(report, [record])
    return report.verdict == "whole"


def _own_records(report: Report, attempt: Attempt) -> Iterator[Entry]:
    root = attempt.root
    return verify.records_in(report, lambda name: writer_of(name) % root.size == root.index)


def damage_in(folder: StoragePath) -> Problem | None:
    """Check all of a checkpoint without loading it, each rank its share. This is a collective."""
    found, dissenter = LockStep(f"examining {str(folder)!r}").run(
        lambda attempt: _examine(folder, Evidence(None, None, True), attempt)
    )
    return found.problem if found and dissenter is None else None


def warn_of_salvage(path: object, problem: object) -> None:
    log.logger.warning(
        "rank %d: %r is damaged, and is loaded all the same (NEMO_CKPT_FIX_SALVAGE): %s",
        log.rank(), str(path), problem,
    )  # fmt: skip


def with_hint(error: BaseException, hints: Mapping[str, str]) -> BaseException:
    for words, meaning in hints.items():
        if re.search(words, str(error)):
            return combine(f"{error}\n{meaning}", getattr(error, "ranks", ()), [error])
    return error


def _examine(
    folder: StoragePath, evidence: Evidence, attempt: Attempt
) -> tuple[Sighting | None, int | None]:
    """Return the first rank's finding, and a rank that does not share it. This is a collective."""
    rank = attempt.root.rank
    damage, missing = attempt.round(
        "evidence", evidence[:2], lambda a, b: (a[0] or b[0], a[1] or b[1])
    )
    found: Sighting | None = damage or missing
    if found is None:
        problem = check_twice(folder, small_files.check).damage if attempt.root.index == 0 else None
        found = attempt.round("small files", problem and Sighting(rank, problem))
    if found is None and evidence.is_worth_a_search:
        found = attempt.round("search", _search(folder, attempt))
    if found is None:
        return None, None
    if found.problem.is_absence:
        return found if _is_missing_for_all(folder, found.problem.file, attempt) else None, None
    return found, dissenter(attempt, found.rank, lambda: _sees(folder, found))


def _search(folder: StoragePath, attempt: Attempt) -> Sighting | None:
    """Check the data files named after this rank: another tool's check may have failed first."""
    root, listed = attempt.root, Report(folder)
    small_files.find_seal(listed)
    save = listed.seal.id if listed.seal else None
    for record in _own_records(listed, attempt):
        report = check_twice(folder, functools.partial(verify.check_records, batch=[record]))
        if report.damage:
            return Sighting(root.rank, report.damage, record, save)
        if report.error:  # Each further record would spend its retries too.
            return None
    return None


def _sees(folder: StoragePath, found: Sighting) -> bool:
    """Say whether this rank finds that file damaged too, or has no such file."""
    (folder / found.problem.file).refresh()
    report = Report(folder)
    if found.record is None:
        small_files.check(report)
        return report.damage is not None
    small_files.find_seal(report)
    if report.seal and report.seal.id != found.save:
        return False
    verify.check_records(report, [found.record])
    return report.damage is not None


def _is_missing_for_all(folder: StoragePath, name: str, attempt: Attempt) -> bool:
    """Say whether a file is gone for every rank of the job.

    This is a collective. Storage that is unshared or unmounted also looks like absent files.
    """
    everyone = not dist.is_initialized() or attempt.root.size == dist.get_world_size()
    try:
        names = folder.listdir()
        # Without a small file, only the data says that this is the checkpoint's own directory.
        shared = MARKER in names or INDEX in names or bool(shards(names))
        shared = shared or (name == MARKER and verify.holds_a_save(folder, names))
        absent = everyone and shared and name not in names
    except OSError:
        absent = False
    return bool(attempt.round("missing", absent, operator.and_))


def dissenter(attempt: Attempt, finder: int, sees_damage: Callable[[], bool]) -> int | None:
    """Return a rank that looks and finds no damage, or None. This is a collective.

    A rank that cannot see the file at all has nothing to say against the finder.
    """
    root = attempt.root
    on_two_hosts = attempt.round("hosts", {socket.gethostname(): root.rank}, _first_two)
    # Containers may share a name. Whether ranks fill one node after another or take them in turn,
    # the first two and the last are not all on one.
    witnesses = {*on_two_hosts.values(), *root.ranks[:2], root.ranks[-1]} - {finder}
    disagrees = root.rank in witnesses and not sees_damage()
    rank: int | None = attempt.round("witnesses", root.rank if disagrees else None)
    return rank


def _first_two(first: dict[str, int], second: dict[str, int]) -> dict[str, int]:
    return dict(itertools.islice((first | second).items(), 2))
