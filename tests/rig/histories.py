"""Builds a run's directory at random, out of real checkpoints, and knows the truth about it."""

import json
import math
import os
import shutil
import time
from dataclasses import dataclass
from unittest import mock

import torch

from nemo_ckpt_fix.runs import trackers
from nemo_ckpt_fix.runs.history import HISTORY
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
    #: The step with NaN from which the run had gone back when it saved this one.
    nan_at: int = 0
    #: A job of its own has made it from another run's step, so that it has no ancestors on record.
    is_converted: bool = False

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
        #: From this step on, every save holds NaN.
        self.lasting_nan = math.inf
        self.teacher = folder.with_name(f"{folder.name} teacher") / "iter_0000010"
        self.teacher.mkdir(parents=True)
        mcore.save(_state(-1.0), self.teacher)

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

    def clean(self):
        return next((e for e in self.candidates() if not (e.is_damaged or e.has_nan)), None)

    def best(self):
        clean = self.clean()
        for each in self.candidates():
            if not each.is_damaged and not (each.has_nan and clean and clean.number >= each.nan_at):
                return each
        return None

    def is_on_record(self):
        """Whether the seals that show the run's line are still there."""
        newest = self.on_disk.get(self.newest.number)
        return newest is self.newest and newest.has_seal and self.pointed_at().has_seal

    def has_a_fork(self):
        steps = list(self.on_disk.values())
        return any(a not in b.line() and b not in a.line() for a in steps for b in steps)

    def shows_a_fork_with(self, saved):
        """Whether a seal that is left, up to the pointer, is of another line than that step."""
        sealed = [each for each in self.candidates() if each.has_seal and not each.is_converted]
        return any(each not in saved.line() and saved not in each.line() for each in sealed)

    def pick(self):
        """Move the other lines' steps out of the run, as the error for a fork suggests."""
        self.log.append("pick")
        for each in list(self.on_disk.values()):
            if each not in self.candidates():
                self._remove(each)

    def load(self, step):
        """Return the value in a step's checkpoints."""
        saved = next(each for each in self.on_disk.values() if each.name == step.name)
        loaded = [mcore.dc.load(_state(0.0), str(each)) for each in self.checkpoints(saved)]
        (value,) = set(torch.cat([each["model"]["w"][1:] for each in loaded]).tolist())
        return value

    def train(self):
        """A job that resumes, on a host whose clock is wrong."""
        HISTORY.forget()  # As in a new process.
        parent = self.best() if self.on_disk else None
        if parent:
            self.load(self.path(parent))
        with mock.patch("time.time", return_value=time.time() + self.dice.randint(-600, 600)):
            self._go_on(parent)

    def _go_on(self, parent):
        nan_at = self._nan_above(parent) if parent else 0
        for _ in range(self.dice.randint(1, 3)):
            number = (parent.number if parent else 0) + self.dice.choice([10, 10, 3])
            has_nan = bool(parent) and (parent.has_nan or self.dice.random() < 0.12)
            is_killed = bool(parent) and self.dice.random() < 0.2 and number not in self.on_disk
            parent = self._new(number, parent, has_nan or number >= self.lasting_nan)
            parent.nan_at = nan_at
            self._save(parent, is_killed)
            if is_killed:
                break
            if self.dice.random() < 0.4:
                self._load_aside()

    def _nan_above(self, parent):
        later = (each for each in self.on_disk.values() if each.number > parent.number)
        with_nan = (each.number for each in later if each.has_nan and each.has_seal)
        return min(with_nan, default=parent.nan_at)

    def _new(self, number, parent, has_nan):
        self.count += 1
        return Saved(number, self.count, parent, has_nan, self.layout.name.format(number))

    def _load_aside(self):
        own = [self.checkpoints(each)[0] for each in self.on_disk.values() if not each.is_damaged]
        mcore.dc.load(_state(0.0), str(self.dice.choice([self.teacher, *own])))
        self.log.append("side load")

    def convert(self):
        """Begin the run with steps that a job each has made from another run's."""
        for number in (10, 20, 30):
            HISTORY.forget()
            mcore.dc.load(_state(0.0), str(self.teacher))
            saved = self._new(number, self.newest, False)
            saved.is_converted = True
            self._save(saved, is_killed=False)

    def debug(self):
        """A job goes on from an earlier step, and a person puts the pointer back afterwards."""
        newest, parent = self.newest, self.dice.choice(self.newest.line())
        is_free = parent.number + 1 not in self.on_disk and parent.number + 1 < newest.number
        is_there = self.on_disk.get(parent.number) is parent and not parent.is_damaged
        # A run without a pointer cannot be told that such a step is not its own.
        if is_free and is_there and not parent.is_converted and self.layout.pointer != "highest":
            HISTORY.forget()
            self.load(self.path(parent))
            saved = self._new(parent.number + 1, parent, False)
            saved.is_abandoned = True
            self._save(saved, is_killed=False)
            self._point_at(newest)
            self.log.append("that was a debug job")

    def make_nan_last(self):
        self.lasting_nan = self.newest.number + 1
        self.log.append("lasting NaN")

    def archive(self):
        """Put an old step where the job cannot reach it."""
        link = self.folder / self.layout.name.format(1)
        if not link.is_symlink():
            link.symlink_to(link.name)
            self.log.append("archive")

    def _save(self, saved, is_killed):
        self.log.append(f"save {saved.number}" + " NaN" * saved.has_nan + " killed" * is_killed)
        if old := self.on_disk.get(saved.number):  # NeMo's name for it may end in -last.
            self.path(old).rename(self.path(saved))
            (self.folder / f"{old.name}-unfinished").unlink(missing_ok=True)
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
        copy = self.folder.with_name(f"{self.folder.name}+")
        self.folder = shutil.copytree(self.folder, copy, symlinks=True)
        for path in sorted(self.folder.rglob("*")):
            os.utime(path, (0, 2e9 + self.dice.randrange(1000)), follow_symlinks=False)

    def prune(self, is_needed=None):
        """Delete what a clean-up allows, or else a step at random."""
        others = [each for each in self.on_disk.values() if each is not self.pointed_at()]
        if is_needed:
            doomed = [each for each in self.on_disk.values() if not is_needed(self.path(each))]
        else:
            spare = self.best(), self.clean(), self.newest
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
