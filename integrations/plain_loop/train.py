"""Nothing here mentions the audit: `sanity-callbacks run` finds the loop."""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

if __name__ == "__main__":
    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    model = nn.Linear(64, int(sys.argv[1]) if sys.argv[1:] else 10)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for x, y in DataLoader(TensorDataset(pixels.float() / 16, digits), batch_size=64):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
