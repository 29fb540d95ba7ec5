"""Storage that is not one directory which all ranks share."""

import ctypes
import functools
import os
import shutil
import subprocess

import pytest

from rig import caught, faults, launch, mcore, run, values, verify
from rig.mcore import MODES, folders, on_stock, reload, save, state

modes = pytest.mark.parametrize("mode", MODES)
WARNING = "saving as stock does, without a commit or retries"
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
    outcomes = launch(lambda rank: write(rank, patched, mode), settings={"strict": 1})
    values(outcomes)
    assert WARNING not in outcomes[0].log
    whole = merged(patched, disks(patched)) / "2"
    assert (reload(whole), mcore.leftovers(whole)) == (2, [])
    assert verify(whole).sealed and verify(whole).ok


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


def on_own_disks(parent, function, order=(0, 1), start=run):
    """Call it with the same path on each rank, behind which lies that rank's disk."""
    disks = folders(parent, "disk0", "disk1")

    def on_rank(rank):
        own_disk(disks[order[rank]], path := folders(parent, "mount")[0])
        return function(rank, path)

    return start(on_rank)


def held(parent, name):
    """The step that the disks hold between them, and how many data files."""
    for disk in folders(parent, "disk0", "disk1"):
        shutil.copytree(disk, parent / name, dirs_exist_ok=True)
    return reload(parent / name), len(list((parent / name).glob("*.distcp")))


def fail_on_rank_1(step, mode="sync"):
    def fail(rank, path):
        faults.fail(path, "create", ".distcp", "ENOSPC", times=rank)
        return str(caught(save, state(step), path, mode))

    return fail


@modes
@can_mount
def test_a_save_that_fails_on_one_disk_leaves_the_old_checkpoint(tmp_path, mode):
    stock, patched = folders(tmp_path, "stock", "patched")
    if mode == "sync" and mcore.MINOR >= 12:  # Earlier releases refuse to replace.
        start = functools.partial(on_stock, hang_after=5)
        on_own_disks(stock, lambda _, path: save(state(1), path), start=start)
        on_own_disks(stock, fail_on_rank_1(2), start=start)
        assert held(stock, "after")[0] != 1
    on_own_disks(patched, lambda _, path: save(state(1), path, mode))
    errors = on_own_disks(patched, fail_on_rank_1(2, mode))
    assert all("rank 1: OSError: [Errno 28]" in error for error in errors)
    assert held(patched, "failed") == (1, 2)
    on_own_disks(patched, lambda _, path: save(state(3), path, mode))
    assert held(patched, "replaced") == (3, 2)


@can_mount
def test_each_disk_is_rid_of_what_a_killed_save_left(tmp_path):
    def die(rank, path):
        faults.on_storage(path, lambda verb, at: at.endswith(".metadata.tmp") and os._exit(1))
        save(state(2), path)

    on_own_disks(tmp_path, lambda _, path: save(state(1), path))
    on_own_disks(tmp_path, die, start=launch)
    assert held(tmp_path, "killed") == (1, 4)
    on_own_disks(tmp_path, lambda _, path: save(state(3), path))
    assert held(tmp_path, "replaced") == (3, 2)


@can_mount
def test_the_ranks_come_back_on_each_others_disks(tmp_path):
    on_own_disks(tmp_path, lambda _, path: save(state(1), path))
    on_own_disks(tmp_path, fail_on_rank_1(2), order=(1, 0))
    assert held(tmp_path, "failed") == (1, 2)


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
