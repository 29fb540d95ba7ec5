"""Whether the host, or this process's cgroup, is short of memory."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMINFO, OWN_CGROUPS, CGROUPS = map(Path, ("/proc/meminfo", "/proc/self/cgroup", "/sys/fs/cgroup"))

#: Memory is short once less than this share of it can be had.
_RESERVE = 0.1
#: By a cgroup's controllers: its files of the limit and the usage, and how its totals' names begin.
_VERSIONS = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def is_short() -> bool:
    return any(available < _RESERVE * total for available, total in (*_host(), *_cgroups()))


def _numbers(file: Path) -> dict[str, int]:
    found = re.findall(r"^(\w+):? +(\d+)", file.read_text(), re.MULTILINE)
    return {name: int(value) for name, value in found}


def _host() -> Iterator[tuple[int, int]]:
    with suppress(OSError, KeyError):
        numbers = _numbers(MEMINFO)
        yield numbers["MemAvailable"], numbers["MemTotal"]


def _cgroups() -> Iterator[tuple[int, int]]:
    """Yield what is available and the limit, for each cgroup that holds us and has one."""
    with suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in _VERSIONS:
                # Slurm limits a parent, and a container sees its own cgroup as the root.
                for each in (own := Path(path.lstrip("/")), *own.parents):
                    yield from _cgroup(CGROUPS / controllers / each, *_VERSIONS[controllers])


def _cgroup(folder: Path, limit: str, usage: str, prefix: str) -> Iterator[tuple[int, int]]:
    with suppress(OSError, ValueError, KeyError):  # A limit of "max" is no number.
        total, used = (int((folder / name).read_text()) for name in (limit, usage))
        numbers = _numbers(folder / "memory.stat")
        cached = numbers[f"{prefix}active_file"] + numbers[f"{prefix}inactive_file"]
        yield total - used + cached, total
