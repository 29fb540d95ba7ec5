"""Megatron-LM's own save_checkpoint and load_checkpoint on the CPU, around a toy model.

Its weights say which step they are from. From 0.19 megatron-core's wheel holds these functions.
"""

import importlib
import importlib.util
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rig import launch, mcore, values

if importlib.util.find_spec("megatron.training") is None:
    pytest.skip("needs megatron.training", allow_module_level=True)

_TRITON = [] if importlib.util.find_spec("triton") else ["triton", "triton.language"]
sys.modules.update(dict.fromkeys(_TRITON, mock.MagicMock(__version__="3.0.0")))
checkpointing = importlib.import_module("megatron.training.checkpointing")
for _name in _TRITON:
    del sys.modules[_name]
arguments = importlib.import_module("megatron.training.arguments")
global_vars = importlib.import_module("megatron.training.global_vars")
async_utils = importlib.import_module("megatron.training.async_utils")
core = importlib.import_module("megatron.core")

TRACKER = "latest_checkpointed_iteration.txt"


class Model(torch.nn.Module):
    def __init__(self, names):
        super().__init__()
        for name in names:
            self.register_buffer(name, torch.full((4096,), -1.0))
        self.config = SimpleNamespace(fp8_param=False, fp4_param=False)

    def sharded_state_dict(self, **_):
        place = 0, dist.get_rank(), dist.get_world_size()
        return {
            name: mcore.ShardedTensor.from_rank_offsets(name, data, place)
            for name, data in self.named_buffers()
        }


class Job:
    """One start of a run, on one rank."""

    def __init__(self, run, *flags, names=("a", "b")):
        mcore.pretend_cuda_is_the_cpu()
        torch.cuda.get_rng_state = torch.get_rng_state
        sys.argv = [
            "train", "--save", str(run), "--load", str(run), "--no-save-rng", "--no-load-rng",
            "--micro-batch-size", "1", "--global-batch-size", "2", "--num-layers", "1",
            "--hidden-size", "8", "--num-attention-heads", "1", "--max-position-embeddings", "8",
            "--seq-length", "8", "--save-interval", "10", "--train-iters", "9999",
            "--vocab-size", "8",
            "--tokenizer-type", "NullTokenizer", "--transformer-impl", "local", "--no-one-logger",
            *map(str, flags),
        ]  # fmt: skip
        self.args = arguments.parse_args()
        self.args.rank, self.args.world_size = dist.get_rank(), dist.get_world_size()
        arguments.validate_args(self.args)
        self.args.padded_vocab_size = 8
        config = []
        if hasattr(global_vars, "get_run_config"):
            utilities = importlib.import_module("megatron.training.argument_utils")
            config = [utilities.pretrain_cfg_container_from_args(self.args)]
        global_vars.set_global_variables(self.args, *config)
        self.config = config[0].checkpoint if config else self.args
        self.progress = global_vars.get_train_state() if config else self.args
        self._resuming = {"restore_training_state": True} if config else {}
        core.parallel_state.initialize_model_parallel()
        self.model = Model(names)

    def save(self, step, **options):
        for data in self.model.buffers():
            data.fill_(step)
        self.progress.iteration, self.progress.consumed_train_samples = step, 2 * step
        checkpointing.save_checkpoint(step, [self.model], None, None, 0, **options)

    barrier = staticmethod(dist.barrier)

    def finalize(self):
        async_utils.maybe_finalize_async_save(blocking=True)

    def load(self):
        """The step, if the weights and the sample count are that step's."""
        step, _ = checkpointing.load_checkpoint([self.model], None, None, **self._resuming)
        weights = torch.cat(list(self.model.buffers())).unique().tolist()
        if step == 0:
            return "scratch" if weights == [-1] else f"weights of {weights}"
        return (
            step
            if (weights, self.progress.consumed_train_samples) == ([step], 2 * step)
            else "wrong"
        )


def step_folder(run, step):
    return run / f"iter_{step:07d}"


def train(run, *steps, flags=(), **options):
    def on_rank(_):
        job = Job(run, *flags, **options)
        for step in steps:
            job.save(step)

    values(launch(on_rank, hang_after=20))
