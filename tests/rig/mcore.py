"""Real megatron-core, whichever release is on the path, and what differs between releases."""

import importlib
import importlib.util
import inspect
import multiprocessing
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from nemo_ckpt_fix.demo import shims
from rig import HANG, launch, reloaded, run

if importlib.util.find_spec("megatron") is None:
    pytest.skip("needs megatron-core", allow_module_level=True)

dc = shims.import_megatron()
model = importlib.import_module("nemo_ckpt_fix.demo.model")
state, loaded_step = model.state, model.loaded_step
pretend_cuda_is_the_cpu = model.pretend_cuda_is_the_cpu
fully_parallel = importlib.import_module(f"{dc.__name__}.strategies.fully_parallel")
ShardedTensor, CheckpointingException = dc.ShardedTensor, dc.core.CheckpointingException

MINOR = importlib.import_module("megatron.core.package_info").MINOR
HAS_STRATEGY_CHOICE = "async_strategy" in inspect.signature(dc.save).parameters
OWN_ASYNC = shims.has_own_async()
HAS_NVRX = MINOR >= 17 and importlib.util.find_spec("nvidia_resiliency_ext") is not None
if HAS_NVRX:
    nvrx = importlib.import_module(f"{shims.NVRX}.core")
    nvrx_writer = importlib.import_module(f"{shims.NVRX}.filesystem_async")
    importlib.import_module(f"{shims.NVRX}.state_dict_saver")
if OWN_ASYNC:
    importlib.import_module(f"{dc.__name__}.strategies.state_dict_saver")
async_utils = dc.strategies.async_utils if OWN_ASYNC else nvrx
filesystem_async = dc.strategies.filesystem_async if OWN_ASYNC else nvrx_writer
WRITER_MODULES = {filesystem_async, nvrx_writer} if HAS_NVRX else {filesystem_async}

_SAVE_OPTIONS = inspect.signature(dc.strategies.torch.TorchDistSaveShardedStrategy).parameters
CACHES_PLANS = "cached_metadata" in _SAVE_OPTIONS
HAS_ZARR = all(map(importlib.util.find_spec, ("zarr", f"{dc.__name__}.strategies.zarr")))
#: Where multi-storage-client is installed, Megatron sends even local files through it, under
#: temporary names that the faults do not know. The tests that want it switch it on.
MSC = importlib.util.find_spec("multistorageclient") and getattr(
    sys.modules.get("megatron.core.msc_utils"), "MultiStorageClientFeature", None
)
if MSC:
    MSC.disable()
needs_msc = pytest.mark.skipif(not MSC, reason="needs multi-storage-client and a release using it")
spawns_a_manager = pytest.mark.skipif(MINOR < 8, reason="0.7 forks its Manager")
#: Ways to save asynchronously: a forking caller, Megatron's persistent worker, and nvrx's.
CALLERS = ["temporal"] + ["persistent"] * (12 <= MINOR <= 19) + ["nvrx"] * HAS_NVRX
#: The newest default, which is what most users of this release get.
DEFAULT = "nvrx" if HAS_NVRX else "temporal"
MODES = ["sync", DEFAULT]
#: For a test of sync saves, where they may take either of two ways.
with_and_without_nvrx = pytest.mark.parametrize("nvrx", [True] if OWN_ASYNC else [True, False])
LARGE = {"tensors": 6, "size": 1_000_000}


def new_queue(caller=DEFAULT):
    if caller == "nvrx":
        return nvrx.AsyncCallsQueue()
    if caller == "persistent":
        return async_utils.AsyncCallsQueue(persistent=True)
    return shims.forking_queue()


def request(sharded, path, caller=DEFAULT, **options):
    if HAS_STRATEGY_CHOICE:
        options["async_strategy"] = "nvrx" if caller == "nvrx" else "mcore"
    return dc.save(sharded, str(path), async_sharded_save=True, **options)


def save(sharded, path, mode="sync", **options):
    """A whole save, from the call to the last finalizer."""
    if mode == "sync":
        dc.save(sharded, str(path), **options)
        return
    queue = new_queue(mode)
    queue.schedule_async_request(request(sharded, path, mode, **options))
    try:
        assert queue.maybe_finalize_async_calls(blocking=True), "the save was given up"
    finally:
        queue.async_calls.clear()  # Or nvrx would finalize them whenever it is collected.


def without_nvrx():
    """From 0.20, a sync save then goes through torch's."""
    dc.strategies.torch.HAVE_NVRX = False


def strategy(**options):
    return dc.strategies.torch.TorchDistSaveShardedStrategy("torch_dist", 1, **options)


def folders(parent, *names):
    for name in names:
        Path(parent, name).mkdir(exist_ok=True)
    return [Path(parent, name) for name in names]


def fork_the_manager():
    """Stock's own Manager, but forked: spawning it imports torch again, which takes seconds."""
    if hasattr(filesystem_async, "_results_queue"):
        filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()


def on_stock(function, **options):
    def on_rank(rank):
        fork_the_manager()
        return function(rank)

    return launch(on_rank, **{"patched": False, "hang_after": HANG, **options})


def write_checkpoint(path, step, **shape):
    run(lambda rank: save(state(step, **shape), path))


def reload(path, world=2, patched=False, env=None, **shape):
    """By stock, unless told otherwise."""
    return reloaded(lambda _: loaded_step(path, **shape), world=world, patched=patched, env=env)


def is_complete(path):
    return Path(path, "metadata.json").exists()


def leftovers(path):
    return [name for name in os.listdir(path) if name.startswith(".nemo_ckpt_fix")]


def replicated(step, tensors=6, device="cpu"):
    """Every rank holds the same values, as data-parallel ranks do."""
    return {
        f"r{i}": ShardedTensor.from_rank_offsets(
            f"r{i}", torch.arange(2000.0 + i, device=device) * step, replica_id=dist.get_rank()
        )
        for i in range(tensors)
    }
