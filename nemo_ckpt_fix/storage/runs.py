"""A run: a directory of steps, and a pointer to the newest. The one description of each layout."""

import functools
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple

from ..errors import Unknown
from ..format import layout, parser
from ..format.layout import INDEX, MARKER
from . import notes, small_files, trackers, verify
from .paths import StoragePath
from .report import MISSING, Problem, Report, check_twice
from .trackers import RUN_CONFIG, TRAIN_STATE, Pointer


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
_MAX_DEPTH = 4
_HOLD_WEIGHTS = {"actor", "critic", "policy", "weights"}


class Step(NamedTuple):
    number: int
    path: StoragePath
    framework: Framework

    @property
    def pointer(self) -> Pointer:
        return Pointer(self.number, release=self.path.name == trackers.RELEASE)


def step_at(path: StoragePath) -> Step | None:
    for framework in FRAMEWORKS:
        if found := re.fullmatch(framework.pattern, path.name):
            return Step(int(found[1] or 0), path, framework)
    return None


def steps(run: StoragePath) -> list[Step]:
    """The newest first. By number, since a copy changes every time stamp."""
    named = (step_at(run / name) for name in run.listdir())
    # A link that leads nowhere is a step on storage that is not mounted.
    found = [step for step in named if step and not _is_file(step.path)]
    return sorted(found, key=_age, reverse=True)


def _is_file(path: StoragePath) -> bool:
    return (found := path.find()) is not None and not found.is_dir


def _changed_at(step: Step) -> int:
    return found.mtime_ns if (found := step.path.find()) else 0


def _age(step: Step) -> tuple[int, bool, int]:
    return step.number, step.path.name.endswith("last"), _changed_at(step)


def up_to(run: StoragePath, pointer: Pointer | None, framework: Framework = MEGATRON) -> list[Step]:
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


def named_by(
    run: StoragePath, pointer: Pointer | None, framework: Framework = MEGATRON
) -> Step | None:
    """Find the very step that a pointer names."""
    if pointer is None:
        return None
    found = up_to(run, pointer, framework)
    return next((step for step in found if pointer.release or step.number == pointer.step), None)


def candidates(run: StoragePath) -> list[Step]:
    """From the run's pointer backwards: a person may have moved it back on purpose."""
    found = steps(run)
    framework = min((step.framework for step in found), key=FRAMEWORKS.index, default=MEGATRON)
    if framework.pointer == "tracker":
        return up_to(run, trackers.pointer(trackers.read(run)), framework)
    last = [step for step in found if framework.pointer and step.path.name.endswith("last")]
    newest = max(last, key=_changed_at, default=None)
    found = up_to(run, Pointer(newest.number) if newest and newest.number else None, framework)
    return sorted(found, key=lambda step: step != newest)


def unfinished_mark(step: StoragePath) -> StoragePath:
    return step.parent / f"{step.name.removesuffix('.ckpt')}-unfinished"


def weights(step: StoragePath) -> StoragePath:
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


def _is_there(path: StoragePath) -> bool:
    return bool(path.listdir()) if path.is_dir() else path.exists()


def has_weights(step: Step) -> bool:
    """In a format of Megatron's, whole or not. A killed clean-up may have left only the rest."""
    folder = weights(step.path)
    names = folder.listdir()
    return verify.holds_a_save(folder, names) or any(n.startswith("mp_rank_") for n in names)


def check_step(step: Step, needed: Collection[str] = ()) -> Problem | None:
    """Look for proof of damage in a step's small files. Storage's errors are raised."""
    folder = weights(step.path)

    def check(report: Report) -> None:
        names = folder.listdir()
        if MARKER in names and verify.holds_a_save(folder, names):
            with report.checking(MARKER):
                small_files.check_marker(report)
        elif verify.holds_a_save(folder, names):
            small_files.check(report)
        elif not set(names) - set(step.framework.parts):  # As a killed save or clean-up leaves it.
            report.add_damage(MARKER, None, MISSING)
        for part in {TRAIN_STATE, RUN_CONFIG} & {*needed} & {*names}:
            _check_file(report, part)

    report = check_twice(folder, check)
    if report.error:
        raise report.error
    return report.damage or notes.read(folder)


