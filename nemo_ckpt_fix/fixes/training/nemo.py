"""NeMo 2's AutoResume and NeMo 1's exp_manager."""

from pathlib import Path
from types import ModuleType
from typing import Any

from ...checkpoint import fallback, next_start
from ...log import warn_once
from ...patching import gates
from ...runs import frameworks, judge
from ...runs.frameworks import Step
from ...storage import small_files
from ...storage.paths import locate


def gate(module: ModuleType) -> None:
    gates.need(dir(module), "AutoResume", module.__name__)


def manager_gate(module: ModuleType) -> None:
    gates.need_parameters(module.check_resume, "trainer resume_if_exists resume_from_checkpoint")


def check_resume(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    given = gates.bind(wrapped, args, kwargs).arguments
    trainer = given["trainer"]
    named = getattr(trainer, "ckpt_path", None), str(given["resume_from_checkpoint"])
    result = wrapped(*args, **kwargs)
    if not given["resume_if_exists"]:
        return result
    if (found := getattr(trainer, "ckpt_path", None)) not in named:
        trainer.ckpt_path = str(_unless_damaged(found))
    elif found is None:
        fallback.warn_of_unused_steps(locate(given["dirpath"] or f"{given['log_dir']}/checkpoints"))
    return result


def find_trainer_ckpt_path(wrapped: Any, auto_resume: Any, args: Any, kwargs: Any) -> Any:
    """Only called for resume_if_exists, and never for a path that the user has named."""
    from nemo.utils import AppState

    if found := wrapped(*args, **kwargs):
        return _unless_damaged(found)
    run = auto_resume.resume_from_directory or f"{AppState().log_dir}/checkpoints"
    fallback.warn_of_unused_steps(locate(run))
    return found


def _last_at(path: Any) -> Step | None:
    step = frameworks.step_at(locate(path))
    return step if step and step.is_last and step.path.is_dir() else None


def _unless_damaged(found: Any) -> Any:
    """Return the checkpoint that NeMo has found, or else the newest whole one before it."""
    if (last := _last_at(found)) is None:
        return found
    step = next_start.on_every_rank(frameworks.back_from(last))
    return found if step == last else Path(step.path.path)


def filter_out_unfinished(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    """Leave NeMo the one -last checkpoint to resume from, where a seal says which that is.

    Of several, NeMo 1 takes none and NeMo 2 goes by time stamps. A kill or a fallback leaves two.
    """
    paths = gates.first_argument(wrapped, args, kwargs)
    finished = wrapped(*args, **kwargs)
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
        newest.unfinished_mark.delete()  # Or NeMo would delete the checkpoint before loading it.
    return [steps[newest]]
