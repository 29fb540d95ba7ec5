"""Runs Megatron-LM's own save_checkpoint and load_checkpoint on the CPU, around a toy model.

Its weights say which step they are from. From 0.19 megatron-core's wheel holds these functions.
"""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing import ShardedTensor

from . import model, shims

checkpointing: Any = shims.import_without_triton("megatron.training.checkpointing")
_SIZES = """
    --no-save-rng --no-load-rng --micro-batch-size 1 --global-batch-size 2 --num-layers 1
    --hidden-size 8 --num-attention-heads 1 --max-position-embeddings 8 --seq-length 8
    --save-interval 10 --train-iters 9999 --vocab-size 8 --tokenizer-type NullTokenizer
    --transformer-impl local --no-one-logger
"""


def _module(name: str) -> Any:
    return importlib.import_module(f"megatron.training.{name}")


class Toy(torch.nn.Module):
    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        for name in names:
            weight = torch.nn.Parameter(torch.full((4096,), -1.0), requires_grad=False)
            self.register_parameter(name, weight)
        self.config = SimpleNamespace(fp8_param=False, fp4_param=False)

    def sharded_state_dict(self, **_: object) -> dict[str, Any]:
        place = 0, dist.get_rank(), dist.get_world_size()
        return {
            name: ShardedTensor.from_rank_offsets(name, data, place)
            for name, data in self.named_parameters()
        }


class Training:
    """One start of a run, on one rank."""

    def __init__(self, run: Path, *flags: object, names: Sequence[str] = ("a", "b")) -> None:
        model.pretend_cuda_is_the_cpu()
        sys.argv = list(map(str, ["train", "--save", run, "--load", run, *_SIZES.split(), *flags]))
        arguments, variables = _module("arguments"), _module("global_vars")
        args = arguments.parse_args()
        args.rank, args.world_size = dist.get_rank(), dist.get_world_size()
        arguments.validate_args(args)
        if hasattr(variables, "get_run_config"):
            config = _module("argument_utils").pretrain_cfg_container_from_args(args)
            variables.set_global_variables(args, config)
            moved = hasattr(checkpointing, "resolve_checkpoint_load_dir")
            self.config = config.checkpoint if moved else args
            self._progress = variables.get_train_state() if moved else args
            self._resuming = {"restore_training_state": True}
        else:
            variables.set_global_variables(args)
            self.config, self._progress, self._resuming = args, args, {}
        parallel_state.initialize_model_parallel()
        self.model, self.optimizer, self.scheduler = Toy(names), None, None

    def fill(self, step: int) -> None:
        for data in self.model.parameters():
            data.fill_(step)

    def holds(self, step: int) -> bool:
        return all(data.eq(step).all() for data in self.model.parameters())

    def save(self, step: int, **options: Any) -> None:
        self.fill(step)
        self._progress.iteration, self._progress.consumed_train_samples = step, 2 * step
        checkpointing.save_checkpoint(
            step, [self.model], self.optimizer, self.scheduler, 0, **options
        )

    def finalize(self) -> None:
        _module("async_utils").maybe_finalize_async_save(blocking=True)

    def load(self, **options: Any) -> int | str:
        """Resume, and return the step if the weights and the sample count are that step's."""
        step, _ = checkpointing.load_checkpoint(
            [self.model], self.optimizer, self.scheduler, **self._resuming, **options
        )
        if step == 0 and Training.holds(self, -1):
            return "scratch"
        right = self.holds(step) and self._progress.consumed_train_samples == 2 * step
        return int(step) if right else "wrong"
