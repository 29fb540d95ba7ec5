"""A run as one process knows it: judging its steps, choosing one, and deciding which to keep.

Nothing here is a collective. checkpoint/resume.py makes the ranks of a job agree on a step.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from .. import log
from ..errors import combine
from ..format.layout import NOTE
from ..storage import small_files
from ..storage.commit import recover
from ..storage.paths import StoragePath
from ..storage.report import Problem, Report
from . import choose, frameworks, judge, notes, spared, trackers
from .choose import Choice
from .frameworks import Step
from .history import HISTORY
from .judge import Depth, Verdict
from .retention import Retention
from .trackers import Pointer


class _Proof(NamedTuple):
    """What this process has proved about a step, or about a file of a local checkpoint."""

    #: None if it is whole.
    problem: Problem | None
    #: The proof counts for as long as this stays the same.
    identity: object


class Run:
    """A directory of steps. Get it from Run.at(), so that a process has only one for each."""

    def __init__(self, folder: StoragePath) -> None:
        self.folder = folder
        self._proofs: dict[str, _Proof] = {}
        #: The name of the step that this rank has chosen without the other ranks.
        self._chosen_alone = ""
        #: Each fallback that has been reported. Some frameworks ask for their step twice.
        self._reported: set[tuple[Step, Step]] = set()
        #: A framework may clean up from several threads.
        self._clean_up_lock = threading.Lock()
        #: How many whole steps to leave, if the framework asks again at each save. Or else 0.
        self._leave = 0
        #: Judging the run again for each deleted step would take quadratic time.
        self._retention: Retention | None = None

    @staticmethod
    def at(folder: StoragePath) -> "Run":
        folder = folder.resolve()
        return _runs.setdefault(folder, Run(folder))

    # Judging

    @staticmethod
    def judge(
        step: Step, *, defer: bool = False, check: judge.Check = judge.check_checkpoint
    ) -> Verdict:
        """Judge a step of any run by its small files, and by what this process has proved."""
        recover(frameworks.weights(step.path), defer=defer)
        verdict = judge.examine(step, Depth.SMALL_FILES, check)
        verdict.noted = Run.at(step.path.parent).damage_in(step.path) or verdict.noted
        return verdict

    def accept(self, path: StoragePath) -> None:
        """Remember that all data of a step, or of a local checkpoint's file, has been checked."""
        self._proofs[path.name] = _Proof(None, _identity(path, None))

    def reject(self, path: StoragePath, problem: Problem) -> None:
        """Remember that a step, or a local checkpoint's file, is not to be loaded."""
        self._proofs[path.name] = _Proof(problem, _identity(path, problem))

    def is_accepted(self, path: StoragePath) -> bool:
        proof = self._proof_about(path)
        return proof is not None and proof.problem is None

    def damage_in(self, path: StoragePath) -> Problem | None:
        """Return why a step or a file was rejected, unless it has been replaced since."""
        proof = self._proof_about(path)
        return proof.problem if proof else None

    def forget_accepted(self) -> None:
        self._proofs = {name: proof for name, proof in self._proofs.items() if proof.problem}

    def _proof_about(self, path: StoragePath) -> _Proof | None:
        proof = self._proofs.get(path.name)
        return proof if proof and proof.identity == _identity(path, proof.problem) else None

    # Choosing

    def choose(self, pointer: int, beside: Iterable[StoragePath]) -> Choice | None:
        """Choose among the steps up to that one. Returns None if that step is not there."""
        newest = frameworks.named_by(self.folder, Pointer(pointer))
        return newest and choose.newest_valid(frameworks.back_from(newest), self.judge, beside)

    def choose_alone(self, newest: Step) -> Step:
        """Return that step, or a whole one before it, on a rank that cannot ask its peers.

        One host may see damage that is not there. So a checkpoint counts as damaged only by the
        note that a failed load has left in it. Against the newest step, nothing else counts but
        that its last file is not there.
        """

        def read_seal(checkpoint: StoragePath, _: Depth) -> Report:
            (checkpoint / NOTE).refresh()
            return Report(checkpoint, small_files.seal_in(checkpoint))

        def judge_by_note(step: Step) -> Verdict:
            verdict = self.judge(step, defer=True, check=read_seal)
            damage = verdict.needed.damage
            if step == newest and not (damage and damage.file == step.framework.last_file != ""):
                verdict.needed.damage = verdict.needed.error = None
            return verdict

        choice = choose.newest_valid(frameworks.back_from(newest), judge_by_note)
        if choice.step is None:
            raise choose.no_step(choice.skipped, (), choice.dead_end)
        self._chosen_alone = choice.step.path.name
        return self._report(choice.step, choice)

    def has_chosen_alone(self, step: Step) -> bool:
        return step.path.name == self._chosen_alone

    def choose_for_workers(self, newest: Step) -> Step:
        """Return that step, or a whole one before it, on a driver that tells its workers which.

        If none looks whole, this host may not share the workers' disks, and their load decides.
        """
        by_sizes = functools.partial(judge.examine, depth=Depth.SIZES)
        try:
            choice = choose.newest_valid(frameworks.back_from(newest), by_sizes)
        except OSError:
            return newest
        if choice.dead_end:
            raise choose.no_step(choice.skipped, (), choice.dead_end)
        return self._report(choice.step, choice) if choice.step else newest

    def _report(self, step: Step, choice: Choice) -> Step:
        report_nan(choice.warning)
        if choice.skipped and (step, choice.skipped[0][0]) not in self._reported:
            self._reported.add((step, choice.skipped[0][0]))
            report_fallback(choice.skipped, step.number, step.path.parent)
        return step

    def repair_trackers(self) -> Pointer | None:
        """Rewrite the trackers that the framework could not read, if any. Returns their step."""
        found = trackers.read(self.folder)
        if all(each.clean for each in found):
            return None
        for tracker in found:
            tracker.path.refresh()
        found = trackers.read(self.folder)
        if not (unclean := [each for each in found if not each.clean]):
            return None
        if (pointer := trackers.pointer(found)) is None:
            guess = choose.without_pointer(self.folder, self.judge)
            if guess.step is None:
                why = guess.dead_end or "no step is whole"
                raise combine(f"{unclean[0].path.name} is empty or garbled, and {why}")
            pointer = guess.step.pointer
        for tracker in unclean:
            try:
                named = frameworks.named_by(self.folder, pointer)
                trackers.point(tracker.path, pointer, named.path if named else self.folder)
                outcome = "rebuilt"
            except OSError as error:
                outcome = f"could not be rebuilt ({error})"
            log.logger.warning(
                "%r was empty or garbled, and %s; step %s", str(tracker.path), outcome, pointer
            )
        return pointer

    def warn_of_unused_steps(self) -> None:
        """Log that a job has found no pointer beside whole steps. People do that on purpose too."""
        if log.rank() != 0:
            return
        with suppress(OSError):
            steps = frameworks.up_to(self.folder, None, frameworks.framework_of(self.folder))
            by_small_files = functools.partial(judge.examine, depth=Depth.SMALL_FILES)
            if unused := choose.newest_valid(steps, by_small_files).step:
                log.error_once(
                    "NOT RESUMING FROM %r: it looks whole, but nothing points at it, and this job"
                    " may save over it", str(unused.path),
                )  # fmt: skip

    # Keeping

    def begin_clean_up(self, leave: int) -> None:
        """Note that the framework is about to delete all steps but that many."""
        with self._clean_up_lock:
            self._leave, self._retention = max(leave, 1), None

    def keeps(self, step: Step) -> bool:
        """Say whether a step that the framework wants to delete has to stay, and note it if so."""
        with self._clean_up_lock:
            leave = self._leave or 1
            try:
                if not self._retention or self._retention.trackers != trackers.read(self.folder):
                    self._retention = Retention(self.folder, self.damage_in, leave)
                is_needed = self._retention.needs(step)
            except (OSError, MemoryError) as error:
                log.warn_once("%r cannot be checked: %s", str(self.folder), error)
                self._retention, is_needed = None, True
            with suppress(OSError):
                if is_needed and self._is_ours_to_delete_later(step):
                    spared.note(step, leave)
            return is_needed

    def _is_ours_to_delete_later(self, step: Step) -> bool:
        # Not the pointer's step, if the framework will ask again and delete it on its own thread.
        pointer = trackers.pointer(trackers.read(self.folder))
        is_named = pointer is not None and step.number == pointer.step
        return step.framework == frameworks.MEGATRON and not (is_named and self._leave)

    def delete_spared(self, is_being_saved: Callable[[StoragePath], object]) -> None:
        """Delete the steps that were spared earlier, and that no restart needs any more."""
        with self._clean_up_lock:
            for step, leave in spared.in_run(self.folder):
                retention = Retention(self.folder, self.damage_in, leave)
                # An abandoned step is deleted only here, and not in keeps(). That runs on the
                # framework's own thread, where this job could begin to save over it meanwhile.
                is_abandoned = retention.has_gone_back_from(step) and not is_being_saved(step.path)
                if is_abandoned or not retention.needs(step):
                    spared.delete(step)
                    log.logger.info("deleted %r, which no restart needs any more", str(step.path))


