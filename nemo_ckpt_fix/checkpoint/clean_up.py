"""Leaves a destination as stock would leave it, after a commit or after a failure.

Each rank deletes the files that are named after it, on whichever disk. Mirrors, uploaders and
scripts go by stock's names, so a save that had to write under others also takes those:

    leader      "committed"   tells each rank which files to delete, and which to rename
    each rank                 deletes the old ones, and links each new one to stock's name
    all ranks   "linked"
    leader                    switches to an index that has those names
    all ranks   "renamed"
    each rank                 removes the first names
    all ranks   "cleaned"     and the leader removes the stage

The checkpoint is whole at every moment. So a step that fails is only a warning, and the stage then
stays, to tell the next save what is left.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ..distributed.attempt import Attempt
from ..errors import Unknown
from ..format import layout
from ..log import logger, rank, warn_once
from ..storage import stock_names
from ..storage.commit import Commit, DataFiles, Garbage
from .transaction import Transaction


class Orders(NamedTuple):
    """What the ranks have to do after a commit."""

    garbage: Garbage
    #: The new data files, if they are to take stock's names.
    to_rename: Sequence[str] | None = None


class CleanUp:
    """One rank's part, in one attempt at a save."""

    def __init__(self, transaction: Transaction, index: int, size: int) -> None:
        """`index` is this rank's place in a group of that `size`."""
        self._transaction, self._index, self._size = transaction, index, size
        self._has_failed = False
        #: On the leader, the small files that have stock's names in them.
        self._small_files: list[tuple[str, bytes]] = []

    @property
    def _files(self) -> DataFiles:
        assert self._transaction.files is not None
        return self._transaction.files

    def share(self, garbage: Garbage, ranks: range) -> Garbage:
        """Pick the files that these ranks have to delete."""
        return garbage._replace(files=self._named_after(ranks, garbage.files))

    def _named_after(self, ranks: range, names: Collection[str]) -> list[str]:
        return [name for name in names if layout.writer_of(name) % self._size in ranks]

    def delete(self, garbage: Garbage) -> bool:
        """Delete this rank's share of the garbage. Returns whether that has worked."""
        if self._transaction.files is None:
            return not garbage.files
        own = self.share(garbage, range(self._index, self._index + 1))
        if own.files or self._transaction.commit:
            return self._try(functools.partial(self._files.delete, own.files))
        hint = self._transaction.request.hint
        return self._try(lambda: self._files.delete_unlisted(self._index, own.tags, hint))

    def orders(
        self, commit: Commit, old: Sequence[str], new: Sequence[str], *, may_rename: bool
    ) -> Orders:
        """Work out the ranks' orders, on the leader, once it has committed."""
        orders = Orders(Garbage(old))
        try:
            left = commit.sweep(self._transaction.stages_in_flight())
            orders = Orders(left._replace(files=sorted({*old, *left.files})))
            if may_rename and commit.may_take_stock_names:
                self._small_files = stock_names.small_files(commit)
                commit.stage.account_for("")
                return orders._replace(to_rename=new)
        except Unknown as unknown:
            warn_once("%r: its data files keep their tag: %s", str(commit.destination), unknown)
        except OSError as error:
            self._warn(error)
        return orders

    def after_commit(self, orders: Orders | None, attempt: Attempt) -> bool:
        """Carry out the leader's orders. Returns whether the files were renamed. A collective."""
        garbage, to_rename = attempt.round("committed", orders, split=self._share_orders)
        self._transaction.mark_committed()
        self.delete(garbage)
        is_renamed = to_rename is not None and self._take_stock_names(to_rename, attempt)
        has_failed = attempt.round("cleaned", self._has_failed, max)
        if commit := self._transaction.commit:
            for name in layout.LEFTOVERS:
                self._try((commit.destination / name).delete)
            if not has_failed:
                self._try(commit.end)
        return is_renamed

    def _share_orders(self, orders: Orders, ranks: range) -> Orders:
        to_rename = None if orders.to_rename is None else self._named_after(ranks, orders.to_rename)
        return Orders(self.share(orders.garbage, ranks), to_rename)

    def _take_stock_names(self, names: Sequence[str], attempt: Attempt) -> bool:
        own = self._named_after(range(self._index, self._index + 1), names)
        is_linked = self._try(lambda: self._files.link_to_stock_names(own))
        if not attempt.round("linked", is_linked, min):
            return False
        # After a failure either index may be in place, so both names have to stay.
        if not attempt.round("renamed", self._try(self._switch_names), min):
            return False
        self._try(lambda: self._files.delete(own))
        return True

    def _switch_names(self) -> None:
        small_files, self._small_files = self._small_files, []
        if commit := self._transaction.commit:
            for name, data in small_files:
                commit.replace(name, data)

    def abort(self) -> Garbage | None:
        """Give up the claim, once every rank has stopped. The first of three steps."""
        return self._transaction.commit.abort() if self._transaction.commit else None

    def delete_aborted(self, garbage: Garbage | None) -> bool | None:
        """Delete what abort() has listed on the leader. Returns True if the stage has to stay."""
        return None if garbage is not None and self.delete(garbage) else True

    def end_aborted(self, has_to_stay: bool | None) -> None:
        if self._transaction.commit and not has_to_stay:
            self._transaction.commit.end()

    def give_up(self, attempt: Attempt) -> None:
        """Take those three steps for a save that has not failed. A collective."""
        attempt.round("stopped")
        garbage: list[Garbage | None] = [None]
        self._try(lambda: garbage.append(self.abort()))
        has_to_stay = self.delete_aborted(attempt.round("cleaned", garbage[-1]))
        self._try(functools.partial(self.end_aborted, attempt.round("cleaned", has_to_stay)))

    def _try(self, step: Callable[[], object]) -> bool:
        try:
            step()
        except OSError as error:
            self._warn(error)
            return False
        return True

    def _warn(self, error: OSError) -> None:
        self._has_failed = True
        place = str(self._transaction.request.folder)
        logger.warning("rank %d: saving %r: cannot clean up: %s", rank(), place, error)
