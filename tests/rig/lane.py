"""One lane of the soak: a job that saves through its faults, another job, and the verdict."""

import fcntl
import functools
import gc
import json
import multiprocessing
import os
import random
import shutil
import signal
import threading
import time
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch.distributed as dist

import nemo_ckpt_fix
from rig import faults, interrupts, launch, mcore, run
from rig.lane_formats import Megatron, Plain, found_in

KILLS = ("kill one", "kill all")
#: Another job saves to the same directory, while one rank sleeps through that or only pauses.
RIVALS = ("rival", "racing rival")
#: A real SIGINT, which the job catches. It then saves again at once.
INTERRUPTS = ("interrupt one", "interrupt all")
#: Added to the step that the rival saves, and to the one that follows an interrupt.
RIVAL, AGAIN = 10_000, 20_000
#: A second destination, which all ranks can see.
BESIDE = "beside"
#: The lanes' formats in turn, and whether each rank has a disk of its own.
SETUPS = (Megatron, False), (Megatron, False), (Plain, False), (Megatron, True), (Plain, True)
#: Seconds that a save may take. Stock's hangs are many, and each costs this long.
TIMEOUT = {True: 60, False: 8}


@dataclass(frozen=True)
class Save:
    step: int
    directory: str
    mode: str
    fault: str | None
    victim: int
    #: How far through the victim's steps the fault comes.
    position: float
    #: Async saves of the negative step are in flight meanwhile: to the same directory, and beside.
    overlaps: bool
    #: Another job reads the directory meanwhile.
    watched: bool

    @property
    def is_saved_again_in_place(self):
        return self.fault in INTERRUPTS and self.step % 2 == 0

    @property
    def step_beside(self):
        """What its last save to the second destination holds, if it has one."""
        if self.fault in INTERRUPTS and not self.is_saved_again_in_place:
            return AGAIN + self.step
        return -self.step if self.overlaps else None


def plan(seed, count, world, kinds, form, unshared):
    dice, directory = random.Random(seed), "0"
    for step in range(1, count + 1):
        directory = str(step) if dice.random() < 0.25 else directory
        # Rank 0 does the commit, and so has most of the steps.
        victim = 0 if dice.random() < 0.6 else dice.randrange(1, world)
        fault = dice.choice([None, *kinds])
        mode, position = dice.choice(form.modes), dice.random()
        company = dice.random() < 0.3, dice.random() < 0.4 and not unshared
        yield Save(step, directory, mode, fault, victim, position, *company)


