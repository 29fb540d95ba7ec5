"""Decides which steps a framework's clean-up must not delete. Storage's errors are raised."""

from collections.abc import Callable
from contextlib import suppress

from ..storage.paths import StoragePath
from . import choose, frameworks, judge, trackers
from .ancestry import nan_in
from .frameworks import Step
from .judge import Depth

#: A step that is free of NaN is replaced only by one of this many, counted from the pointer. Each
#: step is the pointer's once, and a run may have thousands that nobody has searched for NaN.
_NEWEST = 32


class Retention:
    """What a restart needs of one run, for as long as its pointer stays where it is.

    A step may go once `leave` later ones are whole, as far as can be known without reading data,
    unless NaN may send the run back to it. No step below the one in question is judged.
    """

    def __init__(
        self, run: StoragePath, is_damaged: Callable[[StoragePath], object], leave: int = 1
    ) -> None:
        self.trackers = trackers.read(run)
        self._is_damaged, self._leave = is_damaged, leave
        self._line = choose.line_of(frameworks.candidates(run))
        self._ahead = iter(self._line)
        self._newest = self._next = next(self._ahead, None)
        self._looked_at = 0
        #: The numbers of the newest whole steps, and of the newest with and without NaN.
        self._whole: list[int] = []
        self._with_nan = self._clean = -1

    def needs(self, step: Step) -> bool:
        if step.framework.passes_over(step.path):
            return False
        # Even a damaged step has to stay while a tracker names it: an absent step is no proof.
        if self._is_named(step):
            return True
        while self._is_ahead_of(step) and not self._has_enough():
            self._look_at_next()
        if not self._has_enough() or self._whole[self._leave - 1] <= step.number:
            # Of a format that we do not know, no step would ever count as whole.
            return step.path.is_dir() and judge.examine(step, Depth.SMALL_FILES).has_weights
        return self._clean <= step.number and self._is_needed_for_nan(step)

    def has_gone_back_from(self, step: Step) -> bool:
        """Say whether the run has abandoned a step that is higher than its pointer.

        The proof is the seal of the step that the pointer names.
        """
        newest = self._newest
        if newest is None or step.number <= newest.number or self._is_named(step):
            return False
        return self._line.is_fork(newest, step) and self._line.is_later(newest, step)

    def _is_named(self, step: Step) -> bool:
        return any(each.pointer and each.pointer.step == step.number for each in self.trackers)

    def _is_needed_for_nan(self, step: Step) -> bool:
        """Say whether this may be the last good step, or is the latest sign that NaN has come."""
        own = nan_in(self._line.seals(step))
        while self._is_ahead_of(step) and self._clean < 0:
            if own == "" and self._looked_at >= _NEWEST:
                break
            self._look_at_next()
        if self._clean > step.number or self._line.has_left(step):
            return False
        if own is None:
            return self._with_nan > step.number
        return own == "" or self._with_nan <= step.number

    def _has_enough(self) -> bool:
        return len(self._whole) >= self._leave

    def _is_ahead_of(self, step: Step) -> bool:
        return self._next is not None and self._next.number > step.number

    def _look_at_next(self) -> None:
        step = self._next
        assert step is not None
        with suppress(OSError):  # A step that cannot be checked replaces no other.
            nan = nan_in(self._line.seals(step))
            if nan:
                self._with_nan = max(self._with_nan, step.number)
            if (nan == "" or not self._has_enough()) and self._is_whole(step):
                self._whole.append(step.number)
                if nan == "":
                    self._clean = max(self._clean, step.number)
        self._looked_at += 1
        self._next = next(self._ahead, None)

    def _is_whole(self, step: Step) -> bool:
        verdict = judge.examine(step, Depth.SIZES)
        is_whole = verdict.needed.verdict == "whole" and not verdict.noted
        return is_whole and not self._is_damaged(step.path) and not self._line.rival_of(step)
