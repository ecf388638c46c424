"""What any error that ends a run gains, and what it keeps."""

import itertools
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from support.crashing import TestCrashes as TestCrashes
from support.crashing import assert_explained, changing, crash, crashed, ending_of
from support.late import Run, Stepping, batches
from support.runs import (
    BATCH,
    CLASSES,
    FEATURES,
    Evaluated,
    Job,
    Net,
    Task,
    callback_for,
    classifying,
    loader,
    mlp,
    table,
    trainer,
)
from torch import nn

from sanity_callbacks.crash import explainer


def likelihood(out, y):
    return -torch.distributions.Categorical(logits=out, validate_args=True).log_prob(y).mean()


@crash("non-finite", "Categorical", "`batch[0]`", "train batch 3", "row 29")
def distribution_refuses_a_missing_value(mend):
    return Job(mlp(), changing(lambda x, y: (x if mend else x * torch.nan, y)), loss=likelihood)


@crash("non-finite", "Normal", "`Tensor.sqrt`", "train batch 0")
def distribution_refuses_before_any_loss(mend):
    return classifying(
        lambda out, y: torch.distributions.Normal(
            (out.exp() if mend else out).sqrt(), 1.0, validate_args=True
        ).mean.sum()
    )


@crash("non-finite", "the weights", "gain", "`Tensor.sqrt`", "finite in batch 3", "train batch 4")
def update_makes_a_weight_nan(mend):
    model = Net(
        lambda m, x: m.head(((x + 1) * m.gain + mend).abs().sqrt()), gain=nn.Parameter(torch.ones(FEATURES)), head=mlp()
    )
    return Job(model, changing(lambda x, y: (x * 0 - 1, y)), loss=likelihood)


def late_label(label=9, **loading):
    return Job(mlp(), changing(lambda x, y: (x, label)), loading=loading)


def test_the_error_keeps_its_type_and_the_file_has_the_finding(adapter):
    outcome = crashed(late_label(), adapter, report_path="report.json")
    assert type(outcome.error) is IndexError
    assert outcome.error.__notes__ == [str(outcome.finding)]
    assert [finding["batch"] for finding in json.loads(Path("report.json").read_text())["findings"]] == [3]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_row_of_a_shuffled_loader(framework, workers):
    outcome = crashed(late_label(shuffle=True, num_workers=workers), framework)
    assert_explained(outcome, "label-range", "is row 29 of the dataset")


def test_a_later_epoch():
    def step(self, batch):
        return F.cross_entropy(self.head(batch[0]), batch[1] + self.current_epoch // 2)

    run = Run(Stepping(step, head=mlp()), batches(*table()), {"max_epochs": 3})
    assert_explained(
        ending_of(lambda ours: run.fit(*ours), callback_for("lightning")), "label-range", "epoch 2, train batch 0"
    )


@pytest.mark.parametrize(("task", "stage"), [("validate", "validation"), ("test", "test"), ("predict", "predict")])
def test_runs_that_do_not_train(task, stage):
    rows = batches(changing(lambda x, y: (x.double(), y)))
    outcome = ending_of(lambda ours: getattr(trainer(*ours), task)(Evaluated(mlp()), rows), callback_for("lightning"))
    assert_explained(outcome, "input-dtype", f"{stage} batch 3")


def test_a_hook_at_the_end_of_an_epoch():
    class Gathering(Task):
        def on_train_epoch_end(self):
            torch.stack([torch.ones(8), torch.ones(5)])

    outcome = ending_of(lambda ours: trainer(*ours).fit(Gathering(mlp()), loader(*table())), callback_for("lightning"))
    assert_explained(outcome, "tensor-shape", "size 8", "has 5", "epoch 0")


def failing_late(error):
    def loss(out, y):
        if (y == 9).any():
            raise error
        return F.cross_entropy(out, y.clamp(max=3))

    return Job(mlp(), late_label().x, loss=loss)


@pytest.mark.parametrize("kind", [KeyError, torch.OutOfMemoryError, MemoryError])
def test_what_no_rule_explains_gains_only_evidence(adapter, kind):
    error = kind("mine")
    outcome = crashed(failing_late(error), adapter)
    assert (outcome.error, error.args, outcome.codes) == (error, ("mine",), [])
    assert error.__notes__ == [str(outcome.report.evidence)] and "train batch 3" in error.__notes__[0]


def test_a_bug_in_the_diagnosis_leaves_the_error(adapter, monkeypatch):
    monkeypatch.delenv("SANITY_CALLBACKS_RAISE_BUGS")
    monkeypatch.setattr(explainer, "diagnose", None)
    outcome = crashed(late_label(), adapter)
    assert type(outcome.error) is IndexError and "the explanation of the crash" in outcome.skipped


def test_an_ignored_code_leaves_the_evidence(adapter):
    (note,) = crashed(late_label(), adapter, ignore=["label-range"]).error.__notes__
    assert "label-range" not in note and "rows 24 to 31" in note


def test_the_diagnosis_runs_no_layer_and_draws_no_number(framework):
    calls = []

    def forward(m, x):
        calls.append(torch.get_rng_state())
        return m.head(x) + torch.rand(1)

    def loss(out, y):
        calls.append(torch.get_rng_state())
        return F.cross_entropy(out, y)

    crashed(Job(Net(forward, head=mlp()), late_label().x, loss=loss), framework)
    assert len(calls) == 8 and torch.equal(calls[-1], torch.get_rng_state())


def test_a_layer_that_gets_a_list_in_a_later_step(adapter):
    steps = itertools.count()
    model = Net(lambda m, x: m.head([x.double()] if next(steps) == 3 else x), head=nn.Linear(FEATURES, CLASSES))
    assert_explained(crashed(Job(model, *table()), adapter), "input-dtype", "got a list, not a tensor")


def test_a_host_tensor_in_a_later_branch(device):
    def step(self, batch):
        scores = self.head(batch[0])
        return (scores + torch.ones(BATCH, CLASSES) if self.global_step == 3 else scores).sum()

    run = Run(Stepping(step, head=mlp()), batches(*table()), {"device": device})
    outcome = ending_of(lambda ours: run.fit(*ours), callback_for("lightning"))
    assert_explained(outcome, "tensor-device", "train batch 3", "device=x.device")


def test_nan_that_has_left_torch():
    class Scoring(Task):
        def on_train_epoch_end(self):
            roc_auc_score([0, 1], self.net(torch.ones(2, FEATURES))[:, 0].tolist())

    rows = batches(changing(lambda x, y: (x * torch.nan, y)))
    outcome = ending_of(lambda ours: trainer(*ours).fit(Scoring(mlp()), rows), callback_for("lightning"))
    assert_explained(outcome, "non-finite", "the weights", "NaN since batch 3", "audit_batch")
