"""What can be known against one step of a run."""

import functools
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import PurePosixPath

from ..errors import Unknown
from ..format import layout, parser
from ..format.layout import INDEX, MARKER
from ..storage import small_files, verify
from ..storage.archive import ArchivePath
from ..storage.paths import StoragePath
from ..storage.report import MISSING, Problem, Report, check_twice
from . import notes, trackers
from .frameworks import MAX_DEPTH, MEGATRON, Step, steps, unfinished_mark, weights
from .trackers import RUN_CONFIG, TRAIN_STATE

#: Checks one checkpoint, and is told whether to skip the tensors' data.
Check = Callable[[StoragePath, bool], Report]

_BY_TORCH = (".pt", ".ckpt")
_HOLD_WEIGHTS = {"actor", "critic", "policy", "weights"}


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
        if not source.read(0, 16).strip(b"\0") and not name.endswith(_BY_TORCH):
            report.add_damage(name, None, "is empty or zeroed")
        elif name.endswith(_BY_TORCH):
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


def _files(folder: StoragePath, depth: int = MAX_DEPTH) -> Iterator[PurePosixPath]:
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


def examine(step: Step, check: Check, quick: bool) -> Report:
    """A step by all its parts."""
    whole, found = Report(step.path), list(checkpoints(step.path, MAX_DEPTH, set()))
    for report in (check(path, quick) for path in found):
        whole.merge(report, os.path.relpath(report.path.path, step.path.path))
    if noted := notes.read(weights(step.path)):
        whole.add_damage(*noted)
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


def examine_nemo_file(file: StoragePath, check: Check, quick: bool) -> Report:
    """Check the weights inside a .nemo file, without unpacking it."""
    whole = Report(file)
    with whole.checking(""):
        inside = ArchivePath.root_of(file)
        found = list(checkpoints(inside, MAX_DEPTH, set()))
        for report in (check(path, quick) for path in found):
            whole.merge(report, os.path.relpath(report.path.path, file.path))
            whole.records += report.records
            whole.bytes += report.bytes
            whole.seal = report.seal
        by_torch = [str(name) for name in _files(inside) if name.suffix == ".ckpt"]
        for name in by_torch:
            whole.merge(check_twice(inside, functools.partial(_check_file, name=name, quick=quick)))
            whole.records += 1
            whole.bytes += (inside / name).stat().size
        if not found and not by_torch:
            raise Unknown("it holds no weights in a format that can be checked")
    return whole
