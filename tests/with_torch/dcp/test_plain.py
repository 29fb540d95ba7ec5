"""torch.distributed.checkpoint's own save and load, and the async plan, with no Megatron."""

import io
import json
import os
import pickle
import shutil
import threading

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import nemo_ckpt_fix
from nemo_ckpt_fix import CheckpointError, DamagedCheckpointError
from rig import (
    damage,
    faults,
    inherited_path,
    launch,
    output,
    plain,
    powercut,
    python,
    run,
    values,
    verify,
)
from rig.plain import loaded_step, modes, on_stock, raised_by, reload, save, state


@modes
def test_a_save_is_sealed_and_has_stocks_names(tmp_path, mode):
    def write(rank):
        records = []
        nemo_ckpt_fix.on_save(records.append)
        save(state(1), tmp_path / "new/ckpt", mode)
        return records[0].transport, records[0].bytes > 0, psutil.Process().children()

    assert run(write) == [("gloo", True, [])] * 2
    path = tmp_path / "new/ckpt"
    assert sorted(os.listdir(path)) == [".metadata", "__0_0.distcp", "__1_0.distcp"]
    assert (verify(path).verdict, verify(path).ranks) == ("whole", 2)
    assert (reload(path), reload(path, world=3, patched=True)) == (1, 1)


@modes
def test_a_save_that_fails_on_one_rank_leaves_the_old_checkpoint(tmp_path, mode):
    def fail(rank, path, mode):
        save(state(1), path, mode)
        faults.fail(path, "create", ".distcp", "ENOSPC", times=rank)
        return raised_by(save, state(2), path, mode)

    def patched(rank):
        error = fail(rank, tmp_path / "patched", mode)
        assert isinstance(error, dcp.CheckpointException) and isinstance(error, CheckpointError)
        assert (loaded_step(tmp_path / "patched"), len(os.listdir(tmp_path / "patched"))) == (1, 3)
        dist.barrier()
        save(state(3), tmp_path / "patched", mode)
        return "rank 1: OSError: [Errno 28]" in str(error)

    stock = on_stock(lambda rank: type(fail(rank, tmp_path / "stock", "sync")))
    assert values(stock) == [dcp.CheckpointException] * 2 and reload(tmp_path / "stock") != 1
    assert run(patched) == [True, True]
    assert (reload(tmp_path / "patched"), len(os.listdir(tmp_path / "patched"))) == (3, 3)


@pytest.mark.parametrize("single_file_per_rank", [True, False])
def test_an_error_on_any_of_a_writers_threads_is_raised(tmp_path, single_file_per_rank):
    def write(path):
        def step(verb, where):
            if (
                verb == "create"
                and where.endswith(".distcp")
                and threading.current_thread() != main
            ):
                failed.set()
                raise faults.os_error("ENOSPC")
            if verb == "create" and where.endswith(".distcp"):
                failed.wait(5)

        def writer():
            return dcp.FileSystemWriter(path, single_file_per_rank, thread_count=4)

        save(state(1), path, storage_writer=writer())
        main, failed = threading.current_thread(), threading.Event()
        faults.on_storage(path, step)
        save(state(2), path, storage_writer=writer())

    on_stock(lambda _: write(tmp_path / "stock"))  # Up to torch 2.15 it even reports success.
    assert reload(tmp_path / "stock") != 1 or torch.__version__ >= "2.16"
    errors = run(lambda _: str(raised_by(write, tmp_path / "patched")))
    assert all("No space left" in error for error in errors)
    assert reload(tmp_path / "patched") == 1


@pytest.mark.parametrize("sealed", [True, False])
@pytest.mark.parametrize("function", ["load", "load_state_dict"])
def test_damage_is_named_on_every_rank(tmp_path, function, sealed):
    def load(rank):
        reader = dcp.FileSystemReader(tmp_path)
        error = raised_by(getattr(dcp, function), state(0), storage_reader=reader)
        assert isinstance(error, DamagedCheckpointError) and isinstance(
            error, dcp.CheckpointException
        )
        return error.file, error.tensor

    run(lambda _: save(state(1), tmp_path), patched=sealed)
    assert reload(tmp_path, patched=True) == 1
    name = damage.zero(tmp_path, "w1")
    assert reload(tmp_path) == "mixed"
    assert run(load) == [(name, "w1")] * 2
    assert reload(tmp_path, patched=True, env={"NEMO_CKPT_FIX_DISABLE": "dcp"}) == "mixed"


