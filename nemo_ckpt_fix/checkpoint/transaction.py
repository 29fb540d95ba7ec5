"""One attempt at a save, from the ranks' agreement to the commit.

    OPEN -> PLANNED -> WRITING -> WRITTEN -> COMMITTED
    from any of the first four: ABORTED or SUPERSEDED

Every rank has its own Transaction, and they move in lock-step. Only the leader's, on rank 0,
touches the directory, so where contact is lost its state is the one that counts.
"""

import functools
import itertools
import operator
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from pathlib import Path
from typing import Any

from .. import settings
from ..distributed.attempt import Attempt
from ..distributed.channel import add_up
from ..errors import NotRetryable, Unknown
from ..format.layout import INDEX, MARKER
from ..format.seal import Lineage
from ..log import warn_once
from ..storage import commit, destination, sealing
from ..storage.sealing import Folder, Opener
from ..storage.stage import Stage
from ..transfer.job import Job
from . import inventory, sharing, writers


class State(Enum):
    #: The ranks agree on the destination, and upstream plans.
    OPEN = auto()
    #: This rank knows what it has to write.
    PLANNED = auto()
    #: Data files are being written, perhaps after the call to save has returned.
    WRITING = auto()
    #: Every rank's data is on storage. The index and the held-back marker follow.
    WRITTEN = auto()
    #: The marker is in place, whatever fails next.
    COMMITTED = auto()
    #: It has failed. What it wrote may be deleted.
    ABORTED = auto()
    #: Another save has taken its place. Only its stage may be deleted.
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

_current: ContextVar["Transaction | None"] = ContextVar("transaction", default=None)
_numbers = itertools.count()
#: Weak, because a request that its caller drops is never finalized.
_begun: "weakref.WeakValueDictionary[int, Transaction]" = weakref.WeakValueDictionary()


def current() -> "Transaction | None":
    """The innermost transaction that the calling code is a part of."""
    return _current.get()


def writing_to(folder: Any) -> "Transaction | None":
    """The current transaction, if that is where it writes."""
    found = current()
    return found if found and Path(str(found.folder)) == Path(str(folder)) else None


