"""torchtitan's Trainer on two layers of its smallest Llama."""

import importlib
import os
import signal
import sys

import torch.distributed as dist
import torchtitan_on_cpu
from reporting import INTERVAL, KEEP, NAMED, STEPS, is_due, report


def configure(folder, assets, mode):
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.components.data.text_datasets import DATASETS
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    DATASETS["c4_test"].source.load_dataset_kwargs["data_files"] = f"{assets}/corpus.json"
    config = llama3_debugmodel(seq_len=16)
    config.dump_folder, config.hf_assets_path = folder, assets
    config.model.layers = config.model.layers[:2]
    config.model.local_compile_regions = type(config.model.local_compile_regions)()
    config.activation_remat, config.debug.seed = None, 0
    config.training.steps, config.training.mixed_precision_param = STEPS, "float32"
    config.training.disable_cuda_graphs = True
    config.checkpointer = CheckpointManager.Config(
        interval=INTERVAL, async_mode=mode, keep_latest_k=KEEP, last_save_model_only=False,
        load_step=int(NAMED.removeprefix("step-") or -1),
    )  # fmt: skip
    return config


def die_before_the_index(folder):
    def watch(event, arguments):
        path = str(arguments[0]) if event == "open" else ""
        if path.startswith(folder) and path.endswith(".metadata.tmp"):
            print("KILLED", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def import_libraries():
    torchtitan_on_cpu.install()
    importlib.import_module("torchtitan_recipes.tests.models.llama3")


def main(*arguments):
    import_libraries()
    dist.init_process_group("gloo")
    trainer = configure(*arguments).build()
    checkpointer = trainer.engine.checkpointer
    save = checkpointer.save

    def report_and_save(step, last_step=False):
        model = checkpointer.states["model"].model[0]
        report(step, trainer.engine.loss, checkpointer.maybe_wait_for_saving, model)
        if is_due("KILL_IN_SAVE", step):
            die_before_the_index(f"{checkpointer.folder}/step-{step}")
        return save(step, last_step)

    checkpointer.save = report_and_save
    try:
        trainer.train()
    finally:
        trainer.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
