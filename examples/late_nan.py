"""Handwritten digits in a plain loop: a root of 0 in a late batch, the audit of that batch, and the fixed run."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sanity_callbacks


def train(x, y, epsilon):
    torch.manual_seed(0)
    body, head = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Tanh()), nn.Linear(64, 10)
    model = nn.Sequential(body, head)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for _ in range(10):
        for pixels, digits in DataLoader(TensorDataset(x, y), batch_size=32):
            features = body(pixels)
            squares = features.square().sum(1)
            lengths = torch.sqrt(squares + epsilon if epsilon else squares)
            optimizer.zero_grad()
            (F.cross_entropy(head(features), digits) + 0.001 * lengths.mean()).backward()
            optimizer.step()
    return model


def main():
    pixels, digits = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels / 16).float(), torch.tensor(digits)
    x[700] = 0

    print("One picture of 1,200 is blank, and the loss takes a root for the length of its features:\n", flush=True)
    with sanity_callbacks.watch():
        train(x[:1200], y[:1200], epsilon=0)

    print("\nWith the batches that the warning names:\n", flush=True)
    try:
        with sanity_callbacks.watch(audit_batch="21-22"):
            train(x[:1200], y[:1200], epsilon=0)
    except sanity_callbacks.SanityError as error:
        print(error)

    print("\nWith an epsilon under the root:\n", flush=True)
    with sanity_callbacks.watch():
        model = train(x[:1200], y[:1200], epsilon=1e-8)
    print(f"accuracy: {(model(x[1200:]).argmax(1) == y[1200:]).float().mean():.3f}\n")


if __name__ == "__main__":
    main()
