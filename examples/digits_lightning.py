"""Handwritten digits in Lightning: labels that count from 1, the message, and the fixed run."""

import logging
import warnings

import lightning
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sanity_callbacks import SanityError
from sanity_callbacks.lightning import SanityCallback


class Digits(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.cross_entropy(self.net(x), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def train(dataset, callbacks):
    torch.manual_seed(0)
    model = Digits()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=8, devices=1, callbacks=callbacks, enable_model_summary=False, **quiet)
    trainer.fit(model, DataLoader(dataset, batch_size=32, shuffle=True))
    return model


def main():
    warnings.filterwarnings("ignore", module="lightning")
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    pixels, digits = load_digits(return_X_y=True)
    parts = train_test_split((pixels / 16).astype("float32"), digits, random_state=0)
    x, x_test, y, y_test = map(torch.as_tensor, parts)

    print("The labels count from 1:\n")
    try:
        train(TensorDataset(x, y + 1), [SanityCallback()])
    except SanityError as error:
        print(error)

    print("\nWith 1 subtracted:\n", flush=True)
    model = train(TensorDataset(x, y), [SanityCallback()])
    print(f"accuracy: {(model.net(x_test).argmax(1) == y_test).float().mean():.3f}\n")


if __name__ == "__main__":
    main()
