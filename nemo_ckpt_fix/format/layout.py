"""The names in a checkpoint directory, and which of them are provably a checkpoint's own."""

import re
from pathlib import Path

#: Megatron calls a directory complete exactly when it holds this file.
MARKER = "metadata.json"
INDEX = ".metadata"
COMMON = "common.pt"
STAGE_PREFIX = ".nemo_ckpt_fix."
#: Says that a load has proved this checkpoint damaged.
NOTE = ".nemo_ckpt_fix.damaged.json"
#: A checkpoint's own files, other than its shards.
SMALL_FILES = (MARKER, INDEX, f"{INDEX}.tmp", COMMON, "integrity.json", NOTE)

_SHARD = re.compile(r"(.*)__(\d+)_\d+\.distcp")
_STAGE = re.compile(re.escape(STAGE_PREFIX) + "[0-9a-f]{16}")


def is_shard(name: str) -> bool:
    return _SHARD.fullmatch(name) is not None


def stages(names: list[str]) -> list[str]:
    return sorted(name for name in names if _STAGE.fullmatch(name))


def writer_of(name: str) -> int:
    """The rank that a shard is named after, or 0."""
    match = _SHARD.fullmatch(name)
    return int(match[2]) if match else 0


def own_files(folder: Path, names: list[str], hint: str = "") -> list[str]:
    """The names that a save wrote. Anything else in the directory belongs to someone else."""
    prefixes = {name: match[1] for name in names if (match := _SHARD.fullmatch(name))}
    index = b""
    # "backup__0_0.distcp" may be a user's copy, or a shard under a separation hint. The index
    # knows; searching its bytes spares us unpickling it.
    if any(prefixes.values()) and INDEX in names:
        index = (folder / INDEX).read_bytes()
    shards = [n for n, prefix in prefixes.items() if prefix in ("", hint) or n.encode() in index]
    return [name for name in names if name in SMALL_FILES] + shards
