"""Two ranks, each with its own client of a real network file system. One's clock is ahead."""

import itertools
import os
import signal
import time

import pytest
import torch.distributed as dist

from rig import answers, damage, faults, gluster, launch, mcore, plain, reloaded, run, values
from rig.mcore import MODES, leftovers, loaded_step, on_stock, save, state
from rig.processes import another_job
from rig.training import Job, step_folder, steps_in

pytestmark = pytest.mark.skipif(not gluster.IS_AVAILABLE, reason=gluster.NEEDS)
RETAIN = "--save-retain-interval", 1000


@pytest.fixture(scope="module")
def mounts(tmp_path_factory):
    with gluster.volume(tmp_path_factory.mktemp("gluster"), skew=5) as mounted:
        yield mounted


@pytest.fixture
def views(mounts, tmp_path):
    """views(name) gives a new directory, as each host sees it."""

    def make(name):
        (mounts[0] / tmp_path.name / name).mkdir(parents=True)
        return [mount / tmp_path.name / name for mount in mounts]

    return make


def settle():
    """Outlast what a client and its kernel have cached, as the start of a new job does."""
    time.sleep(2.2)


def found_by(load, paths, patched):
    return reloaded(lambda rank: load(paths[rank]), patched=patched)


@pytest.mark.parametrize("mode", MODES)
def test_megatrons_saves_over_one_directory(views, mode):
    def play(paths, mode):
        def on_rank(rank):
            found = []
            for step in range(1, 6):
                save(state(step), paths[rank], mode)
                dist.barrier()
                found.append(loaded_step(paths[rank]))
                dist.barrier()
            return found

        return on_rank

    stock, ours = views("stock"), views("ours")
    # Its async worker needs a GPU. It may well read what its client has cached.
    print("stock:", on_stock(play(stock, "sync"), hang_after=10))
    assert run(play(ours, mode)) == [[1, 2, 3, 4, 5]] * 2
    settle()
    assert found_by(loaded_step, ours[::-1], patched=False) == 5
    assert sorted(os.listdir(ours[1])) == sorted(os.listdir(stock[1]))


@pytest.mark.parametrize("mode", ["sync", "thread"])
def test_torchs_saves_over_one_directory(views, mode):
    def play(paths):
        def on_rank(rank):
            for step in (1, 2, 3):
                plain.save(plain.state(step), paths[rank], mode)
            return plain.loaded_step(paths[rank])

        return on_rank

    stock, ours = views("stock"), views("ours")
    print("stock:", on_stock(play(stock), hang_after=10))
    assert run(play(ours)) == [3, 3]
    settle()
    assert found_by(plain.loaded_step, ours[::-1], patched=False) == 3
    assert sorted(os.listdir(ours[1])) == sorted(os.listdir(stock[1]))


@pytest.mark.parametrize("victim", [0, 1])
def test_a_kill_at_any_moment_leaves_the_old_checkpoint_or_the_new(views, victim):
    def killed(paths, step, due, patched):
        def on_rank(rank):
            count = itertools.count(1)

            def kill(*_):
                if rank == victim and next(count) == due:
                    os.killpg(0, signal.SIGKILL)

            faults.on_storage(paths[rank], kill)
            save(state(step), paths[rank])

        return on_stock(on_rank, patched=patched, hang_after=1)[victim].kind == "died"

    stock, ours = views("stock"), views("ours")
    for paths in (stock, ours):
        run(lambda rank, paths=paths: save(state(1), paths[rank]))
    assert killed(stock, 2, 2, patched=False)
    settle()
    assert found_by(loaded_step, stock, patched=False) not in (1, 2)
    for due in range(1, 200, 4):
        if not killed(ours, 2, due, patched=True):
            break
        # The hosts change places, as they may when a job is started again.
        assert found_by(loaded_step, ours[::-1], patched=True) in (1, 2), due
        run(lambda rank: save(state(1), ours[1 - rank]))
    settle()
    assert (found_by(loaded_step, ours, patched=False), leftovers(ours[0])) == (2, []) and due > 5


def test_a_reader_on_the_other_client_never_gets_a_mixture(views):
    def look_while_saving(paths, patched):
        is_over, seen = faults.Counter(), []

        def write(_):
            mcore.fork_the_manager()
            for step in range(2, 14):
                save(state(step), paths[0])
                time.sleep(0.3)
            is_over.add()

        def read(_):
            while not is_over.value:
                try:
                    seen.append(loaded_step(paths[1]))
                except BaseException as error:
                    seen.append("replaced" if "was replaced while" in str(error) else repr(error))
            settle()
            return [*seen, loaded_step(paths[1])]

        run(lambda _: save(state(1), paths[0]), world=1)
        with another_job(write, world=1, patched=patched):
            return run(read, world=1, patched=patched)[0]

    print("stock:", set(look_while_saving(views("stock"), patched=False)))
    seen = look_while_saving(views("ours"), patched=True)
    assert set(seen) <= {*range(1, 14), "replaced"} and seen[-1] == 13


def train(paths, *steps, flags=()):
    def on_rank(rank):
        job = Job(paths[rank], *flags)
        resumed = job.load()
        for step in steps:
            # Megatron has every rank make it, and two clients that do so at once may get an error.
            if rank == 0:
                step_folder(paths[0], step).mkdir(exist_ok=True)
            dist.barrier()
            job.save(step)
            job.wait_for_deletions()
        return resumed

    return on_rank


@pytest.mark.parametrize("harm", [damage.cut, lambda step: damage.zero(step, "b")])
def test_a_fallback(views, harm):
    paths = views("run")
    run(train(paths, 10, 20))
    # Through the client that has written the file, which may otherwise go on reading its cache.
    harm(step_folder(paths[1], 20))
    settle()
    assert [10, 10] != [each.value for each in on_stock(train(paths), hang_after=5)] != [20, 20]
    assert answers(paths[1]) == [str(step_folder(paths[1], 10))] * 2
    outcomes = launch(train(paths, 20))
    assert values(outcomes) == [10, 10] and "RESUMING FROM STEP 10" in outcomes[0].log
    assert run(train(paths[::-1])) == [20, 20]


@pytest.mark.parametrize("leader", ["behind", "ahead"])
def test_clean_up_keeps_what_stock_keeps(views, leader):
    stock, ours = (views(name)[:: 1 if leader == "behind" else -1] for name in ("stock", "ours"))
    values(on_stock(train(stock, *range(10, 90, 10), flags=RETAIN), hang_after=20))
    run(train(ours, *range(10, 90, 10), flags=RETAIN))
    assert steps_in(ours[0]) == steps_in(stock[0]) == [80]
    assert run(train(ours[::-1])) == [80, 80]
