import functools

import pytest
import torch
import torch.nn.functional as F
from support.jobs import mislabelled
from support.runs import CLASSES, audited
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
