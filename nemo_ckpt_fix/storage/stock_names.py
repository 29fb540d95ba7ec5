"""Rewrites a committed save's small files, so that they give its data files stock's names."""

import hashlib
import io
import json
from dataclasses import replace

from ..errors import Unknown
from ..format import index, layout, seal
from ..format.layout import INDEX, MANIFEST
from ..format.seal import Checksum
from .commit import Commit


def small_files(commit: Commit) -> list[tuple[str, bytes]]:
    """List the files to put in place, in order. Raises Unknown if it cannot be done.

    With both names of each data file there, the checkpoint is whole after each of them.
    """
    if commit.staged.keys() - set(layout.SMALL_FILES):
        raise Unknown("another tool has added files, which may name them")
    old = _read_back(commit, INDEX)
    new = _index_without_tag(old, commit.tag)
    if MANIFEST not in commit.staged:
        return [(INDEX, new)]
    manifest = json.loads(_read_back(commit, MANIFEST))
    hashes = {layout.stock_name(name): each for name, each in manifest["files"].items()}
    if hashes.pop(INDEX, None) != hashlib.sha256(old).hexdigest():
        raise Unknown(f"{MANIFEST} is not as we know it")
    # Megatron checks only the files that are listed, so the index is left out while it changes.
    before, after = (
        json.dumps(manifest | {"files": files}, indent=2).encode()
        for files in (hashes, hashes | {INDEX: hashlib.sha256(new).hexdigest()})
    )
    return [(MANIFEST, before), (INDEX, new), (MANIFEST, after)]


def _read_back(commit: Commit, name: str) -> bytes:
    data = (commit.destination / name).read()
    if Checksum.of(data) != commit.staged.get(name):
        raise Unknown(f"{name} has changed since the commit")
    return data


def _index_without_tag(data: bytes, tag: str) -> bytes:
    old = seal.read(io.BytesIO(data))
    if old is None:
        return index.without_tag(data, tag)
    pickled = index.without_tag(data[: old.small_files[INDEX].size], tag)
    files = (each._replace(name=layout.stock_name(each.name)) for each in old.data_files.values())
    checksums = old.small_files | {INDEX: Checksum.of(pickled)}
    new = replace(old, small_files=checksums, data_files=seal.by_name(files))
    return pickled + new.encode(len(pickled))
