"""Handwritten digits under a memory limit: a metric that is kept with its graph, the account, and the fixed run."""

import sys
import traceback
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sanity_callbacks


def train(x, y, held_out, keep):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 2048), nn.ReLU(), nn.Linear(2048, 10))
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(8):
        for pixels, digits in DataLoader(TensorDataset(x, y), batch_size=32, shuffle=True):
            optimizer.zero_grad()
            F.cross_entropy(model(pixels), digits).backward()
            optimizer.step()
            history.append(keep(F.cross_entropy(model(held_out[0]), held_out[1])))
    return model


def allow_more_memory(mebibytes):
    """Make the host's allocator refuse as a full GPU's would, long before the machine is full."""
    import resource

    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + mebibytes * 2**20, resource.getrlimit(resource.RLIMIT_AS)[1]))


def main():
    torch.set_num_threads(1)
    pixels, digits = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels / 16).float(), torch.tensor(digits)
    data = x[:1200], y[:1200], (x[1200:], y[1200:])
    torch.optim.SGD([nn.Parameter()])  # which loads more of torch, while there is no limit
    allow_more_memory(600)

    print("Each step's held-out loss goes into a list as it is:\n", flush=True)
    try:
        with sanity_callbacks.watch():
            train(*data, keep=lambda loss: loss)
    except RuntimeError as error:
        print("".join(traceback.format_exception_only(error)))

    print("With `.item()`:\n", flush=True)
    with sanity_callbacks.watch():
        model = train(*data, keep=lambda loss: loss.item())
    print(f"accuracy: {(model(x[1200:]).argmax(1) == y[1200:]).float().mean():.3f}\n")


if __name__ == "__main__":
    if sys.platform == "linux":
        main()
    else:
        print("This example limits its own memory, which only Linux enforces.")
