"""A real save, cut off at every step, with every choice of what had not yet reached the disk."""

import shutil
from collections import Counter

import pytest

from rig import mcore, powercut, run, values
from rig.mcore import dc, loaded_step, save, state


def outcomes(tmp_path, mode, replacing):
    """What a job would load after each cut, and whether the save had returned by then."""
    (path,) = mcore.folders(tmp_path, "ckpt")
    if replacing:
        save(state(1), path)
    recorder = powercut.Recorder(path)
    save(state(2), path, mode)
    found, loads = Counter(), {}

    def load(copy):
        files = powercut.complete_files(copy)
        if files is None:
            return None
        key = frozenset(files.items())
        if key not in loads:
            try:
                loads[key] = loaded_step(copy)
            except BaseException:
                loads[key] = "unreadable"
        return loads[key]

    for tree, returned in recorder.states():
        copy = powercut.restore(tree, tmp_path / "after")
        as_left = load(copy)
        if as_left is None:
            dc.check_is_distributed_checkpoint(str(copy))  # Patched, this finishes a commit.
        found[returned, as_left, load(copy)] += 1
        shutil.rmtree(copy)
    return set(found)


def test_stock_can_be_left_complete_and_unreadable(tmp_path):
    (found,) = values(mcore.on_stock(lambda _: outcomes(tmp_path, "sync", False), world=1))
    assert (True, "unreadable", "unreadable") in found


@pytest.mark.parametrize("mode", mcore.MODES)
@pytest.mark.parametrize("replacing", [False, True])
def test_the_old_checkpoint_or_the_new_and_the_new_once_the_save_returns(tmp_path, mode, replacing):
    (found,) = run(
        lambda _: outcomes(tmp_path, mode, replacing), world=1, settings={"files": 2, "threads": 1}
    )
    before = {(False, 1, 1)} if replacing else {(False, None, None)}
    if replacing and mcore.MINOR < 19:  # With a common.pt, there is a moment without a marker.
        before.add((False, None, 2))
    assert found == before | {(False, 2, 2), (True, 2, 2)}
