"""What a plain loop pays for many model calls before training, for many optimizers, and for many fields."""

import gc
import time
from functools import partial
from itertools import pairwise
from statistics import median, quantiles

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from workloads import Watching, cpu_seconds, interleaved, quietly, ratios, show, tiny_mlp

ROWS, BATCH, IDS = 256, 128, 10


def call_time(blocks, with_gradients, from_a_loader):
    """The lower decile of calls 501 to 1,500."""
    (model, x, _), stamps = tiny_mlp(), []
    inputs = DataLoader([x] * 1501, batch_size=None) if from_a_loader else [x] * 1501
    with quietly(blocks), torch.set_grad_enabled(with_gradients):
        for x in inputs:
            stamps.append(time.process_time())
            model(x)
    return quantiles((after - before for before, after in pairwise(stamps[500:])), n=10)[0]


def calls_before_training():
    print("a tiny MLP's calls before any training, after the first 500, over the plain call")
    for name, kind in {"acting": (False, False), "with gradients": (True, False), "on a loader": (False, True)}.items():
        measures = {"plain": partial(call_time, [], *kind), "ours": lambda kind=kind: call_time([Watching()], *kind)}
        times = interleaved(measures, rounds=30)
        show(f"{name} ({median(times['plain']) * 1e6:.0f} us)", ratios(times["ours"], times["plain"]), target=1.05)


def with_optimizers(count):
    """Three steps, with one optimizer for each parameter."""
    model, x, y = tiny_mlp(count // 2 - 1)
    optimizers = [torch.optim.SGD([parameter], lr=0.01) for parameter in model.parameters()]

    def train():
        for _ in range(3):
            nn.functional.cross_entropy(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    return train, 0


class Table(Dataset):
    def __init__(self, names):
        self.columns = {name: torch.randint(IDS, (ROWS,)) for name in names} | {"label": torch.arange(ROWS) % 4}

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        return {name: column[row] for name, column in self.columns.items()}

    __getitems__ = __getitem__  # a whole batch at once, so that loading dilutes nothing


def with_fields(count):
    """Two steps, with one embedding table for each field."""
    tables = nn.ModuleDict({f"field_{number}": nn.Embedding(IDS, 4) for number in range(count)})
    optimizer = torch.optim.SGD(tables.parameters(), lr=0.01)
    batches = DataLoader(Table(tables), BATCH, collate_fn=dict)

    class Summed(nn.Module):
        def forward(self, batch):
            return sum(table(batch[name]) for name, table in self.tables.items()) / count

    model = Summed()
    model.tables = tables

    def train():
        for batch in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), batch["label"]).backward()
            optimizer.step()

    return train, ROWS


def run_time(workload, size, is_watched):
    (train, rows), blocks = workload(size), [Watching()] * is_watched
    gc.collect()
    start = cpu_seconds()
    with quietly(blocks):
        train()
    seconds = cpu_seconds() - start
    for block in blocks:
        assert block.report.checks and (block.report.scanned_rows, block.report.skipped) == (rows, []), block.report
    return seconds


def growth(name, workload, usual):
    print(f"{name}: ms added to a short run")
    sizes = usual, 10 * usual
    measures = {(size, on): partial(run_time, workload, size, on) for size in sizes for on in (False, True)}
    times = interleaved(measures, rounds=10)
    added = [[(a - b) * 1e3 for a, b in zip(times[size, True], times[size, False], strict=True)] for size in sizes]
    for size, milliseconds in zip(sizes, added, strict=True):
        show(f"with {size} (the plain run takes {median(times[size, False]) * 1e3:.0f} ms)", milliseconds, digits=0)
    show("the second over the first; linear is 10", ratios(added[1], added[0]), digits=1)


if __name__ == "__main__":
    calls_before_training()
    growth("optimizers", with_optimizers, 50)
    growth("fields of the batch", with_fields, 100)
