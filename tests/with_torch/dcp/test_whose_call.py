"""Writers, readers, planners and backends that we do not know behave as they do on stock."""

import shutil
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from nemo_ckpt_fix import DamagedCheckpointError
from rig import damage, faults, launch, plain, run, values, verify
from rig.plain import loaded_step, on_stock, raised_by, reload, save, state
from rig.plain_options import ReusingABuffer, Unhashable


def both(function, tmp_path, **options):
    """What function(folder) returns patched, which is what it returns on stock."""
    theirs = values(on_stock(lambda _: function(tmp_path / "stock"), **options))
    assert run(lambda _: function(tmp_path / "patched"), deadline=30, **options) == theirs
    return theirs


@pytest.mark.skipif(not plain.takes(dcp.save, "use_collectives"), reason="needs a newer torch")
@pytest.mark.parametrize("has_links", [True, False])
def test_an_index_for_each_rank_replaces_an_earlier_checkpoint(tmp_path, has_links):
    def thrice(path):
        if not has_links:
            faults.fail(path, "link", "", "EPERM", times=10**6)
        for step in (1, 2, 3):
            tensors = {key: value for key, value in state(step).items() if key != "step"}
            save(tensors, path, use_collectives=step < 3)
        dcp.load(back := {"w1": state(0)["w1"]}, checkpoint_id=path)
        dist.barrier()
        is_last = torch.equal(back["w1"].to_local(), state(3)["w1"].to_local())
        return is_last, sorted(each.name for each in path.glob("*.distcp"))

    assert both(thrice, tmp_path) == [(True, ["__0_0.distcp", "__1_0.distcp"])] * 2


def test_a_reader_that_keeps_another_path_in_checkpoint_dir(tmp_path):
    class Reader(dcp.FileSystemReader):
        def __init__(self, path):
            super().__init__(path)
            self.checkpoint_dir = path

    def load_the_other(parent):
        for step in (1, 2):
            save(state(step), parent / str(step))
        dcp.load(back := state(0), checkpoint_id=parent / "2", storage_reader=Reader(parent / "1"))
        return torch.equal(back["w0"].to_local(), state(2)["w0"].to_local())

    assert both(load_the_other, tmp_path) == [True, True]


class Fetching(dcp.FileSystemReader):
    """It copies the data files to its own directory as it reads, and may delete them again."""

    def __init__(self, source, cache, *, deletes=False):
        cache.mkdir(exist_ok=True)
        shutil.copy(source / ".metadata", cache)
        super().__init__(cache)
        self._source, self._deletes = source, deletes

    def read_data(self, plan, planner):
        fetched = [shutil.copy(each, self.path) for each in self._source.glob("*.distcp")]
        done = super().read_data(plan, planner)
        for file in fetched * self._deletes:
            (self.path / file).unlink()
        return done


@pytest.mark.parametrize("deletes", [False, True])
def test_a_reader_that_fetches_its_files_over_stale_ones(tmp_path, deletes):
    def fetch(parent):
        found = []
        for step in (1, 2):
            save(state(step), source := parent / str(step))
            reader = Fetching(source, parent / f"cache{dist.get_rank()}", deletes=deletes)
            found.append(loaded_step(None, storage_reader=reader))
        return found

    assert both(fetch, tmp_path) == [[1, 2]] * 2


def test_a_reader_that_decodes_its_files(tmp_path):
    def invert(file):
        file.write_bytes(file.read_bytes().translate(bytes(range(255, -1, -1))))

    class Decoding(dcp.FileSystemReader):
        def read_data(self, plan, planner):
            invert(self.path / "__0_0.distcp")
            done = super().read_data(plan, planner)
            invert(self.path / "__0_0.distcp")
            return done

    def decode(path):
        save(state(1), path)
        invert(path / "__0_0.distcp")
        return loaded_step(None, storage_reader=Decoding(path))

    assert both(decode, tmp_path, world=1) == [1]


@pytest.mark.parametrize("kind", ["fetching", "unchanged"])
def test_what_another_kind_of_reader_has_read_is_checked(tmp_path, kind):
    def reader():
        if kind == "fetching":
            return Fetching(path, tmp_path / f"cache{dist.get_rank()}")
        return type("Own", (dcp.FileSystemReader,), {})(path)

    def load(_):
        error = raised_by(loaded_step, None, storage_reader=reader())
        assert isinstance(error, DamagedCheckpointError) and not isinstance(error, Exception)
        return error.file, error.tensor

    path = tmp_path / "ckpt"
    run(lambda _: save(state(1), path))
    name = damage.zero(path, "w1")
    assert "mixed" in values(on_stock(lambda _: loaded_step(None, storage_reader=reader())))
    assert run(load) == [(name, "w1")] * 2


class NeedingNoGrad(dcp.DefaultSavePlanner):
    def transform_object(self, item, value):
        if isinstance(value, torch.Tensor):
            value = torch.nn.Parameter(value.clone()).mul_(1)
        return super().transform_object(item, value)


