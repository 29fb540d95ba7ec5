"""A save in any format, from top to bottom.

    begin      all ranks   "arrive"      they are in one call (distributed/calls.py)
               all ranks   "save"        its id, and whether any has a file with stock's name
               leader                    claims the destination, and revokes other jobs' claims
               leader      "claimed"     tells each rank the tag, and what dead saves have left
    search     each rank                 for NaN in its parameters (nan.py)
    plan       all ranks   upstream's    which also drafts the common state, on the leader
    write      all ranks   "planned"     the size of the whole; no rank has written before this
               all ranks   "writing"     polled until every job has ended, or one has failed
               all ranks   "written"     every data file is on storage
    index      leader      upstream's    drafts the index and the marker
    commit     all ranks   "tally"       bytes written, any NaN, and whether anything was saved
               all ranks                 seal, switch the small files, and clean up (staging.py)

An async save returns after "planned", and finalize() takes it up with the round "finalize". A
failure in any round reaches every rank, which then delete what this save wrote, and retry or raise.
A save that upstream writes in place, as it does a local checkpoint, has no claim and no switch.
"""

import itertools
import operator
import shutil
import time
import uuid
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

import torch.distributed as dist

from .. import log, settings
from ..distributed.attempt import Attempt, restored
from ..distributed.calls import Group, Ticket, give_up_async_save
from ..distributed.channel import add_up
from ..distributed.lockstep import LockStep
from ..format.layout import INDEX, Format
from ..format.seal import Lineage
from ..runs.parts import Parts
from ..storage.commit import recover
from ..storage.paths import StoragePath
from ..transfer import buffers
from ..transfer.job import Job, Written
from ..undo import Finally, collector_paused, interruptible, overriding
from . import nan
from .staging import Staging

T = TypeVar("T")


class State(Enum):
    """How far a save has come on this rank. If contact is lost, what lies on storage counts."""

    #: The leader claims the destination, and upstream plans.
    OPEN = auto()
    #: Data files are being written, perhaps after the call to save has returned.
    WRITING = auto()
    #: Every rank's data is on storage. The index, the marker and the seal follow.
    WRITTEN = auto()
    #: The commit can only go forward, whatever fails next. The old files may be deleted.
    COMMITTED = auto()
    #: It has failed. What it wrote may be deleted, and a retry opens it again.
    ABORTED = auto()
    #: A later save has taken its place. What it wrote may be deleted.
    SUPERSEDED = auto()


_GIVEN_UP = State.ABORTED, State.SUPERSEDED
#: For each state in which a save is in flight, those that may follow.
TRANSITIONS: dict[State, tuple[State, ...]] = {
    State.OPEN: (State.WRITING, *_GIVEN_UP),
    State.WRITING: (State.WRITTEN, *_GIVEN_UP),
    State.WRITTEN: (State.COMMITTED, *_GIVEN_UP),
}


@dataclass(frozen=True)
class Request:
    """What the caller has asked for."""

    #: As the caller gave it, for messages and events.
    path: object
    folder: StoragePath
    format: Format
    #: The caller waits until the files are written, so there is no need for a snapshot.
    blocking: bool
    #: It runs on a thread beside training, from a copy on the host.
    in_background: bool = False
    #: It runs in torch's helper process. The job has worked out its `lineage`, on the leader.
    is_in_helper: bool = False
    lineage: Lineage | None = None
    group: Group = None
    #: Smaller groups on which upstream also makes collectives.
    subgroups: Sequence[dist.ProcessGroup] = ()
    #: The rank, within the group, that writes the index.
    leader: int = 0
    #: What the names of some data files begin with.
    hint: str = ""
    #: For the seal: the files that the framework adds to its step, and reads when it resumes.
    parts: Parts | None = None
    #: Classes that every error of this save has, besides CheckpointError and stock's.
    errors: Sequence[type] = ()
    #: Why upstream has to write in place, although the format has an index.
    unsupported_reason: str = ""
    #: Another tool's code is a part of it, and may look for what upstream has written.
    has_third_party: bool = False
    #: Makes upstream forget what it has cached in an attempt that failed.
    reset: Callable[[], object] = lambda: None
    #: Deletes the files that this rank has written in place, if any rank fails to write.
    discard: Callable[[], object] | None = None


_numbers = itertools.count()
#: The saves that replace a checkpoint. Weak, because a request that is dropped is never finalized.
_begun: "weakref.WeakKeyDictionary[Save, int]" = weakref.WeakKeyDictionary()


