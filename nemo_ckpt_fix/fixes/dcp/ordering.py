"""torch's save and async_save, which get their number and their turn on the caller's thread.

async_save gives each call a thread of its own, and those start in any order. The call's number
reaches that thread with the planner, which torch passes on untouched.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import torch.distributed as dist
import wrapt
from torch.distributed.checkpoint import DefaultSavePlanner

from ...checkpoint import transaction
from ...distributed import calls
from ...distributed.calls import ALONE, NumberedCall
from ...errors import combine
from ...patching import gates
from ...transfer import buffers
from ...undo import Finally, interruptible
from . import shutdown
from .clauses import as_torch_raises

T = TypeVar("T")


def gate(module: ModuleType) -> None:
    for function in (module.state_dict_saver.save, module.state_dict_saver.async_save):
        gates.need_parameters(function, "state_dict checkpoint_id planner process_group")


class _Carrier(wrapt.ObjectProxy):  # type: ignore[misc]
    """The caller's planner, with the call that it has been given to."""

    def __init__(self, planner: object, call: NumberedCall) -> None:
        super().__init__(DefaultSavePlanner() if planner is None else planner)
        self._self_call = call


def _group(arguments: dict[str, Any]) -> Any:
    return ALONE if arguments.get("no_dist") else arguments.get("process_group")


def _path_and_state(args: Any, kwargs: Any) -> tuple[object, object]:
    writer = kwargs.get("storage_writer")
    path = kwargs.get("checkpoint_id") or getattr(writer, "__dict__", {}).get("path")
    return path, args[0] if args else kwargs.get("state_dict")


def _note_shared_objects(call: NumberedCall, kwargs: Any) -> None:
    """Keep two saves from using a writer or a planner at once. Each holds one save's state."""
    objects = kwargs.get("storage_writer"), kwargs.get("planner")
    call.turn.resources.update(id(each) for each in objects if each is not None)


@interruptible
def async_save(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    is_on_a_thread = getattr(kwargs.get("async_checkpointer_type"), "value", "thread") == "thread"
    # A process has a group of its own, and its planner has to be pickled.
    group = _group(kwargs) if is_on_a_thread else ALONE
    call = NumberedCall(group, lambda: _path_and_state(args, kwargs), in_background=True)
    future = None

    def end_unless_begun() -> None:
        if future is None and call.turn.claim():
            call.end()

    with Finally(end_unless_begun):
        call.begin()
        call.turn.saves_on = calls.resolved(group)
        _note_shared_objects(call, kwargs)
        shutdown.watch()
        # Here, because torch's thread must not wait for the kernels of later steps.
        if kwargs.get("async_stager") is None:
            buffers.wait_for_gpus()
        carrier = {"planner": _Carrier(kwargs.get("planner"), call)} if is_on_a_thread else {}
        result = wrapped(*args, **kwargs | carrier)
        # The thread may never reach save(), as when the staging fails.
        completion = getattr(result, "upload_completion", result)
        completion.add_done_callback(lambda _: call.end())
        future = completion
    return result


@interruptible
def save(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    """Wait for the call's turn before torch resets the writer, which a save may be using still."""
    planner = kwargs.get("planner")

    def run(call: NumberedCall) -> Any:
        _note_shared_objects(call, kwargs)
        wait_for_turn(call)
        return wrapped(*args, **kwargs | {"planner": _Carrier(planner, call)})

    if type(planner) is _Carrier and planner._self_call.turn.in_background:
        return _run_in_background(planner._self_call, lambda: wrapped(*args, **kwargs))
    # It has its number if another tool's wrapper lies between two of ours, or Megatron is calling.
    if type(planner) is _Carrier or transaction.current():
        return wrapped(*args, **kwargs)
    return calls.numbered(_group(kwargs), lambda: _path_and_state(args, kwargs), run)


def _run_in_background(call: NumberedCall, upstream: Callable[[], T]) -> T:
    with as_torch_raises():
        if not call.turn.claim():
            raise combine("async_save was interrupted before it returned")
    with Finally(call.end):
        wait_for_turn(call)
        with as_torch_raises():
            # torch would take this rank for the whole job, and save its share as if it were all.
            if call.turn.group is not None and not dist.is_initialized():
                why = "the process group was destroyed before async_save had begun to write"
                raise combine(why, (), [dist.DistBackendError])
        return upstream()


def wait_for_turn(call: NumberedCall) -> None:
    """Wait until no earlier call of this process is in the way of this save."""
    with as_torch_raises():
        call.turn.wait("waiting for an earlier save")


def call_of(planner: object) -> tuple[NumberedCall | None, object]:
    """Return the call that save() has numbered, if it has, and the caller's own planner."""
    if type(planner) is _Carrier:
        return planner._self_call, planner.__wrapped__
    return None, planner