def test_switched_off_it_saves_as_stock_does(tmp_path):
    run(lambda _: [save(state(step), tmp_path) for step in (1, 2)], settings={"disable": "dcp"})
    assert sorted(os.listdir(tmp_path)) == [".metadata", "__0_0.distcp", "__1_0.distcp"]
    assert (verify(tmp_path).sealed, reload(tmp_path)) == (False, 2)


def test_another_kind_of_writer_is_left_alone(tmp_path):
    class Theirs(dcp.FileSystemWriter): ...

    def write(rank):
        for step in (1, 2):
            save(state(step), tmp_path, storage_writer=Theirs(tmp_path))

    outcomes = launch(write)
    assert values(outcomes) and "saved" not in outcomes[0].log
    assert (verify(tmp_path).sealed, reload(tmp_path, patched=True)) == (False, 2)


@pytest.mark.skipif(not plain.takes(dcp.save, "use_collectives"), reason="needs a newer torch")
def test_an_index_for_each_rank_is_left_alone_and_its_records_are_checked(tmp_path):
    run(lambda _: save(state(1), tmp_path, use_collectives=False))
    assert reload(tmp_path, patched=True) == 1
    with open(tmp_path / "__1_0.distcp", "r+b") as stream:
        stream.seek(8192)
        stream.write(bytes(4096))
    assert reload(tmp_path) == "mixed"
    assert reload(tmp_path, patched=True, env={"NEMO_CKPT_FIX_TIMEOUT": 5}) == "unreadable"


def test_groups_and_lone_ranks_save_by_themselves(tmp_path):
    def write(rank):
        groups = [dist.new_group(each) for each in ([0, 2], [1, 3])]
        path, group = tmp_path / f"group{rank % 2}", groups[rank % 2]
        writer = dcp.FileSystemWriter(path)
        # torch counts its coordinator in one way when it gathers, and up to 2.6 in another too.
        leader = 1 if torch.__version__ >= "2.7" else None
        if leader or rank % 2 == 0:
            dcp.save_state_dict({f"r{rank}": torch.ones(3) * rank}, writer, group, leader or 0)
            back = {f"r{rank}": torch.zeros(3)}
            dcp.load_state_dict(back, dcp.FileSystemReader(path), group)
            assert back[f"r{rank}"].tolist() == [rank] * 3
        if rank == 3:
            writer = dcp.FileSystemWriter(tmp_path / "alone")
            dcp.save_state_dict({"w": torch.ones(3)}, writer, no_dist=True)

    run(write, world=4)
    found = [verify(tmp_path / name) for name in ("group0", "alone")]
    assert [(each.verdict, each.ranks) for each in found] == [("whole", 2), ("whole", 1)]


def test_async_save_returns_before_its_files_are_written_and_leaves_torch_as_it_was(tmp_path):
    def write(rank):
        hold, all_reduce, values = faults.Hold(tmp_path), dist.all_reduce, state(1)
        future = dcp.async_save(values, checkpoint_id=tmp_path, process_group=dist.new_group())
        faults.wait_for(lambda: hold.held.value)
        values["w0"].to_local().zero_()
        assert dist.all_reduce is all_reduce and not future.done()
        dist.barrier()
        hold.release()
        return sorted(future.result().state_dict_metadata)

    assert run(write) == [["step", *plain.KEYS]] * 2
    assert reload(tmp_path) == 1


