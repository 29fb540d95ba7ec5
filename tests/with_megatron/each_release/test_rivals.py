"""A requeued job saves a step while its predecessor, still alive, is inside a save to it."""

import os
import shutil

import pytest
import torch.distributed as dist

from rig import faults, launch, mcore, plain, values
from rig.faults import Counter, wait_for
from rig.mcore import leftovers
from rig.processes import another_job

MOMENTS = {
    "before its first write": ("create", ".distcp"),
    "before its index": ("create", ".metadata.tmp"),
    "in its commit": ("rename", "new/.metadata"),
}


def play(path, form, moment, patched, clears=False):
    """Returns what the predecessor's ranks say, when they wake after the rival's save."""
    asleep, rival_ended = Counter(), Counter()

    def predecessor(rank):
        def step(verb, where):
            if (verb, where.endswith(MOMENTS[moment][1])) == (MOMENTS[moment][0], True):
                asleep.add()
                wait_for(lambda: rival_ended.value)

        if form is mcore:
            mcore.fork_the_manager()
        if moment in MOMENTS:
            faults.on_storage(path, step)
            form.save(form.state(1), path)
            return
        queue = mcore.new_queue("temporal")
        queue.schedule_async_request(mcore.request(mcore.state(1), path, "temporal"))
        queue.async_calls[0].async_caller.is_current_async_call_done(True)
        asleep.add()
        wait_for(lambda: rival_ended.value)
        queue.maybe_finalize_async_calls(blocking=True)

    def rival(rank):
        try:
            wait_for(lambda: asleep.value)
            if clears and rank == 0:
                shutil.rmtree(path)
                path.mkdir()
            if form is mcore:
                mcore.fork_the_manager()
            form.save(form.state(2), path)
            dist.barrier()
        finally:
            rival_ended.add()

    with another_job(rival, patched=patched):
        return launch(predecessor, patched=patched, hang_after=20)


@pytest.mark.parametrize("before", ["nothing", "a checkpoint", "the rival clears the directory"])
@pytest.mark.parametrize("moment", [*MOMENTS, "yet to finalize"])
def test_the_rivals_checkpoint_stays_whole(tmp_path, moment, before):
    if before == "a checkpoint":
        mcore.write_checkpoint(tmp_path, 7)
    outcomes = play(tmp_path, mcore, moment, True, clears="clears" in before)
    assert mcore.reload(tmp_path) == 2
    assert [each.kind for each in outcomes] == ["raised"] * 2
    assert all("another job" in each.value or "File exists" in each.value for each in outcomes)
    assert (leftovers(tmp_path), len(list(tmp_path.glob("*.distcp")))) == ([], 2)


@pytest.mark.skipif(mcore.MINOR <= 11, reason="stock refuses a directory that is not empty")
def test_on_stock_both_succeed_and_the_rivals_checkpoint_is_lost(tmp_path):
    values(play(tmp_path, mcore, "before its first write", patched=False))
    assert mcore.reload(tmp_path) != 2


@pytest.mark.parametrize("moment", MOMENTS)
def test_in_torchs_own_format(tmp_path, moment):
    outcomes = play(tmp_path, plain, moment, patched=True)
    assert all("another job" in each.value for each in outcomes)
    assert (plain.reload(tmp_path), len(os.listdir(tmp_path))) == (2, 3)
