"""One host's view of shared storage, which remembers the size that a file once had.

    python stale_host.py STORAGE MOUNT kernel|client

With `kernel` the kernel keeps the size, as it does for NFS. With `client` the mount's own process
does, as those of object stores do, and no system call makes it look again.
"""

import functools
import os
import sys
from contextlib import contextmanager

_FIELDS = ("st_mode", "st_nlink", "st_size", "st_uid", "st_gid", "st_atime", "st_mtime", "st_ctime")


def serve(storage, mount, cache):
    import fuse

    def status(path):
        found = os.lstat(storage + path)
        return {name: getattr(found, name) for name in _FIELDS}

    look = functools.cache(status) if cache == "client" else status

    class View(fuse.Operations):
        def getattr(self, path, handle=None):
            return look(path)

        def readdir(self, path, handle):
            return [".", "..", *os.listdir(storage + path)]

        def read(self, path, size, offset, handle):
            with open(storage + path, "rb") as stream:
                return os.pread(stream.fileno(), size, offset)

    fuse.FUSE(View(), mount, foreground=True, ro=True, attr_timeout=600, entry_timeout=600)


@contextmanager
def mounted(storage, mount, cache):
    import subprocess

    import pytest

    from rig.faults import wait_for

    mount.mkdir()
    command = [sys.executable, __file__, storage, mount, cache]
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