_runs: dict[StoragePath, Run] = {}


def _identity(path: StoragePath, problem: Problem | None) -> object:
    """Return something that changes when a file or a damaged step is replaced."""
    status = path.find()
    if status is None or not status.is_dir:
        return status
    # A whole step has none: all ranks have to agree on whether to check it again.
    return problem and notes.identities(path, problem)


def report_fallback(skipped: Sequence[tuple[Step, Problem]], chosen: int, run: object) -> None:
    """Say that a run resumes from an earlier step, in the log and by an event."""
    lost = max(step.number for step, _ in skipped) - chosen
    unit = skipped[0][0].unit.upper()
    with_nan = [step.number for step, problem in skipped if problem.message == choose.HOLDS_NAN]
    if with_nan:
        HISTORY.nan_at = min(with_nan)
    if log.rank() == 0:
        log.logger.error(
            "RESUMING FROM %s %d, AND LOSING %d %sS. Skipped as damaged: %s",
            unit, chosen, lost, unit,
            "; ".join(f"{str(step.path)!r} ({problem})" for step, problem in skipped),
        )  # fmt: skip
    listed = [{"path": str(step.path), "problem": str(problem)} for step, problem in skipped]
    log.emit("fallback", run, step=chosen, steps_lost=lost, skipped=listed)


def report_nan(warning: str) -> None:
    """Log a choice's warning, if it has one."""
    if warning and log.rank() == 0:
        log.error_once("RESUMING WITH NaN: %s", warning)
