"""The model that the Lightning set-ups train. With fewer than 10 outputs, its head is too small for the labels."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self, outputs: int = 10):
        super().__init__()
        self.head = nn.Linear(64, outputs)

    def train_dataloader(self):
        pixels, digits = load_digits(return_X_y=True)
        return DataLoader(TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(digits)), batch_size=64)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.head(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)
