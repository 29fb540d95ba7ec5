"""Times torch's own calls, stock and patched: what each mode of saving adds to training.

The state is 1,200 DTensors. A training step launches 4,000 kernels, which take 0.1 s on the GPU.
The cost of a save is the time until it is complete, less that of the steps meanwhile.
"""

import json
import statistics
import sys
import time
from functools import partial

import measure
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from measure import DEVICE, GPU, scratch, timed
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

from nemo_ckpt_fix.demo.ranks import Ranks

TENSORS, KERNELS, STEP_SECONDS = 1200, 4000, 0.1
MODES = (
    "save", "async_save", "async_save with a writer", "pinned stager", "pinned stager and process",
)  # fmt: skip


def state_of(scale):
    """About 4 GB on each rank at a scale of 1."""
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    shape = max(round(816 * scale), 1), 1024
    return {
        f"layers.{number}.weight": DTensor.from_local(
            torch.rand(shape, device=DEVICE), mesh, [Shard(0)], run_check=False
        )
        for number in range(TENSORS)
    }


class KeptStager(DefaultStager):
    """Keeps its pinned memory for the next save. torch 2.11 would close it after one."""

    def __init__(self, options):
        super().__init__(options)
        self._state_dict_stager.close = lambda: None


def training_step(operand):
    for _ in range(KERNELS):
        operand.add_(1)
    measure.synchronize()


def operand_of_a_step():
    """A tensor so large that a step's kernels on it take STEP_SECONDS."""
    if not GPU:
        return torch.zeros(1)
    operand = torch.zeros(1 << 25, device=DEVICE)
    seconds = timed(partial(training_step, operand))
    return operand[: int(len(operand) * STEP_SECONDS / seconds)]


class Training:
    def __init__(self, mode, options):
        self.mode, self.options, self.extras = mode, options, {}
        self.state = {"model": state_of(options["scale"])}
        self.step = partial(training_step, operand_of_a_step())
        if mode.startswith("pinned"):
            in_process = mode.endswith("process")
            staging = StagingOptions(GPU, in_process, True, GPU)
            kind = AsyncCheckpointerType.PROCESS if in_process else AsyncCheckpointerType.THREAD
            self.extras = {"async_stager": KeptStager(staging), "async_checkpointer_type": kind}
        self.group = dist.new_group(backend="gloo")

    def begin_save(self, folder):
        """Returns the save's future once the state may change, or None if the save has ended."""
        if self.mode == "save":
            dcp.save(self.state, checkpoint_id=folder, process_group=self.group)
            return None
        where = {"checkpoint_id": folder}
        if self.mode.endswith("writer"):
            where = {"storage_writer": dcp.FileSystemWriter(folder)}
        result = dcp.async_save(self.state, process_group=self.group, **where, **self.extras)
        if hasattr(result, "staging_completion"):
            result.staging_completion.result()
        return getattr(result, "upload_completion", result)

    def cost_of_a_save(self):
        step_seconds = statistics.median(timed(self.step) for _ in range(5))
        with scratch(self.options["tmpfs"]) as folder:
            began, steps = time.perf_counter(), 0
            future = self.begin_save(folder)
            pause = time.perf_counter() - began
            while future and not future.done():
                self.step()
                steps += 1
            total = time.perf_counter() - began
            if future:
                future.result()
            self.check(folder)
        added = total - steps * step_seconds
        return {"added_s": added, "pause_s": pause, "complete_s": total, "step_s": step_seconds}

    def check(self, folder):
        key, saved = next(reversed(self.state["model"].items()))
        loaded = {"model": {key: torch.zeros_like(saved)}}
        dcp.load(loaded, checkpoint_id=folder, process_group=self.group)
        assert loaded["model"][key].to_local().equal(saved.to_local())


def contend(mode, options, _):
    training = Training(mode, options)
    first = training.cost_of_a_save()["added_s"]
    # The mean, since only some saves bring on a full garbage collection.
    later = [training.cost_of_a_save() for _ in range(options["repeats"])]
    found = {name: statistics.mean(each[name] for each in later) for name in later[0]}
    return found | {"first_added_s": first}


def on_ranks(function, world=1, patched=True):
    # torch's helper process imports this file, and so the package.
    variables = {"MASTER_ADDR": "127.0.0.1"} | ({} if patched else {"NEMO_CKPT_FIX_DISABLE": "all"})
    job = Ranks(world, patched, "gloo", variables, deadline=900, uses_gpu=True)
    outcomes = job.run(function)
    assert all(each.kind == "returned" for each in outcomes), outcomes[0].log
    return outcomes[0].value


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    Ranks(1).run(lambda _: measure.touch_memory(20e9 * options["scale"]))
    for mode in sys.argv[2:] or MODES:
        for name, patched in (("stock", False), ("patched", True)):
            found = on_ranks(partial(contend, mode, options), patched=patched)
            print("RESULT", json.dumps({f"{mode}: {name}": found}), flush=True)
