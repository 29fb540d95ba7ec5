"""NeMo 2's AutoResume. It chooses before any rank has met another, so it goes by notes on disk."""

from pathlib import Path
from types import ModuleType
from typing import Any

from ...checkpoint import diagnosis, load, resume
from ...patching import gates
from ...storage import locate, notes, runs
from ...storage.paths import StoragePath

_reported: set[StoragePath] = set()


def gate(module: ModuleType) -> None:
    gates.need(dir(module), "AutoResume", module.__name__)


def find_trainer_ckpt_path(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Only called for resume_if_exists, and never for a path that the user has named."""
    found = wrapped(*args, **kwargs)
    last = found and runs.step_at(locate(found))
    if not last or not last.path.is_dir() or not last.path.name.endswith("last"):
        return found
    # Only a load's proof counts against it, since that is the one that all ranks have agreed on.
    if (problem := notes.read(runs.weights(last.path))) is None:
        load.watched.add(runs.weights(last.path).resolve())
        return found
    skipped = [(last, problem)]
    for step in runs.steps(last.path.parent):
        if (
            step.number > last.number
            or step.path.resolve() == last.path.resolve()
            or runs.unfinished_mark(step.path).exists()
        ):
            continue
        if problem := resume.known_problem(step, defer=True):
            skipped.append((step, problem))
            continue
        load.watched.add(runs.weights(step.path).resolve())
        if step.path not in _reported:  # AutoResume asks more than once.
            _reported.add(step.path)
            resume.report_fallback(skipped, step.number, step.path.parent)
        return Path(step.path.path)
    raise diagnosis.nothing_whole(skipped, ())
