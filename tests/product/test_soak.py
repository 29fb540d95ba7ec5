"""A short run of the campaign that `make soak` plays at length."""

from rig import soak


def test_no_save_hangs_and_no_checkpoint_is_lost_or_mixed():
    found = soak.campaign(seed=0, lanes=4, saves_a_lane=20, patched=True, at_once=1)
    assert soak.is_clean(found), found
    exercised = ("kills", "errors", "overlapping", "looks by a reader")
    assert all(found["counts"][name] >= 12 for name in exercised), found
