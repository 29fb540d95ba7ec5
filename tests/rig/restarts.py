"""A seeded campaign: a Megatron-LM run is killed at any point, damaged, and started again.

Half of it deletes old steps by --save-retain-interval, and half keeps one non-persistent step.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch.distributed as dist

from nemo_ckpt_fix.runs import frameworks, judge, trackers
from nemo_ckpt_fix.storage import locate
from nemo_ckpt_fix.storage.verify import verify
from rig import damage, faults, launch, mcore
from rig.training import Job, train

HARMS = ("crash loops", "wrong weights", "starts from scratch", "steps lost needlessly")
_FIRST = 40
_CLEAN_UP = (["--save-retain-interval", _FIRST], ["--non-persistent-ckpt-type", "global"])


def _runs(run):
    return [each for each in (run, run / "non_persistent") if each.exists()]


def _whole(run):
    """The whole steps, newest first, up to the text tracker's: a save writes that last."""
    steps = []
    for each in _runs(run):
        text = [found for found in trackers.read(locate(each)) if found.path.name == trackers.TEXT]
        steps += frameworks.up_to(locate(each), trackers.pointer(text)) if text else []
    good = [s for s in steps if judge.examine(s, lambda path, _: verify(path), False).ok]
    return sorted(good, reverse=True)


def _harm(step, dice):
    small = [
        name for name in (".metadata", "metadata.json", "train_state.pt") if (step / name).exists()
    ]
    dice.choice([
        damage.cut,
        lambda path: damage.zero(path, "a"),
        lambda path: damage.zero(path, "b"),
        lambda path: damage.shard(path).unlink(),
        lambda path: damage.cut_file(path / dice.choice(small)),
    ])(step)  # fmt: skip


def _start(rank, run, flags, victim, due, report):
    mcore.fork_the_manager()
    job = Job(run, *flags)
    step = job.load()
    (report / str(rank)).write_text(str(step))
    dist.barrier()
    count = faults.Counter()

    def kill(*_):
        if rank == victim and count.add() == due:
            (report / "killed").touch()
            os.killpg(0, signal.SIGKILL)

    faults.on_storage(run, kill)
    faults.on_collectives(kill)
    if not isinstance(step, int):
        return
    for later in range(step + 10, step + 40, 10):
        job.save(later, non_persistent_ckpt="global" in flags and later % _FIRST > 0)
        if "--async-save" in flags:
            job.finalize()


def _call_a_person(run):
    """Stock has to be helped, or its first failure would be all that the campaign counts."""
    whole = _whole(run)
    for each in _runs(run):
        step = next((step for step in whole if step.path.parent == each), None)
        for tracker in trackers.read(locate(each)):
            if step:
                trackers.point(tracker.path, step.pointer, step.path)
            else:
                tracker.path.unlink()


def campaign(folder, seed, count, patched):
    counts, dice = Counter(), random.Random(seed)
    lanes = mcore.folders(folder, "retain", "non-persistent")
    for run in lanes:
        train(run, _FIRST)
    for number in range(count):
        run, flags = lanes[number % 2], _CLEAN_UP[number % 2]
        hurt, how = dice.random() < 0.4, random.Random(dice.random())
        victim, asynchronous = int(dice.random() < 0.25), dice.random() < 0.5
        due = 1 + int(dice.random() * {True: (150, 70), False: (50, 30)}[patched][victim])
        # Stock's worker needs a GPU, so its saves are all sync.
        flags = [
            *flags,
            *["--async-save", "--use-persistent-ckpt-worker"] * (asynchronous and patched),
        ]
        if hurt and len(whole := _whole(run)) > 1:
            _harm(Path(whole[0].path.path), how)
            counts["damaged"] += 1
        best = _whole(run)[0].number
        (report,) = mcore.folders(folder, f"report{number}")
        outcomes = launch(
            lambda rank, plan=(run, flags, victim, due, report): _start(rank, *plan),
            patched=patched, hang_after=1,
        )  # fmt: skip
        found = {(report / r).read_text() if (report / r).exists() else "crash" for r in "01"}
        counts.update(starts=1, kills=(report / "killed").exists())
        if len(found) > 1 or not min(found).isdigit() or int(min(found)) < best:
            words = {"crash": HARMS[0], "scratch": HARMS[2]}
            harm = next((words[each] for each in words if each in found), None)
            if harm or not all(map(str.isdigit, found)):
                counts[harm or HARMS[1]] += 1
            else:
                counts[HARMS[3]] += best - min(map(int, found))
            print(f"start {number}: {found} where {best} is whole", file=sys.stderr)
            print(outcomes[0].log[-2000:] if patched else "", end="", file=sys.stderr)
            _call_a_person(run)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--starts", type=int, default=200)
    parser.add_argument("--no-stock", action="store_true")
    options, found = parser.parse_args(), {False: Counter()}
    for patched in (True, False)[: 2 - options.no_stock]:
        with tempfile.TemporaryDirectory(prefix="restarts-") as name:
            found[patched] = campaign(Path(name), options.seed, options.starts, patched)
    print(
        f"| megatron-core 0.{mcore.MINOR}, seed {options.seed} | Stock | Patched |\n|---|---|---|"
    )
    for row in ("starts", "kills", "damaged", *HARMS):
        print(f"| {row} | {found[False][row]} | {found[True][row]} |")
    return int(any(found[True][harm] for harm in HARMS))


if __name__ == "__main__":
    sys.exit(main())
