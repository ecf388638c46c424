"""A model that trains on a CPU and would crash on a GPU, the warning that foresees it, and the fixed model."""

import warnings

import numpy as np
import torch
from sklearn.datasets import load_digits
from skorch import NeuralNetClassifier
from torch import nn

from sanity_callbacks import SanityWarning
from sanity_callbacks.skorch import SanityCallback


class RowReader(nn.Module):
    """Reads a digit row by row."""

    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(8, 48, batch_first=True), nn.Linear(48, 10)

    def first_state(self, rows):
        return torch.zeros(1, len(rows), 48)

    def forward(self, rows):
        _, state = self.gru(rows, self.first_state(rows))
        return self.head(state[0])


class PortableRowReader(RowReader):
    def first_state(self, rows):
        return torch.zeros(1, len(rows), 48, device=rows.device)


def main():
    warnings.simplefilter("ignore", SanityWarning)  # the report is printed below
    digits = load_digits()
    X, y = (digits.images / 16).astype(np.float32), digits.target.astype(np.int64)
    for module in (RowReader, PortableRowReader):
        torch.manual_seed(0)
        callback = SanityCallback(rehearse_gpu=True)
        settings = {"criterion": nn.CrossEntropyLoss, "optimizer": torch.optim.Adam, "batch_size": 32, "verbose": 0}
        net = NeuralNetClassifier(module, max_epochs=12, callbacks=[callback], **settings).fit(X[::2], y[::2])
        print(f"{module.__name__}:\n\n{callback.report}\naccuracy: {net.score(X[1::2], y[1::2]):.3f}\n")


if __name__ == "__main__":
    main()
