"""Async saves stay async, keep the values that they were given, and may overlap."""

import multiprocessing
import os
import pickle
import threading
import time

import pytest
import torch.distributed as dist

import nemo_ckpt_fix
from rig import caught, kinds, launch, mcore, run, values
from rig.faults import Hold, wait_for
from rig.mcore import (
    CALLERS,
    MINOR,
    folders,
    is_complete,
    leftovers,
    new_queue,
    on_stock,
    reload,
    request,
    save,
    state,
)


def has_ended(queue, index):
    return queue.async_calls[index].async_caller.is_current_async_call_done(True)


@pytest.mark.parametrize("caller", CALLERS)
def test_four_saves_in_flight_hold_the_values_that_they_were_given(tmp_path, caller):
    paths = folders(tmp_path, *"1234")

    def train(rank):
        hold, queue, seen = Hold(tmp_path), new_queue(caller), []
        for step, path in enumerate(paths, 1):
            sharded = state(step)
            pending = request(sharded, path, caller)
            pending.add_finalize_fn(lambda path=path: seen.append(is_complete(path)))
            queue.schedule_async_request(pending)
            sharded["w0"].data.zero_()
        assert queue.maybe_finalize_async_calls() == []
        assert not any(map(is_complete, paths))
        dist.barrier()
        hold.release()
        assert len(queue.maybe_finalize_async_calls(blocking=True)) == 4
        queue.close()
        return seen

    assert run(train) == [[True] * 4] * 2
    assert [reload(path) for path in paths] == [1, 2, 3, 4]


def test_a_small_save_overtakes_a_large_one(tmp_path):
    def overtake(parent):
        large, small = folders(parent, "large", "small")
        hold, queue = Hold(large), new_queue("temporal")
        queue.schedule_async_request(request(state(1, 5, 999), large, "temporal"))
        queue.schedule_async_request(request(state(2), small, "temporal"))
        assert has_ended(queue, 1)
        hold.release()
        queue.maybe_finalize_async_calls(blocking=True)

    def found(parent):
        return reload(parent / "large", tensors=5, size=999), reload(parent / "small")

    stock, patched = folders(tmp_path, "stock", "patched")
    if MINOR >= 8:  # 0.7 has a Manager for each save.
        values(on_stock(lambda _: overtake(stock), hang_after=20))
        assert is_complete(stock / "large") and is_complete(stock / "small")
        assert found(stock) == ("unreadable", "unreadable")
    run(lambda _: overtake(patched))
    assert found(patched) == (1, 2)


@pytest.mark.parametrize("later", ["sync", "temporal"])
@pytest.mark.parametrize("replacing", [False, True])
def test_a_later_save_to_a_directory_in_flight_wins(tmp_path, later, replacing):
    def twice(path):
        hold, queue = Hold(path), new_queue("temporal")
        queue.schedule_async_request(request(state(1), path, "temporal"))
        wait_for(lambda: hold.held.value)
        dist.barrier()
        hold.on = False
        if later == "sync":
            threading.Timer(1, hold.release).start()
            save(state(2), path)
        else:
            queue.schedule_async_request(request(state(2), path, "temporal"))
            assert has_ended(queue, 1)
        hold.release()
        queue.maybe_finalize_async_calls(blocking=True)

    stock, patched = folders(tmp_path, "stock", "patched")
    if replacing:
        mcore.write_checkpoint(patched, 7)
    else:
        outcomes = on_stock(lambda _: twice(stock), hang_after=1)
        assert "raised" in kinds(outcomes) or reload(stock) != 2
    run(lambda _: twice(patched))
    assert (reload(patched), leftovers(patched)) == (2, [])


def test_a_slow_save_delays_none_to_another_directory(tmp_path):
    slow, quick = folders(tmp_path, "slow", "quick")

    def both(rank):
        hold, queue = Hold(slow), new_queue()
        queue.schedule_async_request(request(state(1), slow))
        save(state(2), quick)
        assert is_complete(quick) and not is_complete(slow)
        dist.barrier()
        hold.release()
        queue.maybe_finalize_async_calls(blocking=True)

    run(both)
    assert (reload(slow), reload(quick)) == (1, 2)


@pytest.mark.parametrize("way", ["execute_sync", "fork", "pickle", "wrapped"])
def test_a_caller_may_run_the_request_itself(tmp_path, way):
    def own_way(rank):
        pending = request(state(5), tmp_path, "temporal")
        if way == "execute_sync":
            return pending.execute_sync()
        if way == "wrapped":
            queue, inner = new_queue("temporal"), pending.async_fn
            queue.schedule_async_request(pending._replace(async_fn=lambda *args: inner(*args)))
            return queue.maybe_finalize_async_calls(blocking=True)
        call = pending.async_fn, pending.async_fn_args
        function, arguments = pickle.loads(pickle.dumps(call)) if way == "pickle" else call
        child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
        child.start()
        child.join()
        for finalizer in pending.finalize_fns:
            finalizer()

    run(own_way)
    assert reload(tmp_path) == 5


def test_a_request_that_is_not_a_save_goes_upstreams_way(tmp_path):
    def other(rank):
        queue, marker = new_queue("temporal"), tmp_path / str(rank)
        write = lambda *_: marker.write_text(str(os.getpid()))  # noqa: E731
        queue.schedule_async_request(mcore.async_utils.AsyncRequest(write, (), []))
        queue.maybe_finalize_async_calls(blocking=True)
        return int(marker.read_text()) != os.getpid()

    assert run(other) == [True, True]


def test_a_save_that_was_never_scheduled_cannot_be_finalized(tmp_path):
    mcore.write_checkpoint(tmp_path, 1)
    errors = run(lambda _: str(caught(request(state(2), tmp_path).finalize_fns[0])))
    assert all("the writer never ran" in error for error in errors)
    assert (reload(tmp_path), leftovers(tmp_path)) == (1, [])


@pytest.mark.parametrize("mode", mcore.MODES)
def test_each_save_is_reported_once(tmp_path, mode):
    def report(rank):
        records = []
        nemo_ckpt_fix.on_save(lambda _: 1 / 0)
        stop = nemo_ckpt_fix.on_save(records.append)
        began = time.monotonic()
        save(state(1), tmp_path, mode)
        assert 0 < records[0].pause_seconds <= records[0].total_seconds < time.monotonic() - began
        stop()
        save(state(1), tmp_path, mode)
        return [(each.path, each.bytes, each.retries, each.transport) for each in records]

    outcomes = launch(report)
    size = sum(path.stat().st_size for path in tmp_path.glob("*.distcp"))
    assert values(outcomes) == [[(str(tmp_path), size, 0, "gloo")]] * 2
    assert [each.log.count(f"saved '{tmp_path}': bytes={size} ") for each in outcomes] == [2, 0]
    assert "ZeroDivisionError" in outcomes[1].log
    assert reload(tmp_path) == 1
