"""The names in a checkpoint directory, and which of them are provably a checkpoint's own."""

import re
from typing import NamedTuple

#: Megatron calls a directory complete exactly when it holds this file.
MARKER = "metadata.json"
#: torch calls it complete when it holds this one.
INDEX = ".metadata"
COMMON = "common.pt"
#: Megatron's hashes of all other files.
MANIFEST = "integrity.json"
STAGE_PREFIX = ".nemo_ckpt_fix."
#: Says that a load has proved this checkpoint damaged.
NOTE = ".nemo_ckpt_fix.damaged.json"
#: Says that a later save, in a step beside this one, does not descend from it.
ABANDONED = ".nemo_ckpt_fix.abandoned.json"
#: Of no use to the checkpoint that replaces theirs.
LEFTOVERS = (f"{INDEX}.tmp", NOTE, ABANDONED)
#: A checkpoint's own files, other than its data files.
SMALL_FILES = (MARKER, INDEX, COMMON, MANIFEST, *LEFTOVERS)

_TAG_DIGITS = 12
_DATA_FILE = re.compile(rf"([^/]*)__(\d+)_(\d{{{_TAG_DIGITS}}}(?=\d))?\d+\.distcp")
_STAGE = re.compile(re.escape(STAGE_PREFIX) + "[0-9a-f]{16}")


class DataName(NamedTuple):
    """The parts of a data file's name, PREFIX__RANK_TAGNUMBER.distcp."""

    #: Megatron's separation hint. With any other, it may be a user's copy.
    prefix: str
    rank: int
    #: Digits that only one save has, or "" in stock's names.
    tag: str

    def numbered(self, number: int) -> str:
        return f"{self.prefix}__{self.rank}_{self.tag}{number}.distcp"


def data_name(name: str) -> DataName | None:
    match = _DATA_FILE.fullmatch(name)
    return match and DataName(match[1], int(match[2]), match[3] or "")


def writer_of(name: str) -> int:
    """Return the rank that a data file is named after, or 0."""
    return parts.rank if (parts := data_name(name)) else 0


def stages(names: list[str]) -> list[str]:
    return sorted(name for name in names if _STAGE.fullmatch(name))


def tag_of_stage(name: str) -> str:
    smallest = 10 ** (_TAG_DIGITS - 1)
    return str(smallest + int(name.removeprefix(STAGE_PREFIX), 16) % (9 * smallest))


def data_files(names: list[str], hint: str = "") -> dict[str, DataName]:
    """Pick the data files that a save has written. Anything else belongs to someone else."""
    found = {name: parts for name in names if (parts := data_name(name))}
    return {name: parts for name, parts in found.items() if parts.prefix in ("", hint)}


def own_files(names: list[str]) -> list[str]:
    return [*(name for name in names if name in SMALL_FILES), *data_files(names)]
