"""Makes Automodel, torchtitan and Hugging Face's Trainer fall back, and keep a step to resume from.

Each rank of these trainers finds its step by itself, so it goes by the notes that an earlier start
has left. This module imports no torch, since transformers is used without it too.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import wrapt

from ... import log
from ...format.layout import NOTE
from ...patching.patch import Patch, wraps
from ...patching.wrappers import Call
from ...runs import frameworks, judge
from ...runs.frameworks import Step
from ...runs.run import Run
from ...runs.trackers import TRAINER_STATE
from ...storage.paths import locate
from ...undo import overriding
from .. import context

T = TypeVar("T")

AUTOMODEL_LOOKUP = Patch()
AUTOMODEL_LIFECYCLE = Patch()
AUTOMODEL_RECIPE = Patch()
TORCHTITAN = Patch()
TRAINER_UTILS = Patch()
TRAINER = Patch()


def _step_at(path: object) -> Step | None:
    """Return the step that a trainer's path names, unless that is a URL."""
    return frameworks.step_at(locate(path)) if path and "://" not in str(path) else None


def _unless_damaged(found: T) -> T | str | Path:
    """Return the path that a trainer has found, or else that of the newest whole step before it."""
    newest = _step_at(found)
    if newest is None or not newest.path.is_dir():
        return found
    step = Run.at(newest.path.parent).choose_alone(newest)
    if step == newest:
        return found
    return Path(step.path.path) if isinstance(found, Path) else step.path.path


def _is_spared(path: object) -> bool:
    """Say whether a clean-up has to leave that step. It asks again after the next save."""
    if (step := _step_at(path)) is None:
        return False
    run = Run.at(step.path.parent)
    run.begin_clean_up(1)
    if is_needed := run.keeps(step._replace(path=run.folder / step.path.name)):
        log.warn_once("keeping %r, which a restart may need", str(path))
    return is_needed


class _SparingShutil(wrapt.ObjectProxy):  # type: ignore[misc]
    def rmtree(self, path: object, *args: object, **kwargs: object) -> None:
        if not _is_spared(path):
            self.__wrapped__.rmtree(path, *args, **kwargs)


@wraps("CheckpointLifecycle._prune_old_checkpoints", AUTOMODEL_LIFECYCLE)
@wraps("rotate_checkpoints", TRAINER_UTILS, optional=True)
@wraps("Trainer._rotate_checkpoints", TRAINER, optional=True)
def clean_up(call: Call) -> object:
    """Make a clean-up spare the steps that a restart may need."""
    own = _SparingShutil(getattr(call.module, "shutil", shutil))
    with overriding(call.module, shutil=own):
        return call.run()


def _is_rejected(step: Step) -> bool:
    """Say whether there is a step in that place which a load has found damaged, or that has NaN."""
    with suppress(OSError):
        verdict = judge.examine(step, judge.Depth.SMALL_FILES)
        return bool(verdict.noted or verdict.nan)
    return False


def _check_files(path: object, group: Any = None, *, ranks: int | None = None) -> None:
    """Check the files of a step that a trainer reads by itself. This is a collective.

    If the group has another size than `ranks`, some may not come, so each rank checks alone.
    """
    import torch.distributed as dist

    if not dist.is_available():
        return
    from ...checkpoint import step_check
    from ...distributed.calls import ALONE
    from ..dcp.known import has_known_backend

    are_all_here = has_known_backend(group) and ranks in (None, dist.get_world_size(group))
    step_check.check(locate(path), group if are_all_here else ALONE)


# NeMo Automodel


@wraps("find_latest_checkpoint", AUTOMODEL_LOOKUP, optional=True)
def find_latest_checkpoint(call: Call) -> object:
    return _unless_damaged(call.run())


@wraps("resolve_restore_from_to_checkpoint_dir", AUTOMODEL_LOOKUP, optional=True)
def resolve_restore_from(call: Call) -> object:
    """Pass over a damaged step if the job asks for LATEST. Any other name means that very step."""
    found = call.run()
    is_resuming = str(call.argument(1, "restore_from")).upper() == "LATEST"
    return _unless_damaged(found) if is_resuming else found


@wraps("BaseRecipe._load_checkpoint_tracked_state", AUTOMODEL_RECIPE, optional=True)
def load_tracked_state(call: Call) -> object:
    """Check the files that the recipe is about to read with torch.load."""
    _check_files(call.first_argument, getattr(call.instance.checkpointer, "process_group", None))
    return call.run()


@wraps("CheckpointLifecycle.reserve", AUTOMODEL_LIFECYCLE, parameters="path")
def reserve(call: Call) -> object:
    """Let a run save over a step that it has fallen back from. Automodel would raise an error."""
    step = _step_at(call.first_argument)
    if step and call.instance._is_coordinator():
        with suppress(OSError):  # Automodel then goes on as it would have.
            is_published = step.path.is_dir() and not step.unfinished_mark.exists()
            # The command `resume` may have found the damage, and that leaves no note.
            if is_published and (
                _is_rejected(step) or judge.examine(step, judge.Depth.DATA).damage
            ):
                step.unfinished_mark.put(b"")
    return call.run()


# torchtitan


@wraps("BaseCheckpointManager.load", TORCHTITAN, parameters="step")
def load(call: Call) -> object:
    """Pass over a damaged step, unless the job names one or never saves."""
    manager, find = call.instance, call.instance._find_load_step

    def find_whole_step(*args: object, **kwargs: object) -> int:
        number: int = find(*args, **kwargs)
        if args or kwargs or number < 0:
            return number
        step = _step_at(_unless_damaged(manager._create_checkpoint_id(number)))
        return step.number if step else number

    if manager.load_only:
        return call.run()
    with overriding(manager, _find_load_step=find_whole_step):
        return call.run()


@wraps("BaseCheckpointManager._is_purge_exempt", TORCHTITAN, parameters="step")
def is_purge_exempt(call: Call) -> object:
    return call.run() or _is_spared(call.instance._create_checkpoint_id(call.first_argument))


# Hugging Face's Trainer


@wraps("get_last_checkpoint", TRAINER_UTILS)
def get_last_checkpoint(call: Call) -> object:
    """Pass over a damaged or unfinished step, in a run that the Trainer is known to have saved."""
    found = call.run()
    newest = _step_at(found)
    steps = frameworks.back_from(newest) if newest else []
    is_trainers = any(os.path.exists(str(step.path / TRAINER_STATE)) for step in steps)
    return _unless_damaged(found) if is_trainers else found


@wraps("Trainer.train", TRAINER, parameters="resume_from_checkpoint")
def train(call: Call) -> object:
    """Check the files that the Trainer is about to read, if it resumes."""
    arguments, path = call.instance.args, call.argument(0, "resume_from_checkpoint")
    if path:
        found = call.module.get_last_checkpoint(arguments.output_dir) if path is True else path
        _check_files(found, ranks=arguments.world_size)
    return call.run()


@wraps("Trainer._save_checkpoint", TRAINER)
def save_checkpoint(call: Call) -> object:
    """Make a step that the run has fallen back from unfinished, before it is saved over in place.

    Otherwise a kill could leave a finished step with files from both saves.
    """
    trainer = call.instance
    run = trainer._get_output_dir(call.argument(1, "trial"))
    step = _step_at(os.path.join(run, f"checkpoint-{trainer.state.global_step}"))
    if step and trainer.args.should_save and _is_rejected(step):
        with suppress(OSError):
            (step.path / TRAINER_STATE).delete()
            (step.path / NOTE).delete()
    with context.within(parts={TRAINER_STATE: True}):
        return call.run()
