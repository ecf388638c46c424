"""The models and the timed fits that the benchmarks share."""

import gc
import itertools
import logging
import statistics
import time
import warnings

import lightning
import skorch
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate

torch.set_num_threads(1)
warnings.simplefilter("ignore")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


def tiny_mlp(hidden_layers=1):
    middle = [layer for _ in range(hidden_layers - 1) for layer in (nn.Linear(32, 32), nn.ReLU())]
    model = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), *middle, nn.Linear(32, 4))
    return model, torch.randn(32, 20), torch.arange(32) % 4


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
        self.words, self.encoder, self.head = (
            nn.Embedding(1000, 256),
            nn.TransformerEncoder(layer, 12),
            nn.Linear(256, 4),
        )

    def forward(self, ids):
        return self.head(self.encoder(self.words(ids)).mean(1))


def transformer():
    return Transformer(), torch.randint(1000, (8, 32)), torch.arange(8) % 4


class Stopwatch(Dataset):
    """Notes when each batch is asked for. With `ready`, it serves one collated batch, so that loading costs nothing."""

    def __init__(self, x, y, steps, ready):
        self.x, self.y, self.ready, self.stamps = x, y, ready, []
        self.targets = y.repeat(steps + 1)

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, row):
        return self.x[row % len(self.x)], self.targets[row]

    def collate(self, rows):
        return [self.x, self.y] if self.ready else default_collate(rows)

    def __getitems__(self, rows):
        self.stamps.append(time.perf_counter())
        return rows if self.ready else [self[row] for row in rows]


class Task(lightning.LightningModule):
    def __init__(self, net, attach):
        super().__init__()
        self.net, self.attach = net, attach

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.01)
        self.attach(self.net, optimizer)
        return optimizer


def step_times(
    framework, workload, steps, callbacks=(), attach=lambda model, optimizer: None, wrap=lambda net: net, ready=True
):
    """The seconds that each step of a real fit takes, with all of the framework's own work."""
    torch.manual_seed(0)
    model, x, y = workload()
    data = Stopwatch(x, y, steps, ready)
    gc.collect()
    if framework == "lightning":
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        anomalies = torch.is_anomaly_enabled()
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, callbacks=list(callbacks), detect_anomaly=anomalies, **quiet
        )
        trainer.fit(Task(model, attach), DataLoader(data, len(x), collate_fn=data.collate))
    else:
        settings = {
            "max_epochs": 1,
            "batch_size": len(x),
            "train_split": None,
            "iterator_train__collate_fn": data.collate,
        }
        net = skorch.NeuralNet(
            model, nn.CrossEntropyLoss, callbacks=list(callbacks), verbose=0, warm_start=True, **settings
        )
        attach(model, net.initialize().optimizer_)
        wrap(net).fit(data)
    return [after - before for before, after in itertools.pairwise(data.stamps)]


def interleaved(measures, rounds):
    """Each measure's result in each round. The order rotates, and a first round warms up."""
    gc.freeze()  # so that the collection before each fit passes over the imported libraries
    results = {name: [] for name in measures}
    names = list(measures)
    for number in range(rounds + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(measures[name]())
    return {name: values[1:] for name, values in results.items()}


def spread(values, digits=2):
    """The median, with the quartiles."""
    low, middle, high = statistics.quantiles(values, n=4)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def ratios(ours, baseline):
    return [a / b for a, b in zip(ours, baseline, strict=True)]
