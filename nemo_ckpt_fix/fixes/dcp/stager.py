"""Gives torch's async_save our snapshot, if the caller has left the choice of a stager to torch."""

import inspect
from contextlib import closing
from typing import Any

from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter

from ...checkpoint import nan
from ...checkpoint.snapshot import Snapshot
from ...patching.wrappers import Call, changed, innermost
from ...runs import frameworks
from ...storage.paths import StoragePath
from ...undo import collector_paused
from ..megatron.common import state_for_nan_check
from . import known


def searchable(state: Any, folder: StoragePath) -> object:
    """Return what to search for NaN, given a state dict and the folder that it is saved in."""
    return state_for_nan_check(nan.FlatModel(state) if frameworks.has_flat_model(folder) else state)


def is_wanted(call: Call) -> bool:
    """Say whether only torch's own code will see the copy that an async_save makes of its state."""
    options = call.kwargs
    writer, planner = options.get("storage_writer"), options.get("planner")
    if "async_stager" not in inspect.signature(innermost(call.function)).parameters:
        return False
    if writer is not None:
        is_torchs = type(writer) is FileSystemWriter and not changed(writer, "stage")
        if (
            not is_torchs
            or writer.cache_staged_state_dict
            or writer.type_check
            or known.has_changed(writer)
        ):
            return False
    planning = DefaultSavePlanner() if planner is None else planner
    is_default = type(planning) is DefaultSavePlanner and not changed(
        planning, "set_up_planner", "create_local_plan", "resolve_data", "transform_object"
    )
    # Without flattening, a nested dict is pickled with the tensors in it.
    return options.get("async_stager") is None and is_default and planning.flatten_state_dict


class Stager:
    """An AsyncStager for one save. It also looks for NaN, while the tensors are on their device."""

    should_synchronize_after_execute = False

    def __init__(self, writer: FileSystemWriter | None, folder: StoragePath) -> None:
        self._writer, self._folder, self._snapshot = writer, folder, Snapshot()
        self.search = nan.Search()

    @collector_paused()
    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        self.search = nan.search(searchable(state_dict, self._folder))
        return self._snapshot.take(state_dict, self._stage_as_torch)

    def _stage_as_torch(self, values: dict[str, Any]) -> object:
        # Here, because only the releases that take a stager have these.
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

        if self._writer is not None:
            return self._writer.stage(values)
        with closing(DefaultStager(StagingOptions(False, False, False, False))) as stager:
            return stager.stage(values)

    def close(self) -> None:
        """Do nothing. Some releases call this while the save is still reading the snapshot."""

    def release(self) -> None:
        """Keep the memory for the next save. Call this only once the save has succeeded."""
        self._snapshot.release()
