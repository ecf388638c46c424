"""Small real training runs, described once and run under each adapter."""

import atexit
import contextlib
import copy
import functools
import importlib
import importlib.util
import os
import pickle
import random
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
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
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import move_data_to_device
from torch import nn
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
)
from torch.utils.data import DataLoader, Dataset, TensorDataset

from sanity_callbacks import Report, SanityError, SanityWarning, audit, watch
from sanity_callbacks.introspect import patches
from sanity_callbacks.introspect.graph_internals import MAKE_GRADS
from sanity_callbacks.introspect.torch_internals import SCRIPT_CALLABLES

ROOT = Path(__file__).resolve().parents[2]
CLEAN_ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("SANITY_CALLBACKS")}
CLEAN_ENVIRONMENT["OMP_NUM_THREADS"] = "1"
FRAMEWORKS = tuple(name for name in ("lightning", "skorch") if importlib.util.find_spec(name))
ADAPTERS = (
    *FRAMEWORKS,
    "loop",
    *["transformers"] * bool(importlib.util.find_spec("accelerate") and importlib.util.find_spec("transformers")),
)
ROWS, BATCH, FEATURES, CLASSES = 48, 8, 6, 4
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}

if torch.cuda.is_available():
    ACCELERATOR = "cuda:0"
elif hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
    from support import simdevice

    ACCELERATOR = "sim:0"
else:
    ACCELERATOR = None


NOTICERS = ("wait", "library", "launch")  # of an assert


def reset_device(first_to_notice="wait"):
    """An assert lasts, so each test starts with the simulated device as a new process would."""
    if ACCELERATOR == "sim:0":
        simdevice.reset(first_to_notice)


def synchronize():
    (simdevice if ACCELERATOR == "sim:0" else torch.cuda).synchronize()


def _nets_unpickle():
    if "skorch" not in FRAMEWORKS:
        return True
    from skorch import NeuralNet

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
    if not {"strategy", "plugins"} & set(settings):  # Lightning's search for a cluster raises if mpi4py has no MPI
        placement["plugins"] = [LightningEnvironment()]
    return lightning.Trainer(**QUIET | placement | {"max_epochs": 1, "callbacks": list(callbacks)} | settings)


class Watching(watch):
    """Keeps its report, as a callback does."""

    report = Report()

    def __enter__(self):
        self.report = super().__enter__()


def train_by_hand(model, loss, batches, device):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for batch in batches:
        x, y = move_data_to_device(batch, device)
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    if device != "cpu":
        synchronize()  # as printing the last loss would


def callback_for(framework, **options):
    if framework == "loop":
        return Watching(**options)
    return importlib.import_module(f"sanity_callbacks.{framework}").SanityCallback(**options)


@dataclass
class Job:
    model: nn.Module
    x: object
    y: object = None
    loss: object = F.cross_entropy
    options: dict = field(default_factory=dict)
    device: str | None = None  # in place of the test's
    loading: dict = field(default_factory=dict)
    training: dict = field(default_factory=dict)  # arguments of the Trainer of transformers

    def fit(self, framework, callbacks, device="cpu"):
        device = self.device or device
        if framework == "skorch":
            self._fit_net(callbacks, device)
            return
        dataset = self.x if self.y is None else TensorDataset(self.x, self.y)
        batches, task = DataLoader(dataset, **{"batch_size": BATCH} | self.loading), Task(self.model, self.loss)
        if framework == "lightning":
            trainer(*callbacks, device=device).fit(task, batches)
        elif framework == "loop":
            task.to(device)
            with callbacks[0] if callbacks else contextlib.nullcontext():
                train_by_hand(task.net, task.loss, batches, device)
        else:
            importlib.import_module("support.hugging").train_on_pairs(task, batches, callbacks, device, **self.training)

    def _fit_net(self, callbacks, device):
        from skorch import NeuralNet

        criterion = self.loss if isinstance(self.loss, nn.Module) else lambda: self.loss
        loading = {f"iterator_train__{key}": value for key, value in self.loading.items()}
        settings = {"max_epochs": 1, "batch_size": BATCH, "train_split": None, "verbose": 0, "lr": 0.05} | loading
        NeuralNet(self.model, criterion, callbacks=callbacks, device=device, **settings).fit(self.x, self.y)


def pinned(job):
    """As people load for a GPU."""
    job.loading = job.loading | {"pin_memory": True}
    return job


