"""What `rehearse_gpu` makes of moves outside the step. The faults themselves are in rules/test_devices.py."""

import functools

import lightning
import pytest
import torch
import torch.nn.functional as F
from support.runs import (
    CLASSES,
    FEATURES,
    Evaluated,
    Job,
    Net,
    audited,
    callback_for,
    loader,
    mlp,
    outcome_of,
    table,
    trainer,
)
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from sanity_callbacks import SanityWarning, audit


class Weighted(Evaluated):
    def __init__(self):
        super().__init__(mlp(), self.weighted)
        self.balance, self.accuracy = torch.ones(CLASSES), MulticlassAccuracy(CLASSES)

    def weighted(self, out, y):
        self.accuracy(out, y)
        return F.cross_entropy(out, y, weight=self.balance)


def move(self, *_, **__):
    self.balance = self.balance.to(self.device)


def rehearse(task, *others, method="fit", loading=None, **settings):
    callback = callback_for("lightning", rehearse_gpu=True)
    loaders = [loader(*table(), **loading or {}) for _ in range(2 if method == "fit" else 1)]
    return outcome_of(callback, lambda: getattr(trainer(callback, *others, **settings), method)(task, *loaders))


@pytest.mark.parametrize("sanity_steps", [0, 2])
@pytest.mark.parametrize("hook", ["setup", "on_fit_start"])
def test_moves_in_early_hooks(hook, sanity_steps):
    task = type("Moving", (Weighted,), {hook: move})()
    assert rehearse(task, num_sanity_val_steps=sanity_steps, max_epochs=2).codes == []
    assert rehearse(Weighted(), num_sanity_val_steps=sanity_steps).codes == ["tensor-device"]


def test_a_move_by_another_callback():
    class Mover(lightning.Callback):
        def on_fit_start(self, trainer, module):
            move(module)

    assert rehearse(Weighted(), Mover()).codes == []


def test_a_test_after_a_fit_that_moved():
    task = type("Moving", (Weighted,), {"on_fit_start": move})()
    assert rehearse(task).codes == rehearse(task, method="test").codes == []


def test_the_warning_says_what_a_cpu_cannot_tell():
    (warning,) = rehearse(Weighted(), loading={"num_workers": 1}).warned
    assert "`self.balance`" in warning and "self.balance, self.accuracy = " in warning
    assert "a move made before the run began cannot be seen" in warning


def test_it_does_nothing_on_an_accelerator(framework, device):
    job = Job(Net(lambda m, x: m.head(x + m.shift), head=mlp(), shift=torch.ones(6, device=device)), *table())
    assert audited(job, framework, device, rehearse_gpu=True).codes == []


def test_in_a_plain_loop():
    model, (x, _) = mlp(), table()
    with pytest.warns(SanityWarning, match="tensor-device"), audit(model, x, rehearse_gpu=True):
        model(x) + torch.zeros(CLASSES)


def masked_if(name):
    def forward(m, x):
        mask = torch.ones(FEATURES)
        if name == "timestamps" and (timestamps := len(x)) < 0:
            mask = mask.to(torch.float64) * timestamps
        return m.head(x * mask)

    return Net(forward, head=mlp())


def test_letters_in_a_variables_name_are_no_test_of_the_device(framework):
    assert audited(Job(masked_if("timestamps"), *table()), framework, rehearse_gpu=True).codes == ["tensor-device"]


def into_a_device_tensor(m, x):
    return m.head(x @ torch.eye(FEATURES, out=x.new_empty(FEATURES, FEATURES)))


def host_mask_written_through_a_device_index(m, x):
    kept = torch.ones(FEATURES + 1, dtype=torch.bool)
    kept[torch.tensor([0], device=x.device)] = False
    return m.head(F.pad(x, (1, 0))[:, kept])


@pytest.mark.parametrize("forward", [into_a_device_tensor, host_mask_written_through_a_device_index])
def test_portable_steps(framework, forward):
    assert audited(Job(Net(forward, head=mlp()), *table()), framework, rehearse_gpu=True).codes == []


def test_a_constant_cached_for_each_device_in_an_earlier_run():
    ramp = functools.cache(lambda device: torch.linspace(0, 1, FEATURES, device=device))
    task = Evaluated(Net(lambda m, x: m.head(x * ramp(x.device)), head=mlp()))
    assert rehearse(task).codes == rehearse(task, method="validate").codes == []


@pytest.mark.parametrize("through", ["infer", "module_"])
def test_a_second_net_on_the_same_device(through):
    from skorch import NeuralNet

    teacher = NeuralNet(mlp(), nn.MSELoss).initialize()
    student = Net(lambda m, x: m.head(x) + getattr(teacher, through)(x).detach(), head=mlp())
    assert audited(Job(student, *table()), "skorch", rehearse_gpu=True).codes == []