class Transaction:
    def __init__(self, path: Any, *, blocking: bool, open_remote: Opener | None = None) -> None:
        #: As the caller gave it.
        self.path = path
        #: Training waits until the files are written, so there is no need for a snapshot.
        self.blocking = blocking
        self.state = State.OPEN
        #: None where storage or format allows no staging.
        self.stage: Stage | None = None
        #: None if upstream writes in its own processes, or with a writer that we do not know.
        self.job: Job | None = None
        #: Upstream has come as far as the marker. Only the leader knows.
        self.marked = False
        #: The wrapped functions that this save has come through.
        self.entry_points: list[object] = []
        #: Called if upstream's validation and planning succeed.
        self.once_planned: list[Callable[[], object]] = []
        #: Called on the leader once the index is sealed, and before the commit.
        self.once_sealed: list[Callable[[], object]] = []
        #: Over all ranks, once committed: bytes written, and files that were written again.
        self.bytes = self.rewrites = 0
        self._open_remote = open_remote
        #: A second writer has written here, so that the job's word on its files may be stale.
        self._is_written_twice = False
        self._number = next(_numbers)
        self._destination: Path | None = None
        self._leads = False
        #: The caller is inside this save, so a later one can only have interrupted it.
        self._running = False
        #: A later save has begun its commit, which may have taken our files away.
        self._overtaken = False

    @property
    def folder(self) -> Any:
        """Where it writes, of the type that the caller used."""
        if self.stage is None:
            return self.path
        return str(self.stage.folder) if isinstance(self.path, str) else self.stage.folder

    def move(self, state: State) -> None:
        if state not in TRANSITIONS[self.state]:
            raise RuntimeError(f"a save that is {self.state.name} cannot become {state.name}")
        self.state = state

    def _catch_up(self, state: State) -> None:
        """A writer that is not ours passes through the states without telling us."""
        while self.state is not state:
            self.move(next(iter(TRANSITIONS[self.state]), state))

    @contextmanager
    def entered(self) -> Iterator[None]:
        token, self._running = _current.set(self), True
        try:
            yield
        finally:
            self._running = False
            _current.reset(token)

    def begin(self, attempt: Attempt, *, always_stage: bool = False, hint: str = "") -> str:
        """Agree on where in the destination to write. Returns why there is no stage, or ""."""
        attempt.round("save")
        # Resolved now: the working directory may change before an async save is finalized.
        place = self._destination = Path(os.path.realpath(self.path))
        self._leads, _begun[self._number] = attempt.root.index == 0, self
        in_flight = self._check_free(place) if self._leads else []
        make_room = functools.partial(destination.clear, place, in_flight, hint)
        if obstacle := sharing.obstacle(place, attempt, make_room):
            return obstacle
        choice = None
        if self._leads:
            self.stage = destination.begin(place, in_flight, always_stage=always_stage, hint=hint)
            choice = self.stage.name, self.stage.direct
        self.stage = Stage(place, *attempt.round("destination", choice))
        return ""

    def _check_free(self, place: Path) -> list[Stage]:
        """Returns the stages of the other saves in flight there."""
        self._refuse_to_interrupt()
        others = self._others()
        if not settings.current().overwrite and (others or commit.recover(place)):
            raise FileExistsError(
                f"{str(place)!r} already holds a checkpoint, and NEMO_CKPT_FIX_OVERWRITE forbids"
                " replacing it"
            )
        return [other.stage for other in others if other.stage]

    def _refuse_to_interrupt(self) -> None:
        for other in self._others():
            # When we return, upstream would go on to write its index among our files.
            in_place = other.stage is None or other.stage.direct or other.state is State.WRITTEN
            if other._running and in_place:
                raise FileExistsError(
                    f"this save has interrupted another that is writing in"
                    f" {str(self._destination)!r} itself; give it a directory of its own"
                )

    def _others(self) -> list["Transaction"]:
        return [
            each
            for each in list(_begun.values())
            if each is not self
            and each._destination == self._destination
            and TRANSITIONS[each.state]
        ]

    def plan(self, job: Job) -> None:
        if self.state is not State.OPEN:
            self._is_written_twice = True
            return
        self.move(State.PLANNED)
        self.job = job

    def write(self, attempt: Attempt) -> None:
        """Run the job while the caller waits."""
        assert self.job is not None
        self.move(State.WRITING)
        writers.run(self.job, attempt)
        self.move(State.WRITTEN)

    def detach(self, attempt: Attempt) -> None:
        """Leave the writing to the caller's queue."""
        writers.announce(self.job, attempt)
        self._catch_up(State.WRITING)

    def rejoin(self, attempt: Attempt) -> None:
        """Wait for a detached save's writers. It ends up WRITTEN or SUPERSEDED."""
        superseded = self.state is State.SUPERSEDED
        if self._leads and self.stage and self.stage.direct and self._overtaken:
            superseded = superseded or commit.recover(self.stage.destination)
        if attempt.round("superseded", superseded, operator.or_):
            self._end(State.SUPERSEDED)
        else:
            writers.confirm(self.job, attempt)
            self.move(State.WRITTEN)

    def flush(self) -> None:
        """After each step in which upstream writes small files."""
        if self._leads and self.stage:
            self.stage.flush()

    def commit(self, attempt: Attempt, lineage: Lineage) -> None:
        self._catch_up(State.WRITTEN)
        if self.stage is None:  # Upstream has written the marker itself.
            if attempt.round("marked", self.marked, max):
                self._seal(attempt, lineage)
            self._tally(attempt)
            self.move(State.COMMITTED)
            return
        if self.job is None and attempt.round("skipped", self._is_untouched(self.stage), max):
            self._end(State.SUPERSEDED)
            self.clean_up()
            return
        if self._leads:
            self._refuse_to_interrupt()
        shards = self._seal(attempt, lineage)
        earlier = [e for e in self._others() if e._number < self._number and not e._running]
        for each in earlier:
            each._give_way()
        self._tally(attempt)

        def committed() -> None:
            self.move(State.COMMITTED)
            for each in earlier:
                each._end(State.SUPERSEDED)

        late = None
        if self._leads:
            try:
                commit.commit(self.stage, shards, committed)
            except Exception as error:
                if self.state is not State.COMMITTED:
                    raise NotRetryable from error
                late = error
        attempt.round("committed")
        if not self._leads:
            committed()
        if late:
            raise NotRetryable from late

    def _is_untouched(self, stage: Stage) -> bool:
        """Another tool's wrapper may skip the save, or make it somewhere else."""
        return self._leads and not self.marked and (stage.direct or not os.listdir(stage.new))

    def _seal(self, attempt: Attempt, lineage: Lineage) -> list[str]:
        """Seal every rank's files. Returns their names, on the leader."""
        folder = Folder(str(self.folder), self._open_remote, is_live=self.stage is None)
        written = self.job.result().files if self.job and not self._is_written_twice else None
        files = inventory.gather(folder, written, attempt)
        if attempt.root.index:
            return []
        try:
            marker = (Folder(str(self.stage.new)) if self.stage else folder).read(MARKER)
            if files is not None:
                sealing.seal_index(folder, marker, files, attempt.root.size, lineage)
            elif self.stage:  # The zarr format, which has no index, is never staged.
                os.stat(self.stage.folder / INDEX)
                raise Unknown("its index is not one that we know")
        except (Unknown, PermissionError) as error:
            warn_once("%r is saved, but not sealed: %s", str(self.path), error)
        for callback in self.once_sealed:
            callback()
            self.flush()
        return [file.name for file in files or ()]

    def _give_way(self) -> None:
        """An earlier save that writes in the destination itself must not outlast a later commit."""
        if self.stage and self.stage.direct:
            if self.job is None:
                raise RuntimeError(
                    "an earlier async save to this directory is in flight with a writer that"
                    " cannot be stopped; finalize it first"
                )
            self._overtaken = True
            self.job.close("a later save to the same directory began its commit")

    def _tally(self, attempt: Attempt) -> None:
        files, _, rewrites = self.job.result() if self.job else (None, [], 0)
        own = sum(file.size for file in files or ()), rewrites
        self.bytes, self.rewrites = attempt.round("tally", own, add_up)

    def abort(self) -> None:
        """Does nothing to one that has ended already."""
        self._end(State.ABORTED)

    def _end(self, state: State) -> None:
        if TRANSITIONS[self.state]:
            self.move(state)
        if self.job:
            self.job.close()

    def clean_up(self) -> None:
        """Delete what the state allows. Only once it has ended on every rank."""
        assert not TRANSITIONS[self.state]
        if self._leads and self.stage:
            in_place = self.state is State.ABORTED and self.stage.direct
            destination.discard(self.stage, files_in_place=in_place)
