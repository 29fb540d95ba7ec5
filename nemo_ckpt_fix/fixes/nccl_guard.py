"""Makes room on the GPU before a group's first use of each collective, anywhere in the job.

The methods of ProcessGroup are wrapped rather than torch.distributed's functions: that reaches
code which imported the functions by name, and torch.compile, which knows the functions by
identity, finds them as they were.
"""

import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..patching import gates
from ..patching.patch import Patch, replaces

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

#: The names differ between releases of torch.
_COLLECTIVES = (
    "allreduce", "allreduce_coalesced", "broadcast", "reduce", "gather", "scatter", "barrier",
    "allgather", "_allgather_base", "all_gather_single", "allgather_coalesced",
    "allgather_into_tensor_coalesced", "all_gather_single_coalesced",
    "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced",
    "alltoall", "alltoall_base", "all_to_all_single", "send", "recv",
)  # fmt: skip
#: By id() of the group, since a weak dictionary would cost more than the rest of the call.
_used: dict[int, set[object]] = {}


def _gate(module: ModuleType) -> None:
    gates.need(dir(module.ProcessGroup), "allreduce broadcast allgather", "ProcessGroup")


PROCESS_GROUP = Patch(_gate)


def guard(method: Any) -> Callable[..., Any]:
    """Wrap a group's method in a plain closure.

    A wrapt wrapper would take several microseconds a call.
    """
    name = method.__name__
    # Each peer has a connection of its own.
    by_peer = name in ("send", "recv")

    @functools.wraps(method)
    def guarded(group: "ProcessGroup", *args: object, **kwargs: object) -> Any:
        use = (name, *args[1:2]) if by_peer else name
        if use not in _used.get(id(group), ()):
            _first_use(group, use)
        return method(group, *args, **kwargs)

    return guarded


for _name in _COLLECTIVES:
    replaces(f"ProcessGroup.{_name}", PROCESS_GROUP, optional=True)(guard)


def _first_use(group: "ProcessGroup", use: object) -> None:
    import torch

    from ..distributed import headroom

    if any(device.type == "cuda" for device in group._device_types) and torch.cuda.is_available():
        # Releasing the cache would break a capture, and before CUDA starts there is no cache.
        if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
            return
        headroom.make_room(headroom.for_nccl())
    if id(group) not in _used:
        weakref.finalize(group, _used.pop, id(group), None)
    _used.setdefault(id(group), set()).add(use)
