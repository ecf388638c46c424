import pytest
import torch
import torch.nn.functional as F
from support.runs import CLASSES, FEATURES, Job, Net, Task, audited, callback_for, loader, mlp, table, trainer
from support.updating import remarks_of, sgd, update, watched
from torch import nn


def pixels():
    x = torch.randint(256, (48, FEATURES)).float()
    x[0, 0] = 255
    return x, table()[1]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_pixels_that_were_never_scaled(adapter, reduction):
    job = Job(nn.Linear(FEATURES, CLASSES), *pixels(), nn.CrossEntropyLoss(reduction=reduction))
    outcome = audited(job, adapter, fail_on="warning")
    assert (outcome.codes, outcome.error, remarks_of(outcome)) == ([], None, ["unscaled-input"])
    assert "`batch[0]`" in outcome.report.remarks[0].message and "to 255" in outcome.report.remarks[0].message


def test_a_summed_loss_is_not_many_times_chance():
    x, y = table()
    x[0, 0] = 20
    assert audited(Job(mlp(), x, y, nn.CrossEntropyLoss(reduction="sum")), "loop").report.remarks == []


def test_an_input_that_the_model_scales_is_not_blamed():
    model = Net(lambda m, x: 100 * m.head(x / 255), head=nn.Linear(FEATURES, CLASSES))
    report = audited(Job(model, *pixels()), "loop").report
    assert report.first_step.loss > 10 and report.remarks == []


def test_a_resumed_run():
    task, batches, callback = Task(nn.Linear(FEATURES, CLASSES)), loader(*pixels()), callback_for("lightning")
    (first := trainer()).fit(task, batches)
    first.save_checkpoint("last.ckpt")
    trainer(callback, max_epochs=2).fit(task, batches, ckpt_path="last.ckpt")
    assert callback.report.first_step.loss > 10 and callback.report.remarks == []


def test_stored_labels_of_one_class(adapter):
    x, y = table()
    outcome = audited(Job(mlp(), x, y // 255), adapter)
    assert (outcome.codes, remarks_of(outcome)) == ([], ["one-class"])
    assert "all 48 stored labels of `batch[1]` are 0" in outcome.report.remarks[0].message


@pytest.mark.parametrize(("batch", "is_scanned", "is_told"), [(32, False, True), (8, False, False), (32, True, False)])
def test_sorted_rows(batch, is_scanned, is_told):
    x, y = table(128)
    outcome = audited(Job(mlp(), x, y.sort().values, loading={"batch_size": batch}), "loop", scan_labels=is_scanned)
    assert remarks_of(outcome) == ["one-class"] * is_told


def test_binary_masks_that_are_all_empty():
    job = Job(nn.Conv2d(1, 1, 1), torch.rand(16, 1, 5, 5), torch.zeros(16, 1, 5, 5), nn.BCEWithLogitsLoss())
    assert remarks_of(audited(job, "loop")) == ["one-class"]


def test_a_constant_target_that_the_step_makes():
    job = Job(mlp(), *table(64), lambda out, y: F.cross_entropy(out, torch.zeros_like(y)), loading={"batch_size": 32})
    assert audited(job, "loop").report.remarks == []


@pytest.mark.parametrize(("positives", "is_told"), [(0, True), (1, False), (0.5, False)])
def test_binary_labels_go_by_the_stored_ones(positives, is_told):
    y = torch.zeros(48, 1)
    y[-1] = positives
    job = Job(mlp(1), table()[0], y, nn.BCEWithLogitsLoss(), loading={"batch_size": 16})
    assert remarks_of(audited(job, "loop")) == ["one-class"] * is_told


def test_an_input_that_is_normalized_after_the_first_layer_is_not_blamed():
    model = Net(lambda m, x: 64 * m.norm(m.head(x)), head=nn.Linear(FEATURES, CLASSES), norm=nn.BatchNorm1d(CLASSES))
    assert audited(Job(model, *pixels()), "loop").report.remarks == []


def test_a_plain_loop_whose_optimizer_has_a_past():
    model = nn.Linear(FEATURES, CLASSES)
    optimizer = sgd(model, lr=1e-6, momentum=0.9)

    def train():
        for x, y in loader(*pixels()):
            update(optimizer, F.cross_entropy(model(x), y))

    assert [remarks_of(watched(train)) for _ in range(2)] == [["unscaled-input"], []]
