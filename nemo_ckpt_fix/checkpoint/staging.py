"""What the ranks of a save do together around its stage: claim, seal, commit and clean up.

Upstream's small files are held back in the stage until the commit. storage/commit.py has the rules
for it. The leader is the rank that writes the index.

    all ranks   "files"       each data file's size and CRCs, to the leader
    leader                    seals the small files, and switches them in
    leader      "committed"   tells each rank which files to delete, and which to rename
    each rank                 deletes the old ones, and links each new one to stock's name
    all ranks   "linked"
    leader                    switches to an index that has those names
    all ranks   "renamed"
    each rank                 removes the first names
    all ranks   "cleaned"     and the leader removes the stage

Each rank deals with the files that are named after it, on whichever disk. A save takes stock's
names because mirrors, uploaders and scripts go by them. From "committed" on, the checkpoint is
whole at every moment. So a step that fails is only a warning, and the stage then stays, to tell the
next save what is left.
"""

import itertools
import json
import pickle
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from ..distributed.attempt import Attempt
from ..errors import NotRetryable, Unknown
from ..format import index, layout, seal
from ..format.layout import COMMON, INDEX, MANIFEST, MARKER, DataName
from ..format.seal import Checksum, Seal, SealedFile
from ..log import logger, rank, warn_once
from ..runs.history import HISTORY
from ..storage import stock_names
from ..storage.commit import Commit, DataFiles, Garbage, Stage, gone
from ..storage.paths import StoragePath

if TYPE_CHECKING:
    from .save import Request

#: The data files of a rank, or of all ranks. None if they are not known.
Files = list[SealedFile] | None
#: By rank and file, the offset and the length of each record.
Shares = dict[int, dict[str, list[tuple[int, int]]]]
#: Has upstream write a small file in the folder that it is given.
WriteInto = Callable[[str], object]
#: Is told, perhaps more than once, that there is no way back. It ends the job's earlier saves to
#: the same place, and returns the stages of those that go on.
OnCommit = Callable[[], Collection[str]]


class _Claim(NamedTuple):
    """What the leader tells the other ranks before anything is written."""

    #: What dead saves have left.
    garbage: Garbage
    tag: str
    has_links: bool


class _Orders(NamedTuple):
    """What the ranks have to do after a commit."""

    garbage: Garbage
    #: The new data files, if they are to take stock's names.
    to_rename: Sequence[str] | None = None


