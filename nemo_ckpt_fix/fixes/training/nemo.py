"""NeMo 2's AutoResume and NeMo 1's exp_manager.

They choose before any rank has met another, so they go by notes on disk.
"""

from pathlib import Path
from types import ModuleType
from typing import Any

from ...checkpoint import diagnosis, load, resume
from ...patching import gates
from ...runs import choose, frameworks, notes
from ...storage import locate
from ...storage.paths import StoragePath

_reported: set[StoragePath] = set()


def gate(module: ModuleType) -> None:
    gates.need(dir(module), "AutoResume", module.__name__)


def manager_gate(module: ModuleType) -> None:
    gates.need_parameters(module.check_resume, "trainer resume_if_exists resume_from_checkpoint")


def check_resume(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    given = gates.bind(wrapped, args, kwargs).arguments
    trainer = given["trainer"]
    named = getattr(trainer, "ckpt_path", None), str(given["resume_from_checkpoint"])
    result = wrapped(*args, **kwargs)
    if given["resume_if_exists"] and (found := getattr(trainer, "ckpt_path", None)) not in named:
        trainer.ckpt_path = str(_unless_damaged(found))
    return result


def find_trainer_ckpt_path(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Only called for resume_if_exists, and never for a path that the user has named."""
    return _unless_damaged(wrapped(*args, **kwargs))


def _unless_damaged(found: Any) -> Any:
    """Return the checkpoint that NeMo has found, or else the newest whole one before it."""
    last = found and frameworks.step_at(locate(found))
    if not last or not last.path.is_dir() or not last.path.name.endswith("last"):
        return found
    # Only a load's proof counts against it, since that is the one that all ranks have agreed on.
    if (problem := notes.read(frameworks.weights(last.path))) is None:
        load.watched.add(frameworks.weights(last.path).resolve())
        return found
    earlier = [
        step
        for step in frameworks.steps(last.path.parent)
        if step.number <= last.number
        and step.path.resolve() != last.path.resolve()
        and not frameworks.unfinished_mark(step.path).exists()
    ]
    step, skipped = choose.newest_valid(
        [last, *earlier],
        lambda each, _: problem if each == last else resume.known_problem(each, defer=True),
    )
    if step is None:
        raise diagnosis.nothing_whole(skipped, ())
    load.watched.add(frameworks.weights(step.path).resolve())
    if step.path not in _reported:  # AutoResume asks more than once.
        _reported.add(step.path)
        resume.report_fallback(skipped, step.number, step.path.parent)
    return Path(step.path.path)
