"""Damages a checkpoint as storage does. Each function returns the name of the file."""

import os
import re
import resource
import signal
from contextlib import contextmanager

import psutil

from nemo_ckpt_fix.format import index


def shard(path):
    """The last rank's largest."""
    return max(
        path.glob("*.distcp"), key=lambda each: (each.name.split("_")[2], each.stat().st_size)
    )


def zero(path, key=None):
    """4 KiB in the middle of the last chunk of that tensor, or of the largest record."""
    entries = [each for each in index.read(path) if each.key == key]
    entry = (
        max(entries, key=lambda each: each.at)
        if key
        else max(index.read(path), key=lambda each: each.length)
    )
    with open(path / entry.file, "r+b") as stream:
        stream.seek(entry.offset + entry.length // 128 * 64)
        stream.write(bytes(4096))
    return entry.file


def cut(path):
    return cut_file(shard(path))


def cut_file(file):
    os.truncate(file, file.stat().st_size // 2)
    return file.name


def flip_in(path, needle):
    (file,) = [each for each in path.iterdir() if needle in each.read_bytes()]
    data = bytearray(file.read_bytes())
    data[data.index(needle) + 5] ^= 2
    file.write_bytes(data)
    return file.name


def places(data, count, choose):
    """Offsets all over a file, half of them near zip headers, which are little of it."""
    headers = [found.start() for found in re.finditer(rb"PK[\x01-\x07][\x02-\x08]", data)]
    for number in range(count):
        near = number % 2 and headers
        at = choose.choice(headers) + choose.randrange(100) if near else choose.randrange(len(data))
        yield min(at, len(data) - 1)


@contextmanager
def capped(mib, seconds):
    """In a forked process: more memory than that is a MemoryError, and more CPU time its death."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    used = psutil.Process().memory_info().data
    resource.setrlimit(resource.RLIMIT_DATA, (used + (mib << 20), limits[1]))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, limits)