class Lane:
    def __init__(self, folder, number, saves, world, patched):
        self.folder, self.number, self.saves = folder, number, saves
        self.world, self.patched = world, patched
        self.notes, self.copies, self.work = mcore.folders(folder, "notes", "copies", "work")
        (self.beside,) = mcore.folders(self.work, BESIDE)
        self.form, unshared = SETUPS[number % len(SETUPS)]
        self.disks = mcore.folders(self.work, *(f"disk{n * unshared}" for n in range(world)))

    def note(self, name, value):
        (self.notes / f"part{os.getpid()}").write_text(json.dumps(value))
        (self.notes / f"part{os.getpid()}").rename(self.notes / name)

    def read(self, name):
        with suppress(FileNotFoundError):
            return json.loads((self.notes / name).read_text())
        return None

    def copy(self, save):
        if save.fault in RIVALS and self.read(f"{save.step}.fired"):
            faults.wait_for(lambda: self.read(f"{save.step}.rival"))
        with self._turn():
            self.note("watch", None)
            for disk in set(self.disks):
                (part,) = mcore.folders(disk, save.directory)
                shutil.copytree(part, self.copies / str(save.step), dirs_exist_ok=True)
            if save.step_beside:
                copy = self.copies / f"{save.step}-{BESIDE}"
                shutil.copytree(self.beside, copy, dirs_exist_ok=True)

    @contextmanager
    def _turn(self):
        """The reader may be finishing a commit, and a copy is not taken in an instant."""
        with open(self.folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _be_the_other_job(self, rank):
        seen, form = {}, self.form()
        while (watch := self.read("watch")) != "over":
            if rival := self.read("rival"):
                (self.notes / "rival").unlink()
                saved = _succeeds(form.save, RIVAL + rival[0], self.disks[0] / rival[1], "sync")
                self.note(f"{rival[0]}.rival", "saved" if saved else "raised")
            if watch:
                with self._turn():
                    if self.read("watch") == watch:
                        self._look(form, watch[1], seen.setdefault(watch[0], []))
            time.sleep(0.001 if watch else 0.005)
        self.note("seen", seen)

    def _look(self, form, directory, seen):
        path = self.disks[0] / directory
        try:
            # Mostly the quick question, which is the likelier to meet a commit.
            quick = len(seen) % 8 and form.is_complete(path)
            seen.append("complete" if quick else found_in(form, path))
        except Exception as error:
            seen.append("replaced" if "was replaced while" in str(error) else repr(error))

    def play(self):
        """Returns the steps at which the job hung."""
        options = {"world": 1, "patched": self.patched, "deadline": 36000}
        fork = multiprocessing.get_context("fork")
        other = fork.Process(target=run, args=(self._be_the_other_job,), kwargs=options)
        other.start()
        try:
            return self._play()
        finally:
            self.note("watch", "over")
            other.join()

    def _play(self):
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
                for name in (str(left[0].step), f"{left[0].step}-{BESIDE}"):
                    shutil.rmtree(self.copies / name, ignore_errors=True)
                self.copy(left.pop(0))
        return hung

    def _be_rank(self, rank, saves):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        if not self.patched:
            mcore.fork_the_manager()
        form = self.form(self.number)
        self.note(f"pid{rank}", os.getpid())
        dist.barrier()
        self._armed, self._steps, self._seconds = None, faults.Counter(), {}
        faults.on_storage(self.work, self._step)
        faults.on_collectives(self._step)
        for save in saves:
            signal.alarm(TIMEOUT[self.patched])
            if not self._save(rank, save, form):
                signal.alarm(0)
                return
        signal.alarm(0)

    def _save(self, rank, save, form):
        """Whether the job can go on."""
        (path,) = mcore.folders(self.disks[rank], save.directory)
        # Each kind of save has its own number of steps, which is learnt from the last such save.
        traits = save.mode, save.overlaps, (path / form.marker).exists(), _family(save.fault)
        kind = ".".join(map(str, ("steps", rank, *traits)))
        self._armed, self._due = save, int(save.position * (self.read(kind) or 12)) + 1
        self._steps.add(-self._steps.value)
        if rank == 0 and save.watched:
            self.note("watch", [save.step, save.directory])
        outcome = self._play_save(rank, save, path, form)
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

    def _play_save(self, rank, save, path, form):
        def begin(where):
            with suppress(BaseException):
                return form.begin(-save.step, where)
            return None

        in_flight = [begin(path), begin(self.beside)] if save.overlaps else [None, None]
        call, began = functools.partial(form.save, save.step, path, save.mode), time.monotonic()
        if save.fault == "interrupt all" or (save.fault, save.victim) == ("interrupt one", rank):
            delay, fired = save.position * self._seconds.get(save.mode, 0.05), []
            interrupt = functools.partial(interrupts.after, is_alone=save.fault == "interrupt one")
            saved = _succeeds(interrupt, delay, call, lambda: fired.append(True))
            if fired:
                self.note(f"{save.step}.fired", "signal")
        else:
            saved = _succeeds(call)
        if save.fault in INTERRUPTS:
            where = path if save.is_saved_again_in_place else self.beside
            self.note(
                f"{save.step}.{rank}.again", _succeeds(form.save, AGAIN + save.step, where, "sync")
            )
        elif saved and not save.watched:
            self._seconds[save.mode] = time.monotonic() - began
        earlier, beside = (bool(finish) and _succeeds(finish) for finish in in_flight)
        self.note(f"{save.step}.{rank}.{BESIDE}", beside)
        return "saved" if saved else "earlier saved" if earlier else "raised"

    def _step(self, verb, where):
        save = self._armed
        if save and save.watched and verb == "rename":
            time.sleep(random.random() * 0.004)
        if save is None or save.fault in INTERRUPTS:
            return
        if _family(save.fault) not in ("any", "round" if verb == "round" else "io"):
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
        if save.fault in RIVALS:
            self.note("rival", [save.step, save.directory])
            if save.fault == "rival":
                faults.wait_for(lambda: self.read(f"{save.step}.rival"))
            time.sleep(save.position * 0.02)
            return
        if save.fault in KILLS:
            others = range(self.world) if save.fault == "kill all" else ()
            for rank in [*(each for each in others if each != save.victim), save.victim]:
                os.killpg(self.read(f"pid{rank}"), signal.SIGKILL)
        elif verb != "round":
            raise faults.os_error(save.fault)
        raise RuntimeError(faults.ALLOCATION if save.fault == "allocation" else "a bug")

    def _load_copies(self, rank):
        paths = [self.copies / str(save.step) for save in self.saves]
        form = self.form()
        by_own = by_stock = [found_in(form, path) for path in paths]
        if self.patched:
            nemo_ckpt_fix.install()
            by_own = [found_in(form, path) for path in paths]
        with_one = [save.step for save in self.saves if save.step_beside]
        beside = {step: found_in(form, self.copies / f"{step}-{BESIDE}") for step in with_one}
        return by_stock, by_own, beside

    def judge(self, hung):
        ((by_stock, by_own, beside),) = run(
            self._load_copies, world=1, patched=False, deadline=3600
        )
        counts, points, fatal, whole, details = Counter(), Counter(), Counter(), {}, []
        looks = self.read("seen")
        for save, stock_found, found in zip(self.saves, by_stock, by_own, strict=True):
            said = [(self.read(f"{save.step}.{rank}") or [None])[0] for rank in range(self.world)]
            point, old = self.read(f"{save.step}.fired"), whole.get(save.directory)
            whole[save.directory] = found if isinstance(found, int) else None
            loaded = stock_found, found, beside.get(save.step)
            harms = {each for each in loaded if isinstance(each, str)}
            is_interrupted = save.fault in INTERRUPTS
            again, said_beside = (
                [self.read(f"{save.step}.{rank}.{name}") for rank in range(self.world)]
                for name in ("again", BESIDE)
            )
            killed = point and save.fault in KILLS
            rival, seen = self.read(f"{save.step}.rival"), looks.get(str(save.step), [])
            # Whichever job commits last has replaced the other's checkpoint.
            latest = {save.step, RIVAL + save.step} if rival else {save.step}
            whole_ones = {old, -save.step, AGAIN + save.step, *latest}
            if save.is_saved_again_in_place:
                latest = {AGAIN + save.step}
            checks = {
                "reader misled": set(seen) - whole_ones - {"complete", "replaced"},
                "hung": save.step in hung,
                "lost": old is not None and found not in whole_ones,
                "false success": ("saved" in said and found not in latest)
                or (
                    {"earlier saved", "saved"} & {*said, rival}
                    and found not in {-save.step, *latest}
                ),
                "ranks disagree": not (killed or is_interrupted) and len(set(said) - {None}) > 1,
                "could not save again": is_interrupted
                and not (all(again) and AGAIN + save.step in loaded),
                "wrong beside": any(said_beside) and beside[save.step] != save.step_beside,
            }
            harms |= {name for name, happened in checks.items() if happened}
            counts.update(["saves", *harms])
            counts.update({"overlapping": save.overlaps, "looks by a reader": len(seen)})
            counts["through torch alone"] += self.form is Plain
            counts["on unshared disks"] += len(set(self.disks)) > 1
            if harms:
                story = (
                    f"{harms}, {said}, again {again}, rival {rival}, found {loaded}, {set(seen)}"
                )
                details.append(f"lane {self.number}: {save} at {point}: {story}")
            if point:
                points[point] += 1
                kind = "kills" if killed else "rivals" if rival else "errors"
                counts["interrupts" if is_interrupted else kind] += 1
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


def _succeeds(call, *arguments):
    try:
        call(*arguments)
    except BaseException:
        traceback.print_exc()
        return False
    return True


def _family(fault):
    return {"EIO": "io", "ENOSPC": "io", "allocation": "round", "bug": "round"}.get(fault, "any")


def _gauges():
    gc.collect()
    process = psutil.Process()
    return threading.active_count(), process.num_fds(), round(process.memory_info().rss / 2**20, 1)
