"""Takes over torch.distributed.checkpoint's load, and its reader within any load of ours."""

import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from torch.distributed.checkpoint import CheckpointException, FileSystemReader, StorageReader
from torch.distributed.checkpoint.filesystem import FileSystem

from ... import log
from ...checkpoint import left_to_stock
from ...checkpoint.load import Load
from ...checkpoint.reader import NotingProgress, reading_ranges
from ...deadlines import STORAGE
from ...distributed.attempt import Attempt
from ...distributed.calls import ALONE, Group, Ticket, numbered, shared_group
from ...errors import DamagedCheckpointError, combine
from ...format import layout
from ...format.layout import Format
from ...patching import gates
from ...patching.patch import Patch, wraps
from ...patching.wrappers import Call, wrap
from ...storage.paths import StoragePath, locate
from ...undo import Finally, collector_running, overriding
from .. import catalog, context
from . import known
from .clauses import as_torch_raises, noting_unwrapped
from .known import Owner, folder_of, plan_and_planner

T = TypeVar("T")

#: By temporary folder, the archive that was unpacked there. Messages name the archive.
unpacked: dict[str, str] = {}
#: The version of the checkpoint that was read last, whose index upstream may have in its cache.
_cached_version: object = None


def _reader_gate(_: ModuleType) -> None:
    gates.need_parameters(StorageReader.read_data, "plan planner")
    gates.need_words(FileSystemReader.set_up_storage_reader, "storage_data")


def _gate(module: ModuleType) -> None:
    _reader_gate(module)
    known.need_registry_of_groups()


LOADING = Patch(_gate)
IN_MEGATRON = Patch(_reader_gate)


def new_load(path: object, folder: StoragePath, format: Format, **options: Any) -> Load:
    """Describe a load that this thread is about to make."""
    for temporary, archive in unpacked.items():
        if Path(folder.path).is_relative_to(temporary):
            path = archive + folder.path.removeprefix(temporary)
    return Load(
        path, folder, format, is_resume=context.get().resume is not None,
        leaves_notes=catalog.RESUME in catalog.ENGINE.chosen, **options,
    )  # fmt: skip


def run_load(
    load: Load, read: Callable[[Load, Attempt | None], T], group: Group = ALONE, **options: Any
) -> T:
    """Run a load, unless this thread is within a load of the same checkpoint already.

    `read` is given whichever load it is a part of, and the attempt if that load is the new one.
    """

    def read_within(attempt: Attempt) -> T:
        with context.within(load=load):
            return read(load, attempt)

    outer = context.get()
    if outer.load and outer.load.folder == load.folder:
        return read(outer.load, None)
    if group is ALONE and outer.are_all_ranks_loading:
        group = None
    try:
        return load.run(read_within, group, **options)
    finally:
        if outer.resume:
            outer.resume.note_touched("filled", load.touched)


@wraps(
    "state_dict_loader._load_state_dict", LOADING,
    parameters="state_dict storage_reader process_group no_dist planner",
)  # fmt: skip
def load_state_dict(call: Call) -> object:
    """Take the load over, or leave it to Megatron's adapter or to stock."""
    owner = known.owner_of(call)
    if owner is Owner.MEGATRON:
        return call.run()
    with as_torch_raises():
        return _take_over(call) if owner is Owner.US else _leave_to_stock(call)


def _take_over(call: Call) -> object:
    given = call.arguments
    reader, state = given["storage_reader"], given["state_dict"]
    folder, before = folder_of(reader), dict(state)

    def read(load: Load, attempt: Attempt | None) -> object:
        if attempt and attempt.number:  # Some planners fill an empty dict, and insist on one.
            state.clear()
            state.update(before)
        check_index(load)
        with reading_ranges(reader, folder), noting_unwrapped():
            return call.run()

    def read_shards(load: Load, _: Attempt | None) -> object:
        def check_and_read(reading: Call) -> object:
            load.reader(folder).check_shards(reader, *plan_and_planner(reading))
            with collector_running():
                return reading.run()

        if not folder.is_dir():  # Automodel's reader also takes a single file.
            return call.run()
        load.reader(folder)  # Before upstream parses the headers.
        with (
            overriding(reader, read_data=wrap(reader.read_data, check_and_read)),
            noting_unwrapped(),
        ):
            return call.run()

    if known.is_for_shards(reader):
        return run_load(new_load(folder, folder, layout.SHARDS), read_shards, known.group_of(given))
    # A load that fails before it reads would leave ours there, and the reader no longer known.
    with Finally(lambda: vars(reader).pop("read_data", None)):
        return run_load(new_load(folder, folder, layout.TORCH), read, known.group_of(given))


