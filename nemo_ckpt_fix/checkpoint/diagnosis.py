"""Why a load failed. Only proof counts as damage, since only damage leads to another checkpoint."""

import operator
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from ..distributed.attempt import Attempt
from ..distributed.lockstep import LockStep
from ..errors import CheckpointError, DamagedCheckpointError
from ..format.index import Entry
from ..format.layout import MARKER
from ..stock_errors import combine
from ..storage import small_files, verify
from ..storage.report import Problem, Report, check_twice
from ..storage.runs import Step
from ..storage.source import refresh
from . import witnesses
from .calls import is_remote, shown

#: Upstream's words, and what they mean. None of these is damage.
_ERROR_HINTS = {
    r"(Missing key in checkpoint state_dict: |KeyError: )\S*_extra_state": (
        "The model has an _extra_state that the checkpoint lacks, as after a change of Transformer"
        " Engine's version or of the layer spec. To skip such keys, load with strict='log_all'"
        " (--dist-ckpt-strictness log_all)."
    ),
    r"Weights only load failed": (
        "From torch 2.6, torch.load refuses classes that it has not been told of. If you trust the"
        " checkpoint, give the class to torch.serialization.add_safe_globals, or set"
        " TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1."
    ),
    r"no attribute 'mcore_data'": (
        "The index lacks Megatron's mcore_data, which torch 2.9 drops when megatron-core up to 0.14"
        " saves. It describes flattened optimizer state: load without that (--no-load-optim)."
    ),
    r"(Missing key in checkpoint state_dict: |for key |KeyError: .?)(chained_\d+\.)?optimizer\.": (
        "The optimizer state was saved in another layout: by another optimizer, sharding type or"
        " parallel size. Resume with the settings of the save, or without it (--no-load-optim)."
    ),
}


class Finding(NamedTuple):
    """Damage as one rank has seen it twice, with all that another needs to look for itself."""

    rank: int
    problem: Problem
    #: None for a small file, and for one that is missing.
    record: Entry | None = None
    #: The id in the seal that it was checked against.
    save: str | None = None


@dataclass
class Evidence:
    """What one rank met in its last attempt."""

    damage: Finding | None = None
    #: A file that it could not find, and a tensor in it.
    missing: Problem | None = None
    has_checked_common: bool = False
    #: By folder.
    indexes: dict[str, Report] = field(default_factory=dict)
    #: By file and offset, each record's length and whether it has passed a check.
    read: dict[tuple[str, int], tuple[int, bool]] = field(default_factory=dict)

    def tally(self) -> tuple[int, int]:
        """Count the bytes that were read, and those of them that were not checked."""
        unchecked = (length for length, is_checked in self.read.values() if not is_checked)
        return sum(length for length, _ in self.read.values()), sum(unchecked)


def damaged(path: Any, problem: Problem) -> DamagedCheckpointError:
    error = DamagedCheckpointError(f"{shown(path)} is damaged: {problem}")
    error.path, (error.file, error.tensor, error.problem) = str(path), problem
    return error


def problem_of(error: DamagedCheckpointError) -> Problem:
    return Problem(error.file, error.tensor, error.problem)


def nothing_whole(skipped: Sequence[tuple[Step, Problem]], also: Sequence[type]) -> CheckpointError:
    (step, problem), *earlier = skipped
    cause = damaged(step.path, problem)
    others = "".join(f"; so is {each.path.name} ({why})" for each, why in earlier[:3])
    text = f"{cause}{others}. No earlier step is whole, and the run will not start afresh"
    return combine(text, (), [cause, *also])


def explain(path: Any, evidence: Evidence, error: BaseException, group: Any) -> BaseException:
    """The error to raise in place of one that all of the group's ranks have raised."""
    found = dissenter = None
    if not isinstance(error, dist.DistBackendError) and not is_remote(path):
        with suppress(CheckpointError):
            found, dissenter = LockStep(f"examining {shown(path)}", group).run(
                lambda attempt: _examine(Path(path), evidence, attempt)
            )
    if found and dissenter is None:
        text = f"rank {found.rank}: the checkpoint is damaged: {found.problem}"
        cause = damaged(path, found.problem)
        return combine(f"loading {shown(path)} failed: {text}", (found.rank,), [cause, error])
    if found:
        text = (
            f"{error}\nRank {dissenter} finds nothing wrong with {found.problem.file}, so it may be"
            f" whole. The host of rank {found.rank} may have a stale cache, or be failing."
        )
        return combine(text, (found.rank,), [error])
    for words, meaning in _ERROR_HINTS.items():
        if re.search(words, str(error)):
            return combine(f"{error}\n{meaning}", getattr(error, "ranks", ()), [error])
    return error


def _examine(
    folder: Path, evidence: Evidence, attempt: Attempt
) -> tuple[Finding | None, int | None]:
    """Return the first rank's finding, and a rank that does not share it. A collective."""
    rank = attempt.root.rank
    own = evidence.damage, evidence.missing and Finding(rank, evidence.missing)
    damage, missing = attempt.round("evidence", own, lambda a, b: (a[0] or b[0], a[1] or b[1]))
    found: Finding | None = damage or missing
    if found is None:
        problem = check_twice(folder, small_files.check).damage if attempt.root.index == 0 else None
        found = attempt.round("small files", problem and Finding(rank, problem))
    if found is None:
        return None, None
    if found.problem.is_absence:
        return found if _is_missing_for_all(folder, found.problem.file, attempt) else None, None
    return found, witnesses.dissenter(attempt, found.rank, lambda: _sees(folder, found))


def _sees(folder: Path, found: Finding) -> bool:
    """Whether this rank finds that file damaged too, or has no such file."""
    refresh(folder / found.problem.file)
    report = Report(folder)
    if found.record is None:
        small_files.check(report)
        return report.damage is not None
    small_files.find_seal(report)
    if report.seal and report.seal.id != found.save:
        return False
    verify.check_records(report, [found.record])
    return report.damage is not None


def _is_missing_for_all(folder: Path, name: str, attempt: Attempt) -> bool:
    """Storage that is unshared or unmounted also looks like absent files."""
    everyone = not dist.is_initialized() or attempt.root.size == dist.get_world_size()
    try:
        names = os.listdir(folder)
        # Without a marker, only the shards say that this is the checkpoint's own directory.
        shared = MARKER in names if name != MARKER else verify.holds_a_save(folder, names)
        absent = everyone and shared and name not in names
    except OSError:
        absent = False
    return bool(attempt.round("missing", absent, operator.and_))
