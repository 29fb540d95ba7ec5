"""A seeded campaign of saves that meet kills and errors, played patched and stock.

The campaign is split into lanes, each a job of 2 to 4 ranks that is restarted whenever it dies or
hangs. The destination is copied after every save, and the copies are loaded at the end.
"""

import argparse
import gc
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import nemo_ckpt_fix
from rig import faults, launch, mcore, run

ERRORS = ("EIO", "ENOSPC", "allocation", "bug")
KILLS = ("kill one", "kill all")
#: What must never happen.
HARMS = ("hung", "mixed", "complete but unreadable", "lost", "false success", "ranks disagree")
#: Seconds that a save may take. Stock's hangs are many, and each costs this long.
PATIENCE = {True: 60, False: 8}


@dataclass(frozen=True)
class Save:
    step: int
    directory: str
    mode: str
    fault: str | None
    victim: int
    #: How far through the victim's steps the fault comes.
    position: float


def plan(seed, count, world, kinds):
    dice, directory = random.Random(seed), "0"
    for step in range(1, count + 1):
        directory = str(step) if dice.random() < 0.25 else directory
        # Rank 0 does the commit, and so has most of the steps.
        victim = 0 if dice.random() < 0.6 else dice.randrange(1, world)
        fault = dice.choice([None, *kinds])
        yield Save(step, directory, dice.choice(mcore.MODES), fault, victim, dice.random())


