"""What the audit could not see, it says."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.runs import Job, Task, audited, fitted, loader, mlp, table, train_by_hand
from torch import nn

from sanity_callbacks import watch


def test_batches_that_come_from_no_loader(capsys):
    with watch():
        train_by_hand(mlp(), F.cross_entropy, list(zip(*(column.split(8) for column in table()), strict=True)), "cpu")
    assert "first train batch, no stored rows" in capsys.readouterr().err


def test_a_second_model_in_one_block(capsys):
    with watch() as report:
        for _ in range(3):
            train_by_hand(mlp(), F.cross_entropy, loader(*table()), "cpu")
    assert [entry.what for entry in report.skipped] == ["the training of later models"]
    assert capsys.readouterr().err.count("the training of later models") == 1


def test_a_new_optimizer_for_the_same_model_is_no_other_training():
    with watch() as report:
        for model in [mlp()] * 2:
            train_by_hand(model, F.cross_entropy, loader(*table()), "cpu")
    assert report.skipped == []


@pytest.mark.parametrize(
    ("accumulation", "skipped"), [(20, ""), (32, "the second update (it had not come after 50 batches)")]
)
def test_a_second_update_that_comes_after_the_wait(accumulation, skipped):
    assert fitted(Task(mlp()), loader(*table(560)), accumulate_grad_batches=accumulation).skipped == skipped


def test_a_scaler_that_lets_no_step_through():
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with watch() as report:
        for x, _ in loader(*table()):
            optimizer.zero_grad()
            scaler.scale((model(x) * 0).sum().sqrt()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert "the gradient scaler leaves out each step" in report.skipped[0].why


def test_a_value_that_a_stride_passes_by_stops_no_run():
    pytest.importorskip("skorch")
    x, y = torch.randn(48, 1, 50), table()[1]
    x[40, 0, -1] = np.nan
    outcome = audited(
        Job(nn.Sequential(nn.Conv1d(1, 4, 16, 16), nn.Flatten(), nn.Linear(12, 4)), x, y, nn.CrossEntropyLoss()),
        "skorch",
    )
    assert (outcome.error, outcome.codes, outcome.report.remarks) == (None, [], [])
