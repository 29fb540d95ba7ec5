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
    """Why a save there cannot be staged, or "". Only the leader's answer is whole."""
    root = attempt.root
    probe, problem = Stage(place, destination.new_name()), ""
    # Whether ranks fill one node after another or take them in turn, one of these is elsewhere.
    witnesses = {1, root.size - 1} & set(range(1, root.size))
    try:
        if root.index == 0:
            problem = _make(probe, make_room)
        name, problem = attempt.round("probe", (probe.name, problem) if root.index == 0 else None)
        if problem:
            return str(problem)
        folder, blind = place / name, None
        if root.index and not _sees(folder):
            blind = _BLIND.format(root.rank, root.ranks[0])
        elif root.index in witnesses:
            durable.with_retries((folder / str(root.index)).touch, folder)
        problem = attempt.round("probed", blind) or ""
        for index in witnesses if root.index == 0 and not problem else ():
            if not _sees(folder / str(index)):
                return (
                    f"rank {root.rank} does not see what rank {root.ranks[index]} has written there"
                )
        return problem
    finally:
        if root.index == 0:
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
