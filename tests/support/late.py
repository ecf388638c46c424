"""Runs with something in a late stored row, and the two things that a test can say of one."""

from dataclasses import dataclass, field

import lightning
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, Dataset, TensorDataset

from support.runs import BATCH, ROWS, callback_for, is_finite, outcome_of, seed, trainer

LATE = 37


def with_late(values, value, *place):
    values[(LATE, *place) if place else LATE] = value
    return values


def holding(read, size=ROWS, **held):
    """`holding(lambda self, row: self.x[row], x=...)`"""
    dataset = type("Held", (Dataset,), {"__getitem__": read, "__len__": lambda self: size})()
    vars(dataset).update(held)
    return dataset


def batches(*held, **settings):
    dataset = TensorDataset(*held) if isinstance(held[0], torch.Tensor) else held[0]
    return DataLoader(dataset, **{"batch_size": BATCH} | settings)


class Stepping(lightning.LightningModule):
    """`Stepping(lambda self, batch: loss, head=...)`"""

    def __init__(self, step, **parts):
        super().__init__()
        self.step = step
        for name, part in parts.items():
            setattr(self, name, part)

    def training_step(self, batch, index):
        return self.step(self, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


@dataclass
class Run:
    task: nn.Module
    loader: object
    settings: dict = field(default_factory=dict)

    def fit(self, *callbacks):
        settings = dict(self.settings)
        trainer(*settings.pop("callbacks", ()), *callbacks, **settings).fit(self.task, self.loader)
        return self

    @property
    def is_finite(self):
        return is_finite(self.task)

    def audited(self, **options):
        callback = callback_for("lightning", **options)
        return outcome_of(callback, lambda: self.fit(callback))


def assert_foreseen(make, code, *mentions):
    """Without the audit the run crashes or ends with NaN weights. With it, it is warned, and stopped at that batch."""
    updates = []
    with register_optimizer_step_post_hook(lambda *_: updates.append(1)):
        seed()
        try:
            has_failed = not make().fit().is_finite
        except (IndexError, RuntimeError, ValueError):
            has_failed = True
    assert has_failed and updates
    seed()
    run = make()
    assert_confirmed(run.audited(), code, *mentions)
    assert run.is_finite


def assert_confirmed(outcome, code, *mentions):
    """It is told of by the first update. Then an error takes its place, and keeps its notes."""
    assert outcome.error and outcome.foretold, outcome.report
    (told,) = (*outcome.foretold.findings, *outcome.foretold.remarks)
    assert (told.code, [text for text in mentions if text not in str(told)]) == (code, []), told
    assert len(outcome.warned) == (told.severity == "warning")
    assert (outcome.codes, outcome.report.remarks, outcome.finding.severity) == ([code], [], "error"), outcome.report
    assert set(told.notes) <= set(outcome.finding.notes)


def assert_trains_on(make, reason=""):
    """It ends with the same finite weights as without the audit, which gives a remark or a skipped entry at most."""
    seed()
    plain = make().fit()
    assert plain.is_finite
    seed()
    run = make()
    outcome = run.audited()
    assert (outcome.codes, outcome.warned) == ([], []), outcome.report
    assert all(map(torch.equal, run.task.parameters(), plain.task.parameters()))
    assert reason in outcome.told_first


class Cases(dict):
    """Makers of runs by their names, each with the arguments of its assertion."""

    def __call__(self, *expected):
        def add(make):
            self[make.__name__] = (make, *expected)
            return make

        return add


def serving(*given):
    """A loader of these very batches."""
    return DataLoader(given, batch_size=None, collate_fn=lambda batch: batch)
