"""Which saves this job's next save descends from: its own, and those that it has loaded."""

import math
import os
import time
import uuid
from contextlib import suppress

from ..format.seal import UNSEALED, Lineage
from ..runs import ancestry, frameworks
from ..storage.paths import StoragePath

#: One is added each time that a run is resumed. The oldest are forgotten.
MAX_ANCESTORS = 1000


class History:
    def __init__(self) -> None:
        self.start_branch()

    def start_branch(self) -> None:
        self._latest = Lineage(uuid.uuid4().hex[:16], 0, {})
        self._runs: set[StoragePath] = set()

    def enter_run(self, checkpoint: StoragePath, lineage: Lineage) -> None:
        """Before a branch's first commit in a run, note which of its steps are left behind."""
        step = frameworks.step_of(checkpoint)
        if step and step.path.parent not in self._runs:
            self._runs.add(step.path.parent)
            with suppress(OSError):  # The seals say the same.
                ancestry.note_abandoned(step, lineage)

    def next_save(self) -> Lineage:
        self._latest = self._latest._replace(number=self._latest.number + 1)
        return self._latest

    def note_load(self, loaded: Lineage | None) -> None:
        loaded = loaded or Lineage(UNSEALED, math.ceil(time.time()), {})
        # A job that goes back abandons what it has saved since.
        if self._latest.number and loaded.branch != UNSEALED and self._latest.descends_from(loaded):
            self.start_branch()
        ancestors = dict(self._latest.ancestors)
        for branch, number in (*loaded.ancestors.items(), (loaded.branch, loaded.number)):
            if branch != self._latest.branch:
                ancestors[branch] = max(number, ancestors.pop(branch, 0))
        newest = list(ancestors.items())[-MAX_ANCESTORS:]
        self._latest = self._latest._replace(ancestors=dict(newest))


HISTORY = History()
os.register_at_fork(after_in_child=HISTORY.start_branch)
