"""What a wrapper knows about the calls of ours that it is running within.

Upstream's code lies between an outer wrapper and an inner one, and passes on no argument for us. So
the outer one puts what the inner one needs here. Only fixes/ reads it, and passes it down.
"""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ..runs.parts import Parts
from ..storage.paths import StoragePath
from ..undo import setting

if TYPE_CHECKING:  # These import torch, which would set off patches that import this module.
    from ..checkpoint.load import Load
    from ..checkpoint.local_save import Sealer
    from ..checkpoint.resume import Resume
    from ..checkpoint.save import Save
    from .dcp.handover import Handover
    from .dcp.third_party import Threads
    from .megatron.plans import Planning
    from .megatron.save import MegatronSave
    from .training.uneven_shards import Chunks


@dataclass(frozen=True)
class Context:
    #: The innermost save that has a stage.
    save: "Save | None" = None
    #: More about that save, if it came through Megatron's save().
    megatron_save: "MegatronSave | None" = None
    #: Within that, the call to a strategy.
    planning: "Planning | None" = None
    #: The files that the framework which is saving adds to its step.
    parts: Parts | None = None
    #: This is torch's helper process, and the job has told it this about the save.
    handover: "Handover | None" = None
    #: Megatron-FSDP is working out the offsets of its shards.
    chunks: "Chunks | None" = None
    #: Another tool's writer is running, and gets these in place of processes.
    threads: "Threads | None" = None
    #: A local checkpoint is being saved, which also asks for the latest one.
    is_saving_locally: bool = False
    #: This thread is writing a file of a local checkpoint.
    sealer: "Sealer | None" = None
    #: The job is leaving, and the other ranks get only this many seconds to join a poll.
    arrival_timeout: float | None = None

    load: "Load | None" = None
    #: The job is resuming its own run, and may fall back.
    resume: "Resume | None" = None
    #: All of its ranks are known to be reading, so even a read that needs no peer can tell them.
    are_all_ranks_loading: bool = False
    #: The framework is looking for its step, with functions that call each other.
    is_finding_step: bool = False
    #: The runs that a Bridge job which is setting itself up may resume from.
    own_runs: Collection[StoragePath] = ()


_context = ContextVar("context", default=Context())  # noqa: B039
get = _context.get


def within(**changes: Any) -> AbstractContextManager[None]:
    """Change some fields of this thread's context, for the length of a `with` block."""
    return setting(_context, replace(get(), **changes))


def saving(save: "Save", megatron: "MegatronSave | None" = None) -> AbstractContextManager[None]:
    """Make upstream's writing a part of a save, unless that has to be written in place."""
    if not save.staging.is_in_use:
        return nullcontext()
    return within(save=save, megatron_save=megatron, planning=None)


def save_to(folder: StoragePath) -> "Save | None":
    """Return the save that this thread is within, if that is where it writes."""
    save = get().save
    return save if save and save.writes_to(folder) else None
