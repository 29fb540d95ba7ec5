"""Reads each checkpoint once, and says where a run stands, for `verify` and `resume`."""

import functools
import os
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from ..log import printable
from ..runs import choose, judge, trackers
from ..runs.frameworks import Step
from ..runs.judge import Depth
from ..storage.paths import StoragePath, locate
from ..storage.report import Problem, Report


def path_of(given: str) -> StoragePath:
    """Find what a path on the command line names. Raises OSError if nothing can."""
    try:
        return locate(os.path.expanduser(given), through_client="://" in given)
    except ImportError:
        raise OSError("remote storage needs the package multi-storage-client") from None
    except (ValueError, RuntimeError) as error:
        raise OSError(f"multi-storage-client cannot open it: {error}") from None


class ResumePoint(NamedTuple):
    step: Step | None = None
    skipped: Sequence[tuple[Step, Problem]] = ()
    #: Why there is no step.
    error: str | None = None
    remarks: Sequence[str] = ()


class Examiner:
    def __init__(self, *, quick: bool) -> None:
        self.depth = Depth.HEADERS if quick else Depth.DATA
        self.check = functools.cache(_check)
        self.judge = functools.cache(lambda step: judge.examine(step, self.depth, self.check))

    def resume_point(self, run: StoragePath, *, past_a_bad_pointer: bool = False) -> ResumePoint:
        """Find the step that a run would resume from. Storage's errors are raised."""
        choice, bad_pointer = choose.examine_run(run, self.judge)
        if bad_pointer and not past_a_bad_pointer:
            cure = (
                f"; `resume --repair` would point it at {choice.step.path.name}"
                if choice.step
                else ""
            )
            return ResumePoint(error=f"the run's pointer leads nowhere: {bad_pointer}{cure}")
        if choice.step is None:
            why = choice.dead_end or "no step up to the run's pointer is whole"
            return ResumePoint(None, choice.skipped, why)
        remarks = self._remarks_on(choice.step, choice.warning)
        if not past_a_bad_pointer:
            remarks += _remarks_on_trackers(choice.step)
        return ResumePoint(choice.step, choice.skipped, None, remarks)

    def _remarks_on(self, step: Step, warning: str) -> list[str]:
        verdict, remarks = self.judge(step), []
        if verdict.needed.verdict == "unknown":
            why = next(map(str, (*verdict.needed.problems, *verdict.needed.notes)), "")
            remarks.append(f"nothing is proved against {step.path.name}, but: {why}")
        if warning:
            remarks.append(warning)
        elif verdict.nan:
            remarks.append(
                f"{verdict.nan!r} holds NaN in {step.path.name}, and no earlier step is known to"
                " be free of it"
            )
        return remarks


def _remarks_on_trackers(step: Step) -> list[str]:
    if step.framework.pointer != "tracker":
        return []
    if not (found := trackers.read(step.path.parent)):
        return ["there is no tracker, so a job would start afresh; `resume --repair` writes one"]
    remarks = [f"{each.path.name} is empty or cut short" for each in found if each.is_blank]
    return [*remarks, *filter(None, [trackers.disagreement(found)])]


class _ProgressLine:
    def __init__(self, path: StoragePath) -> None:
        self._path, self._shown_at = path, time.monotonic()
        self._live = sys.stderr.isatty()

    def __call__(self, done: int, total: int) -> None:
        if time.monotonic() - self._shown_at > (0.2 if self._live else 2):
            self._shown_at = time.monotonic()
            name = printable(self._path.name)[:50]
            line = f"{done / max(total, 1):4.0%} of {total / 1e9:.2f} GB  {name}"
            print(line, end="\r" if self._live else "\n", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._live:
            print("\x1b[K", end="", file=sys.stderr, flush=True)


def _check(path: StoragePath, depth: Depth) -> Report:
    progress = _ProgressLine(path)
    report = judge.check_checkpoint(path, depth, progress)
    progress.clear()
    return report
