"""The manual's example: a real GPTModel with the distributed optimizer, killed and resumed."""

import os
import runpy
import shutil
import signal

import pytest
import torch

from rig import ROOT, kinds, launch, mcore, run, verify
from rig.adam import needs_apex

needs_0_21 = pytest.mark.skipif(mcore.MINOR != 21, reason="the example is for megatron-core 0.21")
pytestmark = [pytest.mark.gpu, needs_apex, needs_0_21]


def test_a_killed_run_resumes_with_the_same_losses_and_in_another_layout(tmp_path):
    def losses(folder, kill_at=None, **options):
        train = runpy.run_path(str(ROOT / "examples/train_gpt.py"))["train"]
        torch.compiler.set_stance("force_eager")  # Megatron's fused kernels take long to compile.
        found = {}
        for step, loss in train(tmp_path / folder, **options):
            found[step] = loss
            if step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
        return found

    unbroken, _ = run(lambda _: losses("unbroken"), backend="nccl")
    assert unbroken[30] < unbroken[1] - 1
    assert kinds(launch(lambda _: losses("killed", 20), backend="nccl")) == ["died", "died"]
    shutil.copytree(tmp_path / "killed", tmp_path / "other")

    resumed, _ = run(lambda _: losses("killed"), backend="nccl")
    assert 1 < min(resumed) <= 21
    assert resumed == {step: unbroken[step] for step in resumed}
    other, _ = run(lambda _: losses("other", tensor_parallel=2), backend="nccl")
    assert other == pytest.approx(resumed, rel=1e-4)
    assert verify(tmp_path / "other/iter_0000030").ok
    print(f"\n  resumed at {min(resumed)}; last loss {unbroken[30]}, {resumed[30]}, {other[30]}")
