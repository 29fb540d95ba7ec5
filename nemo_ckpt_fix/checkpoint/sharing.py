"""Is the destination one directory that all ranks see, and see each other's files in?

Names cannot tell: one path may be each node's own disk, and two paths one mount. So the leader
makes a folder there, every rank looks for it, and two answer with a file that the leader looks for.
"""

import errno
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..distributed.attempt import Attempt
from ..storage import destination, durable
from ..storage.stage import Stage

_BLIND = "rank {} does not see what rank {} has written there"
_NO_FOLDERS = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP)


def obstacle(place: Path, attempt: Attempt, make_room: Callable[[], object]) -> str:
    """Why a save there cannot be staged, or "". The same on every rank."""
    root = attempt.root
    probe, leads = Stage(place, destination.new_name()), root.index == 0
    # Whether ranks fill one node after another or take them in turn, one of these is elsewhere.
    witnesses = {1, root.size - 1} & set(range(1, root.size))
    try:
        made = (probe.name, _make(probe, make_room)) if leads else None
        name, problem = attempt.round("probe", made)
        if problem:
            return str(problem)
        folder, blind = place / name, None
        if not leads and not _sees(folder):
            blind = _BLIND.format(root.rank, root.ranks[0])
        elif root.index in witnesses:
            with suppress(FileNotFoundError, PermissionError):  # The leader will miss the answer.
                durable.with_retries((folder / str(root.index)).touch, folder)
        blind = attempt.round("answer", blind)
        for index in witnesses if leads else ():
            if not blind and not _sees(folder / str(index)):
                blind = _BLIND.format(root.rank, root.ranks[index])
        if problem := attempt.round("shared", blind):
            if root.index in witnesses:  # The leader cannot remove what it does not see.
                shutil.rmtree(folder, ignore_errors=True)
            attempt.round("unshared")
        return problem or ""
    finally:
        if leads:
            shutil.rmtree(probe.root, ignore_errors=True)


def _make(probe: Stage, make_room: Callable[[], object]) -> str:
    os.stat(probe.destination)
    try:
        os.mkdir(probe.root)
    except OSError as error:
        if error.errno in _NO_FOLDERS:
            return f"no folder can be made there ({error.strerror})"
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        make_room()
        os.mkdir(probe.root)
    os.listdir(probe.root)  # A mount that caches listings must do so before the answers come.
    return ""


def _sees(path: Path) -> bool:
    for _ in range(2):
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            durable.with_retries(lambda: os.stat(path), path)
            return True
        # NFS remembers that a name was absent until its directory is opened again.
        for parent in reversed(path.parents[:2]):
            with suppress(OSError):
                os.close(os.open(parent, os.O_RDONLY))
    return False
