import pytest
import torch
import torch.nn.functional as F
from support.conformance import TestConformance as TestConformance
from support.conformance import fault, healthy
from support.jobs import feeding, ids, tagger, with_model
from support.runs import FEATURES, ROWS, Evaluated, Job, Net, audited_block, classifying, fitted, loader, mlp, table
from torch import nn

from sanity_callbacks.ops import values


@fault("non-finite", "zero_infinity=True", "ctc_loss")
def transcript_longer_than_its_input(mend):
    def loss(out, y):
        return F.ctc_loss(out.log_softmax(-1).transpose(0, 1), y, [5] * len(y), [4] * len(y), zero_infinity=mend)

    return Job(tagger(), ids(), torch.ones(ROWS, 4, dtype=torch.int64), loss, device="cpu")


@fault("non-finite", "nan_to_num", "the input, `batch[0]`", "(1, 2)")
def nan_in_the_input(mend):
    x, y = table()
    x[1, 2] = torch.nan
    return Job(mlp(), x.nan_to_num() if mend else x, y)


@fault("non-finite", "drop the rows", "the target, `batch[1]`")
def nan_in_the_target(mend):
    y = torch.randn(ROWS, 1)
    y[3] = torch.nan
    return Job(mlp(1), table()[0][4 * mend :], y[4 * mend :], F.mse_loss)


@fault("non-finite", "clamp(min=1e-8)", "Tensor.sqrt", "features")
def nan_from_a_layer(mend):
    features = Net(lambda m, x: (x.clamp(min=1e-8) if mend else x).sqrt() + 1)
    return feeding(Net(lambda m, x: m.head(m.features(x)), features=features, head=mlp()), table()[0])


@fault("non-finite", "initialisation", "the weights", "0.weight")
def nan_in_the_weights(mend):
    job = classifying(F.cross_entropy)
    nn.init.constant_(job.model[0].weight, 0.1 if mend else torch.nan)
    return job


@fault("non-finite", "no label on a masked score", "infinite", severity="warning")
def label_on_a_masked_score(mend):
    """The masked score passes no gradient back, so the weights stay finite."""

    def loss(out, y):
        return F.nll_loss(out.log_softmax(1).index_fill(1, y.new_tensor([3]), -torch.inf), y)

    return classifying(loss, relabel=lambda y: y % 3 if mend else y)


@healthy
def nan_that_never_reaches_the_loss():
    x = table()[0]
    x[::3, 0] = torch.nan
    return with_model(lambda m, x: m.head(x.nan_to_num()), x)


@healthy
def all_labels_ignored_and_guarded():
    return classifying(lambda out, y: F.cross_entropy(out, y).nan_to_num(), relabel=lambda y: y * 0 - 100)


def test_a_weight_that_turned_nan_in_training_is_not_blamed_on_its_start():
    x, y = table()
    x[40, 2] = torch.nan
    settings = {"options": {"scan_labels": False}, "num_sanity_val_steps": 0}
    finding = fitted(Evaluated(mlp()), loader(x, y), loader(*table()), **settings).finding
    assert "NaN since batch 5 of epoch 0" in finding.message and 'audit_batch="4-5"' in finding.help


def test_weights_whose_memory_was_freed_are_not_read():
    model, x = mlp(), torch.full((2, FEATURES), torch.nan)

    def step():
        loss = model(x).sum()
        model[2].weight.untyped_storage().resize_(0)  # as FSDP does after a layer's forward
        loss.backward()

    assert "it began in the input" in audited_block(step, model, x).finding.message


def test_xla_tensors_are_not_read():
    with pytest.raises(values.UnreadableError, match="XLA"):
        values.span(type("OnXla", (torch.Tensor,), {"device": torch.device("xla")})(torch.ones(2)))
