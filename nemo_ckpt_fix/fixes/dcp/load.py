"""torch.distributed.checkpoint's load, and its FileSystemReader within any load of ours."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException, FileSystemReader, StorageReader
from torch.distributed.checkpoint.filesystem import FileSystem

from ... import log
from ...checkpoint import left_to_stock
from ...checkpoint.load import Load, current
from ...checkpoint.reader import NotingProgress, reading_ranges
from ...deadlines import STORAGE
from ...distributed.attempt import Attempt
from ...distributed.calls import ALONE, NumberedCall, numbered, shared_group
from ...errors import DamagedCheckpointError, combine
from ...patching import gates
from ...patching.patch import Patch, wraps
from ...patching.wrappers import Call, wrap
from ...storage.paths import locate
from ...undo import Finally, collector_running, overriding
from .. import catalog
from . import known
from .clauses import as_torch_raises, noting_unwrapped
from .known import Owner, folder_of, plan_and_planner

T = TypeVar("T")

#: The version of the checkpoint that was read last.
_index_of: object = None


def _reader_gate(module: ModuleType) -> None:
    gates.need_parameters(StorageReader.read_data, "plan planner")
    words = gates.words(FileSystemReader.set_up_storage_reader)
    gates.need(words, "storage_data", FileSystemReader.__name__)


def _gate(module: ModuleType) -> None:
    _reader_gate(module)
    wanted = "state_dict storage_reader process_group no_dist planner"
    gates.need_parameters(module.state_dict_loader._load_state_dict, wanted)
    gates.need(dir(dist.distributed_c10d._world), "pg_map", "torch's registry of groups")


LOADING, IN_MEGATRON = Patch(_gate), Patch(_reader_gate)


@wraps("state_dict_loader._load_state_dict", LOADING)
def load_state_dict(call: Call) -> object:
    upstream = call.run
    owner = known.owner_of(call)
    if owner is Owner.MEGATRON:
        return upstream()
    with as_torch_raises():
        if owner is Owner.US:
            return _take_over(call.arguments, upstream)
        return _leave_to_stock(call.arguments, upstream)


def _take_over(given: dict[str, Any], upstream: Callable[[], T]) -> T:
    reader, state = given["storage_reader"], given["state_dict"]
    folder, before = folder_of(reader), dict(state)

    def once(attempt: Attempt | None) -> T:
        if attempt and attempt.number:  # Some planners fill an empty dict, and insist on one.
            state.clear()
            state.update(before)
        check_index()
        with reading_ranges(reader, folder), noting_unwrapped():
            return upstream()

    load = Load(folder, folder, leaves_notes=catalog.RESUME in catalog.ENGINE.chosen)
    # A load that fails before it reads would leave ours there, and the reader no longer known.
    with Finally(lambda: vars(reader).pop("read_data", None)):
        return load.run(once, ALONE if given["no_dist"] else given["process_group"])


def _leave_to_stock(given: dict[str, Any], upstream: Callable[[], T]) -> T:
    """Run a load as it is, after the job's earlier saves, and check what it has read."""
    reader = given["storage_reader"]
    path = getattr(reader, "__dict__", {}).get("path")

    def wait_for_saves(call: NumberedCall) -> None:
        call.turn.stock_group = None if given["no_dist"] else shared_group(given["process_group"])
        call.turn.wait(f"loading {str(path)!r}")

    numbered(ALONE, lambda: (path, None), wait_for_saves)
    is_on_a_disk = isinstance(reader, FileSystemReader) and type(reader.fs) is FileSystem
    if not is_on_a_disk or current():
        return upstream()
    read_data, reads_as_stock = reader.read_data, not known.has_changed(reader)

    def read_and_check(call: Call) -> object:
        done = call.run()
        done.wait()
        plan, _ = plan_and_planner(call)
        folder = locate(reader.path)
        left_to_stock.check_what_was_read(reader, folder, plan, reads_as_stock=reads_as_stock)
        return done

    try:
        with overriding(reader, read_data=wrap(read_data, read_and_check)):
            return upstream()
    except CheckpointException as error:  # torch has brought it to every rank.
        for cause, _ in error.failures.values():
            if isinstance(cause, DamagedCheckpointError):
                raise combine(str(cause), cause.ranks, [cause, error]) from error
        raise


def check_index() -> None:
    """Check the current load's index before upstream unpickles it, or takes it from a cache."""
    global _index_of
    load = current()
    assert load is not None
    # Upstream caches an index by its path alone, for the life of the process.
    if load.version is None or load.version != _index_of:
        for name in known.CACHING_READERS:
            reader = getattr(sys.modules.get(name), "CachedMetadataFileSystemReader", None)
            getattr(reader, "clear_metadata_cache", lambda: None)()
        _index_of = load.version
    if load.is_checked:
        load.reader(load.folder)


@wraps("FileSystemReader.set_up_storage_reader", LOADING)
@wraps("checkpoint.FileSystemReader.set_up_storage_reader", IN_MEGATRON)
def set_up_storage_reader(call: Call) -> object:
    """Get ahead of whichever read_data it has: another tool's may never call torch's."""
    reader = call.instance
    if current() and not isinstance(inspect.getattr_static(reader, "read_data"), _ReadData):
        own = vars(reader).get("read_data")
        reader.read_data = _ReadData(_read_data, reader, own)
    return call.run()


class _ReadData(functools.partial[Any]):
    """Of a class of its own, so that a reader that is set up twice is not wrapped twice."""


def _read_data(reader: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    """Take the place of a reader's read_data for one call. `own` was on the object before."""
    del reader.read_data
    if own is not None:
        reader.read_data = own
    call = Call(reader.read_data, reader, args, kwargs)
    if (load := current()) is None:
        return call.run()
    plan, planner = plan_and_planner(call)
    changes, folder = known.reader_changes(reader), folder_of(reader)
    if load.is_checked and (changes or len(args) + len(kwargs) > 2):
        if log.rank() == 0:
            log.warn_once(
                "%s has its own %s, so it reads its own way, once we have checked the records",
                type(reader).__qualname__, ", ".join(changes) or "arguments",
            )  # fmt: skip
        load.reader(folder).check(reader, plan.items)
    elif load.is_checked and not (load.has_marker or known.has_stocks_values(planner)):
        load.reader(folder).check(reader, plan.items)  # And torch calls the planner.
    elif load.is_checked:
        plan = load.reader(folder).read(reader, plan, planner)
        call = Call(call.function, reader, (plan, planner), {})
    if not plan.items:
        return call.run()
    call = call.replacing(planner, NotingProgress(planner, reader, plan))
    try:
        with collector_running(), reading_ranges(reader, folder):
            return call.run()
    finally:
        STORAGE.note()