@pytest.mark.parametrize(
    ("planner", "mode"),
    [
        (Unhashable, "sync"),
        (Unhashable, "thread"),
        (ReusingABuffer, "sync"),
        (ReusingABuffer, "thread"),
        (NeedingNoGrad, "sync"),
    ],
)
def test_a_planner_of_the_callers_own(tmp_path, planner, mode):
    def write(path):
        with torch.no_grad():
            save(state(2), path, mode, planner=planner())
        return loaded_step(path)

    assert both(write, tmp_path) == [2, 2]
    assert (verify(tmp_path / "patched").verdict, reload(tmp_path / "patched")) == ("whole", 2)
    assert verify(tmp_path / "patched").sealed


def test_a_planner_is_called_on_the_callers_thread_and_in_order(tmp_path):
    class Saving(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            dist.all_reduce(torch.ones(2000))  # As one that gathers its tensors does.
            calls.append((item.index.fqn, threading.current_thread() is caller))
            return super().resolve_data(item)

    class Loading(dcp.DefaultLoadPlanner):
        def commit_tensor(self, item, tensor):
            calls.append((item.dest_index.fqn, threading.current_thread() is caller))

    def round_trip(path):
        nonlocal caller
        caller, rank = threading.current_thread(), dist.get_rank()
        own = {f"{rank}/{size}": torch.full((size,), size) for size in (5, 3_000_000, 1, 70, 9)}
        dcp.save(own, checkpoint_id=path, planner=Saving())
        back = {key: torch.zeros_like(own[key]) for key in sorted(own)}
        dcp.load(back, checkpoint_id=path, planner=Loading())
        return calls, all(torch.equal(back[key], own[key]) for key in own)

    calls, caller = [], None
    for seen, is_equal in both(round_trip, tmp_path):
        assert (len(seen), all(on_caller for _, on_caller in seen), is_equal) == (10, True, True)


@pytest.mark.parametrize("fault", ["EIO", "the planner"])
def test_a_save_with_such_a_planner_meets_a_fault(tmp_path, fault):
    class Failing(ReusingABuffer):
        def lookup_object(self, index):
            if (fault, index.fqn, dist.get_rank()) == ("the planner", "w1", 1):
                raise KeyError("its own error")
            return super().lookup_object(index)

    def write(_):
        save(state(1), tmp_path)
        fired = faults.fail(tmp_path, "fsync", ".distcp", "EIO", times=fault == "EIO")
        if fault == "EIO":
            return bool(save(state(2), tmp_path, planner=Failing()) and fired.value)
        return "its own error" in str(raised_by(save, state(2), tmp_path, planner=Failing()))

    assert run(write) == [True, True]
    assert reload(tmp_path) == (2 if fault == "EIO" else 1)


@pytest.mark.parametrize("change", ["an attribute", "a method", "a function"])
def test_a_writer_that_has_been_changed_is_left_to_stock(tmp_path, change):
    def write(_):
        save(state(1), tmp_path)
        writer, filesystem = dcp.FileSystemWriter(tmp_path), dcp.filesystem
        if change == "an attribute":
            writer.option_of_a_later_torch = True
        elif change == "a method":
            writer.finish = lambda *args, _own=writer.finish, **kwargs: _own(*args, **kwargs)
        else:
            own = filesystem._write_item
            filesystem._write_item = lambda *args, **kwargs: own(*args, **kwargs)
        save(state(2), tmp_path, storage_writer=writer)

    outcomes = launch(write)
    assert values(outcomes) and outcomes[0].log.count("saved '") == 1
    assert (verify(tmp_path).sealed, reload(tmp_path, patched=True)) == (False, 2)


def test_a_dry_run_on_the_fake_backend(tmp_path):
    def dry_run(path):
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dcp.save({"w": torch.ones(3)}, checkpoint_id=path)
        dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
        seen = []
        for call, where in [(dcp.load, path), (dcp.save, path / "dry")]:
            try:
                call(back := {"w": torch.zeros(3)}, checkpoint_id=where)
                seen.append(back["w"].tolist())
            except BaseException as error:
                # Stock may unpickle memory that nobody has filled, so its error is of any class.
                seen.append(type(error).__module__.startswith("nemo_ckpt_fix"))
        dist.destroy_process_group()
        return seen

    both(dry_run, tmp_path, world=1)
    assert verify(tmp_path / "patched").verdict == "whole"


def test_an_integer_too_long_to_print(tmp_path):
    def round_trip(path):
        dcp.save({"seed": 10**5000, "w": torch.ones(1)}, checkpoint_id=path)
        dcp.load_state_dict(back := {"seed": 0}, dcp.FileSystemReader(path))
        return back["seed"] == 10**5000

    assert both(round_trip, tmp_path) == [True, True] or torch.__version__ < "2.4"
