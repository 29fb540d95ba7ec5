"""A call to save: its transactions, one for each attempt, and the record of the one that lasts."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .. import metrics, settings
from ..distributed.attempt import Attempt
from ..distributed.lockstep import LockStep
from ..errors import PatchError
from ..log import logger, warn_once
from ..storage.sealing import Opener
from . import writers
from .calls import collector_paused, recording_failure, shown
from .lineage import HISTORY
from .transaction import State, Transaction

T = TypeVar("T")


@dataclass
class Save:
    path: Any
    blocking: bool
    #: Why it cannot be staged, or "".
    unstaged: str = ""
    #: Opens a file of the destination, if that is on remote storage.
    open_remote: Opener | None = None
    always_stage: bool = False
    #: What the names of some shards begin with.
    hint: str = ""
    #: Smaller groups on which upstream also makes collectives.
    subgroups: Iterable[Any] = ()
    #: Makes upstream forget what it cached in an attempt that failed.
    reset: Callable[[], object] = lambda: None
    error: Sequence[type] = ()
    transaction: Transaction = field(init=False)

    def __post_init__(self) -> None:
        self.transaction = self._new_transaction()
        self._what = f"saving {shown(self.path)}"
        self._lineage = HISTORY.next_save()
        self._began = time.monotonic()
        self._pause, self._retries, self._transport = 0.0, 0, ""

    def _new_transaction(self) -> Transaction:
        return Transaction(self.path, blocking=self.blocking, open_remote=self.open_remote)

    def run(self, upstream: Callable[[Transaction, Attempt], T]) -> T:
        """`upstream` plans and, if the save is blocking, writes. If not, finalize() ends it."""

        def body(attempt: Attempt) -> T:
            self._retries = attempt.number
            transaction = self.transaction = self._new_transaction()
            with transaction.entered():
                self._begin(attempt)
                # Before upstream's first look at a tensor: it copies and pickles some as it plans.
                writers.wait_for_gpus()
                result = upstream(transaction, attempt)
                for callback in transaction.once_planned:
                    callback()
                transaction.flush()
                if self.blocking or result is None:
                    transaction.commit(attempt, self._lineage)
                else:
                    transaction.detach(attempt)
            return result

        return self._in_lock_step(body, subgroups=self.subgroups, retry=True)

    def _begin(self, attempt: Attempt) -> None:
        if obstacle := self.unstaged:
            attempt.round("save")
        else:
            obstacle = self.transaction.begin(
                attempt, always_stage=self.always_stage, hint=self.hint
            )
            if obstacle and settings.current().strict:
                raise PatchError(
                    "NEMO_CKPT_FIX_STRICT is set, and the destination is not one directory that"
                    f" all ranks share: {obstacle}"
                )
        if not obstacle:
            return
        attempt.retry = False  # What an attempt wrote cannot be told from what was there.
        attempt.round("unstaged")
        if attempt.root.index == 0:
            warn_once(
                "%s: saving as stock does, without staging or retries: %s. A save that fails or is"
                " killed there can damage the checkpoint that it replaces",
                shown(self.path),
                obstacle,
            )

    def finalize(self, finalizers: Iterable[Callable[[], object]]) -> None:
        """`finalizers` are upstream's, which write the index and the marker."""
        transaction = self.transaction

        def write_index(attempt: Attempt) -> None:
            self._retries += attempt.number > 0
            for finalizer in finalizers:
                finalizer()
            transaction.flush()

        def body(attempt: Attempt) -> None:
            with transaction.entered():
                transaction.rejoin(attempt)
                if transaction.state is State.SUPERSEDED:
                    attempt.round("stopped")
                    transaction.clean_up()
                    if attempt.root.index == 0:
                        logger.info("%s: a later save has already replaced it", self._what)
                else:
                    LockStep(self._what, retry=True, error=self.error, path=self.path).run(
                        write_index
                    )
                    transaction.commit(attempt, self._lineage)

        self._in_lock_step(body)

    def _in_lock_step(self, body: Callable[[Attempt], T], **options: Any) -> T:
        def noting_transport(attempt: Attempt) -> T:
            self._transport = attempt.root.transport
            return body(attempt)

        def roll_back() -> None:
            self.transaction.abort()
            self.reset()

        began = time.monotonic()
        with collector_paused(), recording_failure("save_failed", self.path):
            # Rank 0 goes on to move or delete files, and must have no head start on its peers.
            result = LockStep(
                self._what, rollback=roll_back, clean_up=lambda: self.transaction.clean_up(),
                error=self.error, path=self.path, leader_last=True, **options,
            ).run(noting_transport)  # fmt: skip
        now, transaction = time.monotonic(), self.transaction
        self._pause += now - began
        if transaction.state is State.COMMITTED:
            metrics.publish(
                metrics.SaveRecord(
                    str(self.path), transaction.bytes, self._pause, now - self._began,
                    self._retries + transaction.rewrites, self._transport,
                )
            )  # fmt: skip
        return result
