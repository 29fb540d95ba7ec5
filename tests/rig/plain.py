"""torch.distributed.checkpoint by itself, on a state of DTensors that say which step they are."""

import functools
import importlib
import importlib.util
import inspect

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._tensor import DTensor, Shard, init_device_mesh

from nemo_ckpt_fix.demo import shims
from rig import launch, reloaded

# torch imports these at a DTensor's first use, which would cost every forked rank seconds.
importlib.import_module("torch._dynamo")

HAS_NVRX = importlib.util.find_spec("nvidia_resiliency_ext") is not None
if HAS_NVRX:
    nvrx_core, nvrx_writer, nvrx_saver = (
        importlib.import_module(f"{shims.NVRX}.{name}")
        for name in ("core", "filesystem_async", "state_dict_saver")
    )
#: torch's save, its async_save on a thread, and nvidia-resiliency-ext's async plan.
MODES = ["sync", "thread", *["nvrx"] * HAS_NVRX]
modes = pytest.mark.parametrize("mode", MODES)
has_stagers = pytest.mark.skipif(
    "async_stager" not in inspect.signature(dcp.async_save).parameters, reason="needs a newer torch"
)
KEYS = "w0", "w1", "w2"


@functools.cache
def mesh(device="cpu"):
    current = torch.cuda.current_device
    vars(torch.cuda).update(current_device=lambda: 0)  # The shim's is no number.
    try:
        return init_device_mesh(device, (dist.get_world_size(),))
    finally:
        vars(torch.cuda).update(current_device=current)


def _local_values(step, rows):
    own = torch.arange(rows * 8.0).view(rows, 8).chunk(dist.get_world_size())[dist.get_rank()]
    return {key: (own + index) * step for index, key in enumerate(KEYS)}


def state(step, rows=1200, device="cpu"):
    """Loadable on any number of ranks that divides `rows`."""
    found = {"step": step}
    for key, own in _local_values(step, rows).items():
        found[key] = DTensor.from_local(own.to(device), mesh(device), [Shard(0)], run_check=False)
    return found


def request(values, path, **options):
    """An async save as Megatron-LM makes it for fsdp_dtensor."""
    writer = nvrx_writer.FileSystemWriterAsync(
        str(path), thread_count=2, **options.pop("writer", {})
    )
    pending = nvrx_saver.save_state_dict_async_plan(
        values, writer, None, 0, planner=dcp.DefaultSavePlanner(), **options
    )
    function, preload, arguments = writer.get_save_function_and_args()
    given = pending if isinstance(pending, tuple) else (pending,)
    finalize = functools.partial(nvrx_saver.save_state_dict_async_finalize, *given)
    return nvrx_core.AsyncRequest(function, arguments, [finalize], {}, preload)


def save(values, path, mode="sync", **options):
    if mode == "nvrx":
        queue = nvrx_core.AsyncCallsQueue(persistent=False)
        queue.schedule_async_request(request(values, path, **options))
        try:
            assert queue.maybe_finalize_async_calls(blocking=True), "the save was given up"
            return None
        finally:
            queue.async_calls.clear()  # Or nvrx would finalize them whenever it is collected.
    if "storage_writer" not in options:
        options["checkpoint_id"] = str(path)
    if mode == "thread":
        return dcp.async_save(values, **options).result()
    return dcp.save(values, **options)


def loaded_step(path, rows=1200, into=None, **options):
    """Load a checkpoint. Returns its step, or "mixed" unless every value is of that step."""
    loaded = into or state(0, rows)
    if torch.__version__ < "2.4":  # Its load() drops the objects that it has read.
        dcp.load_state_dict(loaded, **options or {"storage_reader": dcp.FileSystemReader(path)})
    else:
        dcp.load(loaded, **options or {"checkpoint_id": str(path)})
    expected = _local_values(loaded["step"], rows)
    same = all(torch.equal(loaded[key].to_local().cpu(), expected[key]) for key in KEYS)
    return loaded["step"] if same else "mixed"


def reload(path, world=2, patched=False, env=None, **shape):
    return reloaded(lambda _: loaded_step(path, **shape), world=world, patched=patched, env=env)


def on_stock(function, **options):
    return launch(function, **{"patched": False, "hang_after": 5} | options)


def raised_by(call, *args, **kwargs):
    """What a call raises. torch's CheckpointException is no Exception."""
    with pytest.raises(BaseException) as raised:
        call(*args, **kwargs)
    return raised.value


def files_in(index):
    """The data files in what a save returns. Some releases of torch return it without any."""
    return sorted({place.relative_path for place in (index.storage_data or {}).values()})


def takes(function, parameter):
    return parameter in inspect.signature(function).parameters