@pytest.mark.skipif(not plain.HAS_NVRX, reason="needs nvidia-resiliency-ext")
def test_async_plans_overlap_with_their_cache_on_and_one_is_retried(tmp_path):
    def write(rank):
        plain.nvrx_saver.init_checkpoint_metadata_cache(None)
        queue, faults_left = plain.nvrx_core.AsyncCallsQueue(persistent=False), [rank]

        def fail_once(_, name):
            if name == "planned" and step == 2 and faults_left and faults_left.pop():
                raise RuntimeError(faults.ALLOCATION)

        faults.on_collectives(fail_once)
        for step in (1, 2, 3):
            path = tmp_path / "ab"[step == 2]
            queue.schedule_async_request(plain.request(state(step), path, enable_cache=True))
        queue.maybe_finalize_async_calls(blocking=True)
        return faults_left

    assert run(write) == [[], []]
    assert [reload(tmp_path / name) for name in "ab"] == [3, 2]
    assert len(os.listdir(tmp_path / "a")) == 3


def test_a_job_with_no_group_exits_with_a_save_in_flight(tmp_path):
    if torch.__version__ < "2.4":
        pytest.skip("its async_save needs a group")
    code = f"""
    import sys, torch, torch.distributed.checkpoint as dcp, nemo_ckpt_fix
    dcp.save({{"w": torch.ones(3)}}, checkpoint_id={str(tmp_path)!r})
    dcp.async_save({{"w": torch.arange(3.0)}}, checkpoint_id={str(tmp_path)!r})
    print(nemo_ckpt_fix.status()["dcp"], "megatron" in sys.modules)
    """
    assert output(python(code, *inherited_path())) == "applied False"
    dcp.load(back := {"w": torch.zeros(3)}, checkpoint_id=tmp_path)
    assert (back["w"].tolist(), verify(tmp_path).verdict) == ([0, 1, 2], "whole")


def test_a_converter_adds_megatrons_files_and_saves_again(tmp_path):
    def convert(step):
        run(lambda _: save(state(step), tmp_path))
        torch.save({"step": step}, tmp_path / "common.pt")
        (tmp_path / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))

    convert(1)
    run(lambda _: save(state(2), tmp_path))
    assert torch.load(tmp_path / "common.pt") == {"step": 1}
    assert (verify(tmp_path).verdict, reload(tmp_path)) == ("whole", 2)


@pytest.mark.parametrize("replacing", [False, True])
def test_a_power_cut_leaves_the_old_checkpoint_or_the_new(tmp_path, replacing):
    def outcomes(rank):
        (path := tmp_path / "ckpt").mkdir(exist_ok=True)
        if replacing:
            save(state(1), path)
        recorder, found = powercut.Recorder(path), set()
        save(state(2), path)
        for tree, returned in recorder.states():
            copy = powercut.restore(tree, tmp_path / "after")
            try:
                found.add((returned, loaded_step(copy) if (copy / ".metadata").exists() else None))
            except BaseException:
                found.add((returned, "unreadable"))
            shutil.rmtree(copy)
        shutil.rmtree(path)
        return found

    expected = {(False, 1 if replacing else None), (False, 2), (True, 2)}
    assert values(on_stock(outcomes, world=1)) != [expected]
    assert run(outcomes, world=1, settings={"files": 2, "threads": 1}) == [expected]


def test_the_index_is_what_stock_writes_but_for_its_places(tmp_path):
    def index_of(name, patched):
        run(lambda _: save(state(1), tmp_path / name), patched=patched)
        index = vars(pickle.loads((tmp_path / name / ".metadata").read_bytes()))
        meta = index.pop("storage_meta", None)
        assert meta is None or meta.checkpoint_id == tmp_path / name
        return index | {"storage_data": set(index["storage_data"])}

    assert index_of("stock", False) == index_of("patched", True)
    assert reload(tmp_path / "patched") == 1


def test_numbers_that_are_equal_but_not_alike_stay_apart(tmp_path):
    alike = [1, 1.0, True, "1", (1,), (1.0,), 0.0, -0.0, None, "None"]
    saved = {f"v{number}": value for number, value in enumerate(alike * 2)}

    def read(place):  # torch 2.3's load leaves such values as they were.
        data = (tmp_path / place.relative_path).read_bytes()[place.offset :][: place.length]
        return torch.load(io.BytesIO(data))

    run(lambda _: dcp.save(dict(saved), checkpoint_id=tmp_path) and None, world=1)
    found = {name.fqn: read(place) for name, place in damage.places_in_index(tmp_path).items()}
    assert repr([found[name] for name in saved]) == repr(alike * 2)
