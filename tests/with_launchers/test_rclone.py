"""An rclone mount of a local directory: FUSE, cached listings, and uploads on close."""

import os
import subprocess

import pytest

from rig import faults, launch, mcore, values
from rig.mcore import MODES, folders, loaded_step, on_stock, reload, save, state
from rig.processes import needs

pytestmark = [
    needs("rclone", "version"),
    needs("fusermount3", "--version"),
    pytest.mark.skipif(not os.access("/dev/fuse", os.W_OK), reason="needs FUSE"),
]


@pytest.fixture
def mount(tmp_path, start):
    mounted = []

    def one(cache):
        bucket, point = folders(tmp_path, "bucket", f"mount{len(mounted)}")
        # With no delay, rclone's upload races with a rename, and loses stock's index too.
        start(
            "rclone", "mount", bucket, point, f"--vfs-cache-mode={cache}", "--vfs-write-back=3s",
            f"--cache-dir={point}.cache", "--config=/dev/null",
        )  # fmt: skip
        faults.wait_for(lambda: os.path.ismount(point))
        mounted.append(point)
        return point

    yield one
    for point in mounted:
        subprocess.run(["fusermount3", "-uz", point], check=True)


@pytest.mark.parametrize("cache", ["off", "writes"])
@pytest.mark.parametrize("mounts", [1, 2], ids=["one host", "a mount for each host"])
def test_saves_to_a_mount(tmp_path, mount, cache, mounts):
    points = [mount(cache) for _ in range(mounts)]

    def write(rank, name, modes):
        (path,) = folders(points[rank % mounts], name)
        mcore.dist.barrier()
        for step, mode in enumerate([*modes, "sync"], 1):
            save(state(step), path, mode)
        return loaded_step(path) if mounts == 1 else 3

    stock = on_stock(lambda rank: write(rank, "stock", ["sync", "temporal"]), hang_after=20)
    assert values(stock) == [3, 3]
    outcomes = launch(lambda rank: write(rank, "patched", MODES))
    assert values(outcomes) == [3, 3]
    assert "saving as stock does" not in outcomes[0].log
    for name in ("stock", "patched"):
        faults.wait_for(lambda path=tmp_path / "bucket" / name: reload(path) == 3, 20)
    assert mcore.leftovers(tmp_path / "bucket/patched") == []
