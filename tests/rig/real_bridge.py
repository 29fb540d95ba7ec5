"""Megatron-Bridge's own pretrain(), with a tiny GPT, on a GPU or on CPU ranks."""

import functools
import importlib
import importlib.util
import os
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

from rig import mcore, restoring_everything, without_cuda

if importlib.util.find_spec("megatron.bridge") is None:
    pytest.skip("needs Megatron-Bridge", allow_module_level=True)


def _bridge(name):
    return mcore.shims.import_without_triton(f"megatron.bridge.{name}")


with without_cuda.importing_bridge(), mcore.shims.without_starting_cuda():
    _bridge("models.conversion")
    provider, config = _bridge("models.gpt_provider"), _bridge("training.config")
    callbacks, gpt_step = _bridge("training.callbacks"), _bridge("training.gpt_step")
    entry, checkpointing = _bridge("training.pretrain"), _bridge("training.checkpointing")
    initialize, setup = _bridge("training.initialize"), _bridge("training.setup")
    modelopt = _bridge("training.post_training.checkpointing")
    data = _bridge("data.base")
    _bridge("data.megatron_mimo")  # It would be imported later, when there are no stand-ins.

ON_GPU = torch.cuda.is_available()
_LENGTH, _VOCABULARY = 32, 256
_UNFUSED = (
    "gradient_accumulation_fusion", "masked_softmax_fusion", "persist_layer_norm",
    "bias_activation_fusion", "bias_dropout_fusion", "apply_rope_fusion",
    "cross_entropy_loss_fusion",
)  # fmt: skip


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        dice = torch.Generator().manual_seed(int(index))
        tokens = torch.randint(_VOCABULARY, (_LENGTH + 1,), generator=dice)
        return {
            "tokens": tokens[:-1], "labels": tokens[1:], "loss_mask": torch.ones(_LENGTH),
            "position_ids": torch.arange(_LENGTH),
        }  # fmt: skip


@dataclass
class Data(data.DatasetProvider):
    seq_length: int = _LENGTH
    skip_getting_attention_mask_from_dataset: bool = True

    def build_datasets(self, context):
        return Samples(), None, None


def _run_on_the_cpu():
    without_cuda.answer_cuda_with_the_cpu()
    parallel = importlib.import_module("megatron.core.tensor_parallel")
    parallel.random._get_cuda_rng_state = torch.cuda.get_rng_state
    parallel.random._set_cuda_rng_state = torch.cuda.set_rng_state
    setup.initialize_megatron = functools.partial(
        initialize.initialize_megatron, allow_no_cuda=True
    )
    initialize.force_nccl_backend_init = lambda *_: None
    seed = initialize._set_random_seed

    def seed_both(value, *args, **kwargs):
        seed(value, *args, **kwargs)
        parallel.model_parallel_cuda_manual_seed(value)

    initialize._set_random_seed = seed_both


def _configuration(run, steps, checkpoint):
    model = provider.GPTModelProvider(
        num_layers=2, hidden_size=64, num_attention_heads=4, seq_length=_LENGTH,
        vocab_size=_VOCABULARY, transformer_layer_spec=provider.local_layer_spec,
        transformer_impl="local", hidden_dropout=0.0, attention_dropout=0.0,
        use_cpu_initialization=not ON_GPU, **dict.fromkeys(_UNFUSED, False),
    )  # fmt: skip
    # Without Apex or Transformer Engine, stock cannot load its distributed optimizer.
    return config.ConfigContainer(
        model=model,
        train=config.TrainingConfig(
            train_iters=100, exit_interval=steps, global_batch_size=4, micro_batch_size=2
        ),
        validation=config.ValidationConfig(eval_interval=1000, eval_iters=0),
        optimizer=config.OptimizerConfig(
            lr=1e-3, min_lr=1e-4, use_distributed_optimizer=False, clip_grad=0.0
        ),
        scheduler=config.SchedulerConfig(
            lr_decay_style="constant", start_weight_decay=0.01, end_weight_decay=0.01
        ),
        ddp=config.DistributedDataParallelConfig(use_distributed_optimizer=False),
        dataset=Data(
            dataloader_type="single", num_workers=0, pin_memory=False, persistent_workers=False
        ),
        logger=config.LoggerConfig(log_interval=1),
        tokenizer=config.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=_VOCABULARY),
        checkpoint=config.CheckpointConfig(
            **{"save": str(run), "load": str(run), "save_interval": 2, **checkpoint}
        ),
        rng=config.RNGConfig(seed=1),
        dist=config.DistributedInitConfig(distributed_backend=dist.get_backend()),
        mixed_precision="bf16_mixed",
    )


def pretrain(run, steps, after_step=None, change=None, **checkpoint):
    """On a rank: train up to that step, saving at every second. Returns each step's loss."""
    os.environ.update(LOCAL_RANK="0", WORLD_SIZE=str(dist.get_world_size()))
    if not ON_GPU:
        _run_on_the_cpu()
    setup.set_jit_fusion_options = initialize.compile_helpers = lambda *_, **__: None
    losses = {}

    class Watcher(callbacks.Callback):
        def on_train_step_end(self, context):
            step = context.state.train_state.step + 1
            losses[step] = float(context.loss_dict["lm loss"])
            if after_step:
                after_step(step, context)

    whole = _configuration(run, steps, checkpoint)
    if change:
        change(whole)
    with restoring_everything(), pytest.raises(SystemExit):  # As it leaves at exit_interval.
        entry.pretrain(whole, gpt_step.forward_step, callbacks=[Watcher()])
    return losses
