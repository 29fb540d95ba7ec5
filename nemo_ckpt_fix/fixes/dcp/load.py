"""torch.distributed.checkpoint's load, and its FileSystemReader within any load of ours."""

import functools
import inspect
import sys
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import FileSystemReader, StorageReader
from torch.distributed.checkpoint.filesystem import FileSystem

from ... import log
from ...checkpoint.calls import collector_running
from ...checkpoint.load import Load, current
from ...dcp.common import folder_of, is_clients, plan_and_planner
from ...dcp.reader import NotingProgress, reading_ranges
from ...distributed.attempt import Attempt
from ...distributed.lockstep import ALONE
from ...patching import gates
from ...progress import STORAGE
from .. import catalog
from . import third_party

_CACHING_READERS = (
    "megatron.core.dist_checkpointing.strategies.cached_metadata_filesystem_reader",
    "nvidia_resiliency_ext.checkpointing.async_ckpt.cached_metadata_filesystem_reader",
)

#: The version of the checkpoint that was read last.
_index_of: object = None


def reader_gate(module: ModuleType) -> None:
    gates.need_parameters(StorageReader.read_data, "plan planner")
    words = gates.words(FileSystemReader.set_up_storage_reader)
    gates.need(words, "storage_data", FileSystemReader.__name__)


def gate(module: ModuleType) -> None:
    reader_gate(module)
    wanted = "state_dict storage_reader process_group no_dist planner"
    gates.need_parameters(module.state_dict_loader._load_state_dict, wanted)
    gates.need(dir(dist.distributed_c10d._world), "pg_map", "torch's registry of groups")


def load_state_dict(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    given = gates.bind(wrapped, args, kwargs).arguments
    reader, state = given["storage_reader"], given["state_dict"]
    is_megatrons = type(given["planner"]).__module__.startswith("megatron.core.dist_checkpointing.")
    if is_megatrons or not _reads_an_index(reader):
        return wrapped(*args, **kwargs)
    folder, before = folder_of(reader), dict(state)

    def once(attempt: Attempt | None) -> Any:
        if attempt and attempt.number:  # Some planners fill an empty dict, and insist on one.
            state.clear()
            state.update(before)
        check_index()
        with reading_ranges(reader, folder):
            return wrapped(*args, **kwargs)

    load = Load(folder, folder, leaves_notes=catalog.is_chosen(catalog.RESUME))
    return load.run(once, ALONE if given["no_dist"] else given["process_group"])


def _reads_an_index(reader: Any) -> bool:
    """Whether it reads a .metadata file from storage that we know, as Hugging Face's does not."""
    files = getattr(reader, "fs", None)
    if not isinstance(reader, FileSystemReader):
        return False
    owner = next(kind for kind in type(reader).__mro__ if "read_metadata" in vars(kind))
    is_known = owner is FileSystemReader or owner.__module__ in _CACHING_READERS
    return is_known and (type(files) is FileSystem or is_clients(files))


def check_index() -> None:
    """Check the current load's index before upstream unpickles it, or takes it from a cache."""
    global _index_of
    load = current()
    assert load is not None
    # Upstream caches an index by its path alone, for the life of the process.
    if load.version is None or load.version != _index_of:
        for name in _CACHING_READERS:
            reader = getattr(sys.modules.get(name), "CachedMetadataFileSystemReader", None)
            getattr(reader, "clear_metadata_cache", lambda: None)()
        _index_of = load.version
    if load.is_checked:
        load.reader(load.folder)


def set_up_storage_reader(wrapped: Any, reader: Any, args: Any, kwargs: Any) -> Any:
    """Get ahead of whichever read_data it has: another tool's may never call torch's."""
    if current() and not isinstance(inspect.getattr_static(reader, "read_data"), _ReadData):
        own = vars(reader).get("read_data")
        reader.read_data = _ReadData(_read_data, reader, own)
    return wrapped(*args, **kwargs)


class _ReadData(functools.partial[Any]):
    """Of a class of its own, so that a reader that is set up twice is not wrapped twice."""


def _read_data(reader: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    """Take the place of a reader's read_data for one call. `own` was on the object before."""
    del reader.read_data
    if own is not None:
        reader.read_data = own
    if (load := current()) is None:
        return reader.read_data(*args, **kwargs)
    plan, planner = plan_and_planner(*args, **kwargs)
    changes, folder = third_party.reader_changes(reader), folder_of(reader)
    if load.is_checked and (changes or len(args) + len(kwargs) > 2):
        if log.rank() == 0:
            log.warn_once(
                "%s has its own %s, so it reads its own way, once we have checked the records",
                type(reader).__qualname__, ", ".join(changes) or "arguments",
            )  # fmt: skip
        load.reader(folder).check(reader, plan.items)
    elif load.is_checked:
        plan = load.reader(folder).read(reader, plan, planner)
        args, kwargs = (plan, planner), {}
    if not plan.items:
        return reader.read_data(*args, **kwargs)
    args, kwargs = gates.substitute(args, kwargs, planner, NotingProgress(planner, reader, plan))
    try:
        with collector_running(), reading_ranges(reader, folder):
            return reader.read_data(*args, **kwargs)
    finally:
        STORAGE.note()
