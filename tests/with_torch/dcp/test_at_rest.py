"""Once a save has ended, its directory is as stock would leave it."""

import os
import pickle
import shutil
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from rig import faults, launch, plain, run, values, verify
from rig.plain import loaded_step, modes, on_stock, reload, save, state
from rig.processes import another_job

NAMES = [".metadata", "__0_0.distcp", "__1_0.distcp"]


def listing(path):
    return sorted(os.listdir(path))


@modes
def test_a_mirror_that_never_deletes_holds_one_save(tmp_path, mode):
    def save_and_mirror(rank, parent, mode):
        for step in range(1, 6):
            index = save(state(step), parent / "ckpt", mode)
            if rank == 0:
                shutil.copytree(parent / "ckpt", parent / "mirror", dirs_exist_ok=True)
            dist.barrier()
        return mode == "nvrx" or plain.files_in(index)

    stock, patched = tmp_path / "stock", tmp_path / "patched"
    named = values(on_stock(lambda rank: save_and_mirror(rank, stock, "sync")))
    assert run(lambda rank: save_and_mirror(rank, patched, mode)) in (named, [True, True])
    assert listing(patched / "mirror") == listing(stock / "mirror") == NAMES
    assert [os.stat(patched / "ckpt" / name).st_nlink for name in NAMES] == [1, 1, 1]
    assert (verify(patched / "mirror").verdict, reload(patched / "mirror")) == ("whole", 5)
    assert verify(patched / "mirror").sealed


def test_an_uploader_takes_only_each_ranks_first_file(tmp_path):
    def write(_):
        dcp.save({f"w{n}": torch.full((9 << 20,), float(n)) for n in range(4)}, checkpoint_id=path)

    def load(_):
        dcp.load(back := {f"w{n}": torch.zeros(9 << 20) for n in range(4)}, checkpoint_id=uploaded)
        return [each.unique().item() for each in back.values()]

    path, uploaded = tmp_path / "ckpt", tmp_path / "uploaded"
    run(write, world=1)
    shutil.copytree(path, uploaded, ignore=lambda _, names: set(names) - set(NAMES))
    assert run(load, world=1, patched=False) == [[0, 1, 2, 3]]
    run(write, world=1, settings={"files": 2})
    assert listing(path) == [".metadata", "__0_0.distcp", "__0_1.distcp"]


@pytest.mark.parametrize("options", [{"thread_count": 6}, {"single_file_per_rank": False}], ids=str)
def test_a_rank_writes_as_many_files_as_its_writer_asks_for(tmp_path, options):
    def twice(path):
        for step in (1, 2):
            save(state(step), path, storage_writer=dcp.FileSystemWriter(path, **options))

    values(on_stock(lambda _: twice(tmp_path / "stock")))
    run(lambda _: twice(tmp_path / "patched"))
    path = tmp_path / "patched"
    assert listing(path) == listing(tmp_path / "stock")
    for empty in [each for each in path.iterdir() if not each.stat().st_size]:
        empty.unlink()
    assert (verify(path).verdict, verify(path).sealed, reload(path)) == ("whole", True, 2)


def test_without_hard_links_the_files_keep_their_tag_and_the_old_ones_go(tmp_path):
    def thrice(_):
        faults.fail(tmp_path, "link", "", "EPERM", times=10**6)
        for step in (1, 2, 3):
            save(state(step), tmp_path)

    outcomes = launch(thrice)
    assert values(outcomes) and "cannot clean up" not in outcomes[0].log
    assert (len(listing(tmp_path)), listing(tmp_path) == NAMES, reload(tmp_path)) == (3, False, 3)
    run(lambda _: save(state(4), tmp_path))
    assert (listing(tmp_path), reload(tmp_path)) == (NAMES, 4)


def killed_at(verb, suffix, path, step):
    def die(_):
        faults.on_storage(path, lambda did, at: did == verb and at.endswith(suffix) and os._exit(1))
        save(state(step), path)

    assert "died" in [each.kind for each in launch(die)]


