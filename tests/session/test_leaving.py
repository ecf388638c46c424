"""After the audited batch nothing of ours remains, however it ended. Shown by counting."""

import contextlib
import gc
import itertools
import signal
import sys
import weakref
from pathlib import Path

import lightning
import pytest
import skorch
import torch
import torch.nn.functional as F
from sklearn.base import clone
from support.runs import (
    BATCH,
    CLASSES,
    Job,
    Net,
    Task,
    assert_out_of_the_hot_path,
    audited,
    callback_for,
    loader,
    mlp,
    table,
    trainer,
)
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import sanity_callbacks
from sanity_callbacks import SanityError, audit, watch

PACKAGE = str(Path(sanity_callbacks.__file__).parent)


def raising(error):
    def loss(out, y):
        raise error

    return loss


ENDINGS = {
    "finding": lambda out, y: F.cross_entropy(out, y + 1),
    "torch error": lambda out, y: out.view(7),
    "own error": raising(KeyError("mine")),
    "interrupt": raising(KeyboardInterrupt()),
    "stop": raising(StopIteration()),
    "healthy": F.cross_entropy,
}
ENDS_A_FIT = (SanityError, RuntimeError, KeyError, SystemExit, StopIteration)


@pytest.fixture(autouse=True)
def keep_signal_handlers():
    handler = signal.getsignal(signal.SIGINT)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("rehearse_gpu", [False, True])
@pytest.mark.parametrize("ending", ENDINGS)
def test_lightning_is_left_as_it_was(ending, rehearse_gpu):
    callback = callback_for("lightning", rehearse_gpu=rehearse_gpu)
    run, task = trainer(callback), Task(mlp(), ENDINGS[ending])
    with contextlib.suppress(*ENDS_A_FIT):
        run.fit(task, loader(*table()))
    assert callback.report.batches == {"train": 1}
    assert "training_step" not in vars(run.strategy)
    assert not [name for name in vars(callback) if name.startswith("on_")]
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in task.modules())


@pytest.mark.parametrize("rehearse_gpu", [False, True])
def test_a_batch_that_the_module_skips(rehearse_gpu):
    class Skipping(Task):
        def on_train_batch_start(self, batch, index):
            return -1 if self.current_epoch == 0 else None

    callback = callback_for("lightning", rehearse_gpu=rehearse_gpu)
    for epochs, batches in ((1, {}), (2, {"train": 1})):
        run = trainer(callback, max_epochs=epochs)
        run.fit(Skipping(mlp()), loader(*table()))
        assert "training_step" not in vars(run.strategy)
        assert callback.report.batches == batches


@pytest.mark.parametrize("rehearse_gpu", [False, True])
@pytest.mark.parametrize("ending", ENDINGS)
def test_skorch_is_left_as_it_was(ending, rehearse_gpu):
    callback = callback_for("skorch", rehearse_gpu=rehearse_gpu)
    net = skorch.NeuralNet(mlp(), lambda: ENDINGS[ending], callbacks=[callback], max_epochs=1, verbose=0).initialize()
    before, callbacks = set(vars(net)), list(net.callbacks_)
    with contextlib.suppress(*ENDS_A_FIT):
        net.partial_fit(*table())
    assert callback.report.batches["train"] == 1
    assert (set(vars(net)), net.callbacks_) == (before, callbacks)
    assert not [name for name in vars(callback) if name.startswith("on_")]


@pytest.mark.parametrize("hook", ["on_train_begin", "on_epoch_begin", "on_batch_begin", "on_batch_end"])
@pytest.mark.parametrize("order", [1, -1])
def test_another_skorch_callback_raises(hook, order):
    def fail(self, net, **kwargs):
        raise KeyError("mine")

    callbacks = [callback_for("skorch"), type("Failing", (skorch.callbacks.Callback,), {hook: fail})()][::order]
    net = skorch.NeuralNet(mlp(), nn.CrossEntropyLoss, callbacks=callbacks, verbose=0).initialize()
    before = set(vars(net))
    with pytest.raises(KeyError):
        net.partial_fit(*table())
    assert set(vars(net)) == before
    assert clone(net)


