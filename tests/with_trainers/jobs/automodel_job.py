"""NeMo Automodel's BaseRecipe and Checkpointer, around a small Llama with FSDP2."""

import sys

import torch
import torch.distributed as dist
import transformers
from nemo_automodel.components.checkpoint import checkpointing
from nemo_automodel.components.checkpoint.config import CheckpointingConfig
from nemo_automodel.components.config.loader import ConfigNode
from nemo_automodel.components.training.rng import StatefulRNG
from nemo_automodel.recipes.base_recipe import BaseRecipe
from reporting import INTERVAL, KEEP, NAMED, STEPS, die, is_due, report
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

VOCABULARY = 300


def stager_for_the_cpu():
    return DefaultStager(StagingOptions(use_pinned_memory=False, use_non_blocking_copy=False))


class Progress:
    step = 0

    @property
    def is_last_step(self):
        return self.step == STEPS

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


class Recipe(BaseRecipe):
    def __init__(self, folder, form, is_async):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY, hidden_size=32, intermediate_size=64, num_hidden_layers=2,
            num_attention_heads=2,
        )  # fmt: skip
        self.model = transformers.LlamaForCausalLM(config)
        self.checkpointer = CheckpointingConfig(
            checkpoint_dir=folder, model_save_format=form, is_async=is_async,
            max_recent_checkpoints=KEEP, model_state_dict_keys=list(self.model.state_dict()),
        ).build(dist.get_rank(), 0, 0)  # fmt: skip
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*self.model.model.layers, self.model):
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.cfg, self.peft_config, self.pp = ConfigNode({}), None, None
        self.step_scheduler, self.rng = Progress(), StatefulRNG(seed=1, ranked=True)
        save_optimizer = self.checkpointer.save_optimizer

        def save_or_die(*args, **kwargs):
            if is_due("KILL_IN_SAVE", self.step_scheduler.step):
                self.checkpointer.async_wait()
                die()
            save_optimizer(*args, **kwargs)

        self.checkpointer.save_optimizer = save_or_die

    def train(self):
        progress = self.step_scheduler
        while not progress.is_last_step:
            progress.step += 1
            tokens = torch.randint(VOCABULARY, (2, 12))
            loss = self.model(tokens, labels=tokens).loss
            loss.backward()
            self.checkpointer.maybe_wait_for_staging()
            self.optimizer.step()
            self.optimizer.zero_grad()
            report(progress.step, loss.detach(), self.wait_for_saves, self.model)
            if progress.step % INTERVAL == 0:
                self.save_checkpoint(0, progress.step, float(loss))

    def wait_for_saves(self):
        self.checkpointer.async_wait()
        self.checkpointer.lifecycle.complete_pending()


def main(folder, form, mode):
    checkpointing.DefaultStager = stager_for_the_cpu
    dist.init_process_group("gloo")
    recipe = Recipe(folder, form, mode == "async")
    # These are the two ways in which a recipe asks for its newest step.
    recipe.load_checkpoint(NAMED or ("LATEST" if mode == "async" else None))
    recipe.train()
    recipe.checkpointer.finalize()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
