import pytest
import torch
import torch.nn.functional as F
from support.conformance import TestConformance as TestConformance
from support.conformance import fault, healthy
from support.jobs import binary
from support.runs import CLASSES, ROWS, audited_block, classifying, mlp, table
from torch import nn


@fault("target-range", "divide them by 255", "0 to 255")
def binary_mask_of_255(mend):
    return binary(lambda y: y if mend else y * 255)


@fault("target-range", "(y + 1) / 2", "-1 to 1")
def signed_binary_targets(mend):
    return binary(lambda y: y if mend else 2 * y - 1, lambda out, y: F.binary_cross_entropy(out.sigmoid(), y))


@fault("target-range", "subtract 1", "1 to 2")
def binary_targets_from_one(mend):
    return binary(lambda y: y if mend else y + 1)


@fault("target-range", "scale the targets into [0, 1]", "0 to 5")
def ratings_as_binary_targets(mend):
    return binary(lambda y: y if mend else y * 5)


@fault("target-range", "normalise each row", "sums span 2 to 2", severity="warning")
def probabilities_that_sum_to_two(mend):
    return classifying(F.cross_entropy, relabel=lambda y: F.one_hot(y) * (1.0 if mend else 2.0))


@fault("target-range", "apply `softmax`")
def logits_as_probabilities(mend):
    return classifying(
        F.cross_entropy, relabel=lambda y: (lambda z: z.softmax(1) if mend else z)(torch.randn(ROWS, CLASSES))
    )


@fault("target-range", "log_target=True")
def stored_log_probabilities(mend):
    def loss(out, y):
        return F.kl_div(out.log_softmax(1), y, reduction="batchmean", log_target=mend)

    return classifying(loss, relabel=lambda y: torch.randn(ROWS, CLASSES).log_softmax(1))


@fault("target-range", "raw counts", severity="warning")
def centred_counts(mend):
    return classifying(nn.PoissonNLLLoss(), 1, lambda y: y[:, None] - (0.0 if mend else 1.5))


@fault("target-range", "2 * y - 1", severity="warning")
def unsigned_margin_targets(mend):
    return binary(lambda y: 2 * y - 1 if mend else y, F.soft_margin_loss)


@healthy
def soft_labels_and_masked_rows():
    return classifying(F.cross_entropy, relabel=lambda y: torch.randn(ROWS, CLASSES).softmax(1) * (y > 0)[:, None])


@healthy
def soft_labels_weighted_in_the_step():
    return classifying(lambda out, y: F.cross_entropy(out, F.one_hot(y, CLASSES) * (y[:, None] + 0.5)))


@healthy
def missing_binary_labels_masked_by_weight():
    return classifying(
        lambda out, y: F.binary_cross_entropy_with_logits(out, y, weight=(y >= 0).float()),
        relabel=lambda y: torch.randint(-1, 2, (ROWS, CLASSES)).float(),
    )


@pytest.mark.parametrize(("high", "severities"), [(1.01, []), (1.2, ["warning"]), (1.6, ["error"])])
def test_a_small_overshoot_is_only_a_warning(high, severities):
    model, target = mlp(1), torch.linspace(0, high, ROWS)[:, None]
    outcome = audited_block(lambda: F.binary_cross_entropy_with_logits(model(table()[0]), target).backward(), model)
    assert [finding.severity for finding in outcome.report.findings] == severities