def _leave_to_stock(call: Call) -> object:
    """Run a load as it is, after the job's earlier saves, and check what it has read."""
    given = call.arguments
    reader = given["storage_reader"]
    path = getattr(reader, "__dict__", {}).get("path")

    def wait_for_saves(ticket: Ticket) -> None:
        ticket.turn.stock_group = shared_group(known.group_of(given))
        ticket.turn.wait(f"loading {str(path)!r}")

    numbered(ALONE, lambda: (path, None), wait_for_saves)
    is_on_a_disk = isinstance(reader, FileSystemReader) and type(reader.fs) is FileSystem
    if not is_on_a_disk or context.get().load:
        return call.run()
    read_data, reads_as_stock = reader.read_data, not known.has_changed(reader)

    def read_and_check(reading: Call) -> object:
        done = reading.run()
        done.wait()
        plan, _ = plan_and_planner(reading)
        folder = locate(reader.path)
        left_to_stock.check_what_was_read(reader, folder, plan, reads_as_stock=reads_as_stock)
        return done

    try:
        with overriding(reader, read_data=wrap(read_data, read_and_check)):
            return call.run()
    except CheckpointException as error:  # torch has brought it to every rank.
        for cause, _ in error.failures.values():
            if isinstance(cause, DamagedCheckpointError):
                raise combine(str(cause), cause.ranks, [cause, error]) from error
        raise


def check_index(load: Load) -> None:
    """Check a load's index before upstream unpickles it, or takes it from a cache."""
    global _cached_version
    # Upstream caches an index by its path alone, for the life of the process.
    if load.version is None or load.version != _cached_version:
        for name in known.CACHING_READERS:
            reader = getattr(sys.modules.get(name), "CachedMetadataFileSystemReader", None)
            getattr(reader, "clear_metadata_cache", lambda: None)()
        _cached_version = load.version
    if load.is_checked:
        load.reader(load.folder)


@wraps("FileSystemReader.set_up_storage_reader", LOADING)
@wraps("checkpoint.FileSystemReader.set_up_storage_reader", IN_MEGATRON)
def set_up_storage_reader(call: Call) -> object:
    """Put our read_data ahead of whichever the reader has.

    Another tool's may never call torch's.
    """
    reader = call.instance
    load = context.get().load
    if load is None or not load.format.has_index:
        return call.run()
    if not isinstance(inspect.getattr_static(reader, "read_data"), _ReadData):
        own = vars(reader).get("read_data")
        reader.read_data = _ReadData(_read_data, reader, own, call.first_argument)
    return call.run()


class _ReadData(functools.partial[object]):
    """Our read_data, which has this class so that a reader is never wrapped twice."""


def _read_data(reader: Any, own: object, index: object, *args: object, **kwargs: object) -> object:
    """Take the place of a reader's read_data for one call. `own` was on the object before."""
    del reader.read_data
    if own is not None:
        reader.read_data = own
    call = Call(reader.read_data, reader, args, kwargs)
    if (load := context.get().load) is None:
        return call.run()
    plan, planner = plan_and_planner(call)
    changes, folder = known.reader_changes(reader), folder_of(reader)
    if folder == load.folder:
        load.note_plan(index, plan)
    if load.is_checked and (changes or len(args) + len(kwargs) > 2):
        if log.rank() == 0:
            log.warn_once(
                "%s has its own %s, so it reads its own way, once we have checked the records",
                type(reader).__qualname__, ", ".join(changes) or "arguments",
            )  # fmt: skip
        load.reader(folder).check(reader, plan.items)
    elif load.is_checked and not (load.format.has_marker or known.is_stock_planner(planner)):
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
