"""Builds a run's directory at random, out of real checkpoints, and knows the truth about it."""

import json
import math
import os
import shutil
from dataclasses import dataclass

import torch

from nemo_ckpt_fix.checkpoint.lineage import HISTORY
from nemo_ckpt_fix.runs import trackers
from rig import damage, mcore


@dataclass(frozen=True)
class Layout:
    name: str
    #: The model's first.
    checkpoints: tuple[str, ...]
    #: Written after those, and needed.
    files: tuple[str, ...] = ()
    pointer: str = "tracker"


LAYOUTS = {
    "Megatron-LM": Layout("iter_{:07d}", (".",)),
    "Bridge": Layout("iter_{:07d}", (".",), (trackers.TRAIN_STATE, trackers.RUN_CONFIG)),
    "verl": Layout(
        "global_step_{}", ("actor/model/dist_ckpt", "actor/optimizer/dist_ckpt"),
        ("actor/ckpt_contents.json",),
    ),
    "NeMo 1": Layout("m--loss=0.5-step={}", (".",), pointer="last"),
    "NeMo 2": Layout("m--epoch=0-consumed_samples={}.0", ("weights",), pointer="last"),
    "NeMo-RL": Layout(
        "step_{}", ("policy/weights/iter_0000000",), ("training_info.json", "train_dataloader.pt"),
        "highest",
    ),
    "ms-swift": Layout("checkpoint-{}", ("iter_{:07d}",), (trackers.TEXT,), "highest"),
}  # fmt: skip
_MANIFEST = {"contents": {name: {"path": f"{name}/dist_ckpt"} for name in ("model", "optimizer")}}


@dataclass(eq=False)
class Saved:
    number: int
    #: Every value in it, unless it holds NaN.
    value: int
    parent: "Saved | None"
    has_nan: bool
    name: str
    is_damaged: bool = False
    #: Only a look at its data shows that.
    looks_whole: bool = True
    has_seal: bool = True
    #: A person has gone back from it.
    is_abandoned: bool = False

    def line(self):
        return [self, *(self.parent.line() if self.parent else [])]


def _state(value):
    weight = torch.nn.Parameter(torch.full((4096,), value), requires_grad=False)
    return {"model": {"w": mcore.ShardedTensor.from_rank_offsets("w", weight)}}


