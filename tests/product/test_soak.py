"""A short run of the campaign that `make soak` plays at length."""

from rig import soak


def test_no_save_hangs_and_no_checkpoint_is_lost_or_mixed():
    found = soak.campaign(seed=0, lanes=4, saves_a_lane=20, patched=True, at_once=1)
    assert soak.is_clean(found), found
    assert found["counts"]["kills"] >= 15
    assert found["counts"]["errors"] >= 15
