"""Real NeMo under a Lightning Trainer on the CPU, with a model whose weights count its steps."""

import importlib
import importlib.util
import os

import pytest
import torch
import torch.distributed as dist

from rig import mcore, restoring_everything

if importlib.util.find_spec("nemo") is None:
    pytest.skip("needs NeMo", allow_module_level=True)

nemo_io = importlib.import_module("nemo.lightning.io.pl")
async_io = importlib.import_module("nemo.utils.callbacks.dist_ckpt_io")
_nemo_2 = importlib.import_module("nemo.lightning.pytorch.callbacks.model_checkpoint")
_nemo_1 = importlib.import_module("nemo.utils.callbacks.nemo_model_checkpoint")
# NeMo 2.0 uses pytorch_lightning, and later releases lightning.pytorch.
_PACKAGE = _nemo_2.PTLModelCheckpoint.__module__.partition(".callbacks")[0]
pl = importlib.import_module(_PACKAGE)
environments = importlib.import_module(f"{_PACKAGE}.plugins.environments")
nemo_io._fix_tensors_device = lambda checkpoint: checkpoint  # It insists on CUDA.

#: NeMo 2's callback and IO, or NeMo 1's.
APIS = ["nemo2", "nemo1"]
#: NeMo 2.0's MegatronCheckpointIO returns without saving if the destination is complete.
SKIPS_COMPLETE = importlib.import_module("nemo").__version__.startswith("2.0.")


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.shard = torch.zeros(256, 16)

    def training_step(self, batch, _):
        self.shard += 1 + self.global_rank
        self.log("loss", 1000.0 - self.global_step)
        self.log("consumed_samples", 8.0 * (self.global_step + 1))
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

    def sharded(self):
        place = (0, dist.get_rank(), dist.get_world_size())
        return mcore.ShardedTensor.from_rank_offsets("shard", self.shard, place)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["shard"] = self.sharded()
        checkpoint["state_dict"] = self.state_dict(keep_vars=True)  # As Megatron's modules do.
        checkpoint.pop("callbacks", None)  # Keyed by class, and the same on no two ranks.

    def on_load_checkpoint(self, checkpoint):
        self.shard = checkpoint["shard"]


class Started(environments.LightningEnvironment):
    """The ranks exist already."""

    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()


class Strategy(pl.strategies.DDPStrategy):
    """Hands every rank's sharded tensors to the IO, as NeMo's own GPU strategies do."""

    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        directory = str(filepath).removesuffix(".ckpt")
        self.checkpoint_io.save_checkpoint(checkpoint, directory, storage_options)

    def load_checkpoint(self, path, *_, **__):
        wanted = {"shard": self.lightning_module.sharded()}
        return self.checkpoint_io.load_checkpoint(str(path), sharded_state_dict=wanted)

    def remove_checkpoint(self, filepath):
        if self.is_global_zero:
            self.checkpoint_io.remove_checkpoint(str(filepath).removesuffix(".ckpt"))

    def teardown(self):
        """The process group belongs to the rig."""


class EachStep(pl.Callback):
    def __init__(self, call):
        self._call = call

    def on_train_batch_end(self, trainer, *_):
        self._call(trainer)


def fit(
    folder,
    api,
    steps,
    *,
    async_save,
    constant=False,
    resume=None,
    each_step=None,
    before_io=None,
    **options,
):
    """Train, saving at every step. Returns the model."""
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    importlib.import_module("nemo.utils").AppState().log_dir = folder
    shared = {"async_save": async_save, "assume_constant_structure": constant}
    options = {
        "dirpath": folder / "checkpoints", "filename": "{step}", "monitor": "loss", "save_top_k": 2,
        "save_last": True, "every_n_train_steps": 1, **options,
    }  # fmt: skip
    if api == "nemo2":
        io = nemo_io.MegatronCheckpointIO(**shared)
        callback = _nemo_2.ModelCheckpoint(
            always_save_context=False, save_context_on_train_end=False,
            save_optim_on_train_end=True, **options,
        )  # fmt: skip
    else:
        io = async_io.DistributedCheckpointIO("torch_dist", **shared)
        callback = _nemo_1.NeMoModelCheckpoint(
            save_nemo_on_train_end=False, async_save=async_save, **options
        )
    callback.CHECKPOINT_NAME_LAST = options["filename"] + "-last"
    if before_io:
        save = io.save_checkpoint
        io.save_checkpoint = lambda state, path, *rest: (before_io(path), save(state, path, *rest))[
            1
        ]
    io = async_io.AsyncFinalizableCheckpointIO(io) if async_save else io
    strategy = Strategy(
        cluster_environment=Started(), process_group_backend="gloo", checkpoint_io=io
    )
    strategy.async_save = async_save
    callbacks = [callback, *[async_io.AsyncFinalizerCallback()] * async_save]
    trainer = pl.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_steps=steps, logger=False,
        callbacks=callbacks + [EachStep(each_step)] * bool(each_step), val_check_interval=1,
        enable_progress_bar=False, enable_model_summary=False, use_distributed_sampler=False,
    )  # fmt: skip
    model = Model()
    if resume == "auto" and api == "nemo1":
        manager = importlib.import_module("nemo.utils.exp_manager")
        manager.check_resume(trainer, folder, resume_if_exists=True)
        resume = trainer.ckpt_path
    elif resume == "auto":
        auto_resume = importlib.import_module("nemo.lightning.resume").AutoResume
        auto_resume(resume_if_exists=True, resume_ignore_no_checkpoint=True).setup(trainer, model)
        resume = None
    with restoring_everything():
        trainer.fit(model, torch.utils.data.DataLoader(range(100)), ckpt_path=resume)
    return model


def weights_in(path):
    """The directory that NeMo's AutoResume would hand to the trainer."""
    return path / "weights" if (path / "weights").exists() else path


def step_in(path):
    """On a rank: the step of a checkpoint, if its weights are that step's."""
    loaded = mcore.dc.load({"shard": Model().sharded()}, str(weights_in(path)))
    step = loaded["global_step"]
    whole = loaded["shard"].eq(step * (1 + dist.get_rank())).all()
    return step if whole and loaded["state_dict"]["weight"] == -step else "mixed"
