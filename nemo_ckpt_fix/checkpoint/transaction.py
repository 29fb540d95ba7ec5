"""The state of one attempt at a save, which upstream's code finds through our wrappers.

    OPEN -> PLANNED -> WRITING -> WRITTEN -> COMMITTED
    from any of the first four: ABORTED or SUPERSEDED

Every rank has its own Transaction, and save.py moves them in lock-step. Only the leader's has a
Commit, so where contact is lost it is what lies on storage that counts.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto

from ..format.layout import MARKER
from ..storage.commit import Commit, DataFiles
from ..storage.paths import StoragePath
from ..transfer.job import Job
from ..undo import overriding, setting
from .writer import Resolved


class State(Enum):
    #: The leader claims the destination, and upstream plans.
    OPEN = auto()
    #: This rank knows what it has to write.
    PLANNED = auto()
    #: Data files are being written, perhaps after the call to save has returned.
    WRITING = auto()
    #: Every rank's data is on storage. The index, the marker and the seal follow.
    WRITTEN = auto()
    #: The commit can only go forward, whatever fails next. The old files may be deleted.
    COMMITTED = auto()
    #: It has failed. What it wrote may be deleted.
    ABORTED = auto()
    #: A later save has taken its place. What it wrote may be deleted.
    SUPERSEDED = auto()


_ENDS = (State.ABORTED, State.SUPERSEDED)
#: The first of each is the way on.
TRANSITIONS: dict[State, tuple[State, ...]] = {
    State.OPEN: (State.PLANNED, *_ENDS),
    State.PLANNED: (State.WRITING, *_ENDS),
    State.WRITING: (State.WRITTEN, *_ENDS),
    State.WRITTEN: (State.COMMITTED, *_ENDS),
    State.COMMITTED: (),
    State.ABORTED: (),
    State.SUPERSEDED: (),
}


@dataclass(frozen=True)
class Request:
    """What the caller has asked for."""

    #: As the caller gave it.
    folder: StoragePath
    #: The caller waits until the files are written, so there is no need for a snapshot.
    blocking: bool
    #: It is in Megatron's format, in which a marker says that it is complete.
    has_marker: bool = False
    #: What the names of some data files begin with.
    hint: str = ""
    #: It runs on a thread beside training, from a copy on the host.
    in_background: bool = False
    #: The rank, within the group, that writes the index.
    leader: int = 0


_current: ContextVar["Transaction | None"] = ContextVar("transaction", default=None)
_numbers = itertools.count()
#: Weak, because a request that its caller drops is never finalized.
_begun: "weakref.WeakValueDictionary[int, Transaction]" = weakref.WeakValueDictionary()


def current() -> "Transaction | None":
    """Return the innermost transaction that the calling code is a part of."""
    return _current.get()


def writing_to(folder: StoragePath) -> "Transaction | None":
    """Return the current transaction, if that is where it writes."""
    found = current()
    if found is None or found.state is State.COMMITTED:
        return None
    is_there = folder == found.request.folder or folder.resolve() == found.destination
    return found if is_there else None


def in_flight(destination: StoragePath) -> list["Transaction"]:
    """List this process's saves to that place that have not ended."""
    begun = list(_begun.values())
    return [each for each in begun if each.destination == destination and TRANSITIONS[each.state]]


class Transaction:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.state = State.OPEN
        #: Resolved now: the working directory may change before an async save is finalized.
        self.destination = request.folder.resolve()
        #: What its data files carry in their names.
        self.tag = ""
        self.commit: Commit | None = None
        #: None until the leader has made its claim, before which the save has written nothing.
        self.files: DataFiles | None = None
        #: The small files that upstream has written, on the leader.
        self.drafts: dict[str, bytes] = {}
        #: None if upstream writes in its own processes, or with a writer that we do not know.
        self.job: Job | None = None
        #: A second writer has written here, so that the job's word on its files may be stale.
        self.is_written_twice = False
        #: Another tool's code is a part of it, and may look for what upstream has written.
        self.has_third_party = False
        #: A tensor of which no rank saves some part.
        self.tensor_with_gap: str | None = None
        #: The wrapped functions that it has come through.
        self.entry_points: list[object] = []
        #: Adds the items that upstream's planner has not been shown.
        self.complete_items: Callable[[list[Resolved]], list[Resolved]] = lambda items: items
        #: Called if upstream's validation and planning succeed.
        self.once_planned: list[Callable[[], object]] = []
        #: Called on the leader with the data files' names, once the small files are staged.
        self.once_sealed: Callable[[list[str]], object] | None = None
        #: Takes the place of the barrier with which Megatron follows each of its last files.
        self.barrier: Callable[[], object] | None = None
        #: The caller is inside this save, so a later one can only have interrupted it.
        self.is_running = False
        self.number = next(_numbers)
        _begun[self.number] = self

    def move(self, state: State) -> None:
        if state not in TRANSITIONS[self.state]:
            raise RuntimeError(f"a save that is {self.state.name} cannot become {state.name}")
        self.state = state

    def advance_to(self, state: State) -> None:
        """Catch up with a writer that is not ours, and passes through the states silently."""
        while self.state is not state:
            self.move(next(iter(TRANSITIONS[self.state]), state))

    def end(self, state: State) -> None:
        """Stop its writing. One that has ended already keeps its state."""
        if TRANSITIONS[self.state]:
            self.move(state)
        if self.job:
            self.job.close()

    @contextmanager
    def entered(self) -> Iterator[None]:
        with setting(_current, self), overriding(self, is_running=True):
            yield

    def others(self) -> list["Transaction"]:
        """List this process's other saves to the same place that have not ended."""
        return [each for each in in_flight(self.destination) if each is not self]

    def stages_in_flight(self) -> list[str]:
        """List the stages of those saves, on the leader."""
        return [each.commit.stage.name for each in self.others() if each.commit]

    def are_stock_names_free(self) -> bool:
        """Say whether this save's commit stops every other of this job that writes under them."""
        return all(each.tag or (each.job and not each.is_running) for each in self.others())

    def mark_committed(self) -> None:
        """Note that there is no way back, and end the earlier saves to the same place."""
        if self.state is not State.COMMITTED:
            self.move(State.COMMITTED)
        for other in self.others():
            if other.number < self.number and not other.is_running:
                other.end(State.SUPERSEDED)

    def plan(self, job: Job) -> None:
        if self.state is not State.OPEN:
            self.is_written_twice = True
            return
        self.move(State.PLANNED)
        self.job = job

    def awaits(self, job: Job) -> bool:
        """Whether the caller is waiting in this save for that job."""
        return self.request.blocking and self.job is job

    def draft(self, name: str, write: Callable[[str], object]) -> None:
        """Have upstream write a small file on the leader, and hold it back until the commit."""
        assert self.commit is not None
        if self.has_third_party and not self.tag and name != MARKER:
            # There is no checkpoint here to harm, so the tool may find the file where stock has it.
            self.commit.check_claim()
            write(str(self.destination))
        else:
            self.drafts[name] = self.commit.draft(name, write)
