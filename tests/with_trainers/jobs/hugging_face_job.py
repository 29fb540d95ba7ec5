"""Hugging Face's Trainer, with accelerate's FSDP2 and sharded state dicts or with plain DDP."""

import os
import sys

import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from reporting import INTERVAL, KEEP, NAMED, STEPS, die, is_due, report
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
    def on_step_end(self, args, state, control, **_):
        """A resumed Trainer takes its interval from the checkpoint, and not from its arguments."""
        control.should_save = state.global_step % INTERVAL == 0

    def on_log(self, args, state, control, logs, model, **_):
        if "loss" in logs:
            report(state.global_step, logs["loss"], model=model)


class Trainer(transformers.Trainer):
    def _save_optimizer_and_scheduler(self, folder):
        """With FSDP, this also saves the model."""
        if is_due("KILL_IN_SAVE", self.state.global_step):
            if not self.is_fsdp_enabled:
                die()
            transformers.trainer.save_fsdp_optimizer = lambda *_: die()
        super()._save_optimizer_and_scheduler(folder)


def main(folder, strategy="fsdp"):
    device = {"full_determinism": True}
    if not torch.cuda.is_available():
        allow_fsdp_on_the_cpu()
        device = {"use_cpu": True, "ddp_backend": "gloo"}
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=300, n_positions=16, n_embd=64, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    texts = [{"input_ids": each, "labels": each} for each in torch.randint(300, (40, 12))]
    fsdp = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
    fsdp["cpu_ram_efficient_loading"] = False
    sharding = {"fsdp": True, "fsdp_config": fsdp} if strategy == "fsdp" else {}
    arguments = transformers.TrainingArguments(
        folder, max_steps=STEPS, save_steps=INTERVAL, save_total_limit=KEEP, logging_steps=1,
        per_device_train_batch_size=2, learning_rate=0.01, optim="adamw_torch",
        dataloader_pin_memory=False, report_to=[],
        disable_tqdm=True, logging_nan_inf_filter=False, **sharding, **device,
    )  # fmt: skip
    trainer = Trainer(model, arguments, train_dataset=texts, callbacks=[Reporter()])
    # These are the two ways in which a script asks for its newest step.
    newest = get_last_checkpoint(folder) if strategy == "fsdp" else bool(os.listdir(folder))
    trainer.train(resume_from_checkpoint=os.path.join(folder, NAMED) if NAMED else newest)
    dist.barrier()  # Or DDP's group can deadlock as it is destroyed, on stock too.
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
