"""A save in any format, from top to bottom.

    begin      all ranks   "arrive"      they are in one call (distributed/arrival.py)
               all ranks   "save"        whether any has a file with one of stock's names
               leader                    claims the destination, and revokes other jobs' claims
               leader      "claimed"     tells each rank the id and tag, and what dead saves left
    look       each rank                 for NaN in its parameters (nan.py)
    plan       all ranks   upstream's    which also drafts the common state, on the leader
    write      all ranks   "planned"     the size of the whole; no rank has written before this
               all ranks   "writing"     polled until every job has ended, or one has failed
               all ranks   "written"     every data file is on storage
    index      leader      upstream's    drafts the index and the marker
               all ranks   "drafted"     in place of Megatron's barrier: that was its last file
    seal       all ranks   "files"       sizes and CRCs, to the leader (sealing.py)
               all ranks   "tally"       bytes written, any NaN, and whether anything was saved
    commit     leader                    switches the small files (storage/commit.py)
    clean up   all ranks                 delete the old files, and take stock's names (clean_up.py)

An async save returns after "planned", and finalize() takes it up with the round "finalize". A
failure in any round reaches every rank, which then delete what this save wrote, and retry or raise.
"""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import InitVar, dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from .. import log, settings
from ..distributed.attempt import Attempt
from ..distributed.calls import NumberedCall
from ..distributed.channel import add_up
from ..distributed.lockstep import LockStep
from ..errors import NotRetryable, Unknown
from ..format import layout
from ..format.layout import INDEX, DataName
from ..format.seal import Seal
from ..log import logger, rank, recording_failure, warn_once
from ..runs.history import HISTORY
from ..storage.commit import Commit, DataFiles, Garbage, Stage, recover
from ..transfer import buffers
from ..transfer.job import Written
from ..undo import Finally, collector_paused, interruptible
from . import nan, sealing
from .clean_up import CleanUp, Orders
from .transaction import Request, State, Transaction
from .writing import announce, confirm, give_up_if_unsettled, resume_async_save

T = TypeVar("T")


class _Claim(NamedTuple):
    """What the leader tells the other ranks before anything is written."""

    save_id: str
    #: What dead saves have left.
    garbage: Garbage
    tag: str = ""
    has_links: bool = False
    unsupported_reason: str = ""


