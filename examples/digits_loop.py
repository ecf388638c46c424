"""Handwritten digits in a plain loop: gradients that are never cleared, the warning, and the fixed run."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sanity_callbacks


def train(x, y, clears_gradients):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    batches = DataLoader(TensorDataset(x, y), batch_size=32, shuffle=True)
    for _ in range(10):
        for pixels, digits in batches:
            if clears_gradients:
                optimizer.zero_grad()
            F.cross_entropy(model(pixels), digits).backward()
            optimizer.step()
    return model


def main():
    pixels, digits = load_digits(return_X_y=True)
    parts = train_test_split((pixels / 16).astype("float32"), digits, random_state=0)
    x, x_test, y, y_test = map(torch.as_tensor, parts)
    for title, clears_gradients in (("The loop has no `zero_grad`:", False), ("With it:", True)):
        print(f"{title}\n", flush=True)
        with sanity_callbacks.watch():
            model = train(x, y, clears_gradients)
        print(f"accuracy: {(model(x_test).argmax(1) == y_test).float().mean():.3f}\n")


if __name__ == "__main__":
    main()
