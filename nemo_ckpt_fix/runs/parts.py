"""Lists the parts of a step that each framework reads when it resumes, as its source says."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from ..errors import Damage, Unknown
from ..format import text
from ..format.layout import COMMON, INDEX, MARKER
from ..storage import small_files
from ..storage.paths import StoragePath
from . import trackers
from .trackers import RUN_CONFIG, TRAIN_STATE, TRAINER_STATE, Pointer

#: By its path within the step, whether a resume needs it. The others are read if they are there.
Parts = dict[str, bool]

MODELOPT = "modelopt_state"
_VERL_MANIFEST = "ckpt_contents.json"
_VERL_SHARD = re.compile(r"(?P<kind>\w+_world_size_(?P<world>[1-9]\d{0,5})_rank_)\d+\.pt")
#: What every recipe of Automodel reads, if it has saved it.
_AUTOMODEL_CORE = ("model", "optim", "step_scheduler.pt", "rng", "dataloader")
_AUTOMODEL_RANK = re.compile(r"(?P<stem>\w+_(?P<kind>dp|global)_rank_)(?P<rank>\d{1,6})\.pt")
#: The Trainer's weights with FSDP, with DeepSpeed, in one file and in several. It reads one kind.
_TRAINER_WEIGHTS = (
    re.compile(r"pytorch_model_fsdp.*"),
    re.compile(r"global_step\d+"),
    re.compile(r"(adapter_|pytorch_)?model\.(safetensors|bin)"),
    re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"),
)
_TRAINER_OPTIONAL = re.compile(
    r"optimizer(_\d+|\.pt|\.bin)|scheduler\.pt|scaler\.pt|rng_state(_\d+)?\.pth"
)
_WHOLE_STEP: Parts = {".": True}


def of_megatron(step: StoragePath) -> Parts:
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


def of_nemo(step: StoragePath) -> Parts:
    """List the parts of NeMo's step.

    NeMo 2 keeps its weights one level down, and needs no context.
    """
    return {"weights": True} if {"weights", "context"} & {*step.listdir()} else _WHOLE_STEP


def of_verl(step: StoragePath) -> Parts:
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


def of_nemo_rl(step: StoragePath) -> Parts:
    names = step.listdir()
    if not {"policy", "training_info.json"} & {*names}:  # Anybody may call a folder step_N.
        return _WHOLE_STEP
    loaders = [name for name in names if re.fullmatch(r"train_dataloader.*\.pt", name)]
    parts = dict.fromkeys(("training_info.json", *(loaders or ["train_dataloader.pt"])), True)
    for role in ("policy", "value") if "value" in names else ("policy",):
        inner = f"{role}/weights/iter_0000000"
        if (step / inner).is_dir():
            parts |= _within(inner, of_megatron(step / inner))
        else:
            parts |= {f"{role}/weights": True, f"{role}/optimizer": False}
    return parts | {"replay_buffer.pt": False, "rollouts.pt": False}


def of_torchtitan(_: StoragePath) -> Parts:
    """List the parts of torchtitan's step, which is one checkpoint with everything in it."""
    return _WHOLE_STEP


def of_automodel(step: StoragePath) -> Parts:
    """List the parts of Automodel's step. Its recipe saves each object under the object's name."""
    names = step.listdir()
    parts = {
        name: True for name in _AUTOMODEL_CORE
        if name in names or any(name in others for others in _other_steps(step, "epoch_"))
    }  # fmt: skip
    for name in names:
        if name.endswith(".pt") or (step / name / INDEX).exists():
            parts.setdefault(name, False)
        elif name not in ("model", "optim") and (step / name).is_dir():
            parts |= _automodel_ranks(step, name)
    return parts or _WHOLE_STEP


def _automodel_ranks(step: StoragePath, folder: str) -> Parts:
    """List a folder that has a file for each rank, and the files that it is known to lack."""
    found = [
        each for name in (step / folder).listdir() if (each := _AUTOMODEL_RANK.fullmatch(name))
    ]
    if not found:
        return {}
    present = {int(each["rank"]) for each in found}
    count = max(present) + 1
    if found[0]["kind"] == "global":
        # The ranks that have saved the optimizer need not be the first ones of their job.
        seal = small_files.seal_in(step / "optim")
        count = seal.ranks if seal and count <= seal.ranks else 0
    absent = next((rank for rank in range(count) if rank not in present), None)
    lacking = {} if absent is None else {f"{folder}/{found[0]['stem']}{absent}.pt": True}
    return {folder: True, **lacking}


def of_trainer(step: StoragePath) -> Parts:
    """List the parts of a step of Hugging Face's Trainer, or of ms-swift, whose names are alike."""
    names = step.listdir()
    inner = Pointer(int(step.name.rpartition("-")[2])).folder_name
    if inner in names or trackers.TEXT in names:
        return _of_swift(step, names, inner)
    if not _is_trainers(step, names):
        return _WHOLE_STEP
    weights = _trainer_weights(names)
    if not weights:  # A subclass may keep them its own way. Then no step of its run has any.
        others = map(_trainer_weights, _other_steps(step, "checkpoint-"))
        weights = next(filter(None, others), [])
    optional = filter(_TRAINER_OPTIONAL.fullmatch, names)
    return dict.fromkeys([TRAINER_STATE, *weights], True) | dict.fromkeys(optional, False)


def _is_trainers(step: StoragePath, names: list[str]) -> bool:
    """Say whether the Trainer is known to have begun a step. Other tools use its names too."""
    if TRAINER_STATE in names:
        return True
    seal = small_files.seal_in(step / "pytorch_model_fsdp_0")
    if seal and TRAINER_STATE in (seal.parts or ()):
        return True
    return any(TRAINER_STATE in others for others in _other_steps(step, "checkpoint-"))


def _trainer_weights(names: list[str]) -> list[str]:
    kinds = (sorted(filter(pattern.fullmatch, names)) for pattern in _TRAINER_WEIGHTS)
    found = next(filter(None, kinds), [])
    for name in found[:1]:
        if shard := re.fullmatch(r"(\w+)-\d+-of-\d+(\.\w+)", name):
            found.append(f"{shard[1]}{shard[2]}.index.json")
    return found


def _of_swift(step: StoragePath, names: list[str], inner: str) -> Parts:
    """List the parts of ms-swift's step: a Megatron run of one step, or only safetensors."""
    settings = _json(step / "args.json")
    if settings.get("save_safetensors") and settings.get("no_save_optim"):
        weights = [name for name in names if ".safetensors" in name]
        return dict.fromkeys(weights or ["model.safetensors"], True)
    return {inner: True, trackers.TEXT: True}


def _other_steps(step: StoragePath, prefix: str) -> Iterator[list[str]]:
    """Yield the listings of the other steps of a run. They show what this one should have."""
    for name in sorted(step.parent.listdir()):
        if name.startswith(prefix) and name != step.name:
            with suppress(OSError):
                yield (step.parent / name).listdir()


def _within(folder: str, parts: Parts) -> Parts:
    return {f"{folder}/{name}".removesuffix("/."): needed for name, needed in parts.items()}


def _json(file: StoragePath) -> dict[str, object]:
    with suppress(FileNotFoundError, Damage, Unknown):
        return text.json_object(file.read())
    return {}
