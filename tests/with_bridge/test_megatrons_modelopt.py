"""Megatron-LM's lookup of ModelOpt's state. It is in no wheel: MEGATRON_LM names a checkout."""

import importlib
import os
import sys

import pytest

from rig import damage, mcore, run, values
from rig.mcore import on_stock
from rig.training import Job, checkpointing, step_folder

if not os.environ.get("MEGATRON_LM"):
    pytest.skip("MEGATRON_LM is not set", allow_module_level=True)
sys.path.append(os.environ["MEGATRON_LM"])
post_training = mcore.shims.import_without_triton("megatron.post_training.checkpointing")
quantization = importlib.import_module("modelopt.torch.quantization")


def test_the_step_is_chosen_before_the_model_is_built(tmp_path):
    def train(_):
        job = Job(tmp_path)
        quantization.quantize(job.model, {"quant_cfg": [], "algorithm": None})
        for step in (10, 20):
            job.save(step)
            checkpointing.save_sharded_modelopt_state([job.model], step_folder(tmp_path, step))

    def resume(_):
        job = Job(tmp_path)
        post_training.load_modelopt_state(job.model)
        return post_training.get_sharded_load_dir(str(tmp_path))[0].name, job.load()

    run(train)
    assert (step_folder(tmp_path, 20) / "modelopt_state").is_dir()
    assert values(on_stock(resume, hang_after=20)) == run(resume) == [("iter_0000020", 20)] * 2
    damage.cut_file(step_folder(tmp_path, 20) / "modelopt_state/__0_0.distcp")
    assert on_stock(resume, hang_after=5)[0].kind == "raised"
    assert run(resume) == [("iter_0000010", 10)] * 2
