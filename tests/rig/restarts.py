"""A seeded campaign: a Megatron-LM run is killed at any point, harmed, and started again.

A third of it deletes old steps by --save-retain-interval, a third keeps one non-persistent step,
and a third keeps all. The truth comes from the values on storage, which say who saved them.
"""

import argparse
import io
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import zlib
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.distributed as dist

from nemo_ckpt_fix.storage.paths import locate
from nemo_ckpt_fix.storage.small_files import seal_in
from rig import damage, faults, launch, mcore, mount, values
from rig.training import (
    TRACKER,
    Job,
    checkpointing,
    mark_in,
    move_back,
    step_folder,
    steps_in,
    train,
)

HARMS = ("crash loops", "wrong weights", "starts from scratch", "steps lost needlessly")
#: What may happen before or during a start, and how often.
ODDS = {
    "damaged": 0.35, "moved back": 0.08, "copied": 0.08, "storage errors": 0.15,
    "stale caches": 0.08, "NaN": 0.08, "lasting NaN": 0.02, "side loads": 0.2, "debug jobs": 0.03,
    "conversions": 0.03, "skewed clocks": 0.3, "unreachable steps": 0.05,
}  # fmt: skip
#: The most steps that may be on disk at once, though the framework has asked to delete them.
MAX_SPARED = 3
_OUTCOMES = (
    "crashed once", "stopped for a fork", "missed a fork", "resumed with NaN", "most spared",
)  # fmt: skip
_FIRST = 40
_DEBUG_MARK = 1023
_READS_TRAIN_STATE = mcore.MINOR >= 21
_CLEAN_UP = (["--save-retain-interval", _FIRST], ["--non-persistent-ckpt-type", "global"], [])


class Saved(NamedTuple):
    step: int
    #: The number of the start that saved it.
    mark: int
    has_nan: bool = False


def _read(folder):
    """Return what a step holds, by torch alone, or None unless all of it is there."""
    found, step = [], int(folder.name.removeprefix("iter_"))
    try:
        json.loads((folder / "metadata.json").read_text())
        if _READS_TRAIN_STATE:
            torch.load(folder / "train_state.pt")
        for name, place in damage.places_in_index(folder).items():
            with open(folder / place.relative_path, "rb") as stream:
                stream.seek(place.offset)
                data = torch.load(io.BytesIO(stream.read(place.length)))
            found += [data] * (name.fqn in ("a", "b"))
    except Exception:
        return None
    weights = torch.cat(found)
    mark = mark_in(weights[~weights.isnan()], step)
    return None if mark is None else Saved(step, mark, bool(weights.isnan().any()))


