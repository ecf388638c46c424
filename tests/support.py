"""Small real training runs, described once and run under either framework."""

import os
import pickle
import random
import socket
import subprocess
import sys
import textwrap
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from skorch import NeuralNet
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import sanity_callbacks.lightning
import sanity_callbacks.skorch
from sanity_callbacks import SanityError, SanityWarning
from sanity_callbacks.torch_internals import SCRIPT_CALLABLES

ROOT = Path(__file__).resolve().parent.parent
FRAMEWORKS = ("lightning", "skorch")
ROWS, BATCH, FEATURES, CLASSES = 48, 8, 6, 4
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}

if torch.cuda.is_available():
    ACCELERATOR = "cuda:0"
elif hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
    import simdevice  # noqa: F401

    ACCELERATOR = "sim:0"
else:
    ACCELERATOR = None


def _nets_unpickle():
    try:
        return bool(pickle.loads(pickle.dumps(NeuralNet(nn.Linear(1, 1), nn.MSELoss).initialize())).initialized_)
    except (pickle.UnpicklingError, RuntimeError):
        return False


if not _nets_unpickle():  # skorch 1.0 needs torch's older default
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
unpickles_nets = pytest.mark.skipif(not _nets_unpickle(), reason="this skorch cannot unpickle any net with this torch")


def table(rows=ROWS):
    return torch.randn(rows, FEATURES), torch.arange(rows) % CLASSES


def mlp(outputs=CLASSES, inputs=FEATURES):
    return nn.Sequential(nn.Linear(inputs, 10), nn.ReLU(), nn.Linear(10, outputs))


def loader(*columns, **settings):
    return DataLoader(TensorDataset(*columns), **{"batch_size": BATCH} | settings)


class Net(nn.Module):
    """`Net(lambda self, x: self.head(x), head=...)`"""

    def __init__(self, forward, **parts):
        super().__init__()
        self.compute = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.compute(self, x)


class Stored(Dataset):
    def __init__(self, targets, transform=None):
        self.targets, self.transform, self.fetched = targets, transform, []

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, row):
        self.fetched.append(row)
        label = self.targets[row]
        return torch.full((FEATURES,), row / 100), self.transform(label) if self.transform else label


class Task(lightning.LightningModule):
    def __init__(self, net, loss=F.cross_entropy):
        super().__init__()
        self.net, self.loss = net, loss

    def training_step(self, batch, index):
        x, y = batch
        return self.loss(self.net(x), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


class Evaluated(Task):
    def validation_step(self, batch, index, dataloader_idx=0):
        self.log("loss", self.loss(self.net(batch[0]), batch[1]))

    test_step = validation_step

    def predict_step(self, batch, index, dataloader_idx=0):
        return self.net(batch[0])


class _SimAccelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer(*callbacks, device="cpu", **settings):
    placement = {"accelerator": device.partition(":")[0], "devices": 1}
    if device.startswith("sim"):
        placement = {"accelerator": _SimAccelerator(), "strategy": SingleDeviceStrategy(torch.device(device))}
    return lightning.Trainer(**QUIET | placement | {"max_epochs": 1, "callbacks": list(callbacks)} | settings)


def callback_for(framework, **options):
    return getattr(sanity_callbacks, framework).SanityCallback(**options)


@dataclass
class Job:
    model: nn.Module
    x: object
    y: object = None
    loss: object = F.cross_entropy
    options: dict = field(default_factory=dict)
    device: str | None = None  # in place of the test's
    loading: dict = field(default_factory=dict)

    def fit(self, framework, callbacks, device="cpu"):
        device = self.device or device
        if framework == "lightning":
            dataset = self.x if self.y is None else TensorDataset(self.x, self.y)
            batches = DataLoader(dataset, **{"batch_size": BATCH} | self.loading)
            trainer(*callbacks, device=device).fit(Task(self.model, self.loss), batches)
            return
        criterion = self.loss if isinstance(self.loss, nn.Module) else lambda: self.loss
        loading = {f"iterator_train__{key}": value for key, value in self.loading.items()}
        settings = {"max_epochs": 1, "batch_size": BATCH, "train_split": None, "verbose": 0, "lr": 0.05} | loading
        NeuralNet(self.model, criterion, callbacks=callbacks, device=device, **settings).fit(self.x, self.y)


def classifying(loss, outputs=CLASSES, relabel=lambda y: y, **more):
    x, y = table()
    return Job(mlp(outputs), x, relabel(y), loss, **more)


@dataclass
class Outcome:
    report: object
    error: SanityError | None
    warned: list

    @property
    def codes(self):
        return [finding.code for finding in self.report.findings]

    @property
    def skipped(self):
        return "; ".join(map(str, self.report.skipped))


def outcome_of(callback, run):
    error = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SanityWarning)
        try:
            run()
        except SanityError as raised:
            error = raised
    return Outcome(callback.report, error, [str(w.message) for w in caught if w.category is SanityWarning])


def audited(job, framework, device="cpu", **options):
    callback = callback_for(framework, **job.options | options)
    return outcome_of(callback, lambda: job.fit(framework, [callback], device))


def seed():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)


def assert_same_weights(first, second):
    a, b = first.state_dict(), second.state_dict()
    assert a.keys() == b.keys()
    assert all(torch.equal(a[key].cpu(), b[key].cpu()) for key in a)


def assert_unchanged(make_job, framework, device="cpu", **options):
    """The run is clean, and ends with the same weights and generator states as without the audit."""
    seed()
    plain = make_job()
    plain.fit(framework, [], device)
    draws = random.random(), np.random.rand(), torch.rand(1).item()
    seed()
    job = make_job()
    outcome = audited(job, framework, device, **options)
    assert (outcome.codes, outcome.warned) == ([], [])
    assert outcome.report.checks
    assert_same_weights(job.model, plain.model)
    assert draws == (random.random(), np.random.rand(), torch.rand(1).item())
    return outcome


_ORIGINALS = [
    (owner, name, vars(owner)[name])
    for owner, name in (
        (nn.MultiheadAttention, "forward"),
        (nn.TransformerEncoderLayer, "forward"),
        (nn.TransformerEncoder, "forward"),
        *((scripted, "__call__") for scripted in SCRIPT_CALLABLES),
    )
]


def assert_nothing_left():
    assert not torch._C._len_torch_function_stack()
    assert not nn.modules.module._global_forward_hooks
    assert not nn.modules.module._global_forward_pre_hooks
    assert all(vars(owner)[name] is original for owner, name, original in _ORIGINALS)
    assert not sanity_callbacks.observe.detours._patches


def execute(*command, env=None, cwd=None, timeout=240):
    return subprocess.run(
        list(map(str, command)),
        env=os.environ | (env or {}),
        cwd=cwd,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=timeout,
    )


def python(*arguments, **settings):
    return execute(sys.executable, *arguments, **settings)


def script(text, name="train.py"):
    Path(name).write_text(textwrap.dedent(text))
    return name


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def loopback():
    """The environment of a job whose ranks meet on this machine."""
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
