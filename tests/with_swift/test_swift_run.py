"""`resume` on what ms-swift's own save_mcore_checkpoint writes, and its own load from there."""

import importlib
import sys
import types
from argparse import Namespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rig import answers, damage, launch, mcore, run, without_cuda

pytest.importorskip("swift")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("w", torch.zeros(8192))

    def sharded_state_dict(self, **_):
        place = 0, dist.get_rank(), dist.get_world_size()
        return {"w": mcore.ShardedTensor.from_rank_offsets("w", self.w, place)}


def start():
    """Return its checkpoint functions and arguments. Its models need Transformer Engine."""
    sys.modules["mcore_bridge"] = mock.MagicMock(unwrap_model=lambda model: model, __spec__=None)
    package = mcore.shims.import_without_triton("swift.megatron")
    bare = sys.modules["swift.megatron.utils"] = types.ModuleType("swift.megatron.utils")
    bare.__path__ = [f"{package.__path__[0]}/utils"]
    functions = mcore.shims.import_without_triton(f"{bare.__name__}.megatron_lm_utils")
    without_cuda.answer_cuda_with_the_cpu()
    importlib.import_module("megatron.core.parallel_state").initialize_model_parallel()
    functions._get_rng_state = lambda **_: None
    off = (
        "async_save data_parallel_random_init dist_ckpt_save_pre_mcore_014 finetune fp16 bf16"
        " dist_ckpt_optim_fully_reshardable"
    )
    on = "no_save_optim no_save_rng no_load_optim no_load_rng"
    return functions, Namespace(
        **dict.fromkeys(off.split(), False), **dict.fromkeys(on.split(), True), tuner_type="full",
        tensor_model_parallel_size=1, pipeline_model_parallel_size=1,
    )  # fmt: skip


def loaded_by_stock(step):
    def on_rank(_):
        (functions, args), model = start(), Model()
        args.mcore_model = str(step)
        return functions.load_mcore_checkpoint(args, [model]), set(model.w.tolist())

    return [each.value for each in launch(on_rank, patched=False, hang_after=10)]


def test_resume_names_the_newest_whole_step(tmp_path):
    def train(_):
        (functions, args), model = start(), Model()
        for step in (5, 10, 15):
            model.w.fill_(step)
            folder = str(tmp_path / f"checkpoint-{step}")
            functions.save_mcore_checkpoint(args, [model], iteration=step, output_dir=folder)

    run(train)
    assert answers(tmp_path) == [str(tmp_path / "checkpoint-15")] * 2
    damage.zero(tmp_path / "checkpoint-15/iter_0000015", "w")
    assert loaded_by_stock(tmp_path / "checkpoint-15") != [(15, {15})] * 2
    assert answers(tmp_path) == [str(tmp_path / "checkpoint-10")] * 2
    (tmp_path / "checkpoint-10/latest_checkpointed_iteration.txt").write_text("")
    assert loaded_by_stock(answers(tmp_path)[0]) == [(5, {5})] * 2
