"""A short run of the campaign that `make soak` plays at length."""

from rig import soak


def test_no_save_hangs_and_no_checkpoint_is_lost_or_mixed():
    found = soak.campaign(seed=0, lanes=5, saves_a_lane=16, patched=True, at_once=1)
    assert soak.is_clean(found), found
    exercised = ("kills", "errors", "interrupts", "rivals", "overlapping", "looks by a reader")
    assert all(found["counts"][name] >= 8 for name in exercised), found
