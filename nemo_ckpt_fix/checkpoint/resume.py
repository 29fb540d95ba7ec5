"""Makes the ranks of a job agree on the step to resume from, and go back if that is damaged."""

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from os.path import normpath
from typing import Literal, TypeVar

from .. import log
from ..distributed.attempt import Attempt
from ..distributed.lockstep import LockStep
from ..errors import CheckpointError, DamagedCheckpointError, combine
from ..runs import choose, frameworks, notes, trackers
from ..runs.frameworks import Step
from ..runs.history import HISTORY
from ..runs.parts import MODELOPT
from ..runs.run import Run, report_fallback, report_nan
from ..runs.trackers import Pointer
from ..storage.paths import StoragePath, locate
from ..storage.report import Problem, problem_in
from ..undo import interruptible
from . import diagnosis

T = TypeVar("T")
#: As the frameworks say it.
NO_STEP = -1


class Resume:
    """One start of a job that loads from where it saves. Its methods are for all ranks to call."""

    def __init__(
        self, own_runs: Collection[StoragePath], errors: Sequence[type] = (),
        locate: Callable[[object], StoragePath] = locate,
    ) -> None:  # fmt: skip
        """Begin a start of a job that saves in `own_runs`.

        Any other directory is a base to start from.

        `locate` finds the storage that the framework means by a path.
        """
        self._own_runs, self._errors, self._locate = own_runs, errors, locate
        #: The step that each run has answered with.
        self._chosen: dict[StoragePath, int] = {}
        self._skipped: choose.Skipped = []
        #: By step, what the user has to know if it is the one that is loaded.
        self._warnings: dict[int, str] = {}
        self._shared_error: BaseException | None = None
        #: What each run's trackers said when the framework was last asked.
        self._pointers: dict[StoragePath, Pointer | None] = {}
        #: The steps that have failed in this start. None of them is tried twice.
        self._rejected: set[StoragePath] = set()
        self._touched: set[tuple[str, str]] = set()

    def note_touched(self, how: Literal["asked", "filled"], keys: Iterable[str]) -> None:
        """Note the parts of the model and optimizer that a load has asked for, or has filled."""
        self._touched |= {(how, key) for key in keys}

    def note_shared_error(self, error: BaseException) -> None:
        """Note that all ranks are known to have raised this error."""
        self._shared_error = error

    def note_choice(self, run: StoragePath, step: int, skipped: choose.Skipped) -> None:
        """Note which step a run offers, and which newer ones it has passed over."""
        self._chosen[run] = step
        self._skipped += skipped

    def note_warning(self, step: int, warning: str) -> None:
        self._warnings[step] = warning

    @interruptible
    def run(self, load: Callable[[], T], *, quietly: bool = False) -> T:
        """Call the framework's load, and again for as long as it fails on a damaged step."""
        tainted: set[tuple[str, str]] = set()
        HISTORY.join_runs(self._own_runs)
        while True:
            self._touched = set()
            try:
                result = load()
                break
            except (CheckpointError, Exception) as error:
                if not self._has_another_step(error):
                    raise
                tainted |= self._touched
        step = max(self._chosen.values(), default=NO_STEP)
        if quietly:
            return result
        if step == NO_STEP:
            HISTORY.note_fresh_start(self._own_runs)
        report_nan(self._warnings.get(step, ""))
        if lost := [each for each in self._skipped if each[0].number >= step]:
            self._check_nothing_survives(tainted)
            report_fallback(lost, step, max(self._chosen, key=self._chosen.__getitem__))
        return result

    def _has_another_step(self, error: BaseException) -> bool:
        if error is not self._shared_error and not isinstance(error, DamagedCheckpointError):
            return not isinstance(error, CheckpointError) and self._has_lost_its_step()
        if self._has_any_moved():
            return True
        return isinstance(error, DamagedCheckpointError) and self._reject(error)

    def _has_lost_its_step(self) -> bool:
        """Say whether upstream has failed because another job has moved on, deleting this step.

        Only then can this rank expect the others to have failed too, and ask them.
        """
        with suppress(OSError):
            return any(map(self._sees_a_move, self._chosen)) and self._has_any_moved()
        return False

    def _sees_a_move(self, run: StoragePath) -> bool:
        return run in self._pointers and trackers.pointer(trackers.read(run)) != self._pointers[run]

    def _has_any_moved(self) -> bool:
        return any(self._has_moved(run) for run in list(self._chosen))

    def _reject(self, error: DamagedCheckpointError) -> bool:
        """Remember that a step is damaged, and say whether to choose again."""
        path = self._locate(error.path)
        step = frameworks.step_at(path.parent.resolve() / path.name)
        if step is None or self._chosen.get(step.path.parent) != step.number:
            return False
        if step.path in self._rejected:  # The framework has not taken the step that it was given.
            return False
        self._remember(step.path, problem_in(error))
        return True

    def _remember(self, step: StoragePath, problem: Problem) -> None:
        self._rejected.add(step)
        Run.at(step.parent).reject(step, problem)
        if log.rank() == 0:
            notes.write(step, problem)
        # In all of its runs: another may have passed over NaN for the sake of this step.
        for run in self._own_runs:
            self._forget(run)

    def _forget(self, run: StoragePath) -> None:
        self._chosen.pop(run, None)
        self._skipped = [each for each in self._skipped if each[0].path.parent != run]

    def owns(self, run: str | None) -> bool:
        return bool(run) and self._locate(run).resolve() in self._own_runs

    def step(self, run: str, ask: Callable[[], Pointer]) -> Pointer:
        """Return what to load from one of its own runs. `ask` is how the framework finds it."""
        folder = self._locate(run).resolve()
        while folder not in self._chosen:
            pointer = self._in_lock_step(
                f"reading the trackers of {run!r}", lambda a: self._read_trackers(folder, a)
            )
            pointer = pointer or ask()
            if pointer.release:  # There is nothing before it to fall back to.
                return pointer
            self._choose(folder, pointer.step)
            self._has_moved(folder)
        return Pointer(self._chosen[folder])

    def checked_step(self, run: str, newest: Pointer) -> Pointer:
        """Return what step() would, once all of its data has been checked. This is a collective."""
        folder = self._locate(run).resolve()
        while (pointer := self.step(run, lambda: newest)).step > NO_STEP and not pointer.release:
            step = folder / pointer.folder_name
            if Run.at(folder).is_accepted(step) or step in self._rejected:
                return pointer
            for part in (MODELOPT, "."):
                if problem := diagnosis.damage_in(step if part == "." else step / part):
                    self._remember(step, problem._replace(file=normpath(f"{part}/{problem.file}")))
                    break
            else:
                Run.at(folder).accept(step)
        self.refuse_to_start_afresh()
        return pointer

    def clean_step(self, before: Step, attempt: Attempt) -> Step | None:
        """Find an earlier step of its runs that is free of NaN. This is a collective."""
        found = None
        if attempt.root.index == 0:
            runs = [frameworks.candidates(run) for run in self._own_runs if trackers.read(run)]
            found = choose.clean_step(runs, Run.judge, before)
        agreed: Step | None = attempt.round("clean", found)
        return agreed

    def _read_trackers(self, run: StoragePath, attempt: Attempt) -> Pointer | None:
        pointers = None
        if attempt.root.index == 0:
            repaired = Run.at(run).repair_trackers()
            pointers = repaired, trackers.pointer(found := trackers.read(run))
            if remark := trackers.disagreement(found):
                log.error_once("%r: %s", str(run), remark)
        agreed: tuple[Pointer | None, Pointer | None] = attempt.round("trackers", pointers)
        repaired, self._pointers[run] = agreed
        return repaired

    def _has_moved(self, run: StoragePath) -> bool:
        """Forget the choice if another job has saved since, and may be deleting that step.

        This is a collective.
        """

        def look(attempt: Attempt) -> bool:
            is_moved = self._sees_a_move(run) if attempt.root.index == 0 else None
            return bool(attempt.round("moved", is_moved))

        if has_moved := self._in_lock_step(f"reading the trackers of {str(run)!r}", look):
            self._forget(run)
        return has_moved

    def _choose(self, run: StoragePath, pointer: int) -> None:
        number, choice = self._in_lock_step(
            f"choosing a step of {str(run)!r}",
            lambda attempt: _newest_valid(run, pointer, {*self._own_runs} - {run}, attempt),
        )
        if choice.dead_end:
            lost = [*self._skipped, *choice.skipped]
            if not lost:
                raise combine(choice.dead_end, (), self._errors)
            raise choose.no_step(lost, self._errors, choice.dead_end)
        self.note_choice(run, number, choice.skipped)
        self.note_warning(number, choice.warning)

    def together(self, what: str, look: Callable[[], T]) -> T:
        """Make upstream's look at a step fail on all ranks, or on none. This is a collective."""
        return self._in_lock_step(what, lambda _: look())

    def _in_lock_step(self, what: str, body: Callable[[Attempt], T]) -> T:
        return LockStep(what, retry=True, errors=self._errors).run(body)

    def refuse_to_start_afresh(self) -> None:
        if self._skipped:
            raise choose.no_step(self._skipped, self._errors)

    def _check_nothing_survives(self, tainted: set[tuple[str, str]]) -> None:
        def unite(first: Sequence[set[object]], second: Sequence[set[object]]) -> list[set[object]]:
            return [a | b for a, b in zip(first, second, strict=True)]

        before, after = self._in_lock_step(
            "comparing two loads", lambda a: a.round("touched", (tainted, self._touched), unite)
        )
        if left := before - after:
            text = (
                f"{self._skipped[0][0].path.name} is damaged, and the checkpoint before it does not"
                f" replace all that was loaded from it, such as {min(left)[1]!r}. Start the job"
                " again, and it will go straight to the earlier one"
            )
            raise combine(text, (), self._errors)


