"""Other processes that look at a checkpoint, or load it, while a save replaces it."""

import itertools
import os
import sys
import threading

import pytest
import torch.distributed as dist

from rig import caught, faults, mcore, run
from rig.faults import Counter, wait_for
from rig.mcore import MINOR, dc, folders, loaded_step, on_stock, reload, save, state
from rig.processes import another_job

has_common_pt = pytest.mark.skipif(MINOR >= 19, reason="this release's commit is a single rename")


def before_reading(suffix, call):
    def audit(event, arguments):
        if event == "open" and str(arguments[0]).endswith(suffix):
            call()

    sys.addaudithook(audit)


def test_a_reader_comes_at_each_step_of_a_save(tmp_path):
    """test_interleavings.py tries every order. These are some, on real checkpoints."""

    def sweep(rank):
        left, found, owner = [0], set(), threading.current_thread()

        def look():
            assert dc.check_is_distributed_checkpoint(str(path))
            found.add(dc.load_common_state_dict(str(path))["step"])

        def step(verb, where):
            if threading.current_thread() is owner:
                left[0] -= 1
                if left[0] == 0:
                    (reader := threading.Thread(target=look)).start()
                    reader.join()

        faults.on_storage(tmp_path, step)
        for number in itertools.count(1):
            (path,) = folders(tmp_path, str(number))
            save(state(1), path)
            left[0] = number
            save(state(2), path)
            came, left[0] = left[0] <= 0, 0
            assert (loaded_step(path), mcore.leftovers(path)) == (2, []), number
            if not came:
                return number, found

    ((count, found),) = run(sweep, world=1)
    assert (count > 15, found) == (True, {1, 2})
    assert reload(tmp_path / str(count), world=1) == 2


@pytest.mark.parametrize("retries", [0, 3])
def test_a_checkpoint_is_replaced_in_the_middle_of_a_load(tmp_path, retries):
    def overlap(launch, path):
        asked, replaced = Counter(), Counter()

        def replace(rank):
            wait_for(lambda: asked.value)
            save(state(2), path)
            replaced.add()

        def load(rank):
            # Rank 1 reads its tensors from the new checkpoint, and all else is of the old.
            before_reading("__1_0.distcp", lambda: (asked.add(), wait_for(lambda: replaced.value)))
            try:
                return loaded_step(path)
            except Exception as error:
                return str(error)

        mcore.write_checkpoint(path, 1)
        with another_job(replace):
            return launch(load)

    stock, patched = folders(tmp_path, "stock", "patched")
    if retries:
        assert overlap(lambda load: on_stock(load, hang_after=20), stock)[1].value not in (1, 2)
    found = overlap(lambda load: run(load, settings={"retries": retries}), patched)
    assert found == [2, 2] if retries else all("was replaced while" in each for each in found)
    assert not any("damaged" in str(each) for each in found)
    assert reload(patched) == 2


@has_common_pt
def test_a_read_only_reader_waits_for_a_live_commit(tmp_path):
    mcore.write_checkpoint(tmp_path, 1)
    held, refused = Counter(), Counter()

    def replace(rank):
        def step(verb, where):
            if verb == "rename" and where.endswith("new/.metadata"):
                held.add()
                wait_for(lambda: refused.value)

        faults.on_storage(tmp_path, step)
        save(state(2), tmp_path)

    def load(rank):
        def read_only(verb, where):
            if verb != "fsync":
                refused.add()
                raise faults.os_error("EROFS")

        faults.on_storage(tmp_path, read_only)
        return loaded_step(tmp_path)

    with another_job(replace):
        wait_for(lambda: held.value)
        assert reload(tmp_path) == "unreadable"
        assert run(load) == [2, 2]


@has_common_pt
def test_a_read_only_reader_says_why_it_cannot_finish_a_dead_commit(tmp_path):
    def die(verb, where):
        if verb == "rename" and where.endswith("new/.metadata"):
            os._exit(1)

    def look(rank):
        faults.fail(tmp_path, "rename", "", "EROFS", times=10**6)
        return str(caught(dc.check_is_distributed_checkpoint, str(tmp_path)))

    mcore.write_checkpoint(tmp_path, 1)
    mcore.launch(lambda _: (faults.on_storage(tmp_path, die), save(state(2), tmp_path)))
    before = sorted(tmp_path.rglob("*"))
    (error,) = run(look, world=1)
    assert "this process cannot finish it" in error and "Read-only file system" in error
    assert sorted(tmp_path.rglob("*")) == before
    assert reload(tmp_path, patched=True) == 2


@pytest.mark.skipif(MINOR < 17, reason="earlier releases keep no index between loads")
def test_a_cached_index_does_not_outlive_its_checkpoint(tmp_path):
    def load_twice(path):
        found = []
        for step, order in ((1, iter), (2, reversed)):
            # The sizes differ with the step, and so does where each record lies.
            padding = dc.mapping.ShardedObject("a", "x" * 9000 * step, (2,), (dist.get_rank(),))
            save(dict(order((state(step) | {"a": padding}).items())), path)
            strategy = dc.strategies.torch.TorchDistLoadShardedStrategy(cache_metadata=True)
            loaded = dc.load(state(0), str(path), strategy)
            found.append(bool(loaded["w0"].equal(state(step)["w0"].data)))
        return found

    stock, patched = folders(tmp_path, "stock", "patched")
    assert [each.value for each in on_stock(lambda _: load_twice(stock))] != [[True, True]] * 2
    assert run(lambda _: load_twice(patched)) == [[True, True]] * 2
