"""Describes how each framework lays out a run, which is a directory of steps with a pointer.

FRAMEWORKS has a row for each: its steps' names, how it finds the newest, and which parts of a step
it reads when it resumes, as its source says.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal, NamedTuple

from ..errors import Damage, Unknown
from ..format import text
from ..format.layout import COMMON, INDEX, MARKER
from ..format.seal import Lineage
from ..storage import small_files
from ..storage.paths import StoragePath
from . import trackers
from .trackers import NON_PERSISTENT, RUN_CONFIG, TRAIN_STATE, Pointer

#: By its path within the step, whether a resume needs it. The others are read if they are there.
Parts = dict[str, bool]

MODELOPT = "modelopt_state"
_VERL_MANIFEST = "ckpt_contents.json"
_VERL_SHARD = re.compile(r"(?P<kind>\w+_world_size_(?P<world>[1-9]\d{0,5})_rank_)\d+\.pt")
_WHOLE_STEP: Parts = {".": True}


def _megatron_parts(step: StoragePath) -> Parts:
    """List the parts of a step of Megatron-LM or Bridge.

    Releases differ, so the seal records what the one that saved it reads.
    """
    sealed = small_files.seal_in(step)
    recorded = sealed.parts if sealed else None
    beside = _unrecorded(step) if recorded is None else recorded
    return {".": True, MODELOPT: False, **beside}


def _unrecorded(step: StoragePath) -> Parts:
    found = trackers.read(step.parent)
    state = next((each for each in found if each.path.name == trackers.STATE), None)
    if state is None or state.pointer is None:
        return {TRAIN_STATE: False, RUN_CONFIG: False}
    if not state.reader:
        return {RUN_CONFIG: False}
    names = step.listdir()
    # Both frameworks also load what an older Megatron-LM has saved, by the arguments in it.
    is_older = COMMON in names and TRAIN_STATE not in names and RUN_CONFIG not in names
    return {TRAIN_STATE: not is_older, RUN_CONFIG: not is_older and state.reader == "Bridge"}


def _nemo_parts(step: StoragePath) -> Parts:
    """List the parts of NeMo's step.

    NeMo 2 keeps its weights one level down, and needs no context.
    """
    return {"weights": True} if {"weights", "context"} & {*step.listdir()} else _WHOLE_STEP


def _verl_parts(step: StoragePath) -> Parts:
    names = step.listdir()
    pointer = trackers.pointer(trackers.read(step.parent))
    newest = pointer and step.parent / f"global_step_{pointer.step}"
    if not {"actor", "critic", "data.pt"} & {*names}:  # Its supervised trainer has no roles.
        return _verl_role(step, is_named=step == newest)
    # Roles are pruned separately, and the pointer's step shows which the run has.
    has_critic = newest and (newest / "critic").exists()
    parts = {"data.pt": False}
    for role in ("actor", "critic") if has_critic or "critic" in names else ("actor",):
        parts |= _within(role, _verl_role(step / role, is_named=step == newest))
    return parts


def _verl_role(folder: StoragePath, *, is_named: bool) -> Parts:
    """List the parts of one of verl's roles.

    Its manifest is written last and never read, so a step that the tracker names needs none.
    """
    names = folder.listdir() if folder.is_dir() else []
    if shards := [found for name in names if (found := _VERL_SHARD.fullmatch(name))]:
        return _verl_shards(folder, shards)
    if not {_VERL_MANIFEST, "model", "optimizer", "extra"} & {*names}:
        return _WHOLE_STEP
    parts = {} if is_named else {_VERL_MANIFEST: True}
    try:
        contents = _json(folder / _VERL_MANIFEST)["contents"]
        places = {name: str(each["path"]) for name, each in dict(contents).items()}  # type: ignore[call-overload]
    except (LookupError, TypeError, ValueError):
        return parts | _WHOLE_STEP
    model = folder / "model/dist_ckpt"
    if (model / INDEX).exists() and not (model / MARKER).exists():
        # Megatron-FSDP saves everything there, whatever the manifest says.
        return parts | {"model/dist_ckpt": True}
    read = ("peft_adapters" if "peft_adapters" in places else "model", "optimizer", "rng_state")
    return parts | {places[name]: True for name in read if name in places}


def _verl_shards(folder: StoragePath, shards: list[re.Match[str]]) -> Parts:
    """List FSDP's files for one world size. A killed job of another size may have left some."""
    counts = Counter(int(each["world"]) for each in shards)
    world = _json(folder / "fsdp_config.json").get("world_size")
    if not isinstance(world, int) or world not in counts:
        world = max(counts, key=lambda size: counts[size] / size)
    kinds = sorted({each["kind"] for each in shards if int(each["world"]) == world})
    return {f"{kind}{rank}.pt": True for kind in kinds for rank in range(world)}


