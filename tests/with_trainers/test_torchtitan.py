"""torchtitan's own Trainer, killed and resumed."""

import runpy

import pytest

from rig import trainers

pytestmark = trainers.needs("torchtitan")


@pytest.mark.parametrize("mode", ["disabled", "async"])
def test_a_killed_run_gives_the_losses_of_stocks_unbroken_one(tmp_path, mode):
    runpy.run_path(str(trainers.JOBS / "torchtitan_on_cpu.py"))["write_assets"](tmp_path)
    assert "checked=all" in trainers.check_a_killed_run("torchtitan_job", tmp_path, tmp_path, mode)
