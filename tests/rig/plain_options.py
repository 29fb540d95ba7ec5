"""Draws the options of torch's saves and loads, among them subclasses such as people write."""

import copy
import dataclasses
import importlib
import importlib.util
import io
import threading
from concurrent.futures import Future

import torch
import torch.distributed.checkpoint as dcp

from rig.plain import takes


def _torchs(module, name):
    """Something that only later releases of torch have, or None."""
    module = f"{dcp.__name__}.{module}"
    return importlib.util.find_spec(module) and getattr(importlib.import_module(module), name, None)


FORMATS = _torchs("filesystem", "SerializationFormat")
REGISTRY = _torchs("_extension", "ExtensionRegistry")
STAGER, STAGING = _torchs("staging", "DefaultStager"), _torchs("staging", "StagingOptions")
EXECUTORS = _torchs("state_dict_saver", "AsyncCheckpointerType")


@dataclasses.dataclass
class Unhashable(dcp.DefaultSavePlanner):
    note: str = ""

    def __post_init__(self):
        super().__init__()


class ReusingABuffer(dcp.DefaultSavePlanner):
    def lookup_object(self, index):
        found = super().lookup_object(index)
        if not isinstance(found, torch.Tensor):
            return found
        kind = threading.get_ident(), found.shape, found.dtype
        buffers = vars(self).setdefault("buffers", {})
        return buffers.setdefault(kind, torch.empty_like(found)).copy_(found)


class Negating(dcp.DefaultSavePlanner):
    def transform_object(self, item, value):
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        if is_float and "optimizer" not in item.index.fqn:
            value = -value
        return super().transform_object(item, value)


class Doubling(dcp.DefaultLoadPlanner):
    """It has each tensor read into a buffer of its own."""

    def resolve_tensor(self, item):
        return torch.empty_like(super().resolve_tensor(item))

    def commit_tensor(self, item, tensor):
        with torch.no_grad():
            super().resolve_tensor(item).copy_(tensor + tensor)


@dataclasses.dataclass
class SkippingObjects(dcp.DefaultLoadPlanner):
    def __post_init__(self):
        super().__init__()

    def load_bytes(self, item, value):
        assert isinstance(value, io.BytesIO)


class PlainWriter(dcp.FileSystemWriter): ...


class SigningWriter(dcp.FileSystemWriter):
    """It lists the data files in a file of its own, as an uploader would."""

    def finish(self, metadata, results):
        super().finish(metadata, results)
        names = {each.storage_data.relative_path for of_rank in results for each in of_rank}
        assert all((self.path / name).exists() for name in names)
        (self.path / "signed.txt").write_text(str(len(names)))


class RenamingWriter(dcp.FileSystemWriter):
    def write_data(self, plan, planner):
        prefix = type(plan.storage_data)(f"part{plan.storage_data.prefix.strip('_')}-")
        return super().write_data(dataclasses.replace(plan, storage_data=prefix), planner)


class RememberingReader(dcp.FileSystemReader):
    def __init__(self, path, **options):
        super().__init__(path, **options)
        self.checkpoint_dir = "/nowhere"


class ReversingReader(dcp.FileSystemReader):
    def read_data(self, plan, planner):
        return super().read_data(dataclasses.replace(plan, items=plan.items[::-1]), planner)


class _Passing(io.RawIOBase):
    def __init__(self, output):
        self.write, self.writable = output.write, output.writable


class Transparent:
    """An extension of the writer that changes no byte, but has to be known to the reader."""

    def get_descriptor(self):
        return "stream.transparent/1"

    @staticmethod
    def registry_name():
        return "stream.transparent"

    @staticmethod
    def from_descriptor(version):
        return Transparent()

    def transform_to(self, output):
        return _Passing(output)

    def transform_from(self, source):
        return source


class LateStager:
    """Its saves' threads start late, and so in another order on each rank."""

    should_synchronize_after_execute = False

    def __init__(self, seconds):
        self._seconds = seconds

    def stage(self, values):
        staged = Future()
        threading.Timer(self._seconds, staged.set_result, [copy.deepcopy(values)]).start()
        return staged


