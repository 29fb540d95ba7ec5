"""Builds DistributedFusedAdam in each of its configurations: real Apex, or the CPU stand-in."""

import importlib
import importlib.util
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch._dynamo  # Every optimizer imports it, which would cost each rank seconds.
import torch.distributed as dist

import nemo_ckpt_fix

needs_apex = pytest.mark.skipif(not importlib.util.find_spec("amp_C"), reason="needs Apex")

_REMAINDERS = {
    "store_params": False, "store_param_remainders": True, "param_sync_dtype": torch.bfloat16,
}  # fmt: skip
#: Name: (dtype of the model, the optimizer's options).
VARIANTS = {
    "stored": (torch.float32, {}),
    "remainders": (torch.bfloat16, _REMAINDERS),
    "overlapped": (torch.bfloat16, {**_REMAINDERS, "overlap_param_sync": True}),
    "neither": (torch.float32, {"store_params": False}),
    "neither, cast": (torch.float16, {"store_params": False}),
    "bf16 state": (torch.bfloat16, {"dtype": torch.bfloat16}),
    "scaled": (torch.bfloat16, {"dtype": torch.float16, "with_scaled_states": True}),
    "mixed buckets": (torch.bfloat16, _REMAINDERS),
}
SHAPES = [(700, 1001), (7,), (3, 5, 11), (1,), (400_003,), (64, 64)]


def build(variant, device, shapes=SHAPES, **options):
    if device == "cpu":
        sys.path.insert(0, str(Path(__file__).parent / "apex_standin"))
    module = importlib.import_module("apex.contrib.optimizers.distributed_fused_adam")

    class LikeNeMo(module.DistributedFusedAdam):
        def _broadcast_params(self):
            """NeMo does not, which is why a group can be unused until the first save."""

        def _register_pre_forward_hooks(self):
            """No forward pass fires them here, and Apex's own param_sync() trips over them."""

    dtype, own = VARIANTS[variant]
    torch.manual_seed(1)
    params = [torch.nn.Parameter(torch.randn(shape, device=device).to(dtype)) for shape in shapes]
    if variant == "mixed buckets":
        params[1].data, params[2].data = params[1].float(), params[2].float()
    groups = [{"params": params[::2]}, {"params": params[1::2], "lr": 0.01}]
    adam = LikeNeMo(groups, **{"bucket_cap_mb": 1.5, **own, **options})
    if variant == "mixed buckets":
        adam.init_params_bucket(params[1:3], param_sync_dtype=torch.float32)
    return adam


def parameters(adam):
    return [param for group in adam.param_groups for param in group["params"]]


def train(adam, steps=2):
    adam.init_params()
    for step in range(steps):
        adam.param_sync()
        adam.zero_grad()
        torch.manual_seed(100 * step + dist.get_rank())
        for param in parameters(adam):
            param.grad = torch.randn_like(param)
        adam.step()
    return adam


@contextmanager
def stock():
    was_on = nemo_ckpt_fix.status()["apex_state_dict"].state != "disabled"
    nemo_ckpt_fix.uninstall()
    yield
    if was_on:
        nemo_ckpt_fix.install()


def bits(value):
    """A state dict in a form that is equal only if order, types, shapes and every bit are."""
    if isinstance(value, torch.Tensor):
        raw = value.cpu().flatten().view(torch.uint8).numpy().tobytes()
        return value.dtype, value.device.type, value.shape, value.stride(), hash(raw)
    if isinstance(value, dict):
        return [(key, bits(each)) for key, each in value.items()]
    return [bits(each) for each in value] if isinstance(value, list) else value
