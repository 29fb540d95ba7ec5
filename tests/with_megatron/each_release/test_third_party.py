"""Another tool's writing or reading function runs, and switches off nothing else."""

import copy
import functools
import itertools
import resource
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader, filesystem

import nemo_ckpt_fix
from nemo_ckpt_fix import DamagedCheckpointError
from nemo_ckpt_fix.demo import shims
from rig import caught, damage, faults, launch, mcore, run, values, verify
from rig.mcore import MODES, ShardedTensor, folders, loaded_step, on_stock, reload, save, state

SHAPE = {"size": 2000}
modes = pytest.mark.parametrize("mode", MODES)


def replace(owner, name, called):
    theirs = getattr(owner, name)

    @functools.wraps(theirs)
    def noting(*args, **kwargs):
        called.add()
        return theirs(*args, **kwargs)

    setattr(owner, name, staticmethod(noting) if name == "write_preloaded_data" else noting)


def change_the_writer(where):
    """As users adapt _write_item to a newer torch, and as verl replaces a method."""
    shims.adapt_write_item()
    called = faults.Counter()
    for module in mcore.WRITER_MODULES:
        if where == "the module":
            replace(module, "_write_item", called)
        else:
            replace(module.FileSystemWriterAsync, "write_preloaded_data", called)
    if not mcore.OWN_ASYNC:  # A sync save then uses torch's writer.
        method = filesystem.FileSystemWriter, "write_data"
        replace(*(filesystem, "_write_item") if where == "the module" else method, called)
    return called


@modes
@pytest.mark.parametrize("where", ["the class", "the module"])
def test_its_writing_function_runs_with_no_process(tmp_path, where, mode):
    def refuse(event, _):
        assert event not in ("os.fork", "os.posix_spawn", "subprocess.Popen")

    def write(path, mode):
        called = change_the_writer(where)
        save(state(2), path, mode)
        return called.value > 0

    def without_a_process(_):
        sys.addaudithook(refuse)
        return write(patched, mode) and write(patched, mode)

    stock, patched = folders(tmp_path, "stock", "patched")
    if mode == "sync":
        assert values(on_stock(lambda _: write(stock, mode), hang_after=20)) == [True, True]
    outcomes = launch(without_a_process, daemon=True)
    assert values(outcomes) == [True, True]
    assert "so it writes its own way" in outcomes[0].log
    assert verify(patched).sealed and verify(patched).ok and reload(patched) == 2


def test_an_async_save_holds_the_values_of_its_call(tmp_path):
    def write(_):
        change_the_writer("the module")
        hold, queue, sharded = faults.Hold(tmp_path), mcore.new_queue(), state(2)
        queue.schedule_async_request(mcore.request(sharded, tmp_path))
        sharded["w0"].data.zero_()
        hold.release()
        queue.maybe_finalize_async_calls(blocking=True)

    run(write)
    assert reload(tmp_path) == 2


@modes
def test_its_errors_keep_the_oss_words_and_passing_ones_are_retried(tmp_path, mode):
    def write(rank):
        change_the_writer("the module")
        fired = faults.fail(tmp_path, "create", "__1_0.distcp", "EIO")
        save(state(1), tmp_path, mode)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        if rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, resource.RLIM_INFINITY))
        large = ShardedTensor.from_rank_offsets("large", torch.ones(100_000), (0, rank, 2))
        strategy = mcore.strategy(thread_count=4)
        error = caught(save, state(2) | {"large": large}, tmp_path, mode, sharded_strategy=strategy)
        return fired.value, "rank 1: OSError: [Errno 27] File too large" in str(error)

    assert run(write) == [(0, True), (1, True)]
    assert (reload(tmp_path), mcore.leftovers(tmp_path)) == (1, [])


def read_on_threads(called):
    """As ms-swift does."""
    theirs = FileSystemReader.read_data

    def read_data(self, plan, planner):
        def read(item):
            called.add()
            (part := copy.copy(plan)).items = [item]
            return theirs(self, part, planner)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(read, plan.items))
        return theirs(self, type(plan)([]), planner)

    FileSystemReader.read_data = read_data


def read_on_threads_before_our_import(called):
    nemo_ckpt_fix.uninstall()
    read_on_threads(called)
    nemo_ckpt_fix.install()


def replace_a_helper(called):
    """The innermost that this torch has."""
    name = "_load_item" if hasattr(FileSystemReader, "_load_item") else "_slice_file"
    replace(FileSystemReader, name, called)


@pytest.fixture(scope="module")
def whole_and_damaged(tmp_path_factory):
    paths = folders(tmp_path_factory.mktemp("read"), "whole", "damaged")
    run(lambda _: [save(state(1, **SHAPE), path) for path in paths])
    return *paths, damage.zero(paths[1], "w1")


@pytest.mark.parametrize(
    "change", [read_on_threads, read_on_threads_before_our_import, replace_a_helper]
)
def test_its_reading_function_runs_and_the_load_is_checked(whole_and_damaged, change):
    whole, damaged, file = whole_and_damaged

    def load(_):
        change(called := faults.Counter())
        step, error = loaded_step(whole, **SHAPE), caught(loaded_step, damaged, **SHAPE)
        assert isinstance(error, DamagedCheckpointError)
        return step, called.value >= 4, error.file, error.tensor

    if change is read_on_threads:
        stock = run(
            lambda _: (change(faults.Counter()), loaded_step(damaged, **SHAPE)), patched=False
        )
        assert stock[1][1] == "mixed"
    outcomes = launch(load, settings={"strict": 1})
    assert values(outcomes) == [(1, True, file, "w1")] * 2
    assert "checked=all" in outcomes[0].log


@modes
def test_a_tool_that_wrapped_save_before_us_finds_the_checkpoint_when_it_ends(tmp_path, mode):
    def save_with_backups(rank, path, patched):
        theirs = mcore.dc.save

        @functools.wraps(theirs)
        def save_and_back_up(*args, **kwargs):
            def back_up():
                if rank == 0:
                    shutil.copytree(path, path.with_suffix(f".{next(numbers)}"))

            request = theirs(*args, **kwargs)
            request.add_finalize_fn(back_up) if request else back_up()
            return request

        mcore.dc.save, numbers = save_and_back_up, itertools.count(1)
        if patched:
            nemo_ckpt_fix.install()
        for step in (1, 2) if patched else (1,):
            # Without a GPU, nvidia-resiliency-ext's own worker cannot start.
            save(state(step), path, mode if patched or mode != "nvrx" else "sync")

    stock, ours = folders(tmp_path, "stock", "ours")
    values(on_stock(lambda rank: save_with_backups(rank, stock, False), hang_after=20))
    run(lambda rank: save_with_backups(rank, ours, True), patched=False)
    backups = [tmp_path / name for name in ("stock.1", "ours.1", "ours.2")]
    assert run(lambda _: [*map(loaded_step, backups)], patched=False) == [[1, 1, 2]] * 2
