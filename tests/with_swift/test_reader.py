"""ms-swift's own patches, which read a checkpoint on its threads."""

import sys
from unittest import mock

import pytest
from torch.distributed.checkpoint import FileSystemReader

from nemo_ckpt_fix import DamagedCheckpointError
from rig import caught, damage, launch, mcore, run, values
from rig.mcore import loaded_step

SHAPE = {"size": 2000}

pytest.importorskip("swift")


def load_under_swift(load):
    def on_rank(_):
        # Its models need Transformer Engine.
        sys.modules["mcore_bridge"] = mock.MagicMock(__spec__=None)
        mcore.shims.import_without_triton("swift.megatron")
        assert FileSystemReader.read_data._swift_patched
        return load()

    return on_rank


def test_a_load_is_checked(tmp_path):
    whole, damaged = mcore.folders(tmp_path, "whole", "damaged")
    for path in (whole, damaged):
        mcore.write_checkpoint(path, 1, **SHAPE)
    file = damage.zero(damaged, "w1")

    def load_both():
        error = caught(loaded_step, damaged, **SHAPE)
        assert isinstance(error, DamagedCheckpointError)
        return error.file, loaded_step(whole, **SHAPE)

    stock = run(load_under_swift(lambda: loaded_step(damaged, **SHAPE)), patched=False)
    assert stock == [1, "mixed"]
    outcomes = launch(load_under_swift(load_both), settings={"strict": 1})
    assert values(outcomes) == [(file, 1)] * 2 and "checked=all" in outcomes[0].log