def in_flight(destination: StoragePath) -> list["Save"]:
    """List this process's saves to that place that have not ended."""
    begun = filter(None, (each() for each in _begun.keyrefs()))
    return [each for each in begun if each.destination == destination and each.state in TRANSITIONS]


class Save:
    """This rank's part in one call to save, through all of its attempts."""

    def __init__(self, request: Request, ticket: Ticket) -> None:
        self.request, self._ticket = request, ticket
        #: Resolved now: the working directory may change before an async save is finalized.
        self.destination = request.folder.resolve()
        self._nan = nan.Search()
        self._id = self._transport = ""
        self._bytes = self._retries = 0
        #: The caller is inside this save, so a later one can only have interrupted it.
        self._is_running = False
        self._open()

    def _open(self) -> None:
        """Start an attempt with nothing of the one before it."""
        self._state = State.OPEN
        self._staging = Staging(self.request, self.destination)
        self._job: Job | None = None
        self._is_written_twice = False
        #: How many bytes upstream has written on this rank, without a job.
        self._written = 0

    @property
    def id(self) -> str:
        return self._id

    @property
    def state(self) -> State:
        return self._state

    @property
    def staging(self) -> Staging:
        return self._staging

    @property
    def job(self) -> Job | None:
        """Return what this rank writes.

        None if upstream uses processes, or a writer that is not known.
        """
        return self._job

    @property
    def nan_search(self) -> nan.Search:
        return self._nan

    def writes_to(self, folder: StoragePath) -> bool:
        """Say whether files that upstream writes in that folder now are a part of this save."""
        if self._state is State.COMMITTED:
            return False
        return folder == self.request.folder or folder.resolve() == self.destination

    def awaits(self, job: Job) -> bool:
        """Say whether the caller is waiting in this save for that job."""
        return self.request.blocking and self._job is job

    def run(self, state_dict: object, upstream: Callable[[Attempt], T]) -> T:
        """Make the save, or begin it if it is async. This is a collective.

        `upstream` plans and, if the save is blocking, writes. `state_dict` is searched for NaN.
        """

        def body(attempt: Attempt) -> T:
            self._begin(attempt)
            with overriding(self, _is_running=True):
                # Before upstream's first look at a tensor: it copies and pickles some as it plans.
                if not self.request.in_background:
                    buffers.wait_for_gpus()
                if unsearched:
                    self._nan = nan.search(unsearched.pop())
                result = upstream(attempt)
                if not self.request.blocking and result is not None:
                    self._leave_to_finalize(attempt)
                elif self._state is not State.COMMITTED:
                    self.commit(attempt)
            return result

        unsearched = [state_dict]
        with Finally(self._give_up_if_unsettled):
            return self._in_lock_step(
                body, subgroups=self.request.subgroups, retry=self.request.format.has_index,
                ticket=self._ticket,
            )  # fmt: skip

    def _begin(self, attempt: Attempt) -> None:
        self._open()
        self._retries, request, staging = attempt.number, self.request, self._staging
        if request.format.has_index:
            _begun[self] = next(_numbers)
        is_taken = request.format.has_index and staging.is_stock_name_taken(attempt.root.index)
        self._id, is_taken = attempt.round(
            "save", (uuid.uuid4().hex, is_taken), lambda a, b: (a[0], a[1] or b[1])
        )
        attempt.identity = f"save {self._id}"
        if request.format.has_index:
            if attempt.root.index == request.leader and not request.unsupported_reason:
                self._check_destination_is_free()
            staging.begin(attempt, self._id, self._other_stages(), may_use_stock_names=not is_taken)
        # What a failed attempt has written in place cannot be told from what was there.
        attempt.retry = staging.is_in_use

    def _check_destination_is_free(self) -> None:
        place, others = self.destination, self._others()
        if any(each._is_running and each.state is State.WRITTEN for each in others):
            raise FileExistsError(
                f"this save has interrupted the commit of another in {str(place)!r}; give it a"
                " directory of its own"
            )
        if settings.current().overwrite:
            return
        has_marker = self.request.format.has_marker
        if others or (recover(place) if has_marker else (place / INDEX).exists()):
            raise FileExistsError(
                f"{str(place)!r} already holds a checkpoint, and NEMO_CKPT_FIX_OVERWRITE forbids"
                " replacing it"
            )

    def plan(self, job: Job | None) -> None:
        """Take the job that writes this rank's files. Only the first one of an attempt counts."""
        if self._state is State.OPEN:
            self._move(State.WRITING)
            self._job = job
            if job:
                job.pause = self._ticket.pause
        elif job:
            self._is_written_twice = True

    def note_written(self, size: int) -> None:
        """Count the bytes that upstream has written in place on this rank."""
        self._written += size

    def write(self, attempt: Attempt) -> None:
        """Run the job of a blocking save, until every rank's files are written.

        This is a collective.
        """
        assert self._job is not None
        self._announce(attempt)
        if not self.request.in_background:
            buffers.wait_for_gpus()  # Planning may have queued copies of its own.
        with restored(attempt) if self.request.in_background else nullcontext():
            self._job.start()
            _confirm(self._job, attempt, self.request.discard)
        self._move(State.WRITTEN)

    def _announce(self, attempt: Attempt) -> None:
        if self.request.format.has_index:  # Local checkpoints do not share a disk.
            _announce(self._job, attempt)

    def _leave_to_finalize(self, attempt: Attempt) -> None:
        self.plan(None)  # A writer that is not ours has planned without telling us.
        self._announce(attempt)
        # The queues of async saves are polled by the whole world.
        if self._job and self.request.group in (None, dist.group.WORLD):
            self._job.save_id = self._id
            self._ticket.log.note_planned(self._id)

    def _give_up_if_unsettled(self) -> None:
        """Give up an async save whose planning the other ranks may believe to have succeeded."""
        if self._job and self._job.save_id and not self._ticket.is_settled:
            self._job.close()
            give_up_async_save(self._job.save_id)

    def finalize(self, upstream: Callable[[], object]) -> None:
        """End an async save. `upstream` writes the index and the marker. This is a collective."""

        def write_index(attempt: Attempt) -> None:
            attempt.shares_objects, attempt.identity = True, f"save {self._id}"
            self._retries += attempt.number > 0
            upstream()

        def body(attempt: Attempt) -> None:
            self._prove_it_is_one_save(attempt)
            with overriding(self, _is_running=True):
                if attempt.round("superseded", self._state is State.SUPERSEDED, max):
                    self._give_up(attempt)
                    if log.rank() == 0:
                        log.logger.info("%s: a later save has already replaced it", self._what)
                    return
                _confirm(self._job, attempt, self.request.discard)
                self._move(State.WRITTEN)
                self._lock_step(retry=self.request.format.has_index).run(write_index)
                self.commit(attempt)

        self._in_lock_step(body)

    def _prove_it_is_one_save(self, attempt: Attempt) -> None:
        self._ticket.log.note_scheduled(self._id)
        lowest, highest = attempt.round(
            "finalize", (self._id, self._id), lambda a, b: (min(a[0], b[0]), max(a[1], b[1]))
        )
        if lowest != highest:
            raise RuntimeError(f"the ranks are finalizing different saves, {lowest} and {highest}")
        attempt.identity = f"save {self._id}"

    def commit(self, attempt: Attempt) -> None:
        """Make the save count, once upstream has written all of it. This is a collective.

        run() and finalize() call this when upstream returns. Megatron's adapter calls it a moment
        earlier, because another tool's wrapper may use the checkpoint before we get control back.
        """
        staging = self._staging
        self.plan(None)  # A writer that is not ours has planned and written without telling us.
        if self._state is not State.WRITTEN:
            self._move(State.WRITTEN)
        files, _, rewrites = self._job.result() if self._job else Written(None, [])
        has_saved = bool(self._job or staging.has_drafted() or not staging.is_in_use)
        own = self._written + sum(file.size for file in files or ()), rewrites, has_saved
        (self._bytes, rewrites, has_saved), self._nan = attempt.round(
            "tally", (own, self._nan), lambda a, b: (add_up(a[0], b[0]), a[1].join(b[1]))
        )
        self._retries += rewrites
        if not has_saved:  # Another tool's wrapper has skipped the save, or made it elsewhere.
            self._give_up(attempt)
        elif staging.is_in_use:
            staging.commit(
                attempt, None if self._is_written_twice else files, self._nan.proved,
                on_commit=self._mark_committed, may_take_stock_names=self._are_stock_names_free(),
            )  # fmt: skip
        else:
            self._move(State.COMMITTED)

    def _mark_committed(self) -> list[str]:
        """Note that there is no way back, and end the earlier saves to the same place.

        Returns the stages of the saves that go on there.
        """
        if self._state is not State.COMMITTED:
            self._move(State.COMMITTED)
        for other in self._others():
            if _begun[other] < _begun[self] and not other._is_running:
                other._end(State.SUPERSEDED)
        return self._other_stages()

    def _give_up(self, attempt: Attempt) -> None:
        """End a save that has not failed, but has nothing to commit. This is a collective."""
        self._end(State.SUPERSEDED)
        self._staging.give_up(attempt)

    def _move(self, state: State) -> None:
        if state not in TRANSITIONS.get(self._state, ()):
            raise RuntimeError(f"a save that is {self._state.name} cannot become {state.name}")
        self._state = state

    def _end(self, state: State) -> None:
        """Stop this save's writing. A save that has ended already keeps its state."""
        if self._state in TRANSITIONS:
            self._move(state)
        if self._job:
            self._job.close()

    def _others(self) -> list["Save"]:
        return [each for each in in_flight(self.destination) if each is not self]

    def _other_stages(self) -> list[str]:
        return [each.staging.stage_name for each in self._others() if each.staging.is_leader]

    def _are_stock_names_free(self) -> bool:
        """Say whether this save's commit stops every other of this job that writes under them."""
        others = self._others()
        return all(each.staging.tag or (each.job and not each._is_running) for each in others)

    @property
    def _what(self) -> str:
        return f"saving {str(self.request.path)!r}"

    def _lock_step(self, **options: Any) -> LockStep:
        request = self.request
        return LockStep(
            self._what, request.group, errors=request.errors, path=request.path, **options
        )

    @interruptible
    def _in_lock_step(self, body: Callable[[Attempt], T], **options: Any) -> T:
        """Run a part of the save on all ranks, undo it if any fails, and report how it went."""

        def noting_transport(attempt: Attempt) -> T:
            self._transport = attempt.root.transport
            return body(attempt)

        def roll_back() -> None:
            self._end(State.ABORTED)
            request.reset()

        request, ticket = self.request, self._ticket
        # Rank 0 goes on to move or delete files, and must have no head start on its peers.
        step = self._lock_step(
            rollback=roll_back, clean_ups=lambda: self._staging.steps_to_discard(),
            leader_last=True, **options,
        )  # fmt: skip
        with (
            log.within_save(lambda: self._id),
            log.recording_failure("save_failed", request.path),
            nullcontext() if request.in_background else collector_paused(),
            nullcontext() if request.in_background else ticket.pause.running(),
        ):
            result = step.run(noting_transport)
        if self._state is State.COMMITTED:
            record = log.SaveRecord(
                str(request.path), self._bytes, ticket.pause.seconds,
                time.monotonic() - ticket.began, self._retries, self._transport, self._id,
            )  # fmt: skip
            if not request.is_in_helper:
                log.SUMMARY.note_save(record.pause_seconds, record.total_seconds)
            log.publish_save(record, self._nan.proved)
        return result


