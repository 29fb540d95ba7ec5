"""What any rank of a save does to the data files in the destination: delete them, or link them."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..format import layout
from ..format.layout import INDEX, DataName
from .stage import Stage


@dataclass(frozen=True)
class DataFiles:
    #: Of the save on whose behalf it acts.
    stage: Stage
    #: The storage may have hard links, with which a later save gives stock's names to its files.
    has_links: bool
    #: It is not the leader, so the stage may be on a disk that it cannot see.
    is_follower: bool = False

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            self.delete_one(name)

    def delete_one(self, name: str) -> bool:
        """Delete a data file, unless it may be a later save's. Returns whether it did.

        One with stock's name goes by way of the stage's scratch folder. A later job removes that
        folder before it takes any such name, so a job that has slept meanwhile deletes nothing.
        """
        stage = self.stage
        file = stage.destination / name
        if not self.has_links or layout.stock_name(name) != name:
            return file.delete()
        if file.move(stage.scratch / name):
            (stage.scratch / name).delete()
            return True
        # On the leader's disk a stage stays until there is an index. This one is the rank's own.
        if (
            self.is_follower
            and not stage.root.exists()
            and not (stage.destination / INDEX).exists()
        ):
            return file.delete()
        return False

    def delete_unlisted(self, rank: int, tags: Iterable[str], hint: str) -> None:
        """Delete a rank's files by counting up. Thousands of ranks must not list one folder."""
        for tag in tags:
            kinds = [DataName(prefix, rank, tag) for prefix in {"", hint}]
            number = 0
            while any(self.delete_one(kind.numbered(number)) for kind in kinds):
                number += 1

    def link_to_stock_names(self, names: Iterable[str]) -> None:
        """Give each of these files stock's name too, in place of any file that has it."""
        folder = self.stage.destination
        for name in names:
            target = layout.stock_name(name)
            try:
                (folder / name).link(folder / target)
            except FileExistsError:
                self.delete_one(target)
                (folder / name).link(folder / target)
        folder.sync()