def _newest_valid(
    run: StoragePath, pointer: int, beside: Collection[StoragePath], attempt: Attempt
) -> tuple[int, choose.Choice]:
    """Return the number of the newest step up to the pointer that has nothing against it."""
    untouched = pointer, choose.Choice(None, [])
    answer = untouched if attempt.root.index == 0 else None
    # A pointer below NO_STEP is Bridge's way to say: this very directory.
    if answer and pointer > NO_STEP and (choice := Run.at(run).choose(pointer, beside)):
        answer = choice.step.number if choice.step else NO_STEP, choice
    number, choice = attempt.round("steps", answer)
    # This rank may know the run by another path than the leader does.
    skipped = [(step._replace(path=run / step.path.name), why) for step, why in choice.skipped]
    if skipped and not _is_agreed(skipped, attempt):
        return untouched
    return number, choice._replace(skipped=skipped)


def _is_agreed(skipped: choose.Skipped, attempt: Attempt) -> bool:
    """Say whether the other ranks see what the leader has against these steps.

    This is a collective.
    """

    def sees_damage() -> bool:
        with suppress(OSError):
            verdicts = (Run.judge(step, defer=True) for step, _ in skipped if step.path.is_dir())
            return all(each.damage or each.nan for each in verdicts)
        return False

    # Storage that is unshared or unmounted also looks like absent files.
    absent = [(step.path, problem.file) for step, problem in skipped if problem.is_absence]
    is_gone = all(path.is_dir() and name not in path.listdir() for path, name in absent)
    if not attempt.round("missing", is_gone, operator.and_):
        return False
    return diagnosis.dissenter(attempt, attempt.root.ranks[0], sees_damage) is None
