"""Train a small Megatron GPT with fully parallel async saves, resuming if there is a checkpoint.

    torchrun --nproc-per-node 2 examples/train_gpt.py RUN_DIR [--tensor-parallel 2]

Written for megatron-core 0.21, with nvidia-resiliency-ext and Apex. The first import is all that
it does differently.
"""

import nemo_ckpt_fix  # noqa: F401

# isort: split
import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.strategies.fully_parallel import (
    FullyParallelLoadStrategyWrapper,
    FullyParallelSaveStrategyWrapper,
)
from megatron.core.dist_checkpointing.strategies.torch import (
    TorchDistLoadShardedStrategy,
    TorchDistSaveShardedStrategy,
)
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from nvidia_resiliency_ext.checkpointing.async_ckpt.core import AsyncCallsQueue

VOCABULARY, LENGTH, BATCH = 512, 64, 8


def build(tensor_parallel):
    parallel_state.initialize_model_parallel(tensor_parallel)
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=2, hidden_size=128, num_attention_heads=4, hidden_dropout=0, attention_dropout=0,
        tensor_model_parallel_size=tensor_parallel, use_cpu_initialization=True,
    )  # fmt: skip
    gpt = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, LENGTH).cuda()
    sharded = {"use_distributed_optimizer": True}
    model = DistributedDataParallel(config, DistributedDataParallelConfig(**sharded), gpt)
    return model, get_megatron_optimizer(OptimizerConfig(lr=2e-3, **sharded), [model])


def train_step(model, optimizer, step):
    """Learns to count. The batch depends on the step alone, whatever the parallel layout."""
    group = parallel_state.get_data_parallel_group()
    starts = torch.randint(VOCABULARY, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    positions = torch.arange(LENGTH).expand(BATCH // group.size(), -1).cuda()
    tokens = (starts.chunk(group.size())[group.rank()].cuda() + positions) % VOCABULARY
    future = torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool().cuda()
    model.zero_grad_buffer()
    optimizer.zero_grad()
    loss = model(tokens, positions, future, labels=(tokens + 1) % VOCABULARY).mean()
    loss.backward()
    finalize_model_grads([model])
    optimizer.step()
    dist.all_reduce(loss := loss.detach(), group=group)
    return loss.item() / group.size()


def sharded_state(model, optimizer, step, loading=False):
    metadata = {
        "distrib_optim_sharding_type": "fully_reshardable",
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
    }
    state = {"model": model.module.sharded_state_dict(metadata=metadata), "step": step}
    state["optimizer"] = optimizer.sharded_state_dict(state, is_loading=loading, metadata=metadata)
    return state


def resume(run, model, optimizer, group):
    saved = filter(dist_checkpointing.check_is_distributed_checkpoint, run.glob("iter_*"))
    newest = max(saved, default=None)
    if newest is None:
        return 0
    strategy = FullyParallelLoadStrategyWrapper(TorchDistLoadShardedStrategy(), group)
    state = dist_checkpointing.load(sharded_state(model, optimizer, 0, True), newest, strategy)
    model.module.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return state["step"]


def train(run, steps=30, save_every=5, tensor_parallel=1):
    """Yields each step and its loss."""
    model, optimizer = build(tensor_parallel)
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    strategy = FullyParallelSaveStrategyWrapper(
        TorchDistSaveShardedStrategy("torch_dist", 1), group
    )
    saves = AsyncCallsQueue()
    for step in range(resume(run, model, optimizer, group) + 1, steps + 1):
        loss = train_step(model, optimizer, step)
        if step % save_every == 0:
            path = run / f"iter_{step:07d}"
            path.mkdir(parents=True, exist_ok=True)
            state = sharded_state(model, optimizer, step)
            request = dist_checkpointing.save(state, path, strategy, async_sharded_save=True)
            saves.schedule_async_request(request)
        saves.maybe_finalize_async_calls()
        yield step, loss
    saves.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    options = vars(parser.parse_args())
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl")
    for step, loss in train(**options):
        if dist.get_rank() == 0:
            print(f"step {step:3} loss {loss:.6f}", flush=True)
    dist.destroy_process_group()
