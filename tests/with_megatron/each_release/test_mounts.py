"""Mounts on which every change is slow, or on which each host has its own cache."""

from contextlib import ExitStack

import pytest
import torch.distributed as dist

from rig import mcore, mount, run, values
from rig.mcore import MODES, folders, loaded_step, on_stock, reload, save, state


def test_replacing_takes_fewer_than_twice_the_changes_of_a_new_save(tmp_path):
    """Where each costs 0.1 s, they are all of a small save's time."""
    (storage,) = folders(tmp_path, "storage")

    def count(rank):
        found = []
        for step in (1, 2):
            save(state(step, tensors=8), view)
            found.append((tmp_path / "mount.changes").read_text().splitlines())
            dist.barrier()
        return found

    with mount.mounted(storage, tmp_path / "mount") as view:
        new, both = run(count, settings={"files": 8})[0]
    assert len(list(storage.glob("*.distcp"))) == 16
    assert len(both) - len(new) < 2 * len(new)
    assert not [each for each in both if each.startswith("rename") and ".distcp" in each]
    assert reload(storage, tensors=8) == 2


@pytest.mark.parametrize("mode", MODES)
def test_each_host_remembers_sizes_and_names(tmp_path, mode):
    def replace(rank, name, mode):
        found = []
        for step in (1, 2, 3):
            save(state(step, size=900 // step), views[rank] / name, mode)
            found.append(loaded_step(views[rank] / name, size=900 // step))
        return found

    (storage,) = folders(tmp_path, "storage")
    folders(storage, "stock", "patched")
    with ExitStack() as stack:
        views = [stack.enter_context(mount.mounted(storage, tmp_path / n, "kernel")) for n in "ab"]
        if mode == "sync" and mcore.MINOR >= 12:
            values(on_stock(lambda rank: save(state(1), views[rank] / "stock"), hang_after=20))
            assert reload(storage / "stock") == 1
        assert run(lambda rank: replace(rank, "patched", mode)) == [[1, 2, 3]] * 2
    assert reload(storage / "patched", size=300) == 3
    assert len(list(storage.glob("patched/*.distcp"))) == 2
