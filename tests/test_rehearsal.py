"""What `rehearse_gpu` makes of moves outside the step. The faults themselves are in faults.py."""

import lightning
import pytest
import torch
import torch.nn.functional as F
from support import CLASSES, Evaluated, Job, Net, audited, callback_for, loader, mlp, outcome_of, table, trainer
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
