"""Lightning's Trainer with FSDP2, which saves over last.ckpt each time."""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from reporting import INTERVAL, STEPS, report
from torch.distributed.fsdp import fully_shard


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(32, 96), torch.nn.Tanh(), torch.nn.Linear(96, 32)
        )

    def configure_model(self):
        fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    def training_step(self, _):
        step = self.global_step + 1
        batch = torch.randn(4, 32, generator=torch.Generator().manual_seed(step))
        loss = torch.nn.functional.mse_loss(self.layers(batch), batch)
        report(step, loss.detach())
        return loss


def main(folder):
    torch.manual_seed(0)
    saving = ModelCheckpoint(
        folder, every_n_train_steps=INTERVAL, save_last=True, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, max_steps=STEPS, callbacks=[saving], logger=False,
        strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
        enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    last = folder / "last.ckpt"
    batches = torch.utils.data.DataLoader(range(10 * STEPS))
    trainer.fit(Autoencoder(), batches, ckpt_path=last if last.exists() else None)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
