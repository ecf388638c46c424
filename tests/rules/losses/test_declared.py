import functools

import pytest
import torch
import torch.nn.functional as F
from support.jobs import mislabelled
from support.runs import CLASSES, Job, audited, mlp, table
from torch import nn


@pytest.mark.parametrize("value", [255, -1, CLASSES])
@pytest.mark.parametrize("as_module", [True, False])
def test_declared_labels_respect_the_losss_own_ignore_index(framework, value, as_module):
    class Ignoring(nn.Module):
        def forward(self, out, y):
            return F.cross_entropy(out, y, ignore_index=value)

    void = mislabelled(
        lambda y: y.where(y > 0, value), nn.CrossEntropyLoss(ignore_index=value) if as_module else Ignoring()
    )
    assert audited(void, framework, target="1", num_classes=CLASSES).codes == []


def test_declared_labels_in_any_loss(framework):
    def loss(out, y):
        return (out * (y[:, None] == torch.arange(CLASSES))).sum()

    declared = {"target": "1", "num_classes": CLASSES}
    assert audited(mislabelled(loss=loss), framework, **declared).error
    assert audited(mislabelled(lambda y: y - 1, loss), framework, **declared).codes == ["label-range"]
    assert audited(mislabelled(lambda y: y - 1, loss), framework, ignore_index=-1, **declared).codes == []
    assert "set `target`" in audited(mislabelled(loss=loss), framework, num_classes=CLASSES).skipped


def test_a_target_path_that_is_not_in_the_batch(framework):
    outcome = audited(mislabelled(lambda y: y), framework, target="labels", num_classes=CLASSES)
    assert outcome.warned == ["sanity_callbacks: option 'target' is 'labels', but `batch` has no 'labels'; it has 0, 1"]


def test_a_loss_in_a_helper_may_ignore_the_class_after_the_last(framework):
    void = mislabelled(loss=functools.partial(F.cross_entropy, ignore_index=CLASSES))
    assert audited(void, framework, target="1", num_classes=CLASSES).codes == []


class FusedLoss(torch.autograd.Function):
    """Its kernel is none of torch's, and checks no label."""

    @staticmethod
    def forward(context, scores, labels):
        with torch._C.DisableTorchFunction():
            is_label = torch.arange(scores.shape[1]) == labels[:, None]
            context.slope = scores.softmax(1) - is_label.float()
            return (scores.logsumexp(1) - (scores * is_label).sum(1)).mean()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.slope, None


def written_out(scores, labels):
    return -(scores.log_softmax(1) * (labels[:, None] == torch.arange(4))).sum(1).mean()


def with_a_late_label(loss):
    x, y = table()
    y[30] = 4
    return Job(mlp(), x, y, loss)


@pytest.mark.parametrize("loss", [FusedLoss.apply, written_out])
def test_labels_that_no_check_saw_are_listed(adapter, loss):
    outcome = audited(with_a_late_label(loss), adapter)
    assert outcome.codes == [] and "labels in `batch[1]`" in outcome.skipped and "`target`" in outcome.skipped


@pytest.mark.parametrize("loss", [FusedLoss.apply, written_out])
def test_the_options_then_check_the_stored_ones(adapter, loss):
    outcome = audited(with_a_late_label(loss), adapter, target="1", num_classes=4)
    assert (outcome.codes, outcome.finding.batch) == (["label-range"], 3) and "row 30" in outcome.told_first
    assert "only `num_classes` checks them" in outcome.skipped


def test_labels_that_the_step_has_no_use_for_are_not_listed():
    assert audited(with_a_late_label(lambda out, y: out.square().mean()), "loop").skipped == ""


def test_integers_that_are_a_quantity_are_not_listed():
    assert audited(with_a_late_label(lambda out, y: (out[:, 0] - y).square().mean()), "loop").skipped == ""
