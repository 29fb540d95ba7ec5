"""Runs Apex's DistributedFusedAdam.state_dict(), format 2, without its need for GPU memory."""

import inspect
from types import ModuleType
from typing import Any

import torch

from ..distributed import headroom
from ..distributed.attempt import Attempt
from ..distributed.calls import resolved
from ..distributed.lockstep import LockStep
from ..errors import GateError
from ..patching import gates
from ..patching.patch import Patch, wraps
from ..patching.wrappers import Call
from ..transfer.host_copy import prefer_huge_pages
from .apex_gather import STATES, Gather, Outputs

_SHARDS = "params_shard param_remainders_shard exp_avg_shard exp_avg_sq_shard"


def _gate(module: ModuleType) -> None:
    adam = module.DistributedFusedAdam
    gates.need(dir(adam), "_state_dict_v2 init_params param_sync parameter", adam.__name__)
    gates.need_parameters(
        adam.ParameterFragment, "param_group_id param_id param_range bucket_range"
    )
    bucket = gates.words(adam.StateBucket.__init__)
    gates.need(bucket, f"{_SHARDS} shard_size fragments", "StateBucket")
    # Our gather stands in for Apex's, and would drop a state that it has never heard of.
    unknown = {name for name in bucket if name.endswith("_shard")} - set(_SHARDS.split())
    if unknown:
        raise GateError(f"StateBucket has unknown state: {', '.join(sorted(unknown))}")
    if len(inspect.signature(adam._state_dict_v2).parameters) != 1:
        raise GateError("_state_dict_v2() takes arguments")


OPTIMIZER = Patch(_gate)


@wraps("DistributedFusedAdam._state_dict_v2", OPTIMIZER)
def state_dict_v2(call: Call) -> object:
    adam = call.instance
    what, group = "gathering the optimizer's state", adam.distributed_process_group
    if group is not None and resolved(group) is None:
        return call.run()
    with torch.no_grad():
        # Not retried: Apex cannot resume either step from the middle.
        state_dict, outputs = LockStep(what, group).run(lambda attempt: _begin(adam, attempt))
        LockStep(what, group, retry=True).run(lambda attempt: Gather(adam, outputs, attempt).run())
    return state_dict


def _begin(adam: Any, attempt: Attempt) -> tuple[dict[str, Any], Outputs]:
    adam.init_params()
    # Apex also calls grad_sync() here. No gradient is saved, step() makes that call itself, and
    # it allocates a gradient shard for every bucket.
    if attempt.root.size > 1 and getattr(adam, "_params_buckets", None):
        headroom.make_room(headroom.for_nccl(warm=True))
    attempt.round("param_sync")
    adam.param_sync()

    apex_class: Any = [each for each in type(adam).__mro__ if "_state_dict_v2" in vars(each)][-1]
    state_dict: dict[str, Any] = super(apex_class, adam).state_dict()
    state_dict["state"] = {"step": state_dict["state"]["step"]}
    dtype = torch.float32 if getattr(adam, "with_scaled_states", False) else adam.dtype
    outputs = {}
    for group_id, group in enumerate(adam.param_groups):
        for param_id, param in enumerate(group["params"]):
            states = {key: _like(param, dtype) for key in STATES}
            state_dict["state"][state_dict["param_groups"][group_id]["params"][param_id]] = states
            outputs[group_id, param_id] = {key: each.view(-1) for key, each in states.items()}
    return state_dict, Outputs(dtype, outputs)


def _like(param: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Make a host tensor of a parameter's shape. It is left unfilled, as the fragments cover it."""
    if param.is_contiguous():  # empty_like would make a quantized parameter unpack on the GPU.
        return prefer_huge_pages(torch.empty(param.shape, dtype=dtype, device="cpu"))
    return torch.empty_like(param, dtype=dtype, device="cpu")
