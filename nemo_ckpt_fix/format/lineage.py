"""A save's place in the history of its run, as its seal records it.

A branch is a row of saves by one job, each of which descends from the one before. A job starts a
new branch when it resumes or goes back.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

#: Release 0.3.0 kept a time stamp among the ancestors, under this name.
_NOT_A_BRANCH = "unsealed"


class Lineage(NamedTuple):
    branch: str
    #: Counted from 1.
    number: int
    #: For each other branch that it knows, the last save that it descends from, or 0 for none.
    ancestors: dict[str, int]
    #: Its ancestors are all from its own run. Release 0.3.0 also listed what else a job had loaded.
    within_run: bool = False
    #: The step with NaN from which the run last went back, or 0.
    nan_at: int = 0

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> "Lineage":
        ancestors = {branch: int(number) for branch, number in fields["ancestors"].items()}
        ancestors.pop(_NOT_A_BRANCH, None)
        within_run, nan_at = bool(fields.get("within_run")), int(fields.get("nan_at", 0))
        return cls(str(fields["branch"]), int(fields["number"]), ancestors, within_run, nan_at)

    @property
    def past(self) -> set[str]:
        """The branches that lead to this save, its own included."""
        return {self.branch} | {branch for branch, number in self.ancestors.items() if number}

    def descends_from(self, other: "Lineage") -> bool:
        if other.branch == self.branch:
            return other.number < self.number
        return other.number <= self.ancestors.get(other.branch, 0)

    def is_later_than(self, other: "Lineage") -> bool:
        """Say whether this save descends from the other, or has gone back from it."""
        return self.descends_from(other) or other.branch in self.ancestors