@dataclass
class Save:
    """A call to save: its transactions, one for each attempt, and the record of the last."""

    request: Request
    #: As the caller gave it, for messages and events.
    path: object
    call: NumberedCall
    #: None for the world.
    group: Any = None
    #: Smaller groups on which upstream also makes collectives.
    subgroups: Iterable[Any] = ()
    #: Makes upstream forget what it cached in an attempt that failed.
    reset: Callable[[], object] = lambda: None
    error: Sequence[type] = ()
    #: Why upstream has to write in place, as on stock, or "".
    unsupported_reason: str = ""
    #: The state dict, to be searched for NaN. None if runs are not to fall back.
    state: InitVar[object] = None
    transaction: Transaction = field(init=False)
    #: Its data files have taken stock's names since upstream made the index.
    has_renamed_files: bool = field(default=False, init=False)

    def __post_init__(self, state: object) -> None:
        self._state, self._nan = state, nan.Finding()
        self._parts = sealing.parts.get()
        self._what = f"saving {str(self.path)!r}"
        self._began = time.monotonic()
        self._pause, self._bytes, self._retries, self._transport = 0.0, 0, 0, ""
        self._id = ""
        self.transaction = Transaction(self.request)
        self._clean_up = CleanUp(self.transaction, 0, 1)

    def run(self, upstream: Callable[[Transaction, Attempt], T]) -> T:
        """`upstream` plans and, if the save is blocking, writes. If not, finalize() ends it."""

        def body(attempt: Attempt) -> T:
            self._retries = attempt.number
            transaction = self._begin(attempt)
            with self._entered():
                # Before upstream's first look at a tensor: it copies and pickles some as it plans.
                if not self.request.in_background:
                    buffers.wait_for_gpus()
                if self._state is not None:
                    self._state, self._nan = None, nan.find(self._state)
                result = upstream(transaction, attempt)
                for callback in transaction.once_planned:
                    callback()
                if self.request.blocking or result is None:
                    if transaction.state is not State.COMMITTED:
                        self._commit(attempt)
                else:
                    announce(transaction.job, attempt)
                    transaction.advance_to(State.WRITING)
                    # The queues of async saves are polled by the whole world.
                    if transaction.job and self.group in (None, dist.group.WORLD):
                        transaction.job.save_id = self._id
                        self.call.log.note_planned(self._id)
            return result

        with Finally(lambda: give_up_if_unsettled(self.call, self.transaction.job)):
            return self._in_lock_step(body, subgroups=self.subgroups, retry=True, call=self.call)

    def _begin(self, attempt: Attempt) -> Transaction:
        if self.transaction.state is not State.OPEN:  # An earlier attempt has ended it.
            self.transaction = Transaction(self.request)
        self._clean_up = CleanUp(self.transaction, attempt.root.index, attempt.root.size)
        transaction, folder = self.transaction, self.transaction.destination
        # This rank's disk may be its own, and hold a checkpoint that the leader cannot see.
        stock_name = folder / DataName("", attempt.root.index, "").numbered(0)
        is_taken = attempt.round("save", not folder.creates_exclusively or stock_name.exists(), max)
        claim = None
        if attempt.root.index == self.request.leader:
            self._id = uuid.uuid4().hex
            self._lineage = HISTORY.next_save(self.request.folder)
            claim = self._claim(may_use_stock_names=not is_taken)
        claim = attempt.round("claimed", claim, split=self._share_claim)
        self._id, transaction.tag = claim.save_id, claim.tag
        self.unsupported_reason = claim.unsupported_reason
        attempt.identity = f"save {self._id}"
        is_follower = attempt.root.index != self.request.leader
        transaction.files = DataFiles(Stage.of_save(folder, self._id), claim.has_links, is_follower)
        self._clean_up.delete(claim.garbage)
        if self.unsupported_reason:
            attempt.retry = False  # What an attempt wrote cannot be told from what was there.
        return transaction

    def _share_claim(self, claim: _Claim, ranks: range) -> _Claim:
        return claim._replace(garbage=self._clean_up.share(claim.garbage, ranks))

    def _claim(self, *, may_use_stock_names: bool) -> _Claim:
        """Claim the destination, or else say why the save has to do without. On the leader."""
        transaction, reason = self.transaction, self.unsupported_reason
        if not reason:
            if not self.request.has_marker:  # Megatron's callers make it themselves.
                transaction.destination.mkdir(parents=True)
            self._check_free()
            own = transaction.commit = Commit(transaction.destination, self._id, self.request.hint)
            try:
                in_flight = transaction.stages_in_flight()
                garbage = own.begin(in_flight, may_use_stock_names=may_use_stock_names)
                return _Claim(self._id, garbage, own.tag, own.has_links)
            except Unknown as unknown:
                transaction.commit, reason = None, str(unknown)
        warn_once(
            "%r: saving as stock does, without a commit or retries: %s. A save that fails or is"
            " killed there can damage the checkpoint that it replaces", str(self.path), reason,
        )  # fmt: skip
        return _Claim(self._id, Garbage(), unsupported_reason=reason)

    def _check_free(self) -> None:
        place, others = self.transaction.destination, self.transaction.others()
        if any(each.is_running and each.state is State.WRITTEN for each in others):
            raise FileExistsError(
                f"this save has interrupted the commit of another in {str(place)!r}; give it a"
                " directory of its own"
            )
        if settings.current().overwrite:
            return
        if others or (recover(place) if self.request.has_marker else (place / INDEX).exists()):
            raise FileExistsError(
                f"{str(place)!r} already holds a checkpoint, and NEMO_CKPT_FIX_OVERWRITE forbids"
                " replacing it"
            )

    def finalize(self, finalizers: Sequence[Callable[[], object]]) -> None:
        """End an async save. `finalizers` are upstream's, which write the index and the marker."""
        transaction = self.transaction

        def write_index(attempt: Attempt) -> None:
            attempt.shares_objects, attempt.identity = True, f"save {self._id}"
            self._retries += attempt.number > 0
            for finalizer in finalizers:
                finalizer()

        def body(attempt: Attempt) -> None:
            resume_async_save(attempt, self.call, self._id)
            with self._entered():
                if attempt.round("superseded", transaction.state is State.SUPERSEDED, max):
                    self._give_up(attempt)
                    if rank() == 0:
                        logger.info("%s: a later save has already replaced it", self._what)
                    return
                confirm(transaction.job, attempt)
                transaction.move(State.WRITTEN)
                step = LockStep(
                    self._what, self.group, retry=True, error=self.error, path=self.path
                )
                step.run(write_index)
                self._commit(attempt)

        self._in_lock_step(body)

    def commit_if(self, is_all_drafted: bool, attempt: Attempt) -> None:
        """Commit from within upstream's call, if the leader says so. A collective.

        Another tool may stand between us and upstream, and go on to use the checkpoint.
        """
        if attempt.round("drafted", is_all_drafted, max):
            self._commit(attempt)
            self.transaction.barrier = None

    def _commit(self, attempt: Attempt) -> None:
        transaction, job = self.transaction, self.transaction.job
        transaction.advance_to(State.WRITTEN)
        if self.unsupported_reason:
            transaction.move(State.COMMITTED)
            return
        files, _, rewrites = job.result() if job else Written(None, [])
        own = sum(file.size for file in files or ()), rewrites, bool(job or transaction.drafts)
        (self._bytes, rewrites, has_saved), self._nan = attempt.round(
            "tally", (own, self._nan), lambda a, b: (add_up(a[0], b[0]), a[1].join(b[1]))
        )
        self._retries += rewrites
        if not has_saved:  # Another tool's wrapper has skipped the save, or made it elsewhere.
            self._give_up(attempt)
            return
        files = sealing.gather(transaction, files, attempt)
        leader = transaction.commit
        orders = self._switch(leader, files, attempt.root.size) if leader else None
        self.has_renamed_files = self._clean_up.after_commit(orders, attempt)

    def _switch(self, leader: Commit, files: sealing.Files, ranks: int) -> Orders:
        """Seal the save and commit it. On the leader."""
        transaction = self.transaction
        header = Seal(
            self._id, time.time(), ranks, self._lineage, {}, {}, self._nan.proved, self._parts
        )
        retire = sealing.stage(transaction, files, header)
        new = [file.name for file in files or ()]
        if transaction.once_sealed:
            transaction.once_sealed(new)
        old = [] if files is None else leader.old_files(new)
        has_tag = any(layout.stock_name(name) != name for name in new)
        may_rename = has_tag and transaction.are_stock_names_free()
        try:
            leader.switch(retire, transaction.mark_committed)
        except Exception as error:
            raise NotRetryable from error
        return self._clean_up.orders(leader, old, new, may_rename=may_rename)

    def _give_up(self, attempt: Attempt) -> None:
        """End a save that has not failed, but has nothing to commit. A collective."""
        self.transaction.end(State.SUPERSEDED)
        self._clean_up.give_up(attempt)

    @contextmanager
    def _entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not self.unsupported_reason:
                stack.enter_context(self.transaction.entered())
            yield

    @interruptible
    def _in_lock_step(self, body: Callable[[Attempt], T], **options: Any) -> T:
        def noting_transport(attempt: Attempt) -> T:
            self._transport = attempt.root.transport
            return body(attempt)

        def roll_back() -> None:
            self.transaction.end(State.ABORTED)
            self.reset()

        clean_ups: list[Callable[[Any], object]] = [
            lambda _: self._clean_up.abort(),
            lambda garbage: self._clean_up.delete_aborted(garbage),
            lambda has_to_stay: self._clean_up.end_aborted(has_to_stay),
        ]
        began = time.monotonic()
        with ExitStack() as stack:
            stack.enter_context(log.within_save(lambda: self._id))
            stack.enter_context(recording_failure("save_failed", self.path))
            if not self.request.in_background:
                stack.enter_context(collector_paused())
            # Rank 0 goes on to move or delete files, and must have no head start on its peers.
            result = LockStep(
                self._what, self.group, rollback=roll_back, clean_ups=clean_ups,
                error=self.error, path=self.path, leader_last=True, **options,
            ).run(noting_transport)  # fmt: skip
        now = time.monotonic()
        self._pause += 0 if self.request.in_background else now - began
        if self.transaction.state is State.COMMITTED:
            record = log.SaveRecord(
                str(self.path), self._bytes, self._pause, now - self._began, self._retries,
                self._transport, self._id,
            )  # fmt: skip
            log.publish(record, self._nan.proved)
        return result
