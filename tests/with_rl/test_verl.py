"""verl's own trainer and checkpoint manager, around a toy model whose values say their step."""

import importlib
import math
import os
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from nemo_ckpt_fix.runs import trackers
from rig import (
    answers,
    caught,
    command,
    damage,
    kinds,
    launch,
    mcore,
    restoring_everything,
    run,
    values,
)

pytest.importorskip("verl")
managers = mcore.shims.import_without_triton("verl.utils.checkpoint.megatron_checkpoint_manager")
ppo = mcore.shims.import_without_triton("verl.trainer.ppo.ray_trainer")
omegaconf, safetensors = map(importlib.import_module, ("omegaconf", "safetensors.torch"))


def sharded(key, data):
    place = 0, dist.get_rank(), dist.get_world_size()
    return {key: mcore.ShardedTensor.from_rank_offsets(key, data, place)}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(8192))

    def sharded_state_dict(self, **_):
        return sharded("w", self.w)


class Optimizer:
    def __init__(self):
        self.moment = torch.zeros(8192)

    def sharded_state_dict(self, *_, **__):
        return sharded("moment", self.moment)

    def load_state_dict(self, state):
        self.moment.copy_(state["moment"])


class Converter:
    """In place of mbridge, which needs Transformer Engine. It writes real safetensors."""

    def save_weights(self, models, weights_path):
        if dist.get_rank() == 0:
            safetensors.save_file({"w": models[0].w.data}, f"{weights_path}/model.safetensors")

    def load_weights(self, models, path):
        models[0].w.data.copy_(safetensors.load_file(f"{path}/model.safetensors")["w"])


def manager(is_sharded):
    core = importlib.import_module("megatron.core")
    core.parallel_state.initialize_model_parallel()
    options = SimpleNamespace(
        dist_ckpt_optim_fully_reshardable=False, distrib_optim_fully_reshardable_mem_efficient=False
    )
    contents = importlib.import_module("verl.trainer.config").CheckpointConfig(
        load_contents=["model", "optimizer"]
    )
    return managers.MegatronCheckpointManager(
        SimpleNamespace(model=SimpleNamespace(path="toy"), megatron=options), contents, None,
        core.transformer.TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1),
        "actor", [Model()], "GPT2", importlib.import_module("transformers").GPT2Config(),
        torch.float32, False, None, Optimizer(), None, True, use_dist_checkpointing=is_sharded,
        bridge=Converter(),
    )  # fmt: skip


def trainer(folder, workers, **options):
    """As much of the trainer as its _save_checkpoint and _load_checkpoint use."""
    own = {"default_local_dir": str(folder), "default_hdfs_dir": None, "resume_mode": "auto"}
    config = {
        "trainer": {**own, "del_local_ckpt_after_load": False, **options},
        "actor_rollout_ref": {"actor": {"checkpoint": {}}},
    }
    loader = mock.MagicMock(state_dict=lambda: {"position": 1})
    return SimpleNamespace(
        config=omegaconf.OmegaConf.create(config), actor_rollout_wg=workers, use_critic=False,
        train_dataloader=loader, global_steps=0,
    )  # fmt: skip


def train(folder, *steps, is_sharded=False, poisoned=None, **options):
    def on_rank(_):
        workers = manager(is_sharded)
        driver = trainer(folder, workers, **options)
        for driver.global_steps in steps:
            value = math.nan if driver.global_steps == poisoned else driver.global_steps
            workers.model[0].w.data.fill_(value)
            workers.optimizer.moment.fill_(driver.global_steps)
            ppo.RayPPOTrainer._save_checkpoint(driver)
            dist.barrier()

    run(on_rank)


def resume(folder, *, is_sharded=False, patched=True):
    """Return the step whose values a new job has, or its error. Its driver is no rank."""

    def drive(_):
        workers = mock.Mock()
        with restoring_everything():
            ppo.RayPPOTrainer._load_checkpoint(trainer(folder, workers))
        return workers.load_checkpoint.call_args and workers.load_checkpoint.call_args.args[0]

    def work(_):
        workers = manager(is_sharded)
        workers.load_checkpoint(driver.value)
        return set(torch.cat([workers.model[0].w, workers.optimizer.moment]).tolist())

    (driver,) = launch(drive, world=1, patched=patched)
    if driver.kind != "returned" or driver.value is None:
        return driver.value or driver.log
    outcomes = launch(work, patched=patched, hang_after=3)
    if "raised" in kinds(outcomes):
        return next(each.value for each in outcomes if each.kind == "raised")
    found = set.union(*values(outcomes))
    return found.pop() if len(found) == 1 else "mixed"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    train(path := tmp_path_factory.mktemp("saved"), 10, 20, 30)
    return path


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


