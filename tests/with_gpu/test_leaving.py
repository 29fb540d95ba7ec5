"""A job on NCCL leaves with a save of GPU tensors in flight: by exit, or on SIGTERM."""

import multiprocessing.util
import os
import signal

import pytest
import torch.distributed as dist

from rig import faults, launch, mcore
from rig.mcore import is_complete, reload, state

pytestmark = pytest.mark.gpu


def leave(path, how):
    def on_rank(rank):
        mcore.fork_the_manager()
        request = mcore.request(state(2, device="cuda"), path, "temporal")
        request.add_finalize_fn(dist.barrier)  # As Bridge's has.
        on_rank.queue, pids = mcore.new_queue("temporal"), [None, None]
        on_rank.queue.schedule_async_request(request)
        dist.all_gather_object(pids, os.getpid())
        if how == "exit":
            multiprocessing.util._exit_function()
            os._exit(3)
        if rank == 0:
            for pid in reversed(pids):
                os.kill(pid, signal.SIGTERM)
            faults.wait_for(lambda: False)
        dist.barrier()  # Rank 0 never comes, so this one is inside NCCL when its signal does.

    return on_rank


@pytest.mark.parametrize(("how", "code"), [("exit", 3), ("SIGTERM", -signal.SIGTERM)])
def test_the_save_is_committed(tmp_path, how, code):
    stock, ours = mcore.folders(tmp_path, "stock", "ours")
    launch(leave(stock, how), backend="nccl", patched=False, hang_after=2, deadline=20)
    outcomes = launch(leave(ours, how), backend="nccl", settings={"sigterm": 25}, deadline=60)
    assert [each.value for each in outcomes] == [code] * 2, outcomes[0].log
    assert (is_complete(stock), reload(ours)) == (False, 2)
