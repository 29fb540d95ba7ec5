"""What each framework reads of a step when it resumes, as its source says."""

import re
from collections import Counter
from contextlib import suppress

from ..errors import Damage, Unknown
from ..format import text
from ..format.layout import COMMON, INDEX, MARKER
from ..storage import small_files
from ..storage.paths import StoragePath
from . import trackers
from .trackers import RUN_CONFIG, TRAIN_STATE, Pointer

#: By its path within the step, whether a resume needs it. The others are read if they are there.
Parts = dict[str, bool]

MODELOPT = "modelopt_state"
_VERL_MANIFEST = "ckpt_contents.json"
_VERL_SHARD = re.compile(r"(?P<kind>\w+_world_size_(?P<world>[1-9]\d{0,5})_rank_)\d+\.pt")
_WHOLE_STEP: Parts = {".": True}


def megatron(step: StoragePath) -> Parts:
    """Its releases differ, and so does Bridge. A seal says what the one that saved it reads."""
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


def nemo(step: StoragePath) -> Parts:
    """NeMo 2 keeps the checkpoint one level down, and resumes without the context beside it."""
    return {"weights": True} if {"weights", "context"} & {*step.listdir()} else _WHOLE_STEP


def verl(step: StoragePath) -> Parts:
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
    """Its manifest is written last, and never read. A step that the tracker names needs none."""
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


def nemo_rl(step: StoragePath) -> Parts:
    names = step.listdir()
    if not {"policy", "training_info.json"} & {*names}:  # Anybody may call a folder step_N.
        return _WHOLE_STEP
    loaders = [name for name in names if re.fullmatch(r"train_dataloader.*\.pt", name)]
    parts = dict.fromkeys(("training_info.json", *(loaders or ["train_dataloader.pt"])), True)
    for role in ("policy", "value") if "value" in names else ("policy",):
        inner = f"{role}/weights/iter_0000000"
        if (step / inner).is_dir():
            parts |= _within(inner, megatron(step / inner))
        else:
            parts |= {f"{role}/weights": True, f"{role}/optimizer": False}
    return parts | {"replay_buffer.pt": False, "rollouts.pt": False}


def swift(step: StoragePath) -> Parts:
    """Each step is a Megatron run of one step, unless it was saved only as safetensors."""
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
