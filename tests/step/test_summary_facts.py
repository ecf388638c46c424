"""The facts of the first step, as real runs give them."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from support.runs import Evaluated, Job, audited, audited_block, callback_for, fitted, loader, mlp, table, trainer
from torch import nn

from sanity_callbacks import Report, audit
from sanity_callbacks.ops import values
from sanity_callbacks.report.facts import TensorFacts


def tensors_of(batch):
    return audited_block(lambda: None, batch=batch).report.first_step.tensors


def test_the_batch_the_model_and_the_loss(framework, device):
    model, x, y = mlp(), (torch.arange(48 * 6.0) % 48).view(48, 6), torch.tensor([0, 1, 2, -100] * 12)
    model[0].requires_grad_(False)
    expected = F.cross_entropy(model(x[:8]), y[:8]).item()
    step = audited(Job(model, x, y), framework, device).report.first_step
    fed_on = device if framework == "lightning" else "cpu"
    assert step.tensors == [
        TensorFacts("batch[0]", (8, 6), "float32", fed_on, 0, 47),
        TensorFacts("batch[1]", (8,), "int64", fed_on, -100, 2),
    ]
    assert step.model[:4] == ((device,), ("float32",), 44, 70)
    (loss,) = step.losses
    assert (loss.name, loss.classes, loss.ignore_index, loss.low, loss.high) == ("cross_entropy", 4, -100, 0, 2)
    assert (loss.value, step.loss, loss.chance) == pytest.approx((expected, expected, math.log(4)), rel=1e-4)


def test_the_ranges_share_one_read(sim):
    kinds = (torch.float32, torch.int64, torch.uint8, torch.bfloat16, torch.bool, torch.float64, torch.int16)
    batch = [torch.arange(5).to(kind).to("sim:0") for kind in kinds] + [torch.tensor([2**53 + 1]).to("sim:0")]
    before = sim.host_reads
    highs = [tensor.high for tensor in tensors_of(batch)]
    assert (highs, sim.host_reads - before) == ([4, 4, 4, 4, 1, 4, 4, 2**53 + 1], 1)


def test_tensors_that_have_no_range_are_still_listed():
    batch = {
        "empty": torch.zeros(0, 3),
        "meta": torch.zeros(2, device="meta"),
        "sparse": torch.eye(2).to_sparse(),
        "complex": torch.ones(2, dtype=torch.complex64),
    }
    assert [(tensor.name, tensor.low) for tensor in tensors_of(batch)] == [(f'batch["{key}"]', None) for key in batch]


def test_rare_dtypes_and_layouts_have_a_range():
    pictures = torch.arange(24.0).view(1, 3, 2, 4).contiguous(memory_format=torch.channels_last)
    batch = [torch.tensor([3, 60_000]).to(torch.uint16), pictures, torch.tensor(7).expand(10**6, 10**6)]
    assert [(tensor.low, tensor.high) for tensor in tensors_of(batch)] == [(3, 60_000), (0, 23), (7, 7)]


def test_values_that_json_has_no_word_for():
    report = audited_block(lambda: None, batch=[torch.tensor([1, math.nan]), torch.tensor([-math.inf, 0])]).report
    assert "holds NaN" in str(report) and "-inf to 0" in str(report)
    assert str(Report.from_dict(json.loads(json.dumps(report.to_dict(), allow_nan=False)))) == str(report)


def test_a_long_list_of_pictures_leaves_room_for_the_labels():
    report = audited_block(lambda: None, batch=([torch.rand(2) for _ in range(40)], torch.arange(3))).report
    assert {tensor.name for tensor in report.first_step.tensors} == {"batch[0][0]", "batch[0][1]", "batch[1]"}
    assert "and 38 more" in str(report)


def test_the_range_is_that_of_the_batch_before_the_step_edits_it():
    x = torch.tensor([0.0, 255.0])
    assert audited_block(lambda: x.div_(255), batch=x).report.first_step.tensors[0].high == 255


def test_training_takes_the_place_of_the_sanity_check():
    x, y = table()
    report = fitted(Evaluated(mlp()), loader(x, y), loader(x, y, batch_size=5)).report
    assert (report.first_step.stage, report.first_step.tensors[0].shape) == ("train", (8, 6))


@pytest.mark.parametrize(("task", "stage"), [("validate", "validation"), ("test", "test"), ("predict", "predict")])
def test_a_run_that_does_not_train(task, stage):
    callback = callback_for("lightning")
    getattr(trainer(callback), task)(Evaluated(mlp()), loader(*table()))
    step, run = callback.report.first_step, callback.report.run
    assert (step.stage, step.tensors[1].high, run.task, run.model) == (stage, 3, task, "Evaluated")
    assert [loss.value > 0 for loss in step.losses] == ([] if task == "predict" else [True])


def test_shared_and_lazy_parameters_count_once():
    shared, (x, y) = nn.Linear(6, 6), table()
    model = nn.Sequential(shared, shared, nn.LazyLinear(4))
    report = audited_block(lambda: F.cross_entropy(model(x), y).backward(), model).report
    assert report.first_step.model.trainable == 42 + 28


def test_each_loss_is_listed_once_with_its_own_chance():
    model, (x, y) = mlp(), table()

    def step():
        scores = model(x)
        total = sum(F.cross_entropy(scores, y, ignore_index=0, reduction="sum") for _ in range(3))
        total = total + F.binary_cross_entropy_with_logits(scores[:, 0], (y > 1).float())
        (total + F.mse_loss(scores[:, 1], y.float())).backward()

    report = audited_block(step, model).report
    classes, binary, squares = report.first_step.losses
    assert (classes.low, classes.ignore_index, binary.chance, squares.chance) == (1, 0, math.log(2), None)
    assert report.first_step.loss == pytest.approx(3 * classes.value + binary.value + squares.value)
    assert "1.40 for each label (chance 1.39)" in str(report) and "the step's loss" in str(report)


def test_a_loss_that_the_step_reduces_stands_beside_chance():
    model, (x, y) = mlp(), table()
    report = audited_block(lambda: F.cross_entropy(model(x), y, reduction="none").mean().backward(), model).report
    assert f"first loss {F.cross_entropy(model(x), y):.2f} for each label (chance 1.39)" in str(report)


def test_a_scalers_factor_is_not_shown_as_the_loss():
    model, (x, _), scaler = mlp(), table(), torch.amp.GradScaler("cpu")
    report = audited_block(lambda: scaler.scale(F.mse_loss(model(x), x[:, :4])).backward(), model).report
    assert str(report).endswith(f"first loss {F.mse_loss(model(x), x[:, :4]):.2f}")
    assert "the step's loss" not in str(report)


def test_a_step_that_fails_still_shows_its_batch(framework, device):
    x, y = table()
    outcome = audited(Job(mlp(), x, y + 1), framework, device)
    assert outcome.report.first_step.tensors[1].high == 4
    assert "first train batch  " in str(outcome.report) and "first train batch  " not in str(outcome.error)


def test_later_audited_steps_measure_no_ranges(framework, monkeypatch):
    measured, ends = [], values.ends
    monkeypatch.setattr(values, "ends", lambda tensor, *more: measured.append(tensor.shape) or ends(tensor, *more))
    audited(Job(mlp(), *table()), framework, batches=3)
    assert measured.count((8, 6)) == 1


def test_a_jagged_tensor_is_listed():
    rows = torch.nested.nested_tensor([torch.ones(2, 6), torch.ones(3, 6)], layout=torch.jagged)
    with audit(model := mlp(), [rows]) as report:
        model(rows.values()).sum().backward()
    assert (report.first_step.tensors[0].shape, report.skipped) == ((2, -1, 6), [])
