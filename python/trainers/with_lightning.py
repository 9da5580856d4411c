"""Trains and saves with Lightning's DDP strategy on tierce."""

import os
import sys

import lightning
import torch
from common import BATCH_SIZE, STEPS, WORLD_SIZE, Network, Samples, check, make_optimizer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.utils.data import DataLoader


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = Network()

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        loss: Tensor = self.network(**batch)["loss"]
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return make_optimizer(self)


def main(folder: str) -> None:
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = lightning.Trainer(
        strategy=DDPStrategy(process_group_backend="tierce"),
        devices=devices,
        num_nodes=WORLD_SIZE // devices,
        max_epochs=STEPS,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = Module()
    trainer.fit(module, DataLoader(Samples(), batch_size=BATCH_SIZE))

    check(f"Lightning {lightning.__version__}", module, trainer.strategy.root_device)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
