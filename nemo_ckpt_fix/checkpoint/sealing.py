"""Seals what a save has written, whoever wrote it."""

import itertools
import pickle
from collections.abc import Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace

from ..distributed.attempt import Attempt
from ..errors import Unknown
from ..format import index, layout, seal
from ..format.layout import COMMON, INDEX, MANIFEST, MARKER
from ..format.seal import Checksum, Seal, SealedFile
from ..log import warn_once
from ..storage.commit import gone
from ..storage.paths import StoragePath
from .transaction import Transaction

#: By rank and file, the offset and the length of each record.
Shares = dict[int, dict[str, list[tuple[int, int]]]]
Files = list[SealedFile] | None

#: For the seal: the files that the calling framework adds to its step and reads when it resumes.
parts: ContextVar[dict[str, bool] | None] = ContextVar("parts", default=None)


def gather(transaction: Transaction, written: Files, attempt: Attempt) -> Files:
    """Return all data files on the leader, or None if they cannot be known. A collective.

    Each rank checks that its own are still there. If one has no job to say what it wrote, or a
    file has changed since, the index says what the files hold, and they are read back.
    """
    folder, leader = transaction.destination, transaction.request.leader

    def to_the_leader(own: Files) -> Files:
        files: Files = attempt.round(
            "files", own, _join, lambda whole, ranks: whole if leader in ranks or not whole else []
        )
        return files

    try:
        if transaction.is_written_twice or not _are_as_written(transaction, written or ()):
            written = None
        if (files := to_the_leader(written)) is not None:
            return files
        shares = _shares(transaction, attempt.root.size) if transaction.commit else None
        shares = attempt.round("index", shares, split=_split)
        if shares is None:
            return None
        own = shares.get(attempt.root.index, {})
        return to_the_leader([read_back(folder / name, records) for name, records in own.items()])
    except FileNotFoundError as error:
        raise gone(folder) from error


def _join(first: Files, second: Files) -> Files:
    return None if first is None or second is None else first + second


def _are_as_written(transaction: Transaction, files: Sequence[SealedFile]) -> bool:
    return all((transaction.destination / file.name).stat().size == file.size for file in files)


def _written(transaction: Transaction, name: str) -> bytes | None:
    """Return a small file of this save. Code that we do not wrap has written it in place."""
    with suppress(FileNotFoundError):
        return transaction.drafts.get(name) or (transaction.destination / name).read()
    return None


def _shares(transaction: Transaction, world: int) -> Shares | None:
    """Give each file to the rank that it is named after: that one sees its true size."""
    pickled = _written(transaction, INDEX) or b""
    if not _is_one_pickle(pickled):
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


def _split(shares: Shares | None, ranks: range) -> Shares | None:
    return None if shares is None else {rank: shares[rank] for rank in ranks if rank in shares}


def _is_one_pickle(data: bytes) -> bool:
    """Only a pickle is known to be read no further than its end."""
    return data.startswith(pickle.PROTO) and data.endswith(pickle.STOP)


def stage(transaction: Transaction, files: Files, header: Seal) -> list[str]:
    """Put the small files into the stage, sealed, on the leader. Returns old ones to remove."""
    commit, pickled = transaction.commit, _written(transaction, INDEX) or b""
    assert commit is not None
    small, retire = {}, []
    if transaction.request.has_marker:
        retire.append(MANIFEST)
        small[MARKER] = transaction.drafts.get(MARKER) or (transaction.destination / MARKER).read()
        if index.COMMON_KEY in pickled and COMMON not in transaction.drafts:
            retire.append(COMMON)  # It would be loaded in place of the state in the index.
        elif common := _written(transaction, COMMON):
            small[COMMON] = seal.stamped(common, header.id)
    checksums = {name: Checksum.of(data) for name, data in {INDEX: pickled, **small}.items()}
    ending = b""
    try:
        if files is None or not _is_one_pickle(pickled):
            raise Unknown("its index is not one that we know")
        if key := transaction.tensor_with_gap:
            raise Unknown(f"no rank has saved a part of {key!r}")
        whole = replace(header, small_files=checksums, data_files=seal.by_name(files))
        ending = whole.encode(len(pickled))
    except Unknown as error:
        warn_once("%r is saved, but not sealed: %s", str(transaction.request.folder), error)
    if transaction.has_third_party:
        commit.adopt_other_drafts()
    if pickled:
        commit.put(INDEX, pickled, ending)
    for name, data in small.items():
        commit.put(name, data)
    return retire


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
