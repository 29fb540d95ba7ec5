"""What a look at a checkpoint has found, and the verdict that this allows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from .. import log
from ..errors import Damage, DamagedCheckpointError, Unknown
from ..format.seal import Seal
from .paths import StoragePath

MISSING = "is missing"
_MAX_PROBLEMS = 100


class Problem(NamedTuple):
    file: str
    tensor: str | None
    message: str

    def __str__(self) -> str:
        return log.printable(": ".join(str(part) for part in self if part))

    @property
    def is_absence(self) -> bool:
        return self.message.startswith(MISSING)


@dataclass
class Report:
    path: StoragePath
    seal: Seal | None = None
    #: The checks that did not pass, whether that proves damage or not: the first few of them.
    problems: list[Problem] = field(default_factory=list)
    problem_count: int = 0
    #: The first problem that is proof.
    damage: Problem | None = None
    #: The first error that kept a check from being made.
    error: Exception | None = None
    #: It has a version or a format that we have not met.
    unrecognized: bool = False
    #: A common.pt would be loaded in place of the common state that the index holds.
    has_stray_common_state: bool = False
    notes: list[str] = field(default_factory=list)
    #: If it is a checkpoint of sharded safetensors, their names.
    shards: list[str] = field(default_factory=list)
    #: Beside a checkpoint's own, the files that have agreed with their checksums.
    checked: list[str] = field(default_factory=list)
    #: The files whose content nothing has vouched for. "ok" does not cover them.
    unchecked: list[str] = field(default_factory=list)
    records: int = 0
    bytes: int = 0

    @property
    def ok(self) -> bool:
        return not self.problem_count

    @property
    def verdict(self) -> Literal["whole", "damaged", "unknown"]:
        if self.damage:
            return "damaged"
        return "whole" if self.ok and not self.unrecognized else "unknown"

    def add_doubt(self, file: str, tensor: str | None, message: str) -> None:
        self.problem_count += 1
        if len(self.problems) < _MAX_PROBLEMS:
            self.problems.append(Problem(file, tensor, message))

    def add_damage(self, file: str, tensor: str | None, message: str) -> None:
        self.add_doubt(file, tensor, message)
        self.damage = self.damage or Problem(file, tensor, message)

    def note(self, message: str, *, unrecognized: bool = False) -> None:
        self.unrecognized |= unrecognized
        if message not in self.notes:
            self.notes.append(message)

    @contextmanager
    def checking(self, file: str, tensor: str | None = None) -> Iterator[None]:
        """Record what a check of that file raises."""
        try:
            yield
        except Damage as damage:
            self.add_damage(file, tensor, str(damage))
        except FileNotFoundError:
            self.add_damage(file, tensor, MISSING)
        except Unknown as unknown:
            self.add_doubt(file, tensor, str(unknown))
        except (OSError, MemoryError) as error:
            self.add_doubt(file, tensor, f"cannot be read ({type(error).__name__}: {error})")
            self.error = self.error or error

    def merge(self, part: "Report", folder: str = ".") -> None:
        def moved(problem: Problem) -> Problem:
            return problem._replace(file=str(Path(folder, problem.file)))

        self.problems += map(moved, part.problems[: _MAX_PROBLEMS - len(self.problems)])
        self.problem_count += part.problem_count
        self.damage = self.damage or (part.damage and moved(part.damage))
        self.error = self.error or part.error
        self.checked += (str(Path(folder, name)) for name in part.checked)
        self.unchecked += (str(Path(folder, name)) for name in part.unchecked)
        for note in part.notes:
            self.note(note, unrecognized=part.unrecognized)


def check_twice(folder: StoragePath, check: Callable[[Report], object]) -> Report:
    """Make a check, and again past this host's caches if it finds damage."""
    check(first := Report(folder))
    if not first.damage:
        return first
    for file in {problem.file for problem in first.problems}:
        (folder / file).refresh()
    check(second := Report(folder))
    if not second.damage and not first.damage.is_absence:
        log_passing_fault(folder, first.damage)
    return second


def log_passing_fault(folder: object, problem: Problem) -> None:
    log.logger.warning(
        "rank %d: %r: %s, but not on a second look. This host's cache was stale, or its memory or"
        " storage is failing", log.rank(), str(folder), problem,
    )  # fmt: skip


def damage_error(path: object, problem: Problem) -> DamagedCheckpointError:
    error = DamagedCheckpointError(f"{str(path)!r} is damaged: {problem}")
    error.path, (error.file, error.tensor, error.problem) = str(path), problem
    return error


def problem_in(error: DamagedCheckpointError) -> Problem:
    return Problem(error.file, error.tensor, error.problem)
