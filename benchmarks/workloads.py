"""The models and the timed fits that the benchmarks share."""

import contextlib
import gc
import itertools
import logging
import resource
import statistics
import tempfile
import time
import warnings
from importlib import import_module

import lightning
import skorch
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate

FRAMEWORKS = ("lightning", "skorch")
WAYS_IN = (*FRAMEWORKS, "transformers", "loop")

torch.set_num_threads(1)
warnings.simplefilter("ignore")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


def cpu_seconds():
    """Of this process and the children that it has waited for. Other work on the machine adds little to it."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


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


class Recurrence(nn.Module):
    """A recurrent net written by hand, which makes four tiny calls at each of 10,000 time steps."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(4))

    def forward(self, x):
        state, weight = x, self.weight
        for _ in range(10_000):
            state = torch.tanh(state @ weight + x) * 0.9
        return state


def tiny_calls():
    return Recurrence(), torch.randn(8, 4), torch.arange(8) % 4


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

    def collate_by_name(self, rows):
        """As the Trainer expects. It looks for keys in each batch, which in a list costs it C++ exceptions."""
        return dict(zip("xy", self.collate(rows), strict=True))

    def __getitems__(self, rows):
        self.stamps.append(cpu_seconds())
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


class Watching:
    """`watch()`, with the report where a callback has it."""

    def __enter__(self):
        self.block = import_module("sanity_callbacks").watch()
        self.report = self.block.__enter__()

    def __exit__(self, *exception):
        self.block.__exit__(*exception)


@contextlib.contextmanager
def quietly(blocks):
    with contextlib.redirect_stderr(None), blocks[0] if blocks else contextlib.nullcontext():
        yield


def train_by_hand(model, batches, blocks):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with quietly(blocks):
        for x, y in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()


def train_with_transformers(model, batches, callbacks):
    from transformers import PrinterCallback, Trainer, TrainingArguments

    class PairTrainer(Trainer):
        def get_train_dataloader(self):
            return batches

        def compute_loss(self, model, inputs, **kwargs):
            return nn.functional.cross_entropy(model(inputs["x"]), inputs["y"])

    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_strategy": "no"}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(None):
        arguments = TrainingArguments(folder, num_train_epochs=1, use_cpu=True, optim="sgd", max_grad_norm=0, **quiet)
        trainer = PairTrainer(model, arguments, train_dataset=batches.dataset, callbacks=list(callbacks))
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def our_callbacks(framework):
    if framework == "loop":
        return [Watching()]
    return [import_module(f"sanity_callbacks.{framework}").SanityCallback()]


def step_times(
    framework, workload, steps, callbacks=(), attach=lambda model, optimizer: None, wrap=lambda net: net, ready=True
):
    """The CPU seconds that each step of a real fit takes, with all of the framework's own work."""
    torch.manual_seed(0)
    model, x, y = workload()
    data = Stopwatch(x, y, steps, ready)
    gc.collect()
    if framework == "loop":
        train_by_hand(model, DataLoader(data, len(x), collate_fn=data.collate), callbacks)
    elif framework == "transformers":
        train_with_transformers(model, DataLoader(data, len(x), collate_fn=data.collate_by_name), callbacks)
    elif framework == "lightning":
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


def interleaved(measures, rounds, warm_up_rounds=1):
    """Each measure's result in each round. The order rotates."""
    gc.freeze()  # so that the collection before each fit passes over the imported libraries
    results = {name: [] for name in measures}
    names = list(measures)
    for number in range(warm_up_rounds + rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(measures[name]())
    return {name: values[warm_up_rounds:] for name, values in results.items()}


def spread(values, digits=2):
    """The median, with the quartiles."""
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def ratios(ours, baseline):
    return [a / b for a, b in zip(ours, baseline, strict=True)]


def show(name, values, target=None, digits=3):
    verdict = (
        "" if target is None else f"  target {target}: {'met' if statistics.median(values) <= target else 'MISSED'}"
    )
    print(f"  {name:<56}{spread(values, digits)}{verdict}", flush=True)
