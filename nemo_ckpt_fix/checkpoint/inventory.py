"""Brings the size and the CRCs of every rank's data files to the leader, for the seal."""

import os
import pickle
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..distributed.attempt import Attempt
from ..errors import Unknown
from ..format import index, layout
from ..format.seal import SealedFile
from ..storage import durable, sealing
from ..storage.sealing import Folder
from ..storage.source import refresh
from ..storage.stage import exists

#: By rank and file, the offset and the length of each record.
Shares = dict[int, dict[str, list[tuple[int, int]]]]


def gather(
    folder: Folder, written: Sequence[SealedFile] | None, attempt: Attempt
) -> list[SealedFile] | None:
    """Return all data files on the leader, or None if they cannot be known. A collective.

    `written` is what this rank's job wrote. If a rank has no job, or one of its files has changed
    since, the index says what the files hold, and they are read back.
    """
    as_written = written is not None and all(_is_as_written(folder, file) for file in written)
    files = _to_the_leader(list(written or ()) if as_written else None, attempt)
    if files is not None:
        return files
    shares = _shares(folder, attempt.root.size) if attempt.root.index == 0 else None
    shares = attempt.round("index", shares, split=_split)
    if shares is None:
        return None
    own = []
    for name, records in shares.get(attempt.root.index, {}).items():
        if not folder.open_remote and not exists(path := Path(folder.path, name)):
            if folder.is_live:  # The ranks may share no directory, and another may have the file.
                continue
            raise FileNotFoundError(f"{str(path)!r} is not there: was the directory deleted?")
        own.append(sealing.read_back(folder, name, records))
        if not folder.open_remote:
            durable.sync(os.path.join(folder.path, name))
    return _to_the_leader(own, attempt)


def _is_as_written(folder: Folder, file: SealedFile) -> bool:
    if folder.open_remote:
        return True
    path = os.path.join(folder.path, file.name)
    with suppress(FileNotFoundError):
        if durable.with_retries(lambda: os.stat(path), path).st_size == file.size:
            return True
    refresh(path)  # So that reading it back is a second look.
    return False


def _to_the_leader(own: list[SealedFile] | None, attempt: Attempt) -> list[SealedFile] | None:
    """Return None on all ranks if any gives None. Otherwise only the leader gets the files."""

    def merge(
        first: list[SealedFile] | None, second: list[SealedFile] | None
    ) -> list[SealedFile] | None:
        return None if first is None or second is None else first + second

    files: list[SealedFile] | None = attempt.round(
        "files", own, merge, lambda whole, _: None if whole is None else []
    )
    return files


def _shares(folder: Folder, world: int) -> Shares | None:
    """Give each file to the rank that it is named after: that one sees its true size."""
    try:
        with folder.open(layout.INDEX) as stream:
            # With its real classes, as a load will read it. This save has just written it.
            entries = index.entries(pickle.load(stream))
    except (FileNotFoundError, pickle.UnpicklingError, Unknown):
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
