"""`watch()` finds the steps of loops in many styles, and changes none."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support.loops import STYLES, learner, train_epoch
from support.runs import BATCH, CLASSES, Job, assert_same_weights, callback_for, loader, mlp, seed, table

from sanity_callbacks import SanityError, audit, watch


def trained(style, block, relabel=lambda y: y):
    seed()
    x, y = table()
    with block as report:
        model = STYLES[style][0](x, relabel(y))
    return model, report, torch.rand(1)


@pytest.mark.parametrize("style", STYLES)
def test_a_healthy_loop_is_audited_and_unchanged(style):
    plain, _, draw = trained(style, contextlib.nullcontext())
    model, report, next_draw = trained(style, watch())
    assert report.findings == []
    assert report.batches == {"train": 1} | ({"validation": 1} if STYLES[style][1] else {})
    assert_same_weights(model, plain)
    assert draw == next_draw


@pytest.mark.parametrize("style", [style for style in STYLES if style != "compiled_loss_function"])
def test_a_bad_label_is_named(style):
    with pytest.raises(SanityError) as raised:
        trained(style, watch(), lambda y: y + CLASSES)
    assert [finding.code for finding in raised.value.report.findings] == ["label-range"]


def test_stored_rows_are_scanned_before_the_first_update():
    (model, optimizer), (x, y) = learner(), table()
    y[41], before = 7, [weight.clone() for weight in model.parameters()]
    with pytest.raises(SanityError, match="row 41"), watch(fail_on="warning"):
        train_epoch(model, optimizer, loader(x, y))
    assert all(map(torch.equal, before, model.parameters()))


@pytest.mark.parametrize("is_accelerated", [False, True])
def test_a_late_crash_names_the_epoch_the_batch_and_the_row(is_accelerated):
    (model, optimizer), (x, y) = learner(), table()
    batches = loader(x, y)
    if is_accelerated:
        batches = pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(batches)
    with pytest.raises(IndexError) as raised, watch() as report:
        for epoch in range(3):
            y[29] += 9 * (epoch == 2)
            train_epoch(model, optimizer, batches)
    (finding,) = report.findings
    assert raised.value.__notes__ == [str(finding)]
    assert (finding.epoch, finding.batch) == (2, 3) and "is row 29" in str(finding)


def test_a_frameworks_callback_takes_precedence(framework):
    callback = callback_for(framework)
    with watch() as report:
        Job(mlp(), *table()).fit(framework, [callback])
    assert (report.batches, callback.report.batches["train"]) == ({}, 1)


def test_an_inner_block_takes_precedence():
    model, (x, y) = mlp(), table(BATCH)
    with watch() as outer, audit(model) as inner:
        F.cross_entropy(model(x), y).backward()
    assert (outer.batches, inner.batches) == ({}, {"audited": 1})


def test_inference_alone_is_no_step():
    model = mlp().eval()
    with watch() as report, torch.no_grad():
        for x, _ in loader(*table()):
            model(x)
    assert report.batches == {}


def test_switched_off_it_does_nothing():
    with pytest.raises(IndexError) as raised:
        trained("accumulation", watch(enabled=False), lambda y: y + CLASSES)
    assert not hasattr(raised.value, "__notes__")