def state(step):
    """Loadable on any number of ranks."""
    rank, world = dist.get_rank(), dist.get_world_size()
    found = {"step": step, "rng": mcore.dc.mapping.ShardedObject("rng", step, (1,), (0,), rank)}
    for name in "abc":
        values = torch.full((1200 // world, 8), float(step))
        found[name] = mcore.ShardedTensor.from_rank_offsets(name, values, (0, rank, world))
    return found


def found_in(path):
    if not mcore.dc.check_is_distributed_checkpoint(str(path)):
        return None
    try:
        loaded = mcore.dc.load(state(0), str(path))
    except BaseException:
        return "complete but unreadable"
    steps = {loaded["step"], loaded["rng"]}.union(*(loaded[k].unique().tolist() for k in "abc"))
    return loaded["step"] if len(steps) == 1 else "mixed"


class Lane:
    def __init__(self, folder, number, saves, world, patched):
        self.folder, self.number, self.saves = folder, number, saves
        self.world, self.patched = world, patched
        self.notes, self.copies, self.work = mcore.folders(folder, "notes", "copies", "work")

    def note(self, name, value):
        (self.notes / f"part{os.getpid()}").write_text(json.dumps(value))
        (self.notes / f"part{os.getpid()}").rename(self.notes / name)

    def read(self, name):
        with suppress(FileNotFoundError):
            return json.loads((self.notes / name).read_text())
        return None

    def copy(self, save):
        shutil.copytree(self.work / save.directory, self.copies / str(save.step))

    def play(self):
        """Returns the steps at which the job hung."""
        hung, left = set(), self.saves
        while left:
            outcomes = launch(
                lambda rank, left=left: self._be_rank(rank, left),
                world=self.world, patched=self.patched, deadline=3600, hang_after=90,
            )  # fmt: skip
            assert "raised" not in [each.kind for each in outcomes], [each.log for each in outcomes]
            left = [save for save in left if not self.read(f"{save.step}.copied")]
            if left:
                if any(each.kind == "hung" or each.value == -signal.SIGALRM for each in outcomes):
                    hung.add(left[0].step)
                shutil.rmtree(self.copies / str(left[0].step), ignore_errors=True)
                self.copy(left.pop(0))
        return hung

    def _strategy(self):
        strategy = mcore.strategy(**{"cached_metadata": True} if mcore.CACHES_PLANS else {})
        parallel = mcore.fully_parallel.FullyParallelSaveStrategyWrapper
        return [None, strategy, parallel(strategy, None, True), None][self.number % 4]

    def _be_rank(self, rank, saves):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        if mcore.MSC and self.number % 4 == 3:
            mcore.MSC.enable()
        if not self.patched:
            mcore.fork_the_manager()
        self.note(f"pid{rank}", os.getpid())
        dist.barrier()
        self._armed, self._steps = None, faults.Counter()
        faults.on_storage(self.work, self._step)
        faults.on_collectives(self._step)
        strategy = self._strategy()
        for save in saves:
            signal.alarm(PATIENCE[self.patched])
            if not self._save(rank, save, strategy):
                signal.alarm(0)
                return
        signal.alarm(0)

    def _save(self, rank, save, strategy):
        """Whether the job can go on."""
        (path,) = mcore.folders(self.work, save.directory)
        # Each kind of save has its own number of steps, which is learnt from the last such save.
        kind = f"steps.{rank}.{save.mode}.{mcore.is_complete(path)}.{_family(save.fault)}"
        self._armed, self._due = save, int(save.position * (self.read(kind) or 12)) + 1
        self._steps.add(-self._steps.value)
        try:
            mcore.save(state(save.step), path, save.mode, sharded_strategy=strategy)
            outcome = "saved"
        except BaseException:
            outcome = "raised"
        self._armed = None
        if not self.read(f"{save.step}.fired"):
            self.note(kind, self._steps.value)
        self.note(f"{save.step}.{rank}", [outcome, *(_gauges() if self.patched else ())])

        def killed():
            return save.fault in KILLS and self.read(f"{save.step}.fired")

        def everyone():
            return all(self.read(f"{save.step}.{each}") for each in range(self.world))

        faults.wait_for(lambda: killed() or everyone(), 3600)
        if killed():
            return False
        if rank == 0:
            self.copy(save)
            self.note(f"{save.step}.copied", True)
        faults.wait_for(lambda: self.read(f"{save.step}.copied"), 3600)
        return True

    def _step(self, verb, where):
        save = self._armed
        if save is None or _family(save.fault) not in ("any", "round" if verb == "round" else "io"):
            return
        if (
            self._steps.add() != self._due
            or not save.fault
            or save.victim != int(os.environ["RANK"])
        ):
            return
        name = where if verb == "round" else Path(where).suffix or Path(where).name
        known = verb == "round" or name in (".distcp", ".pt", ".json", ".tmp", ".metadata")
        self.note(f"{save.step}.fired", f"{verb} {name if known else 'other'}")
        if save.fault in KILLS:
            others = range(self.world) if save.fault == "kill all" else ()
            for rank in [*(each for each in others if each != save.victim), save.victim]:
                os.killpg(self.read(f"pid{rank}"), signal.SIGKILL)
        elif verb != "round":
            raise faults.os_error(save.fault)
        raise RuntimeError(faults.ALLOCATION if save.fault == "allocation" else "a bug")

    def _load_copies(self, rank):
        paths = [self.copies / str(save.step) for save in self.saves]
        by_stock = [found_in(path) for path in paths]
        if not self.patched:
            return by_stock, by_stock
        nemo_ckpt_fix.install()
        return by_stock, [found_in(path) for path in paths]

    def judge(self, hung):
        ((by_stock, by_own),) = run(self._load_copies, world=1, patched=False, deadline=3600)
        counts, points, fatal, whole, details = Counter(), Counter(), Counter(), {}, []
        for save, stock_found, found in zip(self.saves, by_stock, by_own, strict=True):
            said = [(self.read(f"{save.step}.{rank}") or [None])[0] for rank in range(self.world)]
            point, old = self.read(f"{save.step}.fired"), whole.get(save.directory)
            whole[save.directory] = found if isinstance(found, int) else None
            harms = {each for each in (stock_found, found) if isinstance(each, str)}
            killed = point and save.fault in KILLS
            checks = {
                "hung": save.step in hung,
                "lost": old is not None and found not in (old, save.step),
                "false success": "saved" in said and found != save.step,
                "ranks disagree": not killed and {"saved", "raised"} <= set(said),
            }
            harms |= {name for name, happened in checks.items() if happened}
            counts.update(["saves", *harms])
            details += [f"lane {self.number}: {save} at {point}: {harms}, {said}"] * bool(harms)
            if point:
                points[point] += 1
                counts["kills" if killed else "errors"] += 1
            if point and save.fault in ("EIO", "allocation"):
                counts["transient errors"] += 1
                counts["transient errors survived"] += set(said) == {"saved"}
                fatal[f"{point} ({save.mode})"] += set(said) != {"saved"}
            counts["failed with no fault"] += not point and set(said) != {"saved"}
        return counts, points, +fatal, details

    def growth(self):
        """Threads, descriptors and MiB: the last quarter's least, less the second quarter's."""
        quarter = max(len(self.saves) // 4, 1)

        def least(saves, rank, gauge):
            return min(self.read(f"{save.step}.{rank}")[gauge] for save in saves)

        early, late = self.saves[quarter : 2 * quarter], self.saves[-quarter:]
        return [
            round(max(least(late, r, gauge) - least(early, r, gauge) for r in range(self.world)), 1)
            for gauge in (1, 2, 3)
        ]


def _family(fault):
    return {"EIO": "io", "ENOSPC": "io", "allocation": "round", "bug": "round"}.get(fault, "any")


def _gauges():
    gc.collect()
    process = psutil.Process()
    return threading.active_count(), process.num_fds(), round(process.memory_info().rss / 2**20, 1)


def _run_lane(seed, number, count, patched):
    # Lane 0 is never killed, so that it lives long enough to show a leak.
    world, kinds = 2 + number % 3, ERRORS + KILLS * 2 * (number > 0)
    with tempfile.TemporaryDirectory(prefix="soak-") as name:
        saves = list(plan(f"{seed}/{number}", count, world, kinds))
        lane = Lane(Path(name), number, saves, world, patched)
        hung = lane.play()
        growth = lane.growth() if patched and number == 0 and not hung else None
        return *lane.judge(hung), growth


def campaign(seed, lanes, saves_a_lane, patched, at_once=2):
    found = {name: Counter() for name in ("counts", "points", "fatal")}
    found |= {"details": [], "growth": None}
    with ProcessPoolExecutor(at_once, multiprocessing.get_context("fork")) as pool:
        running = [pool.submit(_run_lane, seed, n, saves_a_lane, patched) for n in range(lanes)]
        for number, each in enumerate(running, 1):
            counts, points, fatal, details, growth = each.result()
            found["counts"].update(counts)
            found["points"].update(points)
            found["fatal"].update(fatal)
            found["details"] += details
            found["growth"] = growth or found["growth"]
            print(f"{'patched' if patched else 'stock'}: lane {number} of {lanes}", file=sys.stderr)
    return found


def is_clean(found):
    harmed = any(found["counts"][name] for name in (*HARMS, "failed with no fault"))
    threads, descriptors, mib = found["growth"] or (1, 1, 0)
    return not harmed and threads <= 0 and descriptors <= 0 and mib < 16


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--lanes", type=int, default=8)
    parser.add_argument("--saves", type=int, default=150, help="in each lane")
    parser.add_argument("--no-stock", action="store_true")
    options = parser.parse_args()
    began, size = time.monotonic(), (options.seed, options.lanes, options.saves)
    ours = campaign(*size, patched=True)
    # More at once, because stock spends most of its time hanging.
    stock = {"counts": {}} if options.no_stock else campaign(*size, patched=False, at_once=4)
    rows = ("saves", "kills", "errors", *HARMS, "failed with no fault", "transient errors")
    print(
        f"| megatron-core 0.{mcore.MINOR}, seed {options.seed} | Stock | Patched |\n|---|---|---|"
    )
    for row in (*rows, "transient errors survived"):
        theirs = "" if options.no_stock else stock["counts"][row]
        print(f"| {row} | {theirs} | {ours['counts'][row]} |")
    print("\nGrowth in threads, descriptors and MiB:", ours["growth"])
    print("Where the faults came:", dict(sorted(ours["points"].items())))
    print("Where a transient error failed the save:", dict(sorted(ours["fatal"].items())))
    print(*ours["details"], f"{time.monotonic() - began:.0f} s", sep="\n")
    return 0 if is_clean(ours) else 1


if __name__ == "__main__":
    sys.exit(main())
