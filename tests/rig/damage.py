"""Damages a checkpoint as storage does. Each function returns the name of the file."""

import os
import pickle
import re
import resource
import signal
from contextlib import contextmanager

import psutil


def shard(path):
    """The last rank's largest."""
    return max(
        path.glob("*.distcp"), key=lambda each: (each.name.split("_")[2], each.stat().st_size)
    )


def zero(path, key=None):
    """4 KiB in the middle of the last chunk of that tensor, or of the largest record."""
    found = places_in_index(path)
    if key:
        place = found[max((name for name in found if name.fqn == key), key=lambda n: n.offset)]
    else:
        place = max(found.values(), key=lambda each: each.length)
    with open(path / place.relative_path, "r+b") as stream:
        stream.seek(place.offset + place.length // 128 * 64)
        stream.write(bytes(4096))
    return place.relative_path


def flip(file, at=-3, bit=4):
    data = bytearray(file.read_bytes())
    data[at] ^= bit
    file.write_bytes(data)
    return file.name


def zero_file(file):
    with open(file, "r+b") as stream:
        stream.seek(file.stat().st_size // 2)
        stream.write(bytes(4096))


def places_in_index(path):
    return pickle.loads((path / ".metadata").read_bytes()).storage_data


def unseal(path):
    """Rewrite the index, as a person's script does."""
    (path / ".metadata").write_bytes(pickle.dumps(pickle.loads((path / ".metadata").read_bytes())))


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


def mutated(data, dice):
    data = bytearray(data)
    for _ in range(dice.choice([1, 1, 2, 6])):
        at, size = dice.randrange(len(data) + 1), dice.choice([1, 2, 4, 8, 64])
        fill = dice.choice([bytes(size), b"\xff" * size, dice.randbytes(size), b""])
        data[at : at + dice.choice([size, size, size, 0])] = fill
    return bytes(data)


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


def largest_key(path, prefix):
    found = places_in_index(path)
    names = (name for name in found if name.fqn.startswith(prefix))
    return max(names, key=lambda name: found[name].length).fqn
