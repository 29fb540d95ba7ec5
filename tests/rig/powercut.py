"""Every state in which a kill or a power cut could leave a directory, from watching real calls.

The model asks little of storage. A rename is atomic. A change to a directory lasts for certain
only once that directory is synced; until then any subset of such changes may last. A file holds
what it held when it was last synced, or else nothing.
"""

import itertools
import os
import random
import threading
from pathlib import Path

from rig import faults

_MAX_SUBSETS = 32


class Recorder:
    """Make it in a forked process. What is in `root` by then counts as synced."""

    def __init__(self, root):
        self._root, self._lock, self._on = Path(root), threading.Lock(), True
        self._held, self._is_directory, self._changes, self._moments = {}, {}, [], []
        self._top = self._identify(self._root)
        self._first = self._entries = self._scan(self._root)
        self._synced = {each: self._read(each) for each in self._held}
        self._lasting = set()
        faults.on_storage(root, self._step)

    def _identify(self, path):
        inode = os.lstat(path).st_ino
        if inode not in self._held:  # Kept open, so that the number is not given out again.
            self._held[inode], self._is_directory[inode] = os.open(path, os.O_RDONLY), path.is_dir()
        return inode

    def _scan(self, folder):
        found = {}
        for path in folder.iterdir():
            found[self._identify(folder), path.name] = self._identify(path)
            found |= self._scan(path) if path.is_dir() else {}
        return found

    def _read(self, inode):
        if self._is_directory[inode]:
            return None
        status = os.fstat(self._held[inode])
        return os.pread(self._held[inode], status.st_size, 0), status.st_mtime_ns

    def _step(self, verb, path):
        with self._lock:
            if not self._on:
                return
            now = self._scan(self._root)
            moved = {
                k: now.get(k) for k in {*now, *self._entries} if now.get(k) != self._entries.get(k)
            }
            self._entries = now
            self._changes += [moved] if moved else []
            self._moments.append((len(self._changes), frozenset(self._lasting), dict(self._synced)))
            if verb == "fsync":
                inode = self._identify(Path(path))
                self._synced[inode] = self._read(inode)
                self._lasting |= {
                    number
                    for number, change in enumerate(self._changes)
                    if any(folder == inode for folder, _ in change)
                }

    def states(self):
        """Stop watching. Yields each distinct tree, and whether the watched code had ended."""
        self._step("end", None)
        self._on, seen, dice = False, set(), random.Random(0)
        for moment, (count, lasting, synced) in enumerate(self._moments, 1):
            pending = [number for number in range(count) if number not in lasting]
            choices = list(itertools.product((0, 1), repeat=min(len(pending), 5)))
            if 2 ** len(pending) > _MAX_SUBSETS:
                choices = [[dice.randrange(2) for _ in pending] for _ in range(_MAX_SUBSETS)]
                choices += [[0] * len(pending), [1] * len(pending)]
            for choice in choices:
                entries = dict(self._first)
                for number in sorted({*lasting, *itertools.compress(pending, choice)}):
                    entries |= self._changes[number]
                state = self._tree(self._top, entries, synced), moment == len(self._moments)
                if state not in seen:
                    seen.add(state)
                    yield state

    def _tree(self, folder, entries, synced):
        return frozenset(
            (
                name,
                self._tree(inode, entries, synced)
                if self._is_directory[inode]
                else synced.get(inode, (b"", 0)),
            )
            for (parent, name), inode in entries.items()
            if parent == folder and inode is not None
        )


def restore(tree, folder):
    folder.mkdir()
    for name, content in tree:
        if isinstance(content, frozenset):
            restore(content, folder / name)
        else:
            (folder / name).write_bytes(content[0])
            os.utime(folder / name, ns=(content[1], content[1]))
    return folder


def complete_files(folder):
    """The directory's files if stock Megatron would call it complete, or else None."""
    if not (folder / "metadata.json").exists():
        return None
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
