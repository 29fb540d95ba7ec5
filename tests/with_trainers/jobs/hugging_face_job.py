"""Hugging Face's Trainer with accelerate's FSDP2 and sharded state dicts."""

import os
import sys

import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from reporting import INTERVAL, STEPS, report
from transformers.trainer_utils import get_last_checkpoint


def allow_fsdp_on_the_cpu():
    """accelerate honours an FSDP plugin only on accelerators."""
    os.environ["ACCELERATE_USE_CPU"] = "true"
    original = AcceleratorState.__init__

    def initialize(state, *args, **kwargs):
        original(state, *args, **kwargs)
        if plugin := kwargs.get("fsdp_plugin"):
            state.fsdp_plugin = plugin
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = initialize


class Reporter(transformers.TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            report(state.global_step, logs["loss"])


def main(folder):
    allow_fsdp_on_the_cpu()
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=300, n_positions=16, n_embd=32, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    texts = [{"input_ids": each, "labels": each} for each in torch.randint(300, (40, 12))]
    fsdp = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
    arguments = transformers.TrainingArguments(
        folder, max_steps=STEPS, save_steps=INTERVAL, save_total_limit=3, logging_steps=1,
        per_device_train_batch_size=2, learning_rate=0.01, optim="adamw_torch",
        fsdp=True, fsdp_config=fsdp | {"cpu_ram_efficient_loading": False},
        use_cpu=True, ddp_backend="gloo", dataloader_pin_memory=False, report_to=[],
        disable_tqdm=True,
    )  # fmt: skip
    trainer = transformers.Trainer(model, arguments, train_dataset=texts, callbacks=[Reporter()])
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
