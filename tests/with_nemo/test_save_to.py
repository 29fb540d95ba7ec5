"""NeMo 1's own save_to and restore_from, of a model with a distributed checkpoint."""

import importlib
import os
import signal
import sys
import tarfile
import types
from unittest import mock

import pytest
import torch

from rig import caught, damage, launch, mcore, run
from rig.real_nemo import async_io

nemo = importlib.import_module("nemo")
NLP = f"{nemo.__path__[0]}/collections/nlp"
if not nemo.__version__.startswith("2.2."):
    pytest.skip("the imports that it leaves out are those of NeMo 2.2", allow_module_level=True)


class Toy(importlib.import_module("nemo.core").ModelPT):
    def __init__(self, cfg, trainer=None):
        super().__init__(cfg)
        self.register_buffer("w", torch.zeros(1 << 16))

    def sharded_state_dict(self):
        return {"w": mcore.ShardedTensor.from_rank_offsets("w", self.w)}

    def on_load_checkpoint(self, checkpoint):
        self.w.copy_(checkpoint["state_dict"]["w"])

    setup_training_data = setup_validation_data = list_available_models = None


def connector():
    """On a rank. NeMo's language models, which its package imports, need Apex."""
    for name, path in (("nlp", NLP), ("nlp.parts", f"{NLP}/parts")):
        package = types.ModuleType(f"nemo.collections.{name}")
        sys.modules[package.__name__] = package
        package.__path__ = [path]
    megatron = "modules.common.megatron"
    for name in (f"{megatron}.module", f"{megatron}.transformer", "parts.utils_funcs"):
        sys.modules[f"nemo.collections.nlp.{name}"] = mock.MagicMock()
    overrides = importlib.import_module("nemo.collections.nlp.parts.nlp_overrides")
    overrides.DistributedCheckpointIO = async_io.DistributedCheckpointIO
    overrides.parallel_state = importlib.import_module("megatron.core.parallel_state")
    overrides.parallel_state.initialize_model_parallel()
    sys.modules[Toy.__module__] = types.SimpleNamespace(Toy=Toy)
    return overrides.NLPSaveRestoreConnector()


def save_to(file, value):
    mcore.fork_the_manager()
    model = Toy(importlib.import_module("omegaconf").OmegaConf.create({}))
    model.w.fill_(value)
    connector().save_to(model, str(file))


def restore_from(file):
    model = Toy.restore_from(str(file), save_restore_connector=connector(), map_location="cpu")
    return model.w.unique().tolist()


def test_a_kill_and_then_damage(tmp_path):
    def killed(file):
        tarfile.copyfileobj = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
        save_to(file, 2)

    ours, stock = tmp_path / "ours.nemo", tmp_path / "stock.nemo"
    for file in (ours, stock):
        run(lambda _, file=file: save_to(file, 1), world=1)
        assert launch(lambda _, f=file: killed(f), world=1, patched=file == ours)[0].kind == "died"
    assert launch(lambda _: restore_from(stock), world=1, patched=False)[0].kind == "raised"
    assert run(lambda _: restore_from(ours), world=1, patched=False) == [[1]]
    damage.zero_file(ours)
    assert run(lambda _: restore_from(ours), world=1, patched=False) == [[0, 1]]
    assert str(ours) in run(lambda _: str(caught(restore_from, ours)), world=1)[0]
