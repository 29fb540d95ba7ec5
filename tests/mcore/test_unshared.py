"""Storage that is not one directory shared by all ranks is written as stock writes it."""

import ctypes
import json
import os
import shutil
import subprocess

import pytest

from nemo_ckpt_fix.storage.verify import verify
from rig import caught, faults, launch, mcore, run, values
from rig.mcore import MODES, folders, loaded_step, on_stock, reload, save, state

modes = pytest.mark.parametrize("mode", MODES)
WARNING = "saving as stock does, without staging or retries"
CLONE_NEWNS = 0x20000


def merged(tmp_path, parts):
    for part in parts:
        shutil.copytree(part, tmp_path / "merged", dirs_exist_ok=True)
    return tmp_path / "merged"


def own_disk(disk, mount_point):
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "--bind", disk, mount_point], check=True)


can_mount = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.call(["unshare", "--mount", "true"]) != 0,
    reason="needs the right to make a mount namespace",
)


@modes
@pytest.mark.parametrize("layout", ["a name each", pytest.param("a disk each", marks=can_mount)])
def test_the_parts_are_merged_afterwards(tmp_path, mode, layout):
    def write(rank, parent, mode):
        folder = disks(parent)[rank]
        if layout == "a disk each":
            own_disk(folder, folder := folders(parent, "mount")[0])
        for step in (1, 2):
            save(state(step), *folders(folder, str(step)), mode)

    def disks(parent):
        return folders(parent, "disk0", "disk1")

    stock, patched = folders(tmp_path, "stock", "patched")
    if mode == "sync":
        values(on_stock(lambda rank: write(rank, stock, mode), hang_after=20))
        assert reload(merged(stock, disks(stock)) / "2") == 2
    outcomes = launch(lambda rank: write(rank, patched, mode))
    values(outcomes)
    assert [each.log.count(WARNING) for each in outcomes] == [2, 0]  # One for each path.
    assert "rank 1 does not see what rank 0 has written there" in outcomes[0].log
    whole = merged(patched, disks(patched)) / "2"
    assert (reload(whole), mcore.leftovers(whole)) == (2, [])
    assert verify(whole).seal and verify(whole).ok


@can_mount
def test_one_directory_under_two_names_is_shared(tmp_path):
    real, elsewhere = folders(tmp_path, "real", "elsewhere")

    def write(rank):
        if rank:
            own_disk(real, elsewhere)
        for step in (1, 2):
            save(state(step), elsewhere if rank else real)

    outcomes = launch(write, settings={"strict": 1})
    values(outcomes)
    assert WARNING not in outcomes[0].log
    assert reload(real) == 2


def test_errors_reach_every_rank_and_nothing_is_deleted(tmp_path):
    parts = folders(tmp_path, "a", "b")
    (parts[0] / "__7_0.distcp").write_text("another node's, copied here")

    def fail(rank):
        if mcore.MINOR <= 11:  # As stock, which refuses a directory that is not empty.
            assert "is not empty" in str(caught(save, state(1), parts[rank]))
            return True
        faults.fail(parts[1], "write", ".distcp", "ENOSPC")
        error = caught(save, state(1), parts[rank])
        assert not mcore.is_complete(parts[0])
        save(state(2), parts[rank])
        return "rank 1: OSError: [Errno 28]" in str(error)

    assert run(fail) == [True, True]
    assert (parts[0] / "__7_0.distcp").exists()
    assert mcore.MINOR <= 11 or reload(merged(tmp_path, parts)) == 2


def test_strict_mode_stops_before_anything_is_written(tmp_path):
    parts = folders(tmp_path, "a", "b")

    def refuse(rank):
        error = caught(save, state(1), parts[rank])
        assert os.listdir(parts[rank]) == []
        mcore.dist.barrier()
        save(state(2), parts[0])
        return str(error)

    errors = run(refuse, settings={"strict": "True"})
    assert all("STRICT is set, and the destination is not one directory" in e for e in errors)
    assert reload(parts[0]) == 2


def test_storage_that_has_no_folders(tmp_path):
    def write(rank):
        def step(verb, path):
            if verb == "mkdir" and path != str(tmp_path):
                raise faults.os_error("EPERM")

        faults.on_storage(tmp_path, step)
        save(state(1), tmp_path)

    outcomes = launch(write)
    values(outcomes)
    assert f"{WARNING}: no folder can be made there" in outcomes[0].log
    assert reload(tmp_path) == 1


@modes
@mcore.needs_msc
def test_a_local_path_that_is_mapped_to_a_bucket(tmp_path, mode):
    (bucket,) = folders(tmp_path, "bucket")
    provider = {"type": "file", "options": {"base_path": str(bucket)}}
    config = {
        "profiles": {"store": {"storage_provider": provider}},
        "path_mapping": {f"{tmp_path}/lustre/": "msc://store/"},
    }
    (tmp_path / "msc.json").write_text(json.dumps(config))
    env = {"MSC_CONFIG": tmp_path / "msc.json"}

    def write(name, mode):
        mcore.MSC.enable()
        save(state(4), tmp_path / "lustre" / name, mode)
        return loaded_step(bucket / name)

    folders(bucket, "stock", "patched")
    if mode == "sync":
        assert values(on_stock(lambda _: write("stock", mode), env=env, hang_after=20)) == [4, 4]
    outcomes = launch(lambda _: write("patched", mode), env=env)
    assert values(outcomes) == [4, 4]
    assert WARNING in outcomes[0].log
    assert verify(bucket / "patched").seal and verify(bucket / "patched").ok
