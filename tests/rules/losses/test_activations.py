import pytest
import torch
import torch.nn.functional as F
from support.conformance import TestConformance as TestConformance
from support.conformance import fault, healthy
from support.jobs import binary
from support.runs import CLASSES, FEATURES, ROWS, audited, audited_block, classifying
from torch import nn


@fault("wrong-activation", "from before the `Tensor.sigmoid`", severity="warning")
def sigmoid_twice(mend):
    return binary(lambda y: y, lambda out, y: F.binary_cross_entropy((out if mend else out.sigmoid()).sigmoid(), y))


@fault("wrong-activation", "from before the `Tensor.softmax`", severity="warning")
def softmaxes_averaged_into_cross_entropy(mend):
    return classifying(lambda out, y: F.cross_entropy(torch.stack([out if mend else out.softmax(1)] * 2).mean(0), y))


@fault("wrong-activation", "dim=1", "rows of the batch", severity="warning")
def softmax_over_the_batch(mend):
    return classifying(lambda out, y: F.nll_loss(out.log_softmax(1 if mend else 0), y))


@fault("wrong-activation", "use `sigmoid`", "always gives 1", severity="warning")
def softmax_of_one_score(mend):
    return binary(lambda y: y, lambda out, y: F.binary_cross_entropy(out.sigmoid() if mend else out.softmax(1), y))


@fault("wrong-activation", "from before the `Tensor.softmax`", "probabilities", severity="warning")
def softmax_before_cross_entropy(mend):
    return classifying(lambda out, y: F.cross_entropy(out if mend else out.softmax(1), y))


@fault("wrong-activation", "in place of `Tensor.softmax`", severity="warning")
def softmax_before_nll(mend):
    return classifying(lambda out, y: F.nll_loss(out.log_softmax(1) if mend else out.softmax(1), y))


@fault("wrong-activation", "apply `log_softmax` first", "logits", severity="warning")
def logits_into_nll(mend):
    return classifying(lambda out, y: F.nll_loss(out.log_softmax(1) if mend else out, y))


@fault("wrong-activation", "in place of the `log`")
def log_of_logits(mend):
    return classifying(lambda out, y: F.nll_loss(out.log_softmax(1) if mend else out.log(), y))


@fault("wrong-activation", "make the target with `softmax`", "log-probabilities")
def kl_with_log_softmax_on_both_sides(mend):
    def loss(out, y):
        return F.kl_div(out.log_softmax(1), y.softmax(1) if mend else y.log_softmax(1), reduction="batchmean")

    return classifying(loss, relabel=lambda y: torch.randn(ROWS, CLASSES))


@fault("wrong-activation", "nn.BCEWithLogitsLoss", "logits")
def logits_into_plain_bce(mend):
    return classifying(nn.BCEWithLogitsLoss() if mend else nn.BCELoss(), relabel=lambda y: F.one_hot(y).float())


@fault("wrong-activation", "`sigmoid` or `softmax`", "bernoulli")
def logits_into_bernoulli(mend):
    return classifying(lambda out, y: F.cross_entropy(out * torch.bernoulli(out.sigmoid() if mend else out), y))


@healthy
def log_softmax_into_cross_entropy():
    return classifying(lambda out, y: F.cross_entropy(out.log_softmax(1), y))


@healthy
def cross_entropy_written_with_nll_and_logsumexp():
    return classifying(lambda out, y: F.nll_loss(out, y) + out.logsumexp(1).mean())


@healthy
def focal_loss():
    return classifying(lambda out, y: F.nll_loss((1 - out.softmax(1)) ** 2 * out.log_softmax(1), y))


def test_one_mistake_is_one_finding_over_many_batches(framework):
    kept = []  # so that no address is used twice
    job = classifying(lambda out, y: F.cross_entropy((kept.append(nn.Softmax(1)) or kept[-1])(out), y))
    assert audited(job, framework, batches=-1).codes == ["wrong-activation"]


@pytest.mark.parametrize(("slots", "appended"), [(40, 0), (1, 1100)])
def test_a_long_history_of_joins_is_walked_once(slots, appended):
    net, x = nn.Linear(FEATURES, CLASSES), torch.randn(1, FEATURES)

    def step():
        scores = net(x).softmax(1).expand(slots, -1)
        for at in range(slots):  # each of these would double a walk that remembered nothing
            scores = torch.cat([scores[:at], net(x).softmax(1), scores[at + 1 :]])
        for _ in range(appended):
            scores = torch.cat([scores, net(x).softmax(1)])
        F.cross_entropy(scores, torch.zeros(len(scores)).long()).backward()

    assert audited_block(step, net).codes == ["wrong-activation"]
