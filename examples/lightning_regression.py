"""Predicts the strength of concrete with Lightning, early stopping and a checkpoint of the best epoch.

    kilter run --workers 2 --out job -- python lightning_regression.py logs

Only the import of Trainer differs from the script without Kilter.
"""

import sys
from pathlib import Path

import lightning
import numpy as np
import torch
from lightning.pytorch import callbacks, loggers
from torch import nn
from torch.utils import data

from kilter.lightning import Trainer


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def error(self, batch):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def training_step(self, batch):
        loss = self.error(batch)
        self.log("train_loss", loss, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.error(batch), prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.03)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}


lightning.seed_everything(0)
table = np.loadtxt(Path(__file__).parent / "data/concrete.csv", np.float32, delimiter=",", skiprows=1)
table = torch.from_numpy((table - table.mean(0)) / table.std(0))
train, valid = data.random_split(data.TensorDataset(table[:, :-1], table[:, -1:]), [0.8, 0.2])

checkpoint = callbacks.ModelCheckpoint(monitor="val_loss")
trainer = Trainer(
    max_epochs=100,
    accumulate_grad_batches=2,  # The workers share these batches.
    gradient_clip_val=1.0,
    callbacks=[callbacks.EarlyStopping("val_loss", min_delta=0.005, patience=2), checkpoint],
    logger=loggers.CSVLogger(sys.argv[1]),
    log_every_n_steps=5,
)
trainer.fit(
    Regression(),
    data.DataLoader(train, batch_size=50, shuffle=True, generator=torch.Generator().manual_seed(0)),
    data.DataLoader(valid, batch_size=256),
)
print(f"the best validation loss is {checkpoint.best_model_score:.4f}, in {checkpoint.best_model_path}")
