"""A seeded campaign of saves that meet kills, errors and interrupts, played patched and stock.

The campaign is split into lanes, each a job of 2 to 4 ranks that is restarted whenever it dies or
hangs. Some saves overlap an earlier one, and some have another job reading or saving beside
them. The destination is copied after every save, and the copies are loaded at the end.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rig import mcore
from rig.lane import INTERRUPTS, KILLS, RIVALS, SETUPS, Lane, plan

ERRORS = ("EIO", "ENOSPC", "allocation", "bug")
#: What must never happen.
HARMS = (
    "hung",
    "mixed",
    "complete but unreadable",
    "lost",
    "false success",
    "ranks disagree",
    "reader misled",
    "could not save again",
    "wrong beside",
)


def _run_lane(seed, number, count, patched):
    # Lane 0 is never killed, so that it lives long enough to show a leak.
    world, kinds = 2 + number % 3, ERRORS + RIVALS + INTERRUPTS * 2 + KILLS * 2 * (number > 0)
    with tempfile.TemporaryDirectory(prefix="soak-") as name:
        saves = list(plan(f"{seed}/{number}", count, world, kinds, *SETUPS[number % len(SETUPS)]))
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
    parser.add_argument("--lanes", type=int, default=10)
    parser.add_argument("--saves", type=int, default=150, help="in each lane")
    parser.add_argument("--no-stock", action="store_true")
    options = parser.parse_args()
    began, size = time.monotonic(), (options.seed, options.lanes, options.saves)
    ours = campaign(*size, patched=True)
    print("patched:", dict(ours["counts"]), file=sys.stderr)
    # More at once, because stock spends most of its time hanging.
    stock = {"counts": {}} if options.no_stock else campaign(*size, patched=False, at_once=4)
    rows = (
        "saves",
        "through torch alone",
        "on unshared disks",
        "overlapping",
        "rivals",
        "looks by a reader",
        "kills",
        "errors",
        "interrupts",
        *HARMS,
        "failed with no fault",
        "transient errors",
    )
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