@dataclass
class Lane:
    """One run, and the truth about it."""

    run: Path
    flags: list
    #: What each start has resumed from. Debug jobs share a mark, so they go by what they saved.
    parents: dict = field(default_factory=lambda: {0: None})
    #: By folder and step, what was last seen whole there.
    saved: dict = field(default_factory=dict)
    harmed: set = field(default_factory=set)
    #: For each start, the lowest step with NaN that it has skipped, and the highest that it or an
    #: earlier one on its line has left behind.
    went_back: dict = field(default_factory=lambda: defaultdict(lambda: (0, 0)))
    #: For how many more starts every save holds NaN.
    nan_starts: int = 0

    def heads(self):
        """Yield each folder of steps, and the step that the tracker which counts names."""
        for folder in (self.run / "non_persistent", self.run):
            if folder == self.run and _READS_TRAIN_STATE:
                with suppress(OSError, EOFError, RuntimeError):
                    yield folder, int(torch.load(folder / "latest_train_state.pt")["step"])
                    return
            if (folder / TRACKER).exists() and (text := (folder / TRACKER).read_text()):
                yield folder, int(text)

    def look(self, folder, step):
        """Return the save that lies there, if it is whole."""
        if found := _read(step_folder(folder, step)):
            self.saved[folder.name, step] = found
        return None if found in self.harmed else found

    def steps_with_nan(self):
        """List the newest steps with NaN, whole or not, also those past the pointers."""
        folders = (self.run, self.run / "non_persistent")
        newest = [(step, each) for each in folders for step in steps_in(each)[-30:] if step > 1]
        seals = [(step, seal_in(locate(step_folder(each, step)))) for step, each in newest]
        return [step for step, seal in seals if seal and seal.nan]

    def descends(self, later, earlier):
        while later and later.mark != earlier.mark:
            later = self.parents.get(later if later.mark == _DEBUG_MARK else later.mark)
        return bool(later) and later.step >= earlier.step

    def whole(self):
        """List the newest whole steps that lead to a pointer, as (save, its folder)."""
        found = []
        for folder, reached in self.heads():
            self.look(folder, reached)
            head, own = self.saved.get((folder.name, reached)), []
            for step in reversed(steps_in(folder)):
                each = step <= reached and self.look(folder, step)
                if each and (head is None or self.descends(head, each)):
                    own.append((each, step_folder(folder, step)))
                if sum(not each.has_nan for each, _ in own) == 3:
                    break
            found += own
        return sorted(found, reverse=True)

    def good(self):
        return [(each, folder) for each, folder in self.whole() if not each.has_nan]

    def is_abandoned(self, loaded, pointed_at):
        for head in pointed_at:
            if head is None or self.descends(head, loaded):
                return False
            # A job has fallen back from the head, saved this, and died before it could point here.
            is_later = head.mark < loaded.mark < _DEBUG_MARK
            if head in self.harmed and is_later and loaded.step < head.step:
                return False
            if is_later and loaded.step == head.step:  # It died in the commit that replaced it.
                return False
        return True

    def sealed(self):
        """List the saves up to the pointers whose seals can still be read."""
        found = []
        for folder, reached in self.heads():
            for step in steps_in(folder):
                if 1 < step <= reached and seal_in(locate(step_folder(folder, step))):
                    found.append(self.look(folder, step) or self.saved.get((folder.name, step)))
        return [each for each in found if each]

    def is_on_one_line(self, save, others):
        return all(self.descends(save, each) or self.descends(each, save) for each in others)

    def harm(self, dice):
        if len(good := self.good()) < 2:
            return False
        saved, step = good[0]
        small = [".metadata", "metadata.json", *["train_state.pt"] * _READS_TRAIN_STATE]
        dice.choice([
            damage.cut,
            lambda path: damage.zero(path, "a"),
            lambda path: damage.zero(path, "b"),
            lambda path: damage.shard(path).unlink(),
            lambda path: damage.cut_file(path / dice.choice(small)),
        ])(step)  # fmt: skip
        self.harmed.add(saved)
        return True

    def persistent(self):
        return [each.step for each, folder in self.good() if folder.parent == self.run]

    def move_back(self, choose):
        """As a person would, to a persistent step. Returns whether there is one."""
        if steps := self.persistent():
            for tracker in self.run.glob("non_persistent/latest_*"):
                tracker.unlink()
            move_back(self.run, choose(steps))
        return bool(steps)

    def copy(self):
        """As `cp -r` does it, with new time stamps."""
        self.run.rename(old := self.run.with_suffix(".old"))
        shutil.copytree(old, self.run, symlinks=True, copy_function=shutil.copy)
        shutil.rmtree(old)
        return True

    def save_again(self, step, patched, *flags, stride=0):
        """Have a job of its own load that step and save it, and put the trackers back."""

        def on_rank(_):
            mcore.fork_the_manager()
            job = Job(self.run, "--ckpt-step", step, *flags)
            job.load()
            job.mark = _DEBUG_MARK if stride else job.mark
            job.save(step + stride)

        trackers = {file: file.read_bytes() for file in self.run.glob("latest_*")}
        values(launch(on_rank, patched=patched))
        for file in self.run.glob("latest_*"):
            file.write_bytes(trackers[file]) if file in trackers else file.unlink()
        return True

    def debug(self, patched):
        if not (earlier := self.persistent()[1:]):
            return False
        step = earlier[-1]
        self.parents[Saved(step + 1, _DEBUG_MARK)] = self.look(self.run, step)
        return self.save_again(step, patched, stride=1)

    def convert(self, dice, patched):
        """Convert the newest steps, each by a job of its own, in place or into a new run."""
        steps, new = self.persistent()[:3], self.run.with_suffix(".new")
        flags = dice.choice([(), ("--save", new)])
        for step in reversed(steps):
            self.save_again(step, patched, *flags)
        if new.exists():
            shutil.rmtree(self.run)
            new.rename(self.run)
        return bool(steps)

    def archive(self):
        """Add an old step that the job cannot reach."""
        if not (link := step_folder(self.run, 1)).is_symlink():
            link.symlink_to(link.name)
        return True

    def count_spared(self):
        """Count the saves that outlasted the framework's call to delete them, and are there."""
        listed = self.run.with_suffix(".spared")
        lines = listed.read_text().splitlines() if listed.exists() else []
        pairs = {tuple(json.loads(line)) for line in lines}
        return sum(_save_in(self.run / name) == save for name, save in pairs)


