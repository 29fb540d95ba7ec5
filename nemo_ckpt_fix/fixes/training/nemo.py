"""NeMo 2's AutoResume. It chooses before any rank has met another, so it goes by notes on disk."""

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


def find_trainer_ckpt_path(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Only called for resume_if_exists, and never for a path that the user has named."""
    found = wrapped(*args, **kwargs)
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
