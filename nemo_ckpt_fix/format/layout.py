"""The files in a checkpoint directory: their names, which are its own, and their size limits."""

import errno
import itertools
import posixpath
import re
from collections.abc import Iterable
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
#: In a run, followed by the name of a step that its framework has asked to delete.
SPARED_PREFIX = ".nemo_ckpt_fix.spared."
#: Of no use to the checkpoint that replaces theirs. Release 0.3.0 wrote the last.
LEFTOVERS = (f"{INDEX}.tmp", NOTE, ".nemo_ckpt_fix.abandoned.json")
#: A checkpoint's own files, other than its data files.
SMALL_FILES = (MARKER, INDEX, COMMON, MANIFEST, *LEFTOVERS)

_TAG_DIGITS = 12
_DATA_FILE = re.compile(rf"([^/]*)__(\d+)_(\d{{{_TAG_DIGITS}}}(?=\d))?\d+\.distcp")
_INDEX_OF_A_RANK = re.compile(r"__\d+" + re.escape(INDEX))
_SHARD = re.compile(r"shard-(\d+)-model-\d+-of-\d+\.safetensors")
_STAGE = re.compile(re.escape(STAGE_PREFIX) + "[0-9a-f]{16}")


class Format(NamedTuple):
    """What a save and a load have to know about a kind of checkpoint."""

    #: The ranks write one directory, with an index. If not, each rank's files stand by themselves.
    has_index: bool
    #: The marker, and not the index, says that it is complete. Other small files go with it.
    has_marker: bool


#: torch.distributed.checkpoint's own, which Megatron calls torch_dcp or fsdp_dtensor.
TORCH = Format(has_index=True, has_marker=False)
#: Megatron's torch_dist.
MEGATRON = Format(has_index=True, has_marker=True)
#: nvidia-resiliency-ext's local checkpoints.
LOCAL = Format(has_index=False, has_marker=False)
#: Sharded safetensors, as torch's HuggingFaceStorageWriter and Automodel's write them.
SHARDS = Format(has_index=False, has_marker=False)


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


def stock_name(name: str) -> str:
    """Return a file's name without the tag of its save, if it has one."""
    match = _DATA_FILE.fullmatch(name)
    return name[: match.start(3)] + name[match.end(3) :] if match and match[3] else name


def indexes_of_ranks(names: Iterable[str]) -> list[str]:
    """Pick the indexes that torch writes with use_collectives=False, one for each rank."""
    return sorted(filter(_INDEX_OF_A_RANK.fullmatch, names))


def shards(names: Iterable[str]) -> list[str]:
    """Pick the files of sharded safetensors. Those of a consolidated export have other names."""
    return sorted(filter(_SHARD.fullmatch, names))


def writer_of(name: str) -> int:
    """Return the rank that a data file is named after, or 0."""
    if shard := _SHARD.fullmatch(name):
        return int(shard[1]) - 1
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


def files_with_tags(names: list[str], tags: set[str], hint: str) -> list[str]:
    """Pick the data files that saves with these tags have written.

    Without a tag, only the count from 0 tells a rank's files from others that merely look alike.
    """
    files = data_files(names, hint)
    found = [name for name, parts in files.items() if parts.tag and parts.tag in tags]
    for rank in sorted({parts.rank for parts in files.values()}) if "" in tags else ():
        for number in itertools.count():
            numbered = {DataName(prefix, rank, "").numbered(number) for prefix in ("", hint)}
            if not numbered & files.keys():
                break
            found += sorted(numbered & files.keys())
    return found


def own_files(names: list[str]) -> list[str]:
    """Pick the files that a distributed save has written, or that we have put beside those."""
    small = (name for name in names if name in SMALL_FILES)
    return [*small, *indexes_of_ranks(names), *data_files(names), *shards(names)]


_MIB, _GIB = 1 << 20, 1 << 30

#: How large each file may be that is read whole, by us or by upstream. Data files have no limit.
_SIZE_LIMITS = {
    INDEX: 16 * _GIB,
    COMMON: 16 * _GIB,
    MANIFEST: 256 * _MIB,
    MARKER: _MIB,
    NOTE: _MIB,
    "commit.json": 64 * _MIB,
    "latest_checkpointed_iteration.txt": _MIB,
    "latest_train_state.pt": 64 * _MIB,
    "train_state.pt": 64 * _MIB,
    "run_config.yaml": 64 * _MIB,
    "args.json": 64 * _MIB,
    "ckpt_contents.json": 64 * _MIB,
    "fsdp_config.json": 64 * _MIB,
    "io.json": 64 * _MIB,
    "training_info.json": 64 * _MIB,
    "trainer_state.json": _GIB,
    "LATEST.txt": _MIB,
}


class Refused(OSError):
    """A file is past its limit, or is no regular file. That proves nothing about its checkpoint."""


def check_size_limit(path: str, size: int) -> None:
    """Raise Refused if a file of that name must not have that size."""
    name = posixpath.basename(path)
    kind = INDEX if _INDEX_OF_A_RANK.fullmatch(name) else name
    limit = _MIB if name.startswith(SPARED_PREFIX) else _SIZE_LIMITS.get(kind)
    if limit is not None and size > limit:
        text = f"it has {size:,} bytes, and the limit for such a file is {limit // _MIB:,} MiB"
        raise Refused(errno.EFBIG, text, path)
