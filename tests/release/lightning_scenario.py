"""A scenario like those of `scenarios.py`, in a module of its own because it needs Lightning."""

import lightning
import numpy as np
import torch

from ampbridge_torch.lightning import AmpPrecision
from release.networks import Torch, starting_weights
from release.pins import DATA
from release.scenarios import BATCHES, POLICY, checksums

CHECKPOINT = DATA / "checkpoint-lightning.ckpt"


class Module(lightning.LightningModule):
    def __init__(self, seed):
        super().__init__()
        self.network = Torch.build(starting_weights(seed))
        self.model = self.network.model
        self.losses = []

    def training_step(self, batch):
        loss = self.network.loss(*batch)
        # The loss is float64 here, and its last bits depend on the order of the CPU's sums.
        self.losses.append(float(np.float32(loss.item())))
        return loss

    def configure_optimizers(self):
        optimizer, scheduler = self.network.own_optimizer()
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def _fit(module, epochs, checkpoint=None):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        plugins=AmpPrecision(POLICY),
        accelerator="cpu",
        max_epochs=epochs,
        enable_model_summary=False,
        **quiet,
    )
    trainer.fit(module, torch.utils.data.DataLoader(BATCHES[:6], batch_size=None), ckpt_path=checkpoint)
    return trainer


def save():
    _fit(Module(seed=0), 1).save_checkpoint(CHECKPOINT)


def resume():
    """Load the release's checkpoint into a module with other weights, and train for two more epochs."""
    _fit(module := Module(seed=1), 3, CHECKPOINT)
    return {"losses": module.losses, "state": checksums(module.state_dict())}