@pytest.mark.parametrize("before", ["nothing", "a checkpoint"])
def test_only_what_an_index_or_a_stage_accounts_for_is_deleted(tmp_path, before):
    foreign = ["._.metadata", "__0_2025010112000000.distcp", "__7_20250101.distcp"]
    if before == "a checkpoint":
        run(lambda _: save(state(1), tmp_path))
    killed_at("create", ".metadata.tmp", tmp_path, 2)
    dead = set(tmp_path.glob("*.distcp")) - {
        tmp_path / name for name in NAMES * (before != "nothing")
    }
    for name in foreign:
        (tmp_path / name).write_text(name)
    killed_at("create", ".metadata.tmp", tmp_path, 3)
    assert len(dead) == 2 and not any(each.exists() for each in dead)
    run(lambda _: save(state(4), tmp_path))
    assert (listing(tmp_path), reload(tmp_path)) == (sorted(NAMES + foreign), 4)
    assert [(tmp_path / name).read_text() for name in foreign] == foreign


@pytest.mark.parametrize(
    ("verb", "suffix"),
    [("rename", "__1_0.distcp"), ("link", ".distcp"), ("rename", "scratch/.metadata")],
)
def test_a_kill_after_the_commit_leaves_the_new_checkpoint_and_no_lasting_litter(
    tmp_path, verb, suffix
):
    run(lambda _: save(state(1), tmp_path), world=3)
    killed_at(verb, suffix, tmp_path, 2)
    assert (reload(tmp_path), verify(tmp_path).verdict) == (2, "whole")
    run(lambda _: save(state(3), tmp_path), world=1)
    assert (listing(tmp_path), reload(tmp_path)) == (NAMES[:2], 3)


@pytest.mark.parametrize(("verb", "suffix"), [("link", ".distcp"), ("rename", "scratch/.metadata")])
def test_a_save_succeeds_although_its_files_cannot_be_renamed(tmp_path, verb, suffix):
    def write(rank):
        save(state(1), tmp_path)
        faults.fail(tmp_path, verb, suffix, "ENOSPC", times=1 - rank)
        index = save(state(2), tmp_path)
        on_disk = pickle.loads((tmp_path / ".metadata").read_bytes())
        found = loaded_step(tmp_path), index.storage_data in (on_disk.storage_data, None)
        save(state(3), tmp_path)
        return found

    assert run(write) == [(2, True)] * 2
    assert (listing(tmp_path), reload(tmp_path)) == (NAMES, 3)


def test_a_load_that_began_before_the_renaming_is_repeated(tmp_path):
    linked, opening, renamed = (faults.Counter() for _ in range(3))

    def write(_):
        def step(verb, where):
            if verb == "rename" and where.endswith("scratch/.metadata"):
                linked.add()
                faults.wait_for(lambda: opening.value)

        save(state(1), tmp_path)
        faults.on_storage(tmp_path, step)
        save(state(2), tmp_path)
        renamed.add()

    def load(_):
        class Slow(dcp.DefaultLoadPlanner):
            def finish_plan(self, plan):
                opening.add()
                faults.wait_for(lambda: renamed.value)
                return plan

        faults.wait_for(lambda: linked.value)
        return loaded_step(None, storage_reader=dcp.FileSystemReader(tmp_path), planner=Slow())

    with another_job(write):
        outcomes = launch(load)
    assert values(outcomes) == [2, 2] and "retries=1" in outcomes[0].log


@pytest.mark.skipif(not os.path.ismount("/dev/shm"), reason="needs a file system in memory")
@pytest.mark.parametrize("can_map", [True, False])
def test_many_threads_fill_one_file_in_memory(can_map):
    def tensors(step):
        sizes = [5_000_001, 13_000_000, *range(1, 1500)]
        return {f"w{size}": torch.arange(size, dtype=torch.int32) * step for size in sizes}

    def write(_):
        def step(verb, where):
            if verb == "create" and where.endswith(".distcp") and opened.add() > 1 and not can_map:
                raise faults.os_error("EPERM")

        opened = faults.Counter()
        faults.on_storage(path, step)
        dcp.save(tensors(2), checkpoint_id=path)
        return opened.value > 1

    def load(_):
        dcp.load(back := tensors(0), checkpoint_id=path)
        return all(map(torch.equal, back.values(), tensors(2).values()))

    with tempfile.TemporaryDirectory(dir="/dev/shm") as path:
        assert run(write, world=1, settings={"threads": 4}) == [True]
        assert (listing(path), verify(path).verdict) == (NAMES[:2], "whole")
        assert run(load, world=1, patched=False) == [True]
