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
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from rig import damage, faults, launch, mcore, mount
from rig.training import TRACKER, Job, mark_in, move_back, step_folder, steps_in, train

HARMS = ("crash loops", "wrong weights", "starts from scratch", "steps lost needlessly")
#: What may happen before or during a start, and how often.
ODDS = {
    "damaged": 0.35, "moved back": 0.08, "copied": 0.08, "storage errors": 0.15,
    "stale caches": 0.08, "NaN": 0.08,
}  # fmt: skip
_FIRST = 40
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
    #: What each start has resumed from.
    parents: dict = field(default_factory=lambda: {0: None})
    #: By folder and step, what was last seen whole there.
    saved: dict = field(default_factory=dict)
    harmed: set = field(default_factory=set)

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

    def descends(self, later, earlier):
        while later and later.mark != earlier.mark:
            later = self.parents[later.mark]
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
            if head in self.harmed and loaded.mark > head.mark and loaded.step < head.step:
                return False
        return True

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

    def move_back(self, choose):
        """As a person would, to a persistent step. Returns whether there is one."""
        steps = [each.step for each, folder in self.good() if folder.parent == self.run]
        if steps:
            for tracker in self.run.glob("non_persistent/latest_*"):
                tracker.unlink()
            move_back(self.run, choose(steps))
        return bool(steps)

    def copy(self):
        """As `cp -r` does it, with new time stamps."""
        self.run.rename(old := self.run.with_suffix(".old"))
        shutil.copytree(old, self.run, copy_function=shutil.copy)
        shutil.rmtree(old)
        return True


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
        step, self.failing_read = job.load(), None
        (self.report / str(rank)).write_text(f"{step} {job.mark}")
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
            return Saved(int(step), int(mark[0])), outcomes[0].log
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


def _one_start(lane, number, report, dice, patched, counts):
    happens = {name: dice.random() < odds for name, odds in ODDS.items()}
    victim = int(dice.random() < 0.25)
    # Stock's worker needs a GPU, so its saves are all sync.
    saving = ["--async-save", "--use-persistent-ckpt-worker"] * (dice.random() < 0.5 and patched)
    start = Start(
        number, lane.flags + saving, report, victim,
        due=1 + int(dice.random() * {True: (150, 70), False: (50, 30)}[patched][victim]),
        strides=dice.choice([(10, 20, 30), (10, 20, 30), (3, 10, 17)]),
        failing_read=dice.randint(1, (60, 8)[victim]) if happens["storage errors"] else None,
        diverges=happens["NaN"],
    )  # fmt: skip
    counts["moved back"] += happens["moved back"] and lane.move_back(dice.choice)
    counts["damaged"] += happens["damaged"] and lane.harm(dice)
    counts["copied"] += happens["copied"] and lane.copy()
    (best, _), *_ = lane.good()
    pointed_at = [lane.saved.get((folder.name, step)) for folder, step in lane.heads()]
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
    counts["stale caches"] += happens["stale caches"]
    lane.parents[number] = loaded if isinstance(loaded, Saved) else None
    counts["NaN"] += any(each.has_nan and each.mark == number for each, _ in lane.whole())
    if isinstance(loaded, str):
        counts[{"crash": HARMS[0], "wrong": HARMS[1], "scratch": HARMS[2]}[loaded]] += 1
    elif lane.is_abandoned(loaded, pointed_at):
        counts[HARMS[1]] += 1
    elif loaded.step < best.step:
        counts[HARMS[3]] += best.step - loaded.step
    else:
        return True
    print(f"start {number}: {loaded} where {best} is whole; {happens}", file=sys.stderr)
    print(log[-3000:] if patched else "", end="", file=sys.stderr)
    return False


def campaign(folder, seed, count, patched):
    counts = Counter()
    runs = mcore.folders(folder, "retain", "non-persistent", "all")
    lanes = [Lane(*pair) for pair in zip(runs, _CLEAN_UP, strict=True)]
    for lane in lanes:
        train(lane.run, _FIRST)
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
    for row in ("starts", "kills", *ODDS, "crashed once", *HARMS, "nothing left"):
        print(f"| {row} | {found['stock'][row]} | {found['patched'][row]} |")
    return int(any(found["patched"][harm] for harm in (*HARMS, "nothing left")))


if __name__ == "__main__":
    sys.exit(main())