def _check_file(report: Report, name: str, quick: bool = False) -> None:
    with report.checking(name):
        source = (report.path / name).source()
        if not source.read(0, 16).strip(b"\0") and not name.endswith(".pt"):
            report.add_damage(name, None, "is empty or zeroed")
        elif name.endswith(".pt"):
            with suppress(Unknown):  # Not every .pt file is torch.save's.
                parser.check_record(source, 0, source.size, skip_data=quick)


def looks_whole(step: Step) -> bool:
    """Whether a step passes all that takes no reading of data. Storage's errors are raised."""
    if check_step(step, step.framework.parts) or missing_parts(step):
        return False
    if not ((step.path / MARKER).exists() or (step.path / INDEX).exists()):
        return has_weights(step)
    report, _ = verify.check_sizes(step.path)
    if report.error:
        raise report.error
    return report.verdict == "whole"


def is_untouched(step: Step) -> bool:
    """Whether none of a step's files is newer than those that its save wrote last."""
    names = set(layout.own_files(step.path.listdir())) - {layout.MANIFEST}
    times = {name: (step.path / name).stat().mtime_ns for name in names}
    return MARKER not in times or max(times.values()) <= max(times[MARKER], times.get(INDEX, 0))


def checkpoints(folder: StoragePath, depth: int, seen: set[StoragePath]) -> Iterator[StoragePath]:
    """The directories at or under `folder` that a distributed save has written to."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    names = folder.listdir()
    if verify.holds_a_save(folder, names):
        yield folder
    if not depth:
        return
    for name in sorted(set(names) - set(layout.stages(names)) - set(layout.own_files(names))):
        with suppress(PermissionError):
            if (folder / name).is_dir():
                yield from checkpoints(folder / name, depth - 1, seen)


def step_of(checkpoint: StoragePath) -> Step | None:
    """The outermost, since NeMo-RL has a step of Megatron's inside each of its own."""
    paths = [checkpoint.absolute()]
    while len(paths) < _MAX_DEPTH:
        paths.append(paths[-1].parent)
    found = [step for step in map(step_at, paths) if step]
    inner = found[0] if found else None
    nested = inner and inner.number == 0 and inner.framework == MEGATRON and len(found) > 1
    return found[1] if nested and found[1].framework == NEMO_RL else inner


def _files(folder: StoragePath, depth: int = _MAX_DEPTH) -> Iterator[PurePosixPath]:
    """List the files under a folder. Stages and temporary files are hidden, and do not count."""
    for name in folder.listdir():
        found = None if name.startswith(".") else (folder / name).find()
        if found and not found.is_dir:
            yield PurePosixPath(name)
        elif found and depth > 1:
            with suppress(PermissionError):
                yield from (name / inner for inner in _files(folder / name, depth - 1))


def other_parts(step: Step, report: Report, quick: bool) -> None:
    """Adds what is wrong with all but its distributed checkpoints."""
    for part in missing_parts(step):
        report.add_damage(part, None, MISSING)
    for name in _files(step.path):
        saved_by_torch = name.suffix == ".pt" and name.name != layout.COMMON
        if saved_by_torch or name.name in (*step.framework.parts, "io.json"):
            check = functools.partial(_check_file, name=str(name), quick=quick)
            report.merge(check_twice(step.path, check))
    check_mark(step.path, report)


def check_mark(step: StoragePath, report: Report) -> None:
    if (mark := unfinished_mark(step)).exists():
        whole = "; the checkpoint is otherwise whole" if report.ok else ""
        report.add_damage(mark.name, None, f"NeMo will not resume while this marker exists{whole}")


def examine(step: Step, check: Callable[[StoragePath, bool], Report], quick: bool) -> Report:
    """A step by all its parts."""
    whole, found = Report(step.path), list(checkpoints(step.path, _MAX_DEPTH, set()))
    for report in (check(path, quick) for path in found):
        whole.merge(report, os.path.relpath(report.path.path, step.path.path))
    other_parts(step, whole, quick)
    small = {*step.framework.parts, "context", "tokenizer"}
    rest = [
        name
        for name in _files(step.path)
        if not {name.name, name.parent.name} & small - _HOLD_WEIGHTS
    ]
    if not found and not any(name.suffix == ".pt" for name in rest):
        problem = "holds no weights in a format that can be checked"
        if rest:
            whole.add_doubt("", None, problem)
            whole.error = Unknown(problem)
        else:
            whole.add_damage("", None, problem)
    return whole