def test_only_our_own_mode_is_removed():
    class Theirs(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    theirs = Theirs()
    with audit(mlp()):
        theirs.__enter__()
    assert torch.overrides._get_current_function_mode_stack() == [theirs]
    theirs.__exit__(None, None, None)


def counting(measure):
    """A model that notes `measure()` at the start of each step."""
    marks = []

    def forward(m, x):
        marks.append(measure())
        return m.head(x)

    return Net(forward, head=mlp()), marks


def differences(marks):
    return [after - before for before, after in itertools.pairwise(marks)]


def test_later_steps_make_one_call_of_ours(adapter):
    calls = []

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            calls.append(frame.f_code.co_name)

    def measure():
        if len(marks) > 1:
            assert_out_of_the_hot_path()
        return len(calls)

    model, marks = counting(measure)
    sys.setprofile(profile)
    try:
        audited(Job(model, *table()), adapter)
    finally:
        sys.setprofile(None)
    assert set(differences(marks)[2:]) == {1}


def test_keeping_host_batches_takes_one_more_call_a_step(adapter, sim):
    calls = []

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            calls.append(frame.f_code.co_name)

    model, marks = counting(lambda: len(calls))
    sys.setprofile(profile)
    try:
        audited(Job(model, *table()), adapter, "sim:0")
    finally:
        sys.setprofile(None)
    assert max(differences(marks)[2:]) == 2


def test_a_loader_is_freed_and_left_as_it_would_have_been(sim):
    model, x, y = mlp().to("sim:0"), *table()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    rows = torch.utils.data.TensorDataset(x, y)
    lasting = torch.utils.data.DataLoader(rows, BATCH, num_workers=1, persistent_workers=True)
    attributes = set(vars(iter(lasting)))
    with watch():
        for _ in range(2):
            for x, y in lasting:
                optimizer.zero_grad()
                F.cross_entropy(model(x.to("sim:0")), y.to("sim:0")).backward()
                optimizer.step()
        passing = weakref.ref(iter(torch.utils.data.DataLoader(rows, BATCH)))
        assert passing() is None
    assert set(vars(iter(lasting))) == attributes
    assert len(list(lasting)) == len(lasting)


@pytest.mark.parametrize(("counter", "most_in_the_audit"), [("kernels", 50), ("host_reads", 6)])
def test_device_work(adapter, sim, counter, most_in_the_audit):
    counts = []
    for callbacks in ([], [callback_for(adapter, num_classes=CLASSES)]):
        model, marks = counting(lambda: getattr(sim, counter))
        start = getattr(sim, counter)
        Job(model, *table()).fit(adapter, callbacks, "sim:0")
        counts.append([marks[1] - start, *differences(marks)[1:]])
    plain, ours = counts
    assert ours[1:] == plain[1:]
    assert 0 < ours[0] - plain[0] <= most_in_the_audit


def test_logits_are_never_copied():
    model, (x, y) = mlp(5000), table(BATCH)
    counts = []
    for enabled in (False, True):
        with torch.profiler.profile(profile_memory=True) as profile, audit(model, (x, y), enabled=enabled):
            F.cross_entropy(model(x), y).backward()
        counts.append(sum(event.self_cpu_memory_usage == BATCH * 5000 * 4 for event in profile.events()))
    assert counts[0] == counts[1] > 0


def test_dispatch_modes_see_none_of_our_calls(sim):
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen[-1].append(func)
            return func(*args, **kwargs or {})

    model, (x, y), seen = mlp().to("sim:0"), (column.to("sim:0") for column in table(BATCH)), []
    for enabled in (False, True):
        seen.append([])
        with Names(), audit(model, (x, y), enabled=enabled):
            F.cross_entropy(model(x), y)
    assert seen[0] == seen[1]


@pytest.mark.parametrize("rehearse_gpu", [False, True])
def test_activations_are_not_kept_alive(framework, rehearse_gpu):
    freed, batches = [], []

    def forward(m, x):
        hidden = x + 1
        reference = weakref.ref(hidden)
        hidden = hidden + 1
        freed.append(reference() is None)
        logits = m.head(hidden)
        batches.append(weakref.ref(logits))
        freed.append(len(batches) < 3 or batches[0]() is None)
        return logits

    gc.disable()
    try:
        audited(Job(Net(forward, head=mlp()), *table()), framework, rehearse_gpu=rehearse_gpu)
    finally:
        gc.enable()
    assert all(freed) and len(freed) == 12


def test_a_callback_that_forwards_to_ours():
    class Forwarding(lightning.Callback):
        def setup(self, *args, **kwargs):
            ours.setup(*args, **kwargs)

        def on_train_batch_start(self, *args):
            ours.on_train_batch_start(*args)

    ours = callback_for("lightning")
    trainer(Forwarding()).fit(Task(mlp()), loader(*table()))
    assert ours.report.batches == {"train": 1}