def _save_in(folder):
    with suppress(FileNotFoundError):
        return zlib.crc32((folder / ".metadata").read_bytes())
    return None


def _note_what_is_spared(run):
    def rmtree(path, _real=checkpointing.shutil.rmtree):
        _real(path)
        if save := _save_in(Path(path)):
            with open(f"{run}.spared", "a") as listed:
                print(json.dumps([os.path.relpath(path, run), save]), file=listed)

    checkpointing.shutil = SimpleNamespace(copy=checkpointing.shutil.copy, rmtree=rmtree)


def _skew_the_clock(seconds):
    now, sync = time.time, os.fsync

    def stamp(descriptor):
        os.utime(descriptor, (now() + seconds,) * 2)
        sync(descriptor)

    time.time, os.fsync = lambda: now() + seconds, stamp


@dataclass
class Start:
    number: int
    flags: list
    report: Path
    #: The rank that is killed, and at which of its file operations and collectives.
    victim: int
    due: int
    #: The steps that it saves, counted from the one that it resumes from.
    strides: tuple
    #: Which of its reads fails once, if any.
    failing_read: int | None
    diverges: bool
    #: What it loads into a second model after each save, if anything.
    aside: Path | None
    #: How many seconds the victim's clock is ahead.
    skew: int

    def on_rank(self, rank, run):
        mcore.fork_the_manager()
        job, reads = Job(run, *self.flags), faults.Counter()

        def fail_once(event, arguments):
            is_read = event in ("open", "os.listdir") and str(arguments[0]).startswith(str(run))
            if is_read and self.failing_read and reads.add() == self.failing_read:
                (self.report / "failed").touch()
                raise faults.os_error("EIO")

        if rank == self.victim:
            sys.addaudithook(fail_once)
        if rank == self.victim and self.skew:
            _skew_the_clock(self.skew)
        _note_what_is_spared(run)
        job.tolerates_nan = True
        step, self.failing_read = job.load(), None
        dist.all_reduce(has_nan := job.model.b.isnan().any().int())
        self.diverges |= bool(has_nan)
        (self.report / str(rank)).write_text(f"{step} {job.mark} {int(has_nan)}")
        dist.barrier()
        if isinstance(step, int):
            self._train(rank, run, job, step)

    def _train(self, rank, run, job, step):
        count, job.mark = faults.Counter(), self.number

        def kill(*_):
            if rank == self.victim and count.add() == self.due:
                (self.report / "killed").touch()
                os.killpg(0, signal.SIGKILL)

        faults.on_storage(run, kill)
        faults.on_collectives(kill)
        job.poison = "b" if self.diverges and rank == 1 else None
        for later in (step // 10 * 10 + stride for stride in self.strides):
            if later > step:
                job.save(later, non_persistent_ckpt="global" in self.flags and later % _FIRST > 0)
            if "--async-save" in self.flags:
                job.finalize()
            if self.aside:
                job.load_aside(self.aside)

    def run(self, places, patched):
        """Return what its ranks have loaded, as a Saved or a word, and rank 0's log."""
        for each in self.report.glob("[01]"):
            each.unlink()
        outcomes = launch(
            lambda rank: self.on_rank(rank, places[rank]), patched=patched, hang_after=1
        )
        said = {each.read_text() if each.exists() else "crash" for each in self._reports()}
        step, *mark = min(said).split()
        if len(said) == 1 and step.isdigit():
            return Saved(int(step), int(mark[0]), mark[1] == "1"), outcomes[0].log
        if all("the run has forked" in str(each.value) for each in outcomes):
            return "fork", outcomes[0].log
        words = [word for word in ("crash", "scratch") if word in " ".join(said)]
        return (*words, "wrong")[0], outcomes[0].log

    def _reports(self):
        return self.report / "0", self.report / "1"


def _with_a_stale_cache(stack, lane, rank, place):
    """Return each rank's path to the run. One remembers a data file as it was half written."""
    view = stack.enter_context(mount.mounted(lane.run, place, "kernel"))
    file = damage.shard(lane.good()[0][1])
    whole, times = file.read_bytes(), file.stat()
    damage.cut_file(file)
    (view / file.relative_to(lane.run)).stat()
    file.write_bytes(whole)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    return [view if each == rank else lane.run for each in (0, 1)]


def _before_a_start(lane, happens, dice, patched, counts):
    if lane.nan_starts == 1:  # A person has found its cause.
        lane.move_back(max)
    lane.nan_starts = 6 if happens["lasting NaN"] else max(lane.nan_starts - 1, 0)
    counts["moved back"] += happens["moved back"] and lane.move_back(dice.choice)
    counts["debug jobs"] += happens["debug jobs"] and lane.debug(patched)
    counts["conversions"] += happens["conversions"] and lane.convert(dice, patched)
    counts["unreachable steps"] += happens["unreachable steps"] and lane.archive()
    counts["damaged"] += happens["damaged"] and lane.harm(dice)
    counts["copied"] += happens["copied"] and lane.copy()
    for name in ("lasting NaN", "side loads", "skewed clocks", "stale caches"):
        counts[name] += happens[name]


def _plan(lane, number, report, happens, dice, patched):
    victim = int(dice.random() < 0.25)
    # Stock's worker needs a GPU, so its saves are all sync.
    saving = ["--async-save", "--use-persistent-ckpt-worker"] * (dice.random() < 0.5 and patched)
    # No clean-up deletes a milestone, and the run does not save over one that it has passed.
    own = [step_folder(lane.run, step) for step in lane.persistent() if step % _FIRST == 0]
    teacher = step_folder(lane.run.with_name("teacher"), _FIRST)
    return Start(
        number, lane.flags + saving, report, victim,
        due=1 + int(dice.random() * {True: (190, 90), False: (50, 30)}[patched][victim]),
        strides=dice.choice([(10, 20, 30), (10, 20, 30), (3, 10, 17)]),
        failing_read=dice.randint(1, (60, 8)[victim]) if happens["storage errors"] else None,
        diverges=happens["NaN"] or lane.nan_starts > 0,
        aside=dice.choice([teacher, *own]) if happens["side loads"] else None,
        skew=dice.choice([-600, 5, 600]) * happens["skewed clocks"],
    )  # fmt: skip


def _harm_done(lane, loaded, whole, pointed_at):
    """Return the name of the harm in having loaded that, and how much of it there is."""
    best = next(each for each in whole if not each.has_nan)
    if isinstance(loaded, str):
        return {"crash": HARMS[0], "fork": HARMS[0], "wrong": HARMS[1], "scratch": HARMS[2]}[
            loaded
        ], 1
    if lane.is_abandoned(loaded, pointed_at):
        return HARMS[1], 1
    if loaded.has_nan and lane.went_back[loaded.mark][1] <= best.step:
        return HARMS[1], 1
    if whole[0].has_nan and lane.went_back[whole[0].mark][0] > best.step:
        best = whole[0]  # NaN has come back.
    return HARMS[3], max(best.step - loaded.step, 0)


def _one_start(lane, number, report, dice, patched, counts):
    happens = {name: dice.random() < odds for name, odds in ODDS.items()}
    _before_a_start(lane, happens, dice, patched, counts)
    start = _plan(lane, number, report, happens, dice, patched)
    whole = [each for each, _ in lane.whole()]
    heads = [step_folder(folder, step) for folder, step in lane.heads()]
    has_lost_a_seal = not all(seal_in(locate(each)) for each in heads)
    pointed_at = [lane.saved.get((folder.name, step)) for folder, step in lane.heads()]
    with_nan = lane.steps_with_nan()
    sealed = lane.sealed() if has_lost_a_seal else []
    with ExitStack() as stack:
        places = [lane.run] * 2
        if happens["stale caches"]:
            places = _with_a_stale_cache(stack, lane, dice.randrange(2), report / "mount")
        loaded, log = start.run(places, patched)
    if loaded == "crash" and (happens["stale caches"] or (report / "failed").exists()):
        counts["crashed once"] += 1
        start.failing_read = None
        loaded, log = start.run([lane.run] * 2, patched)
    counts["starts"] += 1
    counts["kills"] += (report / "killed").exists()
    counts["storage errors"] += (report / "failed").exists()
    counts["most spared"] = max(counts["most spared"], lane.count_spared())
    if loaded == "fork" and has_lost_a_seal:
        counts["stopped for a fork"] += 1
        return False
    is_abandoned = isinstance(loaded, Saved) and lane.is_abandoned(loaded, pointed_at)
    if is_abandoned and sealed and lane.is_on_one_line(loaded, sealed):
        counts["missed a fork"] += 1  # The seal that was lost held the only sign of it.
        print(f"start {number}: {loaded} is on one line with {sealed}", file=sys.stderr)
        lane.parents[number] = loaded
        return False
    harm, amount = _harm_done(lane, loaded, whole, pointed_at)
    lane.parents[number] = loaded if isinstance(loaded, Saved) else None
    if isinstance(loaded, Saved):
        skipped = [each.step for each in whole if each.has_nan and each.step > loaded.step]
        left = max(lane.went_back[loaded.mark][1], 0, *with_nan)
        lane.went_back[number] = min(skipped, default=0), left
        counts["resumed with NaN"] += loaded.has_nan
    counts["NaN"] += any(each.has_nan and each.mark == number for each, _ in lane.whole())
    if amount:
        counts[harm] += amount
        print(f"start {number}: {loaded} where {whole} are whole; {happens}", file=sys.stderr)
        print(log[-3000:] if patched else "", end="", file=sys.stderr)
    return not amount


def campaign(folder, seed, count, patched):
    counts = Counter()
    runs = mcore.folders(folder, "retain", "non-persistent", "all")
    lanes = [Lane(*pair) for pair in zip(runs, _CLEAN_UP, strict=True)]
    for run in (*runs, folder / "teacher"):
        train(run, _FIRST)
    for number in range(1, count + 1):
        lane, (report,) = lanes[number % 3], mcore.folders(folder, f"report{number}")
        dice = random.Random(f"{seed} {number}")
        is_well = _one_start(lane, number, report, dice, patched, counts)
        # Stock has to be helped, or its first failure would be all that the campaign counts.
        if not (is_well and lane.good()) and not lane.move_back(max):
            counts["nothing left"] += 1
            shutil.rmtree(lane.run)
            lanes[number % 3] = Lane(lane.run, lane.flags)
            train(lane.run, _FIRST)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--starts", type=int, default=1000)
    parser.add_argument("--only", choices=["stock", "patched"])
    options, found = parser.parse_args(), {"stock": Counter(), "patched": Counter()}
    for side in [options.only] if options.only else found:
        with tempfile.TemporaryDirectory(prefix="restarts-") as name:
            found[side] = campaign(Path(name), options.seed, options.starts, side == "patched")
    print(
        f"| megatron-core 0.{mcore.MINOR}, seed {options.seed} | Stock | Patched |\n|---|---|---|"
    )
    for row in ("starts", "kills", *ODDS, *_OUTCOMES, *HARMS, "nothing left"):
        print(f"| {row} | {found['stock'][row]} | {found['patched'][row]} |")
    is_harmed = any(found["patched"][harm] for harm in (*HARMS, "nothing left"))
    return int(is_harmed or found["patched"]["most spared"] > MAX_SPARED)


if __name__ == "__main__":
    sys.exit(main())
