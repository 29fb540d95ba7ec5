"""A job that leaves with an async save in flight: by exit, destroy_process_group or SIGTERM."""

import multiprocessing.util
import os
import signal
import threading
import time

import pytest
import torch.distributed as dist

from nemo_ckpt_fix.fixes.dcp import shutdown
from rig import caught, faults, in_rank, launch, mcore, run, values
from rig.mcore import is_complete, on_stock, reload, state


def schedule(path, step=2):
    request, queue = mcore.request(state(step), path, "temporal"), mcore.new_queue("temporal")
    request.add_finalize_fn((path / f"finalized {dist.get_rank()}").touch)
    queue.schedule_async_request(async_request=request)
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
        in_rank.setattr(shutdown, "_ARRIVAL_TIMEOUT", 1)
        leave.queue = schedule(tmp_path)
        if rank == 0:
            exit_as_a_spawned_rank_does(3)
        elif peer == "dead":
            os._exit(1)

    first, _ = launch(leave, hang_after=15)
    assert (first.kind, first.value) == ("died", 3) and "gave up on the saves" in first.log
    assert (reload(tmp_path), finalized(tmp_path)) == (1, 0)


def test_exit_does_not_wait_for_a_thread_whose_peer_is_stuck(tmp_path):
    mcore.write_checkpoint(tmp_path, 1)

    def leave(rank):
        in_rank.setattr(shutdown, "_ARRIVAL_TIMEOUT", 1)
        leave.queue = schedule(tmp_path)
        if rank == 0:
            polling = threading.Event()
            faults.on_collectives(lambda *_: polling.set())
            finalize = leave.queue.maybe_finalize_async_calls
            threading.Thread(target=finalize, args=(True,), daemon=True).start()
            polling.wait()
            exit_as_a_spawned_rank_does(3)

    first, _ = launch(leave, hang_after=15)
    assert (first.kind, first.value) == ("died", 3) and "gave up on the saves" in first.log
    assert reload(tmp_path) == 1


def during_a_sync_save(path, action):
    """Save step 3, and let `action` run on a thread from the middle of that."""
    sharded, thread = state(3), threading.Thread(target=action, daemon=True)
    tensor = sharded["w0"]

    def build(*_):
        thread.start()
        time.sleep(0.3)
        return tensor

    sharded["w0"] = mcore.dc.mapping.ShardedTensorFactory("w0", tensor.data, build, lambda x: x)
    mcore.save(sharded, path)
    thread.join()


@pytest.mark.parametrize("by", ["a thread", "SIGTERM"])
def test_an_async_save_is_finalized_during_a_sync_one(tmp_path, by):
    earlier, later = mcore.folders(tmp_path, "earlier", "later")

    def overlap(_):
        signals = []
        signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
        queue = schedule(earlier)
        if by == "a thread":
            during_a_sync_save(later, lambda: queue.maybe_finalize_async_calls(blocking=True))
        else:
            during_a_sync_save(later, lambda: os.kill(os.getpid(), signal.SIGTERM))
            faults.wait_for(lambda: signals)

    run(overlap, settings={"sigterm": 60}, deadline=30)
    assert (reload(earlier), finalized(earlier), reload(later)) == (2, 2, 3)


def test_a_thread_gives_up_on_another_that_stands_still(tmp_path):
    def wait(_):
        queue, entered, release = mcore.new_queue("temporal"), threading.Event(), threading.Event()
        request = mcore.request(state(2), tmp_path, "temporal")
        request.add_finalize_fn(lambda: (entered.set(), release.wait()))
        queue.schedule_async_request(request)
        threading.Thread(target=queue.maybe_finalize_async_calls, args=(True,)).start()
        entered.wait()
        error = caught(queue.maybe_finalize_async_calls, True)
        release.set()
        return "another thread's checkpoint call has stood still for 1 s" in str(error)

    assert run(wait, world=1, settings={"timeout": 1}, deadline=20) == [True]
    assert reload(tmp_path, world=1) == 2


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
