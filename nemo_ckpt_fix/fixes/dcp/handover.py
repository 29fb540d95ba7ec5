"""Tells torch's helper process, which runs an async_save of that type, what only the job knows.

The helper has neither loaded a step nor kept the job waiting. So the save's lineage and its pause
travel with the planner, which torch pickles and passes on untouched.
"""

import time
from concurrent.futures import Future
from typing import NamedTuple

import wrapt
from torch.distributed.checkpoint import DefaultSavePlanner

from ... import log
from ...distributed.calls import Ticket
from ...format.seal import Lineage
from ...runs.history import HISTORY
from ...storage.paths import locate


class Handover(NamedTuple):
    #: Only rank 0 works it out.
    lineage: Lineage | None
    #: When the job made the call, by the host's monotonic clock.
    began: float
    pause: float


class Arrived(wrapt.ObjectProxy):  # type: ignore[misc]
    """The caller's planner in the helper process, with what the job has handed over."""

    def __init__(self, planner: object, handover: Handover) -> None:
        super().__init__(planner)
        self._self_handover = handover


class Departing(wrapt.ObjectProxy):  # type: ignore[misc]
    """The caller's planner in the job. It becomes an Arrived by being pickled."""

    def __init__(self, planner: object, path: object, ticket: Ticket) -> None:
        super().__init__(DefaultSavePlanner() if planner is None else planner)
        self._self_ticket = ticket
        self._self_lineage = HISTORY.next_save(locate(path)) if log.rank() == 0 else None

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        ticket = self._self_ticket
        handover = Handover(self._self_lineage, ticket.began, ticket.pause.seconds)
        return _arrive, (self.__wrapped__, handover)


def _arrive(planner: object, handover: Handover) -> Arrived:
    return Arrived(planner, handover)


def count_in_summary(ticket: Ticket, future: "Future[object]") -> None:
    """Count a save that the helper has ended. The summary at exit is the job's alone."""
    if not future.cancelled() and future.exception() is None:
        log.SUMMARY.note_save(ticket.pause.seconds, time.monotonic() - ticket.began)
