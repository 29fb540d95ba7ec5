"""Makes NeMo 2's AutoResume and NeMo 1's exp_manager pass over a damaged checkpoint."""

from pathlib import Path
from types import ModuleType
from typing import Any

from ...log import warn_once
from ...patching import gates
from ...patching.patch import Patch, wraps
from ...patching.wrappers import Call
from ...runs import frameworks, judge
from ...runs.frameworks import Step
from ...runs.run import Run
from ...storage import small_files
from ...storage.paths import locate


def _gate(module: ModuleType) -> None:
    gates.need(dir(module), "AutoResume", module.__name__)


AUTO_RESUME = Patch(_gate)
EXP_MANAGER = Patch()


@wraps("check_resume", EXP_MANAGER, parameters="trainer resume_if_exists resume_from_checkpoint")
def check_resume(call: Call) -> object:
    given = call.arguments
    trainer = given["trainer"]
    named = getattr(trainer, "ckpt_path", None), str(given["resume_from_checkpoint"])
    result = call.run()
    if not given["resume_if_exists"]:
        return result
    if (found := getattr(trainer, "ckpt_path", None)) not in named:
        trainer.ckpt_path = str(_unless_damaged(found))
    elif found is None:
        run = given["dirpath"] or f"{given['log_dir']}/checkpoints"
        Run.at(locate(run)).warn_of_unused_steps()
    return result


@wraps("AutoResume._find_trainer_ckpt_path", AUTO_RESUME, optional=True)
def find_trainer_ckpt_path(call: Call) -> object:
    """Pass over a damaged checkpoint.

    NeMo calls this only for resume_if_exists, never for a named path.
    """
    from nemo.utils import AppState

    auto_resume = call.instance
    if found := call.run():
        return _unless_damaged(found)
    run = auto_resume.resume_from_directory or f"{AppState().log_dir}/checkpoints"
    Run.at(locate(run)).warn_of_unused_steps()
    return found


def _last_at(path: Any) -> Step | None:
    step = frameworks.step_at(locate(path))
    return step if step and step.is_last and step.path.is_dir() else None


def _unless_damaged(found: Any) -> Any:
    """Return the checkpoint that NeMo has found, or else the newest whole one before it."""
    if (last := _last_at(found)) is None:
        return found
    step = Run.at(last.path.parent).choose_alone(last)
    return found if step == last else Path(step.path.path)


@wraps("_filter_out_unfinished_checkpoints", EXP_MANAGER, optional=True)
def filter_out_unfinished(call: Call) -> object:
    """Leave NeMo the one -last checkpoint to resume from, where a seal says which that is.

    Of several, NeMo 1 takes none and NeMo 2 goes by time stamps. A kill or a fallback leaves two.
    """
    paths = call.first_argument
    finished = call.run()
    steps = {step: path for path in finished or paths if (step := _last_at(path))}
    if len(steps) != len(finished or paths) or not steps or len(finished) == 1:
        return finished
    newest = frameworks.saved_last(list(steps))
    if small_files.seal_in(frameworks.weights(newest.path)) is None:
        return finished
    if not finished:
        verdict = judge.examine(newest, judge.Depth.SIZES)
        if verdict.noted or verdict.needed.verdict != "whole":
            return finished
        warn_once("%r is marked unfinished, but is whole; removing the mark", str(newest.path))
        # NeMo would delete a checkpoint that has the mark, before loading it.
        newest.unfinished_mark.delete()
    return [steps[newest]]
