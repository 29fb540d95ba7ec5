"""A job that leaves with an async save in flight: by exit, destroy_process_group or SIGTERM."""

import multiprocessing.util
import os
import signal
import time

import pytest
import torch.distributed as dist

from nemo_ckpt_fix.fixes.megatron import leaving
from rig import faults, launch, mcore, run, values
from rig.mcore import is_complete, on_stock, reload, state


def schedule(path, step=2):
    request, queue = mcore.request(state(step), path, "temporal"), mcore.new_queue("temporal")
    request.add_finalize_fn((path / f"finalized {dist.get_rank()}").touch)
    queue.schedule_async_request(request)
    return queue


def finalized(path):
    return len(list(path.glob("finalized *")))


def exit_as_a_spawned_rank_does(code):
    multiprocessing.util._exit_function()
    os._exit(code)


def test_destroy_process_group(tmp_path):
    def leave(path):
        leave.queue = schedule(path)
        dist.barrier(side := dist.new_group())
        dist.barrier()
        dist.destroy_process_group(side)
        early = is_complete(path)
        dist.barrier()
        dist.destroy_process_group()
        return early

    stock, ours = mcore.folders(tmp_path, "stock", "ours")
    values(on_stock(lambda _: leave(stock), hang_after=20))
    assert run(lambda _: leave(ours)) == [False, False]
    assert (is_complete(stock), finalized(stock)) == (False, 0)
    assert (reload(ours), finalized(ours)) == (2, 2)


def test_one_rank_exits_while_the_other_still_polls(tmp_path):
    def leave(rank):
        hold, queue = faults.Hold(tmp_path), schedule(tmp_path)
        if rank == 0:
            hold.release()
            exit_as_a_spawned_rank_does(3)
        faults.wait_for(lambda: hold.held.value)
        hold.release()
        faults.wait_for(lambda: queue.maybe_finalize_async_calls())

    first, second = launch(leave)
    assert (first.kind, first.value, second.kind) == ("died", 3, "returned")
    assert (reload(tmp_path), finalized(tmp_path)) == (2, 2)


@pytest.mark.parametrize("peer", ["dead", "busy"])
def test_a_peer_that_is_gone_leaves_the_old_checkpoint(tmp_path, peer):
    mcore.write_checkpoint(tmp_path, 1)

    def leave(rank):
        leaving._PATIENCE, leave.queue = 1, schedule(tmp_path)
        if rank == 0:
            exit_as_a_spawned_rank_does(3)
        elif peer == "dead":
            os._exit(1)

    first, _ = launch(leave, hang_after=15)
    assert (first.kind, first.value) == ("died", 3) and "gave up on the saves" in first.log
    assert (reload(tmp_path), finalized(tmp_path)) == (1, 0)


def terminated(path, *, stuck=False, handler=None):
    """Rank 1 gets the signal inside a collective, where Python runs no handler."""

    def on_rank(rank):
        calls = []
        if handler:
            signal.signal(signal.SIGTERM, lambda *_: calls.append(is_complete(path)))
        if stuck:
            faults.Hold(path)
        on_rank.queue, pids = schedule(path), [None, None]
        dist.all_gather_object(pids, os.getpid())
        if rank == 0:
            time.sleep(0.2)
            for pid in reversed(pids):
                os.kill(pid, signal.SIGTERM)
            faults.wait_for(lambda: calls)
        dist.barrier()
        faults.wait_for(lambda: calls)
        return calls

    return on_rank


def test_sigterm(tmp_path):
    off, plain, handled, stuck = mcore.folders(tmp_path, "off", "plain", "handled", "stuck")
    for path, seconds in [(off, 0), (plain, 30), (stuck, 1)]:
        outcomes = launch(terminated(path, stuck=path == stuck), settings={"sigterm": seconds})
        assert outcomes[0].value == -signal.SIGTERM
        assert is_complete(path) == (path == plain)
    assert run(terminated(handled, handler=True), settings={"sigterm": 30}) == [[True]] * 2
    assert [(reload(path), finalized(path)) for path in (plain, handled)] == [(2, 2)] * 2
