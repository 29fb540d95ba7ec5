"""A run: a directory of steps, and a pointer to the newest. The one description of each layout."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..format import index, layout, marker
from ..format.layout import MARKER
from . import notes, trackers, verify
from .trackers import RUN_CONFIG, TRAIN_STATE, Pointer
from .verify import MISSING, Problem, Report


class Framework(NamedTuple):
    #: A step's name, with its number as the first group.
    pattern: str
    #: What a resume needs besides, if the run saves it at all.
    parts: tuple[str, ...]
    #: "tracker", "last" (the newest finished NAME-last), or "" for the highest step.
    pointer: str


MEGATRON = Framework(r"iter_(\d+)|release", (TRAIN_STATE, RUN_CONFIG), "tracker")
VERL = Framework(r"global_step_(\d+)", ("actor", "critic", "data.pt"), "tracker")
NEMO_RL = Framework(r"step_(\d+)", ("policy", "training_info.json", "train_dataloader.pt"), "")
NEMO = Framework(r"(?:.*step=(\d+).*|(?:.*-)?last)", ("weights", "context"), "last")
#: Megatron-Bridge's is Megatron-LM's.
FRAMEWORKS = MEGATRON, VERL, NEMO_RL, NEMO

#: NeMo-RL's is the deepest: STEP/policy/weights/iter_0000000.
_MOST_DEPTH = 4
_HOLD_WEIGHTS = {"actor", "critic", "policy", "weights"}


class Step(NamedTuple):
    number: int
    path: Path
    framework: Framework

    @property
    def pointer(self) -> Pointer:
        return Pointer(self.number, release=self.path.name == trackers.RELEASE)


def step_at(path: Path) -> Step | None:
    for framework in FRAMEWORKS:
        if found := re.fullmatch(framework.pattern, path.name):
            return Step(int(found[1] or 0), path, framework)
    return None


def steps(run: Path) -> list[Step]:
    """The newest first. By number, since a copy changes every time stamp."""
    named = (step_at(run / name) for name in os.listdir(run))
    # A link that leads nowhere is a step on storage that is not mounted.
    found = [step for step in named if step and not step.path.is_file()]
    return sorted(found, key=_age, reverse=True)


def _age(step: Step) -> tuple[int, bool, float]:
    return step.number, step.path.name.endswith("last"), step.path.lstat().st_mtime


def up_to(run: Path, pointer: Pointer | None, framework: Framework = MEGATRON) -> list[Step]:
    """List the steps from the pointer backwards.

    A release is where a run began, so going back to it would be starting afresh.
    """
    found = [step for step in steps(run) if step.framework == framework]
    trained = [step for step in found if step.path.name != trackers.RELEASE]
    if pointer is None:
        return trained or found
    if pointer.release:
        return [step for step in found if step not in trained]
    return [step for step in trained if step.number <= pointer.step]


def named_by(run: Path, pointer: Pointer | None, framework: Framework = MEGATRON) -> Step | None:
    """Find the very step that a pointer names."""
    if pointer is None:
        return None
    found = up_to(run, pointer, framework)
    return next((step for step in found if pointer.release or step.number == pointer.step), None)


def candidates(run: Path) -> list[Step]:
    """From the run's pointer backwards: a person may have moved it back on purpose."""
    found = steps(run)
    framework = min((step.framework for step in found), key=FRAMEWORKS.index, default=MEGATRON)
    if framework.pointer == "tracker":
        return up_to(run, trackers.pointer(trackers.read(run)), framework)
    last = [step for step in found if framework.pointer and step.path.name.endswith("last")]
    newest = max(last, key=lambda step: step.path.lstat().st_mtime, default=None)
    found = up_to(run, Pointer(newest.number) if newest and newest.number else None, framework)
    return sorted(found, key=lambda step: step != newest)


def unfinished_mark(step: Path) -> Path:
    return step.parent / f"{step.name.removesuffix('.ckpt')}-unfinished"


def weights(step: Path) -> Path:
    """NeMo 2 keeps the checkpoint one level down."""
    return step / "weights" if (step / "weights").is_dir() else step


def missing_parts(step: Step, *, in_place_of_another: bool = False) -> list[str]:
    """Those that most steps just before it have. Which are saved is up to a run's settings.

    Megatron's clean-up may have been killed halfway through an old step, so that has to have
    whatever any other has.
    """
    others = steps(step.path.parent)
    earlier = [each for each in others if each.number < step.number][:8]
    known = trackers.read(step.path.parent)
    named = any(each.path.name == trackers.STATE and each.pointer == step.pointer for each in known)

    def expected(part: str) -> bool:
        if in_place_of_another and step.framework == MEGATRON:
            return any((each.path / part).exists() for each in others)
        have = sum((each.path / part).exists() for each in earlier)
        return (named and part == TRAIN_STATE) or (have > 0 and 2 * have >= len(earlier))

    return [p for p in step.framework.parts if not _is_there(step.path / p) and expected(p)]


