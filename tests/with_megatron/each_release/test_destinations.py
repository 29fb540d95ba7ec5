"""Whatever a directory held, a save leaves one whole checkpoint in it, and others' files alone."""

import os
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from rig import caught, faults, kinds, launch, mcore, run, values
from rig.faults import on_storage, wait_for
from rig.mcore import (
    MINOR,
    MODES,
    dc,
    folders,
    is_complete,
    leftovers,
    loaded_step,
    on_stock,
    reload,
    save,
    state,
    write_checkpoint,
)

modes = pytest.mark.parametrize("mode", MODES)


@pytest.mark.skipif(not mcore.CACHES_PLANS, reason="this release caches no plans")
def test_rank_0_is_late_for_a_save_with_cached_plans(tmp_path):
    def late(rank, parent):
        strategy, queue = mcore.strategy(cached_metadata=True), mcore.new_queue("temporal")
        for step, path in enumerate(folders(parent, *"1234"), 1):
            if rank == 0 and step == 4:
                time.sleep(1.5)
            options = {"sharded_strategy": strategy, "validate_access_integrity": False}
            queue.schedule_async_request(mcore.request(state(step), path, "temporal", **options))
            queue.maybe_finalize_async_calls(blocking=True)

    stock, patched = folders(tmp_path, "stock", "patched")
    if MINOR <= 11:  # Later releases only warn.
        first, second = on_stock(lambda rank: late(rank, stock))
        assert "is not empty" in first.value
        assert second.kind == "hung"
    run(lambda rank: late(rank, patched))
    assert reload(patched / "4") == 4


@modes
def test_the_directory_appears_after_a_rank_has_arrived(tmp_path, mode):
    def as_megatron_lm(rank):
        if rank == 0:
            time.sleep(0.5)
            (tmp_path / "new").mkdir()
        save(state(1), tmp_path / "new", mode)

    run(as_megatron_lm)
    assert reload(tmp_path / "new") == 1


@modes
def test_replacing_drops_stale_files_and_keeps_foreign_ones(tmp_path, mode):
    (path,) = folders(tmp_path, "ckpt")
    run(lambda _: save(state(1), path), world=3)
    (path / "common.pt").write_bytes(b"stale")
    foreign = ["adapter.json", "backup__0_0.distcp", ".nemo_ckpt_fix.mine", "context/io.json"]
    for name in foreign:
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text(name)

    def replace(rank):
        changed = []
        on_storage(tmp_path, lambda verb, where: verb == "fsync" or changed.append(where))
        save(state(2), path, mode)
        return all(where.startswith(str(path)) for where in changed)

    assert run(replace) == [True, True]
    assert reload(path) == 2
    assert [(path / name).read_text() for name in foreign] == foreign
    assert leftovers(path) == [".nemo_ckpt_fix.mine"]
    assert not list(path.glob("__2_*"))
    assert (path / "common.pt").exists() == (MINOR < 19)


def test_others_write_into_the_destination_during_a_save(tmp_path):
    def nested(rank):
        queue = mcore.new_queue()
        queue.schedule_async_request(mcore.request(state(1), tmp_path))
        (tmp_path / f"dataloader{rank}").touch()
        save(state(2), *folders(tmp_path, "modelopt_state"))
        queue.maybe_finalize_async_calls(blocking=True)

    for _ in ("empty", "replacing"):
        run(nested)
        assert (reload(tmp_path), reload(tmp_path / "modelopt_state")) == (1, 2)
        assert (tmp_path / "dataloader1").exists()


def killed_at(verb, suffix, path, mode="sync"):
    def play(rank):
        def step(done, where):
            if done == verb and where.endswith(suffix):
                os.killpg(0, signal.SIGKILL)

        on_storage(path, step)
        save(state(2), path, mode)

    return play


def test_killed_while_replacing(tmp_path):
    stock, patched = folders(tmp_path, "stock", "patched")
    if MINOR >= 12:  # Earlier releases refuse to replace.
        values(on_stock(lambda _: save(state(1), stock), hang_after=20))
        assert "died" in kinds(on_stock(killed_at("create", "__1_0.distcp", stock), hang_after=1))
        assert is_complete(stock)
        assert reload(stock) in ("mixed", "unreadable")
    write_checkpoint(patched, 1)
    assert "died" in kinds(launch(killed_at("fsync", ".distcp", patched)))
    assert reload(patched) == 1
    write_checkpoint(patched, 3)
    assert (reload(patched), leftovers(patched)) == (3, [])


@modes
def test_killed_in_the_commit(tmp_path, mode):
    write_checkpoint(tmp_path, 1)
    first, second = launch(killed_at("rename", "new/.metadata", tmp_path, mode))
    assert (first.kind, second.kind) == ("died", "raised")
    if MINOR >= 19:  # That rename would have been the whole commit.
        assert reload(tmp_path) == 1
        return
    assert not is_complete(tmp_path)
    assert (reload(tmp_path, patched=True), reload(tmp_path)) == (2, 2)
    write_checkpoint(tmp_path, 3)  # The stage stays until then, to account for the old files.
    assert (reload(tmp_path), leftovers(tmp_path)) == (3, [])
    assert sorted(each.name for each in tmp_path.glob("*.distcp")) == [
        "__0_0.distcp",
        "__1_0.distcp",
    ]


