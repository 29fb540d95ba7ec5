"""torchtitan's own Trainer, killed, harmed and resumed."""

import runpy

import pytest

from rig import damage, trainers

pytestmark = trainers.needs("torchtitan")


@pytest.mark.parametrize("mode", ["disabled", "async"])
def test_a_killed_run_gives_the_losses_of_stocks_unbroken_one(tmp_path, mode):
    runpy.run_path(str(trainers.JOBS / "torchtitan_on_cpu.py"))["write_assets"](tmp_path)
    assert "checked=all" in trainers.check_a_killed_run("torchtitan_job", tmp_path, tmp_path, mode)


@pytest.mark.parametrize("mode", ["disabled", "async"])
def test_a_run_comes_back_from_a_kill_damage_and_nan(tmp_path, mode):
    runpy.run_path(str(trainers.JOBS / "torchtitan_on_cpu.py"))["write_assets"](tmp_path)
    trainer = trainers.Trainer(
        "torchtitan_job", (tmp_path, mode), "checkpoint/step-{}",
        lambda step: damage.zero(step, damage.largest_key(step, "layers.")), stops_at_nan=True,
    )  # fmt: skip
    trainers.check_that_a_run_comes_back(trainer, tmp_path)