#: Values other than the default, for each option that takes plain values.
CHOICES = {
    dcp.FileSystemWriter: {
        "single_file_per_rank": [False],
        "sync_files": [False],
        "thread_count": [2, 5],
        "per_thread_copy_ahead": [0, 100],
        "cache_staged_state_dict": [True],
        "overwrite": [False],
        "_extensions": [[], [Transparent()]],
        "serialization_format": list(FORMATS or ()),
    },
    dcp.DefaultSavePlanner: {
        "flatten_state_dict": [False],
        "flatten_sharded_tensors": [False],
        "dedup_replicated_tensors": [True],
        "dedup_save_to_lowest_rank": [True],
        "enable_plan_caching": [True],
    },
    dcp.DefaultLoadPlanner: {
        "flatten_state_dict": [False],
        "flatten_sharded_tensors": [False],
        "allow_partial_load": [True],
    },
}
#: These make most saves or loads fail, on stock too, or leave the call to stock.
_RARE = "flatten_state_dict", "cache_staged_state_dict", "_extensions", "serialization_format"


def _options(dice, kind):
    drawn = {}
    for name, choices in CHOICES[kind].items():
        if takes(kind, name) and dice.random() < (0.07 if name in _RARE else 0.3):
            drawn[name] = dice.choice(choices)
    return drawn


def _place(dice, keyword, storage, path):
    """The three ways to say where: a path, a writer or reader, or both, of which the path wins."""
    return dice.choice([
        lambda: {"checkpoint_id": dice.choice([path, str(path)])},
        lambda: {keyword: storage(path)},
        lambda: {keyword: storage(path)},
        lambda: {keyword: storage(path.parent / "not this"), "checkpoint_id": path},
    ])()  # fmt: skip


def of_save(dice, path, *, is_alone=False, will_fail=False):
    kind = dice.choice([*[dcp.FileSystemWriter] * 9, PlainWriter, SigningWriter, RenamingWriter])
    options = _options(dice, dcp.FileSystemWriter)
    has_collectives = not takes(dcp.async_save, "use_collectives") or dice.random() < 0.9
    if not has_collectives:  # Stock would hang if a slow rank found a fast one's index.
        options.pop("overwrite", None)
    if will_fail:  # Stock drops the errors of its other threads, and reports success.
        options.pop("thread_count", None)
    drawn = _place(dice, "storage_writer", lambda at: kind(at, **options), path)
    if not has_collectives:
        drawn["use_collectives"] = False
    planning = _options(dice, dcp.DefaultSavePlanner)
    if is_alone or not has_collectives:  # Stock would use one rank's plan for the next group.
        planning.pop("enable_plan_caching", None)
    stock = dcp.DefaultSavePlanner(**planning)
    drawn["planner"] = dice.choice([None, stock, stock, Unhashable(), ReusingABuffer(), Negating()])
    return drawn


def of_async_save(dice, rank, *, may_spawn):
    drawn = {}
    if STAGER and dice.random() < 0.6:
        flags = {name: dice.random() < 0.5 for name in ("use_shared_memory", "use_async_staging")}
        options = STAGING(use_pinned_memory=False, use_non_blocking_copy=False, **flags)
        delay = [dice.random() / 20 for _ in range(4)][rank]
        blocking = _torchs("staging", "BlockingAsyncStager")
        drawn["async_stager"] = dice.choice([STAGER(options), blocking(), LateStager(delay)])
    if EXECUTORS and may_spawn and dice.random() < 0.2:
        drawn["async_checkpointer_type"] = EXECUTORS.PROCESS
    return drawn


def of_load(dice, path):
    kind = dice.choice([*[dcp.FileSystemReader] * 4, RememberingReader, ReversingReader])
    options = {}
    if REGISTRY and dice.random() < 0.3:
        options["_extension_registry"] = REGISTRY()
        options["_extension_registry"].register(Transparent)
    drawn = _place(dice, "storage_reader", lambda at: kind(at, **options), path)
    stock = dcp.DefaultLoadPlanner(**_options(dice, dcp.DefaultLoadPlanner))
    drawn["planner"] = dice.choice([None, stock, stock, Doubling(), SkippingObjects()])
    return drawn
