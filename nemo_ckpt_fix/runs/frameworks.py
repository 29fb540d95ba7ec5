"""Describes how each framework lays out a run, which is a directory of steps with a pointer.

FRAMEWORKS has a row for each: its steps' names, how it finds the newest, and which parts of a step
it reads when it resumes, which parts.py works out.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal, NamedTuple

from ..format.layout import INDEX
from ..format.seal import Lineage
from ..storage import small_files
from ..storage.paths import StoragePath
from . import parts, trackers
from .parts import Parts
from .trackers import NON_PERSISTENT, Pointer

#: Lies in a step of Automodel's until all of it is saved.
INCOMPLETE = ".incomplete"


def _never(_: StoragePath) -> bool:
    """Say no. A lambda would not do, since steps are pickled for other ranks."""
    return False


def _is_incomplete(step: StoragePath) -> bool:
    return (step / INCOMPLETE).exists()


def _has_no_index(step: StoragePath) -> bool:
    """Say whether a step lacks the index of each of torchtitan's two checkpoint managers."""
    return not any((step / name).exists() for name in (INDEX, "metadata.pkl"))


class Framework(NamedTuple):
    name: str
    #: A step's name, with its number as a group.
    pattern: str
    #: How it finds its step: by a tracker, by the link LATEST, as the newest finished NAME-last, or
    #: by the highest number.
    pointer: Literal["tracker", "link", "last", "highest"]
    parts: Callable[[StoragePath], Parts]
    #: The name of a folder within those parts that no resume reads.
    unread: str = ""
    #: Says whether the framework itself does not count a step as one to resume from.
    passes_over: Callable[[StoragePath], bool] = _never
    #: The file that it writes last, if it takes a step without that for finished all the same.
    last_file: str = ""
    #: The name of the step from which a run begins. Going back to that would be starting afresh.
    origin: str = ""
    #: The part of a step whose state dict has the parameters at its top level, under no common key.
    flat_model: str = ""


MEGATRON = Framework(
    "Megatron-LM or Megatron-Bridge", r"iter_(\d+)|release", "tracker", parts.of_megatron,
    origin=trackers.RELEASE,
)  # fmt: skip
VERL = Framework("verl", r"global_step_(\d+)", "tracker", parts.of_verl)
NEMO_RL = Framework("NeMo-RL", r"step_(\d+)", "highest", parts.of_nemo_rl, unread="consolidated")
TRAINER = Framework(
    "Hugging Face's Trainer or ms-swift", r"checkpoint-(\d+)", "highest", parts.of_trainer,
    last_file=trackers.TRAINER_STATE,
)  # fmt: skip
AUTOMODEL = Framework(
    "NeMo Automodel", r"epoch_\d+_step_(\d+)", "link", parts.of_automodel, unread="consolidated",
    passes_over=_is_incomplete, flat_model="model",
)  # fmt: skip
TORCHTITAN = Framework(
    "torchtitan", r"step-(0|[1-9]\d*)", "highest", parts.of_torchtitan, passes_over=_has_no_index,
    origin="step-0", flat_model=".",
)  # fmt: skip
#: Its default names count samples. A twin whose name ends in -EMA holds averaged weights.
NEMO = Framework(
    "NeMo",
    r"(?!.*-EMA(?:\.ckpt)?$)"
    r"(?:.*step=(\d+).*|.*consumed_samples=(\d+).*|.*epoch=(\d+).*|(?:.*-)?last)",
    "last",
    parts.of_nemo,
)
FRAMEWORKS = MEGATRON, VERL, NEMO_RL, TRAINER, AUTOMODEL, TORCHTITAN, NEMO

#: verl's and NeMo-RL's are the deepest: STEP/policy/weights/iter_0000000/modelopt_state.
MAX_DEPTH = 5


class Step(NamedTuple):
    number: int
    path: StoragePath
    framework: Framework

    @property
    def unit(self) -> str:
        """Return what the step's number counts."""
        units = {"step=": "step", "consumed_samples=": "sample", "epoch=": "epoch"}
        return next((unit for word, unit in units.items() if word in self.path.name), "step")

    @property
    def pointer(self) -> Pointer:
        return Pointer(self.number, release=self.path.name == trackers.RELEASE)

    @property
    def is_last(self) -> bool:
        return self.path.name.endswith("last")

    @property
    def unfinished_mark(self) -> StoragePath:
        return self.path / INCOMPLETE if self.framework == AUTOMODEL else unfinished_mark(self.path)


def step_at(path: StoragePath) -> Step | None:
    for framework in FRAMEWORKS:
        if found := re.fullmatch(framework.pattern, path.name):
            return Step(int(found[found.lastindex] if found.lastindex else 0), path, framework)
    return None


def steps(run: StoragePath) -> list[Step]:
    """List a run's steps, the highest first."""
    named = (step_at(run / name) for name in run.listdir())
    found = [step for step in named if step and not _is_file(step.path)]
    namesakes = Counter((step.number, step.is_last) for step in found)

    def place(step: Step) -> tuple[int, bool, tuple[int, int], str]:
        lineage = _lineage_of(step) if namesakes[step.number, step.is_last] > 1 else None
        # Each branch knows more branches than the one that it comes from.
        depth = (len(lineage.ancestors), lineage.number) if lineage else (0, 0)
        return step.number, step.is_last, depth, step.path.name

    return sorted(found, key=place, reverse=True)


