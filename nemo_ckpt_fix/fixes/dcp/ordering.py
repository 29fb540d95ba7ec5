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
from ...patching.patch import Patch, wraps
from ...patching.wrappers import Call
from ...transfer import buffers
from ...undo import Finally
from . import shutdown
from .clauses import as_torch_raises

T = TypeVar("T")


def _gate(module: ModuleType) -> None:
    for function in (module.state_dict_saver.save, module.state_dict_saver.async_save):
        gates.need_parameters(function, "state_dict checkpoint_id planner process_group")


ORDERING = Patch(_gate)


class _Carrier(wrapt.ObjectProxy):  # type: ignore[misc]
    """The caller's planner, with the call that it has been given to."""

    def __init__(self, planner: object, ticket: NumberedCall) -> None:
        super().__init__(DefaultSavePlanner() if planner is None else planner)
        self._self_call = ticket


def _group(arguments: dict[str, Any]) -> Any:
    return ALONE if arguments.get("no_dist") else arguments.get("process_group")


def _path_and_state(args: Any, kwargs: Any) -> tuple[object, object]:
    writer = kwargs.get("storage_writer")
    path = kwargs.get("checkpoint_id") or getattr(writer, "__dict__", {}).get("path")
    return path, args[0] if args else kwargs.get("state_dict")


def _note_shared_objects(ticket: NumberedCall, kwargs: Any) -> None:
    """Keep two saves from using a writer or a planner at once. Each holds one save's state."""
    objects = kwargs.get("storage_writer"), kwargs.get("planner")
    ticket.turn.resources.update(id(each) for each in objects if each is not None)


@wraps("async_save", ORDERING)
@wraps("state_dict_saver.async_save", ORDERING)
def async_save(call: Call) -> object:
    is_on_a_thread = (
        getattr(call.kwargs.get("async_checkpointer_type"), "value", "thread") == "thread"
    )
    # A process has a group of its own, and its planner has to be pickled.
    group = _group(call.kwargs) if is_on_a_thread else ALONE
    ticket = NumberedCall(
        group, lambda: _path_and_state(call.args, call.kwargs), in_background=True
    )
    future = None

    def end_unless_begun() -> None:
        if future is None and ticket.turn.claim():
            ticket.end()

    with Finally(end_unless_begun):
        ticket.begin()
        ticket.turn.saves_on = calls.resolved(group)
        _note_shared_objects(ticket, call.kwargs)
        shutdown.watch()
        # Here, because torch's thread must not wait for the kernels of later steps.
        if call.kwargs.get("async_stager") is None:
            buffers.wait_for_gpus()
        carrier = (
            {"planner": _Carrier(call.kwargs.get("planner"), ticket)} if is_on_a_thread else {}
        )
        result = call.with_keywords(**carrier).run()
        # The thread may never reach save(), as when the staging fails.
        completion: Any = getattr(result, "upload_completion", result)
        completion.add_done_callback(lambda _: ticket.end())
        future = completion
    return result


@wraps("save", ORDERING)
@wraps("state_dict_saver.save", ORDERING)
def save(call: Call) -> object:
    """Wait for the call's turn before torch resets the writer, which a save may be using still."""
    planner = call.kwargs.get("planner")

    def run(ticket: NumberedCall) -> Any:
        _note_shared_objects(ticket, call.kwargs)
        wait_for_turn(ticket)
        return call.with_keywords(planner=_Carrier(planner, ticket)).run()

    if type(planner) is _Carrier and planner._self_call.turn.in_background:
        return _run_in_background(planner._self_call, call.run)
    # It has its number if another tool's wrapper lies between two of ours, or Megatron is calling.
    if type(planner) is _Carrier or transaction.current():
        return call.run()
    return calls.numbered(_group(call.kwargs), lambda: _path_and_state(call.args, call.kwargs), run)


def _run_in_background(ticket: NumberedCall, upstream: Callable[[], T]) -> T:
    with as_torch_raises():
        if not ticket.turn.claim():
            raise combine("async_save was interrupted before it returned")
    with Finally(ticket.end):
        wait_for_turn(ticket)
        with as_torch_raises():
            # torch would take this rank for the whole job, and save its share as if it were all.
            if ticket.turn.group is not None and not dist.is_initialized():
                why = "the process group was destroyed before async_save had begun to write"
                raise combine(why, (), [dist.DistBackendError])
        return upstream()


def wait_for_turn(ticket: NumberedCall) -> None:
    """Wait until no earlier call of this process is in the way of this save."""
    with as_torch_raises():
        ticket.turn.wait("waiting for an earlier save")


def call_of(planner: object) -> tuple[NumberedCall | None, object]:
    """Return the call that save() has numbered, if it has, and the caller's own planner."""
    if type(planner) is _Carrier:
        return planner._self_call, planner.__wrapped__
    return None, planner