class Staging:
    """This rank's part, in one attempt at a save. It is in use once begin() has succeeded."""

    def __init__(self, request: "Request", destination: StoragePath) -> None:
        self._request, self._destination = request, destination
        #: Only the leader has one.
        self._commit: Commit | None = None
        self._data_files: DataFiles | None = None
        self._tag = ""
        #: The small files that upstream has written, on the leader.
        self._drafts: dict[str, bytes] = {}
        self._manifest: tuple[WriteInto, Callable[[str], str]] | None = None
        self._has_third_party = request.has_third_party
        self._tensor_with_gap: str | None = None
        #: On the leader, the small files that have stock's names in them.
        self._renamed_small_files: list[tuple[str, bytes]] = []
        self._has_failed_to_clean_up = self._has_renamed_files = False

    @property
    def is_in_use(self) -> bool:
        """Say whether the save has a stage. If not, upstream writes in place, as on stock."""
        return self._data_files is not None

    @property
    def is_leader(self) -> bool:
        return self._commit is not None

    @property
    def stage_name(self) -> str:
        return self._leader.stage.name

    @property
    def tag(self) -> str:
        """Return what the data files carry in their names, or "" if they have stock's."""
        return self._tag

    @property
    def data_files(self) -> DataFiles:
        assert self._data_files is not None
        return self._data_files

    @property
    def has_renamed_files(self) -> bool:
        """Say whether the data files have taken stock's names since upstream made the index."""
        return self._has_renamed_files

    @property
    def _leader(self) -> Commit:
        assert self._commit is not None
        return self._commit

    # The claim

    def is_stock_name_taken(self, own_index: int) -> bool:
        """Look for this rank's first file. Its disk may hold one that the leader cannot see."""
        first = self._destination / DataName("", own_index, "").numbered(0)
        return not first.creates_exclusively or first.exists()

    def begin(
        self, attempt: Attempt, save_id: str, other_stages: Collection[str], *,
        may_use_stock_names: bool,
    ) -> None:  # fmt: skip
        """Claim the destination, and delete what dead saves have left there. This is a collective.

        `other_stages` lists those of this job's other saves that are in flight there.
        """
        self._id = save_id
        self._index, self._size = attempt.root.index, attempt.root.size
        is_follower = self._index != self._request.leader
        claim: _Claim | None = (
            None if is_follower else self._claim(other_stages, may_use_stock_names)
        )
        if claim := attempt.round("claimed", claim, split=self._share_for):
            stage = Stage.of_save(self._destination, save_id)
            self._tag, self._data_files = claim.tag, DataFiles(stage, claim.has_links, is_follower)
            self._delete(claim.garbage)

    def _claim(self, other_stages: Collection[str], may_use_stock_names: bool) -> _Claim | None:
        """Claim the destination on the leader, or else warn that the save has to do without."""
        request, reason = self._request, self._request.unsupported_reason
        self._lineage = request.lineage or HISTORY.next_save(request.folder)
        if not reason:
            if not request.format.has_marker:  # Megatron's callers make it themselves.
                self._destination.mkdir(parents=True)
            own = self._commit = Commit(self._destination, self._id, request.hint)
            try:
                garbage = own.begin(other_stages, may_use_stock_names=may_use_stock_names)
                return _Claim(garbage, own.tag, own.has_links)
            except Unknown as unknown:
                self._commit, reason = None, str(unknown)
        warn_once(
            "%r: saving as stock does, without a commit or retries: %s. A save that fails or is"
            " killed there can damage the checkpoint that it replaces", str(request.path), reason,
        )  # fmt: skip
        return None

    # Upstream's small files

    def draft(self, name: str, write: WriteInto, *, is_third_partys: bool = False) -> None:
        """Have upstream write a small file on the leader, and hold it back until the commit."""
        self._has_third_party |= is_third_partys
        if self._has_third_party and not self._tag and name != MARKER:
            # There is no checkpoint here to harm, so the tool may find the file where stock has it.
            self._leader.check_claim()
            write(str(self._destination))
        else:
            self._drafts[name] = self._leader.draft(name, write)

    def draft_manifest(self, write: WriteInto, hash_file: Callable[[str], str]) -> None:
        """Put off Megatron's hashes of every file until the index has its seal."""
        self._manifest = write, hash_file

    def has_drafted(self, name: str = "") -> bool:
        """Say whether upstream has drafted that small file on this rank, or by default any."""
        if name == MANIFEST:
            return self._manifest is not None
        return name in self._drafts if name else bool(self._drafts)

    def note_gap(self, key: str | None) -> None:
        """Note that no rank saves some part of that tensor, so that the save gets no seal."""
        self._tensor_with_gap = self._tensor_with_gap or key

    def _small_file(self, name: str) -> bytes:
        """Return a small file of this save, or b"". Code that we do not wrap writes in place."""
        with suppress(FileNotFoundError):
            return self._drafts.get(name) or (self._destination / name).read()
        return b""

    # The commit

    def commit(
        self, attempt: Attempt, own_files: Files, nan: str | None, *,
        on_commit: OnCommit, may_take_stock_names: bool,
    ) -> None:  # fmt: skip
        """Seal the save, commit it and clean up. This is a collective."""
        try:
            files = self._gather(own_files, attempt)
        except FileNotFoundError as error:
            raise gone(self._destination) from error
        orders = self._switch(files, nan, on_commit, may_take_stock_names) if self._commit else None
        garbage, to_rename = attempt.round("committed", orders, split=self._share_for)
        on_commit()
        self._delete(garbage)
        if to_rename is not None:
            self._take_stock_names(self._named_after(self._own_rank, to_rename), attempt)
        has_failed = attempt.round("cleaned", self._has_failed_to_clean_up, max)
        if self._commit:
            for name in layout.LEFTOVERS:
                self._try((self._destination / name).delete)
            if not has_failed:
                self._try(self._commit.end)

    def _gather(self, own: Files, attempt: Attempt) -> Files:
        """Return all data files on the leader, or None if they cannot be known.

        This is a collective.

        Each rank checks that its own are still there. If one has no job to say what it wrote, or a
        file has changed since, the index says what the files hold, and they are read back.
        """
        folder, leader = self._destination, self._request.leader

        def to_the_leader(own: Files) -> Files:
            files: Files = attempt.round(
                "files", own, _join, lambda all_, ranks: all_ if leader in ranks or not all_ else []
            )
            return files

        if not all((folder / file.name).stat().size == file.size for file in own or ()):
            own = None
        if (files := to_the_leader(own)) is not None:
            return files
        shares = _shares_by_index(self._small_file(INDEX), self._size) if self._commit else None
        shares = attempt.round("index", shares, split=_split)
        if shares is None:
            return None
        share = shares.get(self._index, {})
        return to_the_leader([read_back(folder / name, records) for name, records in share.items()])

    def _switch(
        self, files: Files, nan: str | None, on_commit: OnCommit, may_rename: bool
    ) -> _Orders:
        """Seal the save and switch it in, on the leader. Returns what is left to do."""
        commit, new = self._leader, [file.name for file in files or ()]
        retire = self._seal(files, nan)
        if self._manifest:
            self._put_manifest(*self._manifest, new)
        old = [] if files is None else commit.old_files(new)
        try:
            commit.switch(retire, on_commit)
        except Exception as error:
            raise NotRetryable from error
        orders = _Orders(Garbage(old))
        has_tag = any(layout.stock_name(name) != name for name in new)
        try:
            left = commit.sweep(on_commit())
            orders = _Orders(left._replace(files=sorted({*old, *left.files})))
            if has_tag and may_rename and commit.may_take_stock_names:
                self._renamed_small_files = stock_names.small_files(commit)
                commit.stage.account_for("")
                return orders._replace(to_rename=new)
        except Unknown as unknown:
            warn_once("%r: its data files keep their tag: %s", str(commit.destination), unknown)
        except OSError as error:
            self._warn(error)
        return orders

    def _seal(self, files: Files, nan: str | None) -> list[str]:
        """Put the small files into the stage, with the seal. Returns the old ones to remove."""
        request, pickled = self._request, self._small_file(INDEX)
        small, retire = {}, []
        if request.format.has_marker:
            retire.append(MANIFEST)
            small[MARKER] = self._drafts.get(MARKER) or (self._destination / MARKER).read()
            if index.COMMON_KEY in pickled and COMMON not in self._drafts:
                retire.append(COMMON)  # It would be loaded in place of the state in the index.
            elif common := self._small_file(COMMON):
                small[COMMON] = seal.stamped(common, self._id)
        checksums = {name: Checksum.of(data) for name, data in {INDEX: pickled, **small}.items()}
        ending = b""
        try:
            if files is None or not index.is_one_pickle(pickled):
                raise Unknown("its index is not one that we know")
            if key := self._tensor_with_gap:
                raise Unknown(f"no rank has saved a part of {key!r}")
            ending = Seal(
                self._id, time.time(), self._size, self._lineage, checksums, seal.by_name(files),
                nan, request.parts,
            ).encode(len(pickled))  # fmt: skip
        except Unknown as error:
            warn_once("%r is saved, but not sealed: %s", str(request.folder), error)
        if self._has_third_party:
            self._leader.adopt_other_drafts()
        if pickled:
            self._leader.put(INDEX, pickled, ending)
        for name, data in small.items():
            self._leader.put(name, data)
        return retire

    def _put_manifest(
        self, write: WriteInto, hash_file: Callable[[str], str], data_files: list[str]
    ) -> None:
        # Upstream hashes one folder, and the destination still holds the old checkpoint.
        manifest = json.loads(self._leader.draft(MANIFEST, write))
        for file in (self._destination / name for name in data_files):
            if file.exists():  # Stock, too, sees only what is on the leader's disk.
                manifest["files"][file.name] = hash_file(str(file))
        self._leader.put(MANIFEST, json.dumps(manifest, indent=2).encode())

    # Cleaning up

    def _take_stock_names(self, own: Sequence[str], attempt: Attempt) -> None:
        def switch_index() -> None:
            while self._renamed_small_files:
                self._leader.replace(*self._renamed_small_files.pop(0))

        is_linked = self._try(lambda: self.data_files.link_to_stock_names(own))
        if not attempt.round("linked", is_linked, min):
            return
        # After a failure either index may be in place, so both names have to stay.
        if attempt.round("renamed", self._try(switch_index), min):
            self._try(lambda: self.data_files.delete(own))
            self._has_renamed_files = True

    def steps_to_discard(self) -> list[Callable[[Any], object]]:
        """List the steps that remove a save, once every rank has stopped writing.

        All ranks end a step before the next, which is given what one of them has returned.
        """

        def give_up_claim(_: None) -> Garbage | None:
            return self._commit.abort() if self._commit else None

        def delete_files(garbage: Garbage | None) -> str | None:
            return None if garbage is not None and self._delete(garbage) else "the stage stays"

        def remove_stage(objection: str | None) -> None:
            if self._commit and not objection:
                self._commit.end()

        return [give_up_claim, delete_files, remove_stage]

    def give_up(self, attempt: Attempt) -> None:
        """Discard a save that has not failed. This is a collective."""
        result = attempt.round("stopped")
        for step in self.steps_to_discard():
            own = None
            try:
                own = step(result)
            except OSError as error:
                self._warn(error)
            result = attempt.round("cleaned", own)

    def _delete(self, garbage: Garbage) -> bool:
        """Delete this rank's share of the garbage. Returns whether that has worked."""
        if (files := self._data_files) is None:
            return not garbage.files
        if (own := self._named_after(self._own_rank, garbage.files)) or self._commit:
            return self._try(lambda: files.delete(own))
        hint = self._request.hint
        return self._try(lambda: files.delete_unlisted(self._index, garbage.tags, hint))

    @property
    def _own_rank(self) -> range:
        return range(self._index, self._index + 1)

    def _named_after(self, ranks: range, names: Collection[str]) -> list[str]:
        return [name for name in names if layout.writer_of(name) % self._size in ranks]

    def _share_for(self, message: _Claim | _Orders | None, ranks: range) -> object:
        """Cut the lists of files in the leader's message down to what these ranks need."""
        if message is None:
            return None
        if isinstance(message, _Orders) and message.to_rename is not None:
            message = message._replace(to_rename=self._named_after(ranks, message.to_rename))
        files = self._named_after(ranks, message.garbage.files)
        return message._replace(garbage=message.garbage._replace(files=files))

    def _try(self, step: Callable[[], object]) -> bool:
        """Take a step of the clean-up. Returns whether it has worked."""
        try:
            step()
        except OSError as error:
            self._warn(error)
            return False
        return True

    def _warn(self, error: OSError) -> None:
        self._has_failed_to_clean_up = True
        place = str(self._request.folder)
        logger.warning("rank %d: saving %r: cannot clean up: %s", rank(), place, error)


