"""A job catches Ctrl-C, which has found each rank at another place, and saves again."""

import pytest
import torch.distributed as dist

from rig import faults, interrupts, mcore, run
from rig.mcore import MODES, folders, leftovers, loaded_step, on_stock, reload, request, state


def unscheduled_on_one_rank(rank, path, victim, between):
    queue, finalized = mcore.new_queue("temporal"), []

    def schedule(step):
        pending = request(state(step), path, "temporal")
        pending.add_finalize_fn(lambda: finalized.append(step))
        if (step, rank) == (2, victim):
            raise KeyboardInterrupt
        queue.schedule_async_request(pending)

    try:
        schedule(2)
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        if between == "all poll" or (between == "one polls" and rank != victim):
            queue.maybe_finalize_async_calls(blocking=True)
        if between == "all poll":
            dist.barrier()
        schedule(3)
        queue.maybe_finalize_async_calls(blocking=True)
    found = loaded_step(path)
    schedule(4)
    queue.maybe_finalize_async_calls(blocking=True)
    return found, finalized


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("between", ["nothing", "one polls", "all poll"])
def test_only_one_rank_has_scheduled_a_save(tmp_path, victim, between):
    stock, patched = folders(tmp_path, "stock", "patched")
    if (victim, between) == (1, "nothing"):
        outcomes = on_stock(
            lambda rank: unscheduled_on_one_rank(rank, stock, 1, between), deadline=6
        )
        assert [each.value for each in outcomes] != [(3, [3, 4])] * 2
    found = run(lambda rank: unscheduled_on_one_rank(rank, patched, victim, between), deadline=30)
    assert found == [(3, [3, 4])] * 2
    assert (reload(patched), leftovers(patched)) == (4, [])


def test_requests_that_are_run_in_another_order_on_each_rank_are_not_mixed(tmp_path):
    def swap(rank):
        mcore.save(state(1), tmp_path)
        requests = [request(state(step), tmp_path, "temporal") for step in (2, 3)]
        with pytest.raises(Exception, match="finalizing different saves"):
            requests[rank].execute_sync()

    run(swap)
    assert reload(tmp_path) == 1


@pytest.mark.parametrize("inside", [0, 1])
@pytest.mark.parametrize("moment", ["save", "files"])
def test_one_rank_is_interrupted_before_the_call_and_the_other_inside(tmp_path, inside, moment):
    def on_rank(rank):
        is_due = [rank == inside]

        def interrupt(_, name):
            if name == moment and is_due[0]:
                is_due[0] = False
                raise KeyboardInterrupt

        mcore.save(state(1), tmp_path)
        faults.on_collectives(interrupt)
        try:
            if rank != inside:
                raise KeyboardInterrupt
            mcore.save(state(2), tmp_path)
        except KeyboardInterrupt:
            mcore.save(state(3), tmp_path)

    run(on_rank, settings={"timeout": 20})
    assert (reload(tmp_path), leftovers(tmp_path)) == (3, [])


@pytest.mark.parametrize("victims", [(0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_an_interrupt_at_any_line_leaves_the_job_able_to_save(tmp_path, mode, victims):
    def sweep(_):
        queue = mcore.new_queue()

        def save(step):
            if mode == "sync":
                mcore.save(state(step), tmp_path)
                return
            queue.schedule_async_request(request(state(step), tmp_path))
            queue.maybe_finalize_async_calls(blocking=True)

        return interrupts.sweep(save, lambda: loaded_step(tmp_path), victims)

    step, raised = run(sweep, settings={"timeout": 20}, deadline=3600, hang_after=30)[victims[0]]
    assert (reload(tmp_path), raised > interrupts.LINES / 2) == (step, True)
