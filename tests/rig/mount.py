"""One host's view of shared storage, as a FUSE mount that caches or lags.

    python mount.py STORAGE MOUNT none|kernel|client|sequential LAG

With `kernel` the kernel remembers sizes, names and their absence, as it does for NFS. With `client`
the mount's own process remembers sizes, as those of object stores do, and no system call makes it
look again. With `sequential` nothing is remembered, but a file can only be written from start to
end. Each create, rename and delete takes LAG seconds, and is listed in MOUNT.changes.
"""

import errno
import functools
import os
import sys
import time
from contextlib import contextmanager

_FIELDS = ("st_mode", "st_nlink", "st_size", "st_uid", "st_gid", "st_atime", "st_mtime", "st_ctime")


def serve(storage, mount, cache, lag):
    import fuse

    def status(path):
        found = os.lstat(storage + path)
        return {name: getattr(found, name) for name in _FIELDS}

    def change(call, path, *more):
        with open(f"{mount}.changes", "a") as changes:
            print(call.__name__, path, file=changes)
        time.sleep(float(lag))
        return call(storage + path, *more)

    look = functools.cache(status) if cache == "client" else status

    class View(fuse.Operations):
        def getattr(self, path, handle=None):
            return look(path)

        def readdir(self, path, handle):
            return [".", "..", *os.listdir(storage + path)]

        def open(self, path, flags):
            return os.open(storage + path, flags)

        def create(self, path, mode):
            return change(os.open, path, os.O_RDWR | os.O_CREAT, mode)

        def read(self, path, size, offset, handle):
            return os.pread(handle, size, offset)

        def write(self, path, data, offset, handle):
            if cache == "sequential" and offset != os.fstat(handle).st_size:
                raise fuse.FuseOSError(errno.EINVAL)
            return os.pwrite(handle, data, offset)

        def truncate(self, path, size, handle=None):
            os.truncate(storage + path, size)

        def release(self, path, handle):
            os.close(handle)

        def rename(self, path, target):
            change(os.rename, path, storage + target)

        mkdir = functools.partial(change, os.mkdir)
        rmdir = functools.partial(change, os.rmdir)
        unlink = functools.partial(change, os.unlink)

    timeouts = dict.fromkeys(["attr_timeout", "entry_timeout", "negative_timeout"], 0)
    if cache in ("kernel", "client"):
        timeouts = dict.fromkeys(timeouts, 600)
    fuse.FUSE(View(), mount, foreground=True, hard_remove=True, big_writes=True, **timeouts)


@contextmanager
def mounted(storage, mount, cache="none", lag=0):
    import subprocess

    import pytest

    from rig.faults import wait_for

    mount.mkdir()
    command = [sys.executable, __file__, storage, mount, cache, str(lag)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            wait_for(lambda: mount.is_mount() or server.poll() is not None)
            if server.poll() is not None:
                pytest.skip(f"needs FUSE: {server.stderr.read().strip().splitlines()[-1]}")
            yield mount
        finally:
            server.terminate()


if __name__ == "__main__":
    serve(*sys.argv[1:])