def _nemo_rl_parts(step: StoragePath) -> Parts:
    names = step.listdir()
    if not {"policy", "training_info.json"} & {*names}:  # Anybody may call a folder step_N.
        return _WHOLE_STEP
    loaders = [name for name in names if re.fullmatch(r"train_dataloader.*\.pt", name)]
    parts = dict.fromkeys(("training_info.json", *(loaders or ["train_dataloader.pt"])), True)
    for role in ("policy", "value") if "value" in names else ("policy",):
        inner = f"{role}/weights/iter_0000000"
        if (step / inner).is_dir():
            parts |= _within(inner, _megatron_parts(step / inner))
        else:
            parts |= {f"{role}/weights": True, f"{role}/optimizer": False}
    return parts | {"replay_buffer.pt": False, "rollouts.pt": False}


def _swift_parts(step: StoragePath) -> Parts:
    """List the parts of ms-swift's step: a Megatron run of one step, or only safetensors."""
    names = step.listdir()
    inner = Pointer(int(step.name.rpartition("-")[2])).folder_name
    if inner not in names and trackers.TEXT not in names:
        return _WHOLE_STEP
    settings = _json(step / "args.json")
    if settings.get("save_safetensors") and settings.get("no_save_optim"):
        weights = [name for name in names if ".safetensors" in name]
        return dict.fromkeys(weights or ["model.safetensors"], True)
    return {inner: True, trackers.TEXT: True}


def _within(folder: str, parts: Parts) -> Parts:
    return {f"{folder}/{name}".removesuffix("/."): needed for name, needed in parts.items()}


def _json(file: StoragePath) -> dict[str, object]:
    with suppress(FileNotFoundError, Damage, Unknown):
        return text.json_object(file.read())
    return {}


class Framework(NamedTuple):
    name: str
    #: A step's name, with its number as a group.
    pattern: str
    #: How it finds its step: by a tracker, the newest finished NAME-last, or the highest number.
    pointer: Literal["tracker", "last", "highest"]
    parts: Callable[[StoragePath], Parts]
    #: The name of a folder within those parts that no resume reads.
    unread: str = ""


MEGATRON = Framework(
    "Megatron-LM or Megatron-Bridge", r"iter_(\d+)|release", "tracker", _megatron_parts
)
VERL = Framework("verl", r"global_step_(\d+)", "tracker", _verl_parts)
NEMO_RL = Framework("NeMo-RL", r"step_(\d+)", "highest", _nemo_rl_parts, unread="consolidated")
SWIFT = Framework("ms-swift", r"checkpoint-(\d+)", "highest", _swift_parts)
#: Its default names count samples. A twin whose name ends in -EMA holds averaged weights.
NEMO = Framework(
    "NeMo",
    r"(?!.*-EMA(?:\.ckpt)?$)"
    r"(?:.*step=(\d+).*|.*consumed_samples=(\d+).*|.*epoch=(\d+).*|(?:.*-)?last)",
    "last",
    _nemo_parts,
)
FRAMEWORKS = MEGATRON, VERL, NEMO_RL, SWIFT, NEMO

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
        return unfinished_mark(self.path)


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
    """List the steps from the pointer backwards.

    A release is where a run began, so going back to it would be starting afresh.
    """
    found = [step for step in steps(run) if step.framework == framework]
    trained = [step for step in found if step.path.name != trackers.RELEASE]
    if pointer is None:
        return trained or found
    if pointer.release:
        return [step for step in found if step.path.name == trackers.RELEASE]
    return [step for step in trained if step.number <= pointer.step]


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
    is_nested = (outer.framework, inner.number) in ((NEMO_RL, 0), (SWIFT, outer.number))
    return outer if is_nested else inner


def run_in(folder: StoragePath) -> StoragePath | None:
    """Find the run that a folder is. NeMo's experiment directory has it one level down."""
    for run in (folder, folder / "checkpoints"):
        if run.is_dir() and (steps(run) or trackers.read(run) or (run / NON_PERSISTENT).is_dir()):
            return run
    return None


def part_of(step: Step, checkpoint: StoragePath) -> str:
    """Return a checkpoint's path within its step, in a form that is the same for every step."""
    part = os.path.relpath(checkpoint.path, step.path.path)
    return "." if part.startswith("iter_") else part  # ms-swift repeats the step's number here.