WEIGHTS = "model/huggingface/model.safetensors"
HARMS = {
    "cut weights": lambda actor: damage.cut_file(actor / WEIGHTS),
    "no weights": lambda actor: (actor / WEIGHTS).unlink(),
    "no optimizer": lambda actor: shutil.rmtree(actor / "optimizer"),
    "no actor": shutil.rmtree,
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_step_is_judged_by_what_verl_will_read(folder, harm):
    HARMS[harm](folder / "global_step_30/actor")
    assert command("verify", folder).returncode == 1
    assert answers(folder) == [str(folder / "global_step_20")] * 2
    assert resume(folder) == 20
    assert resume(folder, patched=False) not in (20, 30)


@pytest.mark.parametrize(("harm", "finished"), [(damage.cut_file, 20), (os.unlink, 10)])
def test_the_step_that_the_tracker_names_needs_no_manifest(folder, harm, finished):
    for step in (20, 30):
        harm(folder / f"global_step_{step}/actor/ckpt_contents.json")
    assert resume(folder) == resume(folder, patched=False) == 30
    damage.cut_file(folder / "global_step_30/actor" / WEIGHTS)
    assert resume(folder) == finished


def test_damage_that_only_a_load_can_find_is_passed_over_at_the_next_start(folder):
    damage.zero(folder / "global_step_30/actor/optimizer/dist_ckpt", "moment")
    assert resume(folder, patched=False) == "mixed"
    assert "wrong CRC" in resume(folder)
    assert resume(folder) == 20


def test_pruned_actors_are_no_damage_and_nothing_to_resume_from(tmp_path):
    train(tmp_path, 10, 20, 30, max_actor_ckpt_to_keep=1)
    assert command("verify", tmp_path).returncode == 0
    assert resume(tmp_path) == resume(tmp_path, patched=False) == 30
    damage.cut_file(tmp_path / "global_step_30/actor" / WEIGHTS)
    assert command("resume", tmp_path, "--repair").returncode == 1
    assert (tmp_path / trackers.TEXT).read_text() == "30"
    assert resume(tmp_path) == resume(tmp_path, patched=False)


def test_a_step_with_nan_is_passed_over(tmp_path):
    train(tmp_path, 10, 20, is_sharded=True, poisoned=20)
    assert resume(tmp_path, is_sharded=True, patched=False) == "mixed"
    assert resume(tmp_path, is_sharded=True) == 10


def test_its_tracker_empty_garbled_and_gone(folder):
    (tracker := folder / trackers.TEXT).write_text("")
    assert "ValueError" in resume(folder, patched=False)
    assert resume(folder) == resume(folder, patched=False) == 30
    tracker.write_text("the one before last")
    assert trackers.TEXT in resume(folder)
    tracker.unlink()
    assert "NOT RESUMING FROM" in resume(folder)


def test_safetensors_are_judged_by_their_index_and_headers(folder):
    weights = folder / "global_step_30/actor" / WEIGHTS
    whole, index = weights.read_bytes(), weights.with_suffix(".safetensors.index.json")
    index.write_text('{"weight_map": {"w": "model.safetensors"}}')
    done = command("verify", folder)
    assert done.returncode == 0 and "only the header and the length can be checked" in done.stdout
    for broken in (whole[:5], whole[:30], whole[:-1], whole + b"x", bytes(len(whole))):
        weights.write_bytes(broken)
        assert caught(safetensors.load_file, weights)
        assert answers(folder) == [str(folder / "global_step_20")] * 2
    weights.write_bytes(whole)
    index.write_text('{"weight_map": {"w": "model.safetensors", "v": "other.safetensors"}}')
    assert "other.safetensors: is missing" in command("verify", folder).stdout
    assert resume(folder) == 20
