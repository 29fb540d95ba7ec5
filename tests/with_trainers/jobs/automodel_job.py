"""NeMo Automodel's Checkpointer around a small Llama with FSDP2, called as its recipes call it."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from nemo_automodel.components.checkpoint import checkpointing
from nemo_automodel.components.checkpoint.config import CheckpointingConfig
from reporting import INTERVAL, STEPS, report
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

VOCABULARY = 300


def stager_for_the_cpu():
    return DefaultStager(StagingOptions(use_pinned_memory=False, use_non_blocking_copy=False))


class Training:
    def __init__(self, folder, form, is_async):
        self.folder, self.is_async = folder, is_async
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY, hidden_size=32, intermediate_size=64, num_hidden_layers=2,
            num_attention_heads=2,
        )  # fmt: skip
        self.model = transformers.LlamaForCausalLM(config)
        self.checkpointer = CheckpointingConfig(
            checkpoint_dir=str(folder), model_save_format=form, is_async=is_async,
            max_recent_checkpoints=3, model_state_dict_keys=list(self.model.state_dict()),
        ).build(dist.get_rank(), 0, 0)  # fmt: skip
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*self.model.model.layers, self.model):
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)

    def resume(self):
        """Returns the last step that was done."""
        if not (self.folder / "LATEST").exists():
            return 0
        latest = (self.folder / "LATEST").resolve()
        self.checkpointer.load_model(self.model, str(latest / "model"))
        self.checkpointer.load_optimizer(self.optimizer, self.model, str(latest))
        return int(latest.name.rpartition("_")[2])

    def train(self, step):
        dice = torch.Generator().manual_seed(100 * step + dist.get_rank())
        tokens = torch.randint(VOCABULARY, (2, 12), generator=dice)
        loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        self.checkpointer.maybe_wait_for_staging()
        self.optimizer.step()
        self.optimizer.zero_grad()
        report(step, loss.detach(), self.wait_for_saves)

    def wait_for_saves(self):
        self.checkpointer.async_wait()
        self.checkpointer.lifecycle.complete_pending()

    def save(self, step):
        path, lifecycle = str(self.folder / f"epoch_0_step_{step}"), self.checkpointer.lifecycle
        self.wait_for_saves()
        lifecycle.reserve(path)
        self.checkpointer.save_model(self.model, path, is_final_checkpoint=step == STEPS)
        self.checkpointer.save_optimizer(self.optimizer, self.model, path)
        dist.barrier()
        publish = lifecycle.defer_publication if self.is_async else lifecycle.publish
        publish(path, best_val_metric=None, metric_key=None)


def main(folder, form, mode):
    checkpointing.DefaultStager = stager_for_the_cpu
    dist.init_process_group("gloo")
    training = Training(Path(folder), form, mode == "async")
    for step in range(training.resume() + 1, STEPS + 1):
        training.train(step)
        if step % INTERVAL == 0:
            training.save(step)
    training.checkpointer.finalize()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