def classifying(loss, outputs=CLASSES, relabel=lambda y: y, **more):
    x, y = table()
    return Job(mlp(outputs), x, relabel(y), loss, **more)


@dataclass
class Outcome:
    report: object
    error: Exception | None
    warned: list
    foretold: Report | None = None  # the report as it stood after the first update

    @property
    def codes(self):
        return [finding.code for finding in self.report.findings]

    @property
    def finding(self):
        (finding,) = self.report.findings
        return finding

    @property
    def skipped(self):
        return "; ".join(map(str, self.report.skipped))

    @property
    def told_first(self):
        """All that the report said by the first update, or in the end if there was none."""
        report = self.foretold or self.report
        return "\n".join(map(str, [*report.findings, *report.remarks, *report.skipped]))


def outcome_of(callback, run):
    error, foretold = None, []

    def note(*_):
        foretold.extend([] if foretold else [copy.deepcopy(callback.report)])

    with warnings.catch_warnings(record=True) as caught, register_optimizer_step_post_hook(note):
        warnings.simplefilter("always", SanityWarning)
        try:
            run()
        except SanityError as raised:
            error = raised
    return Outcome(callback.report, error, [str(w.message) for w in caught if w.category is SanityWarning], *foretold)


def audited(job, framework, device="cpu", **options):
    callback = callback_for(framework, **job.options | options)
    return outcome_of(callback, lambda: job.fit(framework, [callback], device))


def audited_block(work, model=None, batch=None, **options):
    """Runs `work` under `audit()`. The outcome holds whatever it raised."""
    error = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SanityWarning)
        try:
            with audit(nn.Identity() if model is None else model, batch, **options) as report:
                work()
        except Exception as raised:
            error = raised
    return Outcome(report, error, [str(w.message) for w in caught if w.category is SanityWarning])


def fitted(task, *loaders, options=None, **settings):
    callback = callback_for("lightning", **options or {})
    return outcome_of(callback, lambda: trainer(callback, **settings).fit(task, *loaders))


def tiny_transformer(kind, **settings):
    model = getattr(pytest.importorskip("transformers"), kind)
    sizes = {"vocab_size": 50, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return model(model.config_class(**sizes | settings))


def seed():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)


def is_finite(model):
    return all(parameter.cpu().isfinite().all() for parameter in model.parameters())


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


def assert_out_of_the_hot_path():
    assert not _global_optimizer_pre_hooks
    assert all(hook.__module__ == __name__ for hook in _global_optimizer_post_hooks.values())
    assert not torch._C._len_torch_function_stack()
    assert not nn.modules.module._global_forward_hooks
    assert not nn.modules.module._global_forward_pre_hooks
    assert all(vars(owner)[name] is original for owner, name, original in _ORIGINALS)


def assert_nothing_left():
    assert_out_of_the_hot_path()
    assert torch.autograd._make_grads is MAKE_GRADS
    left = [patch.name for attribute in patches._attributes.values() for patch in attribute._patches]
    assert left in ([], ["forward_iter"])  # that one comes with the import of skorch's adapter
    assert len(patches._attributes) == len(left)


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


def cold_python(*arguments, **settings):
    """A new interpreter, for what depends on how one starts."""
    return execute(sys.executable, *arguments, **settings)


def python(*arguments, **settings):
    return execute(warm_programs() / "python", *arguments, **settings)


def python_with_lightning(*arguments, **settings):
    """A process that has imported Lightning, and nothing of the package."""
    return execute(warm_programs() / "lightning-only", *arguments, **settings)


@functools.cache
def warm_programs():
    """A folder in which `python`, `torchrun` and `sanity-callbacks` start through the servers of warm.py."""
    folder, program = Path(tempfile.mkdtemp()), Path(__file__).with_name("warm.py")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen([sys.executable, program, "serve", folder], env=CLEAN_ENVIRONMENT, **pipes)
    atexit.register(server.communicate, b"\n")  # a loader's worker may hold the pipe open, so closing it is no signal
    server.stdout.readline()
    starts = {
        "python": ("python", ""),
        "torchrun": ("python", "-m torch.distributed.run"),
        "sanity-callbacks": ("python", "-m sanity_callbacks"),
        "lightning-only": ("lightning-only", ""),
    }
    for name, (served_by, words) in starts.items():
        client = shlex.join([sys.executable, "-IS", str(program), str(folder / f"{served_by}.socket")])
        (folder / name).write_text(f'#!/bin/sh\nexec {client} {words} "$@"\n')
        (folder / name).chmod(0o755)
    return folder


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
