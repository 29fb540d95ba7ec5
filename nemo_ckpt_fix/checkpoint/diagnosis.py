"""Why a load failed. Only proof counts as damage, since only damage leads to another checkpoint."""

import operator
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..distributed.attempt import Attempt
from ..distributed.lockstep import LockStep
from ..errors import CheckpointError, DamagedCheckpointError
from ..format.layout import MARKER
from ..stock_errors import combine
from ..storage import verify
from ..storage.runs import Step
from ..storage.verify import Problem
from .calls import is_remote, shown

#: Upstream's words, and what they mean. None of these is damage.
_RIDDLES = {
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


@dataclass
class Evidence:
    """What one rank met in its last attempt."""

    damage: Problem | None = None
    #: A file that it could not find, and a tensor in it.
    missing: Problem | None = None
    #: It came as far as reading records, so the marker was understood.
    has_read: bool = False
    has_checked_common: bool = False
    has_scanned_index: bool = False
    bytes: int = 0
    unchecked: int = 0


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
    found = None
    if not isinstance(error, dist.DistBackendError) and not is_remote(path):
        with suppress(CheckpointError):
            found = LockStep(f"examining {shown(path)}", group).run(
                lambda attempt: proof(Path(path), evidence, attempt)
            )
    if found:
        rank, problem = found
        cause = damaged(path, problem)
        text = f"loading {shown(path)} failed: rank {rank}: the checkpoint is damaged: {problem}"
        return combine(text, (rank,), [cause, error])
    for words, meaning in _RIDDLES.items():
        if re.search(words, str(error)):
            return combine(f"{error}\n{meaning}", getattr(error, "ranks", ()), [error])
    return error


def proof(folder: Path, evidence: Evidence, attempt: Attempt) -> tuple[int, Problem] | None:
    """The same on all ranks: the first rank that has proof of damage, and the proof."""
    rank, leads = attempt.root.rank, attempt.root.index == 0
    own = (
        evidence.damage and (rank, evidence.damage),
        evidence.missing and (rank, evidence.missing),
    )
    damage, missing = attempt.round("evidence", own, lambda a, b: (a[0] or b[0], a[1] or b[1]))
    if damage or missing:
        found = damage or missing
    else:
        problem = verify.small_files(folder, marker=not evidence.has_read) if leads else None
        found = attempt.round("small files", problem and (rank, problem))
    if found and found[1].message.startswith(verify.MISSING):
        return found if _is_missing_for_all(folder, found[1].file, attempt) else None
    return found  # type: ignore[no-any-return]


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
