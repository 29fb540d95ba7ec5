"""Lets several threads fill one file of a file system in memory, such as /dev/shm.

There a write is a copy, and the kernel lets only one write to a file run at a time. Copies into a
mapping of the file can overlap. The kernel makes those too, so that a full file system or a file
that someone has cut short is an error, and not a SIGBUS.
"""

import ctypes
import mmap
import os
from collections.abc import Sequence

from .paths import Buffer

_TMPFS = 0x01021994
_STATFS_WORDS = 32
_MAX_BUFFERS = os.sysconf("SC_IOV_MAX")

_libc = ctypes.CDLL(None)


def is_in_memory(descriptor: int) -> bool:
    status = (ctypes.c_long * _STATFS_WORDS)()  # The first is the type of the file system.
    return _libc.fstatfs(descriptor, status) == 0 and bool(status[0] == _TMPFS)


def copy_into(descriptor: int, offset: int, parts: Sequence[Buffer]) -> bool:
    """Put these at an offset of a file that is long enough already. Returns whether it worked."""
    start = offset - offset % mmap.PAGESIZE
    try:
        # A mapping needs the right to read.
        with open(f"/proc/self/fd/{descriptor}", "r+b", buffering=0) as file:
            mapping = mmap.mmap(file.fileno(), offset - start + sum(map(len, parts)), offset=start)
    except (OSError, ValueError):
        return False
    with mapping:
        target = _address(memoryview(mapping)) + offset - start
        for first in range(0, len(parts), _MAX_BUFFERS):
            some = [part for part in parts[first : first + _MAX_BUFFERS] if len(part)]
            if not _copy(some, target):
                return False
            target += sum(map(len, some))
    return True


def _copy(parts: Sequence[Buffer], target: int) -> bool:
    size, word = sum(map(len, parts)), ctypes.c_size_t
    sources = [each for part in parts for each in (_address(part), len(part))]
    # Each is an array of struct iovec, and its length.
    local = (word * len(sources))(*sources), word(len(parts))
    remote = (word * 2)(target, size), word(1)
    return bool(_libc.process_vm_writev(os.getpid(), *local, *remote, word(0)) == size)


def _address(part: Buffer) -> int:
    if isinstance(part, bytes):
        return ctypes.cast(ctypes.c_char_p(part), ctypes.c_void_p).value or 0
    return ctypes.addressof(ctypes.c_char.from_buffer(part))