class History:
    """On a job of one rank."""

    def __init__(self, layout, folder, dice):
        self.layout, self.folder, self.dice = layout, folder, dice
        self.on_disk, self.newest, self.count, self.log = {}, None, 0, []
        self.is_copy = False

    def path(self, saved):
        return self.folder / saved.name

    def checkpoints(self, saved):
        return [self.path(saved) / each.format(saved.number) for each in self.layout.checkpoints]

    def pointed_at(self):
        if self.layout.pointer == "highest":
            return self.on_disk[max(self.on_disk)]
        return self.on_disk[self.newest.number]

    def candidates(self):
        first = self.pointed_at()
        line = (self.newest if self.layout.pointer == "highest" else first).line()
        return [first, *(each for each in line if self.on_disk.get(each.number) is each)]

    def best(self):
        whole = [each for each in self.candidates() if not each.is_damaged]
        return next((each for each in whole if not each.has_nan), whole[0] if whole else None)

    def is_on_record(self):
        """Whether the seals that show the run's line are still there."""
        newest = self.on_disk.get(self.newest.number)
        return newest is self.newest and newest.has_seal and self.pointed_at().has_seal

    def load(self, step):
        """Return the value in a step's checkpoints."""
        saved = next(each for each in self.on_disk.values() if each.name == step.name)
        loaded = [mcore.dc.load(_state(0.0), str(each)) for each in self.checkpoints(saved)]
        (value,) = set(torch.cat([each["model"]["w"][1:] for each in loaded]).tolist())
        return value

    def train(self):
        HISTORY.__init__()  # As in a new process.
        parent = self.best() if self.on_disk else None
        if parent:
            self.load(self.path(parent))
        for _ in range(self.dice.randint(1, 3)):
            number = (parent.number if parent else 0) + self.dice.choice([10, 10, 3])
            if self.layout.pointer == "last" and number in self.on_disk:
                self._remove(self.on_disk[number])
            has_nan = bool(parent) and (parent.has_nan or self.dice.random() < 0.12)
            is_killed = bool(parent) and self.dice.random() < 0.2 and number not in self.on_disk
            self.count += 1
            parent = Saved(number, self.count, parent, has_nan, self.layout.name.format(number))
            self._save(parent, is_killed)
            if is_killed:
                break

    def _save(self, saved, is_killed):
        self.log.append(f"save {saved.number}" + " NaN" * saved.has_nan + " killed" * is_killed)
        self.on_disk[saved.number] = saved
        for folder in self.checkpoints(saved):
            folder.mkdir(parents=True, exist_ok=True)
            state = _state(float(saved.value))
            state["model"]["w"].data[0] = math.nan if saved.has_nan else 0
            mcore.save(state, folder)
        if is_killed:
            saved.is_damaged, saved.looks_whole, saved.has_seal = True, False, False
            for name in (".metadata", "metadata.json"):
                (folder / name).unlink()
            if self.layout.pointer == "last":
                (self.folder / f"{saved.name}-unfinished").touch()
            return
        for file in (self.path(saved) / name for name in self.layout.files):
            if file.suffix == ".pt":
                torch.save({"step": torch.tensor(saved.number)}, file)
            else:
                texts = {".json": json.dumps(_MANIFEST), ".txt": str(saved.number)}
                file.write_text(texts.get(file.suffix, "_target_: megatron.bridge.x\ntrain:\n"))
        self._point_at(saved)

    def _point_at(self, saved):
        if self.layout.pointer == "tracker":
            (self.folder / trackers.TEXT).write_text(str(saved.number))
        if trackers.TRAIN_STATE in self.layout.files:
            torch.save({"step": torch.tensor(saved.number)}, self.folder / trackers.STATE)
        if self.layout.pointer == "last":
            for each in self.on_disk.values():
                name = each.name.removesuffix("-last") + "-last" * (each is saved)
                self.path(each).rename(self.folder / name)
                each.name = name
        self.newest = saved

    def _remove(self, saved):
        shutil.rmtree(self.path(self.on_disk.pop(saved.number)))
        (self.folder / f"{saved.name}-unfinished").unlink(missing_ok=True)

    def roll_back(self):
        earlier = [each for each in self.candidates()[1:] if not each.is_damaged]
        if not earlier:
            return
        target = self.dice.choice(earlier)
        self.log.append(f"back to {target.number}")
        for each in list(self.on_disk.values()):
            each.is_abandoned = each not in target.line()
            if self.layout.pointer == "highest" and each.is_abandoned:
                self._remove(each)
        self._point_at(target)

    def copy(self):
        self.log.append("copy")
        self.folder = shutil.copytree(self.folder, self.folder.with_name(f"{self.folder.name}+"))
        self.is_copy = True
        for path in sorted(self.folder.rglob("*")):
            os.utime(path, (0, 2e9 + self.dice.randrange(1000)))

    def prune(self, is_needed=None):
        """Delete what a clean-up allows, or else a step at random."""
        others = [each for each in self.on_disk.values() if each is not self.pointed_at()]
        if is_needed:
            doomed = [each for each in self.on_disk.values() if not is_needed(self.path(each))]
        else:
            spare = self.best(), self.newest
            doomed = [each for each in others if each not in spare and self.dice.random() < 0.3]
        self.log.append(f"prune {[each.number for each in doomed]}")
        for each in doomed:
            self._remove(each)

    def harm(self):
        whole = [each for each in self.candidates() if not each.is_damaged]
        if len(set(whole)) < 2:
            return
        saved = whole[0] if self.dice.random() < 0.7 else self.dice.choice(whole)
        folder = self.dice.choice(self.checkpoints(saved))
        files = [damage.shard(folder), folder / ".metadata", folder / "metadata.json"]
        files += [self.path(saved) / each for each in self.layout.files if each.endswith(".pt")]
        how, file = self.dice.choice(["zero", "cut", "delete"]), self.dice.choice(files)
        self.log.append(f"{how} {saved.number}/{file.name}")
        if how == "zero":
            damage.zero(folder, "w")
        else:
            damage.cut_file(file) if how == "cut" else file.unlink()
        saved.is_damaged, saved.looks_whole = True, how == "zero"
        saved.has_seal = how == "zero" or file.name != ".metadata"