def _is_there(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()


def has_weights(step: Step) -> bool:
    """In a format of Megatron's, whole or not. A killed clean-up may have left only the rest."""
    names = os.listdir(folder := weights(step.path))
    return verify.holds_a_save(folder, names) or any(n.startswith("mp_rank_") for n in names)


def glance(step: Step) -> Problem | None:
    """What is wrong with a step, as far as its small files show. Storage's errors pass through."""
    folder = weights(step.path)
    names = os.listdir(folder)
    if not has_weights(step):
        return Problem(MARKER, None, MISSING)
    if MARKER in names and layout.own_files(folder, names) != [MARKER]:
        try:
            marker.backend(folder)
        except ValueError as error:
            return Problem(MARKER, None, f"cannot be read ({error})")
    elif verify.holds_a_save(folder, names):
        # torch's own format has no marker either, and is not ours to judge.
        problem = verify.small_files(folder, marker=True)
        if problem and (problem.file == MARKER or MARKER in names):
            return problem
    problems = (_check_file(step.path / part) for part in (TRAIN_STATE, RUN_CONFIG))
    return next(filter(None, problems), None) or notes.read(folder)


def _check_file(path: Path, quick: bool = False) -> Problem | None:
    with suppress(FileNotFoundError), open(path, "rb") as stream:
        start = stream.read(1)
        if start in (b"", b"\0"):
            return Problem(path.name, None, "is empty or zeroed")
        # Not every .pt file is torch.save's. Some are bare pickles.
        if path.suffix == ".pt" and start != b"\x80":
            return verify.whole_file(path, quick=quick)
    return None


def is_untouched(step: Step) -> bool:
    """Whole when it was saved, and nothing has changed it since. Reads none of the data."""
    with suppress(Exception):  # A damaged index can raise anything.
        if glance(step) or missing_parts(step):
            return False
        if not (step.path / MARKER).exists() or marker.backend(step.path) != "torch_dist":
            return True
        sizes = index.file_sizes(index.load(step.path))
        names = {*sizes, *layout.own_files(step.path, os.listdir(step.path))} - {"integrity.json"}
        found = {name: (step.path / name).stat() for name in names}
        saved = found[MARKER].st_mtime_ns
        return all(
            s.st_size >= sizes.get(n, 0) and s.st_mtime_ns <= saved for n, s in found.items()
        )
    return False


def checkpoints(folder: Path, depth: int, seen: set[Path]) -> Iterator[Path]:
    """The directories at or under `folder` that a distributed save has written to."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    names = os.listdir(folder)
    if verify.holds_a_save(folder, names):
        yield folder
    for name in sorted(set(names) - set(layout.stages(names))) if depth else ():
        if (folder / name).is_dir() and os.access(folder / name, os.R_OK | os.X_OK):
            yield from checkpoints(folder / name, depth - 1, seen)


def step_of(checkpoint: Path) -> Step | None:
    """The outermost, since NeMo-RL has a step of Megatron's inside each of its own."""
    path = Path(os.path.abspath(checkpoint))
    found = [step for step in map(step_at, [path, *path.parents][:_MOST_DEPTH]) if step]
    inner = found[0] if found else None
    nested = inner and inner.number == 0 and inner.framework == MEGATRON and len(found) > 1
    return found[1] if nested and found[1].framework == NEMO_RL else inner


def _files(step: Step) -> list[Path]:
    """From the step's own directory. Stages and temporary files are hidden, and do not count."""
    found = (path for depth in range(_MOST_DEPTH) for path in step.path.glob("*/" * depth + "*"))
    names = (path.relative_to(step.path) for path in found if path.is_file())
    return [name for name in names if not any(part.startswith(".") for part in name.parts)]


def other_parts(step: Step, report: Report, quick: bool) -> None:
    """Adds what is wrong with all but its distributed checkpoints."""
    for part in missing_parts(step):
        report.add(part, None, MISSING)
    for name in _files(step):
        saved_by_torch = name.suffix == ".pt" and name.name != layout.COMMON
        try:
            wanted = saved_by_torch or name.name in (*step.framework.parts, "io.json")
            if wanted and (problem := _check_file(step.path / name, quick)):
                report.add(str(name), None, problem.message)
        except OSError as error:
            report.add_error(str(name), error)
    check_mark(step.path, report)


def check_mark(step: Path, report: Report) -> None:
    if (mark := unfinished_mark(step)).exists():
        whole = "; the checkpoint is otherwise whole" if report.ok else ""
        report.add(mark.name, None, f"NeMo will not resume while this marker exists{whole}")


def examine(step: Step, check: Callable[[Path, bool], Report], quick: bool) -> Report:
    """A step by all its parts."""
    whole, found = Report(step.path), list(checkpoints(step.path, _MOST_DEPTH, set()))
    for report in (check(path, quick) for path in found):
        whole.merge(report, str(report.path.relative_to(step.path)))
    other_parts(step, whole, quick)
    small = {*step.framework.parts, "context", "tokenizer"}
    rest = [
        name for name in _files(step) if not {name.name, name.parent.name} & small - _HOLD_WEIGHTS
    ]
    if not found and not any(name.suffix == ".pt" for name in rest):
        whole.storage_failed = bool(rest)  # Which is no proof that it is not whole.
        whole.add("", None, "holds no weights in a format that can be checked")
    return whole
