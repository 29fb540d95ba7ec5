"""What release 0.3.0 has written opens whole. tests/stored/write.py made these directories."""

import importlib
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

from rig import ROOT, answers, damage, mcore, run, verify

pytestmark = pytest.mark.skipif(
    torch.__version__ < "2.13" or mcore.MINOR < 16, reason="a later torch or Megatron wrote them"
)
SHAPE = {"tensors": 2, "size": 8}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/0.3.0", tmp_path / "stored")


def on_both_sides(path):
    return [mcore.reload(path, patched=patched, **SHAPE) for patched in (True, False)]


@pytest.mark.parametrize(
    ("name", "step"), [("common_file", 1), ("replaced", 2), ("common_in_index", 1)]
)
def test_a_sealed_checkpoint_is_checked_loaded_and_replaced(stored, name, step):
    if name == "common_in_index" and mcore.MINOR < 19:
        pytest.skip("this release needs a common.pt")
    path = stored / name
    assert (verify(path).verdict, verify(path).ranks) == ("whole", 2)
    assert on_both_sides(path) == [step] * 2

    damaged = shutil.copytree(path, stored / "damaged")
    damage.cut(damaged)
    assert verify(damaged).verdict == "damaged"

    mcore.write_checkpoint(path, 3, **SHAPE)
    assert on_both_sides(path) == [3, 3]
    assert sorted(each.name for each in path.glob("*.distcp")) == ["__0_0.distcp", "__1_0.distcp"]


def test_a_sealed_checkpoint_in_torchs_own_format(stored):
    def load(_):
        state = {"step": 0, "w0": torch.zeros(4), "w1": torch.zeros(4)}
        dcp.load(state, checkpoint_id=stored / "torch")
        return state["step"], state["w0"].tolist(), state["w1"].tolist()

    assert (verify(stored / "torch").verdict, verify(stored / "torch").ranks) == ("whole", 2)
    assert run(load) == run(load, patched=False) == [(1, [0, 1, 2, 3], [1, 2, 3, 4])] * 2


def test_a_load_finishes_an_unfinished_commit(stored):
    path = stored / "unfinished"
    assert mcore.reload(path, **SHAPE) == "unreadable"
    assert on_both_sides(path) == [2, 2]
    assert verify(path).verdict == "whole"


def test_a_damage_note_sends_a_run_back(stored):
    good, noted = stored / "noted/step_10", stored / "noted/step_20"
    assert answers(stored / "noted", "--quick") == [str(good)] * 2
    assert on_both_sides(good) == [10, 10]
    assert on_both_sides(noted) == ["unreadable", "mixed"]

    # A quick look reads no data, so it was the note that it went by.
    (noted / ".nemo_ckpt_fix.damaged.json").unlink()
    assert answers(stored / "noted", "--quick") == [str(noted)] * 2


@pytest.mark.skipif(mcore.MINOR < 21 or not mcore.HAS_NVRX, reason="needs 0.21 with nvrx")
def test_a_local_checkpoint(stored):
    managers = "nvidia_resiliency_ext.checkpointing.local.ckpt_managers.local_manager"

    def load(_):
        mcore.pretend_cuda_is_the_cpu()
        manager = importlib.import_module(managers).LocalCheckpointManager(stored / "local")
        if manager.find_latest() != 1:
            return "passed over"
        loaded = manager.load()[0].to_state_dict(mcore.state(0, **SHAPE), algo="atomic")
        return torch.equal(loaded["w1"], mcore.state(1, **SHAPE)["w1"].data)

    assert run(load) == run(load, patched=False) == [True, True]
    # Each file is whole by its own CRCs, and only its seal says whose it is.
    shutil.copy(stored / "local/0/iter_0000001_0_local.pt", next(stored.glob("local/1/*.pt")))
    assert run(load) == ["passed over"] * 2
