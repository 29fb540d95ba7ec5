"""A run: a directory of steps, and a pointer to the newest. The one description of each layout."""

import re
from typing import NamedTuple

from ..storage.paths import StoragePath
from . import trackers
from .trackers import RUN_CONFIG, TEXT, TRAIN_STATE, Pointer


class Framework(NamedTuple):
    #: A step's name, with its number as a group.
    pattern: str
    #: What a resume needs besides, if the run saves it at all.
    parts: tuple[str, ...]
    #: "tracker", "last" (the newest finished NAME-last), or "" for the highest step.
    pointer: str


MEGATRON = Framework(r"iter_(\d+)|release", (TRAIN_STATE, RUN_CONFIG), "tracker")
VERL = Framework(r"global_step_(\d+)", ("actor", "critic", "data.pt"), "tracker")
NEMO_RL = Framework(r"step_(\d+)", ("policy", "training_info.json", "train_dataloader.pt"), "")
#: Its default names count samples. A twin whose name ends in -EMA holds averaged weights.
NEMO = Framework(
    r"(?!.*-EMA(?:\.ckpt)?$)(?:.*step=(\d+).*|.*consumed_samples=(\d+).*|(?:.*-)?last)",
    ("weights", "context"),
    "last",
)
#: Megatron-Bridge's is Megatron-LM's.
FRAMEWORKS = MEGATRON, VERL, NEMO_RL, NEMO

#: NeMo-RL's is the deepest: STEP/policy/weights/iter_0000000.
MAX_DEPTH = 4


class Step(NamedTuple):
    number: int
    path: StoragePath
    framework: Framework

    @property
    def unit(self) -> str:
        """What its number counts."""
        by_samples = "consumed_samples=" in self.path.name and "step=" not in self.path.name
        return "sample" if by_samples else "step"

    @property
    def pointer(self) -> Pointer:
        return Pointer(self.number, release=self.path.name == trackers.RELEASE)


def step_at(path: StoragePath) -> Step | None:
    for framework in FRAMEWORKS:
        if found := re.fullmatch(framework.pattern, path.name):
            return Step(int(found[found.lastindex] if found.lastindex else 0), path, framework)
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


def _framework_of(found: list[Step]) -> Framework:
    return min((step.framework for step in found), key=FRAMEWORKS.index, default=MEGATRON)


def candidates(run: StoragePath) -> list[Step]:
    """From the run's pointer backwards: a person may have moved it back on purpose."""
    found = steps(run)
    framework = _framework_of(found)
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


def step_of(checkpoint: StoragePath) -> Step | None:
    """The outermost, since NeMo-RL has a step of Megatron's inside each of its own."""
    paths = [checkpoint.absolute()]
    while len(paths) < MAX_DEPTH:
        paths.append(paths[-1].parent)
    found = [step for step in map(step_at, paths) if step]
    inner = found[0] if found else None
    nested = inner and inner.number == 0 and inner.framework == MEGATRON and len(found) > 1
    return found[1] if nested and found[1].framework == NEMO_RL else inner


def run_in(folder: StoragePath) -> StoragePath | None:
    """Find the run that a folder is. NeMo's experiment directory has it one level down."""
    for run in (folder, folder / "checkpoints"):
        if run.is_dir() and steps(run):
            return run
    return None


def dangling_pointer(run: StoragePath) -> str | None:
    """Say why a run's trackers lead to no step, if they do not."""
    found = trackers.read(run)
    if not found or (framework := _framework_of(steps(run))).pointer != "tracker":
        return None
    if (pointer := trackers.pointer(found)) is None:
        # A job rebuilds one that a kill has emptied, but leaves text that it does not know.
        unknown = (each.path.name for each in found if each.clean and each.path.name == TEXT)
        return next((f"{name} names no step that we can read" for name in unknown), None)
    return None if named_by(run, pointer, framework) else f"step {pointer} is not there"