def write_together(job: Job, attempt: Attempt) -> None:
    """Run a job that no blocking save waits for, until every rank's has ended.

    This is a collective.
    """
    _announce(job, attempt)
    job.start()
    _confirm(job, attempt)


def _announce(job: Job | None, attempt: Attempt) -> None:
    """Add up the size of the ranks' jobs, and warn if they may not fit. This is a collective.

    With cached plans, nothing else keeps a rank from writing while the leader still checks.
    """
    size = attempt.round("planned", job.size if job else 0, operator.add)
    if job and attempt.root.index == 0:
        # It is only a warning, because file systems compress, and some make their figures up.
        with suppress(OSError):
            if size > (disk := shutil.disk_usage(job.folder.path)).free and disk.total:
                log.logger.warning(
                    "this save needs %.2f GB, but only %.2f GB is free in %r",
                    size / 1e9, disk.free / 1e9, job.folder.path,
                )  # fmt: skip


def have_all_ended(job: Job | None, attempt: Attempt, *, blocking: bool) -> bool:
    """Say whether every rank has finished writing, or any has failed. This is a collective.

    Short rounds keep a slow writer from looking like a missing rank.
    """
    while True:
        if job:
            job.wait(min(0.5, attempt.root.timeout / 8) if blocking else 0, attempt.root.timeout)
        own = (job.running, job.failed, job.written, job.size) if job else (0, 0, 0, 0)
        # A rank that is exiting waits, and may meet peers that only meant to poll.
        blocking, running, failed, written, size = attempt.round(
            "writing", (blocking, *own), add_up
        )
        if job:
            job.progress.log(written, size)
        if failed or not running or not blocking:
            return bool(failed or not running)


def _confirm(
    job: Job | None, attempt: Attempt, discard: Callable[[], object] | None = None
) -> None:
    """Return once every rank's files are on storage. This is a collective."""
    have_all_ended(job, attempt, blocking=True)
    if job and discard and attempt.round("failed", job.failed, max):
        job.finish()
        discard()
    if job and not job.running:
        job.result()
    attempt.round("written")