def _join(first: Files, second: Files) -> Files:
    return None if first is None or second is None else first + second


def _split(shares: Shares | None, ranks: range) -> Shares | None:
    return None if shares is None else {each: shares[each] for each in ranks if each in shares}


def _shares_by_index(pickled: bytes, world: int) -> Shares | None:
    """Give each file in an index to the rank that it is named after, which sees its true size."""
    if not index.is_one_pickle(pickled):
        return None
    try:
        # With its real classes, as a load will read it. This save has just written it.
        entries = index.entries(pickle.loads(pickled))
    except (pickle.UnpicklingError, Unknown):
        return None
    shares: Shares = {}
    for entry in entries:
        if not entry.file:
            raise ValueError(
                f"the index lists {entry.key!r}, but no file holds a part of it: a writer has"
                " failed without saying so"
            )
        share = shares.setdefault(layout.writer_of(entry.file) % world, {})
        share.setdefault(entry.file, []).append((entry.offset, entry.length))
    return shares


def read_back(file: StoragePath, records: Iterable[tuple[int, int]]) -> SealedFile:
    """Measure and sync a file of another writer's, given each record's offset and length."""
    cuts = {0}
    for offset, length in records:
        cuts |= {offset, offset + length}
    source = file.source()
    if source.size < max(cuts):
        raise EOFError(f"{str(file)!r} has {source.size} bytes, but the index needs {max(cuts)}")
    spans = list(itertools.pairwise(sorted({*cuts, source.size})))
    crcs = [source.crc(start, end - start) for start, end in spans]
    file.sync()  # Upstream syncs without a flush.
    return SealedFile.of(file.name, [end - start for start, end in spans], crcs)
