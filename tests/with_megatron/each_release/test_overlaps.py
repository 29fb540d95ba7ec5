"""Saves that overlap in one directory, or start inside one another, and meet faults there."""

import functools
import itertools
import os
import signal
import threading

import pytest
import torch.distributed as dist

from rig import caught, faults, kinds, mcore, run, values
from rig.faults import wait_for
from rig.mcore import MODES, dc, folders, leftovers, loaded_step, on_stock, reload, save, state

modes = pytest.mark.parametrize("mode", MODES)


@pytest.mark.parametrize("lasting", [False, True])
@pytest.mark.parametrize("replacing", [False, True])
def test_a_later_save_fails_at_each_step_and_the_earlier_is_finalized(tmp_path, replacing, lasting):
    def sweep(rank):
        left, found = [None], set()

        def step(verb, path):
            if left[0] is not None and verb != "write":
                left[0] -= 1
                if left[0] == 0 or (lasting and left[0] < 0):
                    raise faults.os_error("ENOSPC")

        faults.on_storage(tmp_path, step)
        for number in itertools.count(1):
            (path,), queue = folders(tmp_path, str(number)), mcore.new_queue()
            if replacing:
                save(state(7), path)
            queue.schedule_async_request(mcore.request(state(1), path))
            queue.async_calls[0].async_caller.is_current_async_call_done(True)
            left[0] = number
            try:
                save(state(2), path)
                allowed = (2,)
            except Exception:
                allowed = (2,) if mcore.is_complete(path) and not replacing else (1, 2)
            fired, left[0] = left[0] <= 0, None
            queue.maybe_finalize_async_calls(blocking=True)
            found.add(result := loaded_step(path))
            assert result in allowed, number
            if not fired:
                return number, found

    ((count, found),) = run(sweep, world=1)
    assert (count > 25, found) == (True, {1, 2})
    assert reload(tmp_path / str(count), world=1) == 2


def test_a_later_save_fails_in_its_last_sync_on_two_ranks(tmp_path):
    def twice(path):
        def step(verb, where):
            if verb == "fsync" and where == str(path) and mcore.is_complete(path):
                raise faults.os_error("ENOSPC")

        queue = mcore.new_queue("temporal")
        queue.schedule_async_request(mcore.request(state(1, 5, 999), path, "temporal"))
        queue.async_calls[0].async_caller.is_current_async_call_done(True)
        faults.on_storage(path, step)
        try:
            save(state(2), path)
        finally:
            queue.maybe_finalize_async_calls(blocking=True)

    stock, patched = folders(tmp_path, "stock", "patched")
    outcomes = on_stock(lambda _: twice(stock), hang_after=1, deadline=20)
    assert "raised" in kinds(outcomes) or reload(stock) != 2
    assert all("No space left" in error for error in run(lambda _: str(caught(twice, patched))))
    assert (reload(patched), leftovers(patched)) == (2, [])


def calling(inner, step):
    """A state whose factory calls `inner` in the middle of a save."""
    sharded = state(step)
    tensor = sharded["w0"]
    build = lambda *_: (inner(), tensor)[1]  # noqa: E731
    return sharded | {"w0": dc.mapping.ShardedTensorFactory("w0", tensor.data, build, lambda x: x)}


@modes
@pytest.mark.parametrize("inner_mode", MODES)
def test_a_save_within_a_save(tmp_path, mode, inner_mode):
    def nested(parent, step=1):
        outer, inner = folders(parent, "outer", "inner")
        save(calling(lambda: save(state(step + 1), inner, inner_mode), step), outer, mode)

    stock, patched = folders(tmp_path, "stock", "patched")
    if mode == inner_mode == "sync":
        values(on_stock(lambda _: nested(stock), hang_after=20))
        assert (reload(stock / "outer"), reload(stock / "inner")) == (1, 2)
    run(lambda _: (nested(patched), nested(patched, 3)))
    assert (reload(patched / "outer"), reload(patched / "inner")) == (3, 4)


def test_a_save_within_a_save_to_the_same_directory(tmp_path):
    def nested(rank):
        seen = []
        for step in (1, 3):
            inner = functools.partial(save_and_load, step + 1, seen)
            save(calling(inner, step), tmp_path)
            seen.append(loaded_step(tmp_path))
        return seen

    def save_and_load(step, seen):
        save(state(step), tmp_path)
        seen.append(loaded_step(tmp_path))

    assert run(nested) == [[2, 1, 4, 3]] * 2
    assert (reload(tmp_path), leftovers(tmp_path)) == (3, [])


@pytest.mark.parametrize("kind", ["plain", "fully parallel"])
def test_a_signal_handler_saves_wherever_it_finds_each_rank(tmp_path, kind):
    """One rank gets the signal before each of its rounds in turn. Its peer gets it a little
    later, by when it is waiting for the first."""

    def sweep(rank):
        def strategy():
            parallel = mcore.fully_parallel.FullyParallelSaveStrategyWrapper
            return {"sharded_strategy": parallel(mcore.strategy(), group)} if group else {}

        def handle(*_):
            save(state(1000 + number), inner, **strategy())
            handled.append(number)

        def step(_, name):
            left[0] -= 1
            if left[0] == 0:
                threading.Timer(0.03, os.kill, (pids[1 - rank], signal.SIGUSR1)).start()
                signal.raise_signal(signal.SIGUSR1)

        group = dist.new_group() if kind != "plain" else None
        (outer, inner), pids = folders(tmp_path, "outer", "inner"), [None, None]
        left, handled = [0], []
        dist.all_gather_object(pids, os.getpid())
        signal.signal(signal.SIGUSR1, handle)
        faults.on_collectives(step)
        # From the second round: in the first, nothing tells one save from the other.
        for number in itertools.count(2):
            left[0] = number if rank == number % 2 else 0
            save(state(number), outer, **strategy())
            missed, left[0] = [None, None], -1 if left[0] > 0 else 0
            dist.all_gather_object(missed, left[0] < 0)
            if any(missed):
                return number
            wait_for(lambda number=number: number in handled)
            assert (loaded_step(outer), loaded_step(inner)) == (number, 1000 + number)

    last, _ = run(sweep, settings={"timeout": 20})
    assert last > 12
    assert (reload(tmp_path / "outer"), reload(tmp_path / "inner")) == (last, 999 + last)