def test_saving_over_what_a_killed_stock_save_left(tmp_path):
    assert "died" in kinds(on_stock(killed_at("create", ".metadata.tmp", tmp_path), hang_after=0))
    assert os.listdir(tmp_path) and not is_complete(tmp_path)
    if MINOR <= 11:
        assert "is not empty" in on_stock(lambda _: save(state(3), tmp_path), hang_after=0)[0].value
    write_checkpoint(tmp_path, 3)
    assert reload(tmp_path) == 3
    assert not (tmp_path / ".metadata.tmp").exists()


def test_a_setting_forbids_replacing(tmp_path):
    (tmp_path / "__5_0.distcp").write_text("left by a killed save")

    def twice(rank):
        save(state(1), tmp_path)
        return str(caught(save, state(2), tmp_path))

    errors = run(twice, settings={"overwrite": " False "})
    assert all("NEMO_CKPT_FIX_OVERWRITE forbids" in error for error in errors)
    assert reload(tmp_path) == 1


@modes
def test_relative_linked_and_accented_paths(tmp_path, mode):
    (real,) = folders(tmp_path, "modèle $(un) %s 'é' [1]")
    (tmp_path / "link").symlink_to(real)

    def by_each_name(rank):
        for step, name in enumerate([real.name, "link", ["./link/", real][rank]], 1):
            os.chdir(tmp_path)
            if mode == "sync":
                dc.save(state(step), Path(name) if step == 2 else str(name))
            else:
                queue = mcore.new_queue()
                queue.schedule_async_request(mcore.request(state(step), name))
                os.chdir("/")
                queue.maybe_finalize_async_calls(blocking=True)
            assert loaded_step(real) == step

    run(by_each_name)
    assert reload(tmp_path / "link") == 3
    assert sorted(os.listdir(tmp_path)) == ["link", real.name]


def test_a_destination_deleted_in_flight_is_an_error(tmp_path):
    (path,) = folders(tmp_path, "ckpt")

    def delete(rank):
        queue = mcore.new_queue()
        queue.schedule_async_request(mcore.request(state(1), path))
        wait_for(lambda: not queue.async_calls[0].async_caller.job.running)
        dist.barrier()
        (path / f"__{rank}_0.distcp").unlink()
        return str(caught(queue.maybe_finalize_async_calls, blocking=True))

    assert all("was the directory deleted" in error for error in run(delete))
    assert not is_complete(path)


@modes
@mcore.needs_msc
def test_local_destination_by_way_of_the_remote_storage_client(tmp_path, mode):
    def replace(rank):
        mcore.MSC.enable()
        save(state(1), tmp_path, mode)
        fired = faults.fail(tmp_path, "rename", "", "ENOSPC")
        assert "No space left on device" in str(caught(save, state(2), tmp_path, mode))
        assert (loaded_step(tmp_path), leftovers(tmp_path)) == (1, [])
        fired.add()
        save(state(3), tmp_path, mode)

    run(replace)
    assert reload(tmp_path) == 3


@pytest.mark.skipif(not mcore.HAS_ZARR, reason="needs zarr, and a release that has the format")
def test_zarr_format(tmp_path):
    outcomes = launch(lambda _: save(state(4), tmp_path, sharded_strategy=("zarr", 1)))
    values(outcomes)
    assert "without a commit or retries: the zarr format" in outcomes[0].log
    assert reload(tmp_path) == 4


@pytest.mark.parametrize("at", [".metadata.tmp", "metadata.json"])
def test_what_a_killed_save_left_makes_room_for_the_next(tmp_path, at):
    def on_a_small_disk(path):
        def step(verb, where):
            # After the caller has written, so that a file which is overwritten counts once.
            if verb == "fsync" and used(path) > room:
                raise faults.os_error("ENOSPC")

        faults.on_storage(path, step)
        save(state(2), path)

    def used(path):
        sizes = {}  # By inode: a file with two names counts once.
        for file in path.glob("*.distcp"):
            with suppress(FileNotFoundError):
                sizes[file.stat().st_ino] = file.stat().st_size
        return sum(sizes.values())

    stock, patched = folders(tmp_path, "stock", "patched")
    assert "died" in kinds(launch(killed_at("create", at, patched)))
    room = 1.5 * used(patched)
    if MINOR >= 12:  # Earlier releases refuse a directory that is not empty.
        shutil.copytree(patched, stock, dirs_exist_ok=True)
        values(on_stock(lambda _: on_a_small_disk(stock), hang_after=20))
        assert reload(stock) == 2
    run(lambda _: on_a_small_disk(patched))
    assert (reload(patched), leftovers(patched)) == (2, [])


def test_torchs_own_checkpoint_has_no_marker_and_outlives_a_failed_save(tmp_path):
    def fail(rank):
        torch.distributed.checkpoint.save({"w": torch.ones(3)}, checkpoint_id=tmp_path)
        faults.fail(tmp_path, "create", "metadata.json", "ENOSPC")
        assert "No space left" in str(caught(save, state(2), tmp_path))
        torch.distributed.checkpoint.load(into := {"w": torch.zeros(3)}, checkpoint_id=tmp_path)
        return into["w"].tolist()

    assert run(fail) == [[1, 1, 1]] * 2