def _is_file(path: StoragePath) -> bool:
    """Say whether a path is known to be a file. A link that is unreachable may lead to a step."""
    with suppress(OSError):
        return not path.stat().is_dir
    return False


def _lineage_of(step: Step) -> Lineage | None:
    with suppress(OSError):
        if seal := small_files.seal_in(weights(step.path)):
            return seal.lineage
    return None


def up_to(run: StoragePath, pointer: Pointer | None, framework: Framework = MEGATRON) -> list[Step]:
    """List the steps from the pointer backwards. The run's origin counts only if it is named."""
    found = [step for step in steps(run) if step.framework == framework]
    # If that leaves none, they may be another tool's, which has the same names.
    found = [step for step in found if not _is_passed_over(step)] or found
    trained = [step for step in found if step.path.name != framework.origin]
    if pointer is None:
        return trained or found
    if pointer.release:
        return [step for step in found if step.path.name == trackers.RELEASE]
    return [step for step in trained if step.number <= pointer.step]


def _is_passed_over(step: Step) -> bool:
    with suppress(OSError):  # Whoever needs that step meets the error again.
        return step.framework.passes_over(step.path)
    return False


def named_by(
    run: StoragePath, pointer: Pointer | None, framework: Framework = MEGATRON
) -> Step | None:
    """Find the very step that a pointer names. An empty folder may be a mount that is not there."""
    if pointer is None:
        return None
    for step in up_to(run, pointer, framework)[:1]:
        is_named = pointer.release or step.number == pointer.step
        if is_named and step.path.is_dir() and step.path.listdir():
            return step
    return None


def framework_of(run: StoragePath) -> Framework:
    return min((step.framework for step in steps(run)), key=FRAMEWORKS.index, default=MEGATRON)


def candidates(run: StoragePath) -> list[Step]:
    """List the steps from the run's pointer backwards: a person may have moved it back."""
    framework = framework_of(run)
    if framework.pointer == "tracker":
        return up_to(run, trackers.pointer(trackers.read(run)), framework)
    found = up_to(run, None, framework)
    if framework.pointer == "link":
        name = trackers.linked_step(run)
        return next((back_from(step) for step in found if step.path.name == name), found)
    last = [step for step in found if step.is_last]
    if not last:
        return found
    finished = [step for step in last if not step.unfinished_mark.exists()]
    return back_from(saved_last(finished or last))


def saved_last(steps: Sequence[Step]) -> Step:
    """Return the highest of these steps, unless a seal shows that another was saved after it."""
    lineages = {step: lineage for step in steps if (lineage := _lineage_of(step))}

    def has_a_successor(step: Step) -> bool:
        own = lineages.get(step)
        return bool(own and any(other.is_later_than(own) for other in lineages.values()))

    return max(steps, key=lambda step: (not has_a_successor(step), step.number))


def back_from(newest: Step) -> list[Step]:
    """List a step and those before it. NeMo's -last may be a link to another, or have no number."""
    limit = float("inf") if newest.is_last and not newest.number else newest.number
    others = up_to(newest.path.parent, None, newest.framework)
    twins = {newest.path.name, newest.path.resolve().name}
    return [
        newest,
        *(step for step in others if step.number <= limit and step.path.name not in twins),
    ]


def unfinished_mark(step: StoragePath) -> StoragePath:
    """Return the file that NeMo puts beside a step while it saves or deletes it."""
    return step.parent / f"{step.name.removesuffix('.ckpt')}-unfinished"


def weights(step: StoragePath) -> StoragePath:
    """Return a step's main checkpoint. NeMo 2 keeps it one level down."""
    return step / "weights" if (step / "weights").is_dir() else step


def final_path(checkpoint: StoragePath) -> StoragePath:
    """Return where a checkpoint will lie. NeMo-RL renames each step once it has saved it."""
    return replace(checkpoint, path=re.sub(r"/tmp_(step_\d+)/", r"/\1/", checkpoint.path))


def step_of(checkpoint: StoragePath) -> Step | None:
    """Find the step that a checkpoint is, or is a part of."""
    paths = [checkpoint.absolute()]
    while len(paths) < MAX_DEPTH:
        paths.append(paths[-1].parent)
    inner, outer, *_ = [step for step in map(step_at, paths) if step] + [None, None]
    if not (inner and outer and inner.framework == MEGATRON):
        return inner
    # These two have a step of Megatron's inside each of their own.
    is_nested = (outer.framework, inner.number) in ((NEMO_RL, 0), (TRAINER, outer.number))
    return outer if is_nested else inner


def run_in(folder: StoragePath) -> StoragePath | None:
    """Find the run that a folder is. NeMo's experiment directory has it one level down."""
    for run in (folder, folder / "checkpoints"):
        if run.is_dir() and (steps(run) or trackers.read(run) or (run / NON_PERSISTENT).is_dir()):
            return run
    return None


def has_flat_model(checkpoint: StoragePath) -> bool:
    """Say whether the tensors at the top level of a checkpoint's state dict are the model's."""
    step = step_of(checkpoint)
    return step is not None and part_of(step, checkpoint.absolute()) == step.framework.flat_model


def part_of(step: Step, checkpoint: StoragePath) -> str:
    """Return a checkpoint's path within its step, in a form that is the same for every step."""
    part = os.path.relpath(checkpoint.path, step.path.path)
    return "." if part.startswith("iter_") else part  # ms-swift repeats the step's number here.
