import contextlib
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support.conformance import TestConformance as TestConformance
from support.conformance import fault, healthy
from support.jobs import feeding
from support.runs import CLASSES, Job, Net, classifying, mlp, table
from torch import nn


@fault("prediction-dtype", ("output[key]", "get_loss"), "dict")
def scores_in_a_dict(mend):
    model = Net(lambda m, x: {"scores": m.head(x)}, head=mlp())
    return Job(model, *table(), lambda out, y: F.cross_entropy(out["scores"] if mend else out, y))


@fault("prediction-dtype", ("output.logits", "get_loss"), "SimpleNamespace")
def scores_in_an_output_object(mend):
    model = Net(lambda m, x: SimpleNamespace(logits=m.head(x)), head=mlp())
    return Job(model, *table(), lambda out, y: F.cross_entropy(out.logits if mend else out, y))


@fault("target-dtype", ("y.long()", "y.to(torch.int64)"), "float32", "int64", "batch[1]")
def float_labels(mend):
    return classifying(nn.CrossEntropyLoss(), relabel=lambda y: y if mend else y.float())


@fault("target-dtype", ("y.long()", "y.to(torch.int64)"), "int32")
def int32_labels_by_keyword(mend):
    return classifying(
        lambda out, y: F.nll_loss(target=y, input=out.log_softmax(1)), relabel=lambda y: y if mend else y.int()
    )


@fault("target-dtype", "replace that cast with `.long()`", "Tensor.float")
def labels_cast_in_the_step(mend):
    return classifying(lambda out, y: F.cross_entropy(out, y.long() if mend else y.float()))


@fault("target-dtype", ("y.float()", "y.to(torch.float32)"), "int64")
def integer_binary_targets(mend):
    return classifying(
        nn.BCEWithLogitsLoss(), relabel=lambda y: F.one_hot(y).to(torch.float32 if mend else torch.int64)
    )


@fault("target-dtype", "regression loss", "float32")
def measurements_as_labels(mend):
    loss = (lambda out, y: F.mse_loss(out[:, 0], y)) if mend else F.cross_entropy
    return classifying(loss, relabel=lambda y: y + 0.5)


@fault("target-dtype", "BCEWithLogitsLoss", "multi-hot")
def multi_hot_labels(mend):
    loss = (lambda out, y: F.binary_cross_entropy_with_logits(out, y.float())) if mend else F.cross_entropy
    return classifying(loss, relabel=lambda y: F.one_hot(y) | F.one_hot((y + 1) % CLASSES))


@fault("target-dtype", ("y.float()", "y.to(torch.float32)"), "float64", "backward")
def float64_target_fails_only_in_backward(mend):
    with contextlib.suppress(RuntimeError):
        F.huber_loss(torch.ones(1, requires_grad=True), torch.zeros(1).double()).backward()
        pytest.skip("this torch accepts it")
    return classifying(nn.HuberLoss(), 1, lambda y: y[:, None].to(torch.float32 if mend else torch.float64))


@fault("target-dtype", "torch.as_tensor(y", "list")
def labels_as_a_list(mend):
    return classifying(
        lambda out, y: F.cross_entropy(out, torch.as_tensor(y.tolist(), device=out.device) if mend else y.tolist())
    )


@fault("prediction-dtype", "without the `Tensor.long`", "int64")
def logits_cast_to_long(mend):
    return classifying(lambda out, y: F.cross_entropy(out if mend else out.long(), y))


@fault("prediction-dtype", "without the `Tensor.argmax`", "int64")
def argmax_as_prediction(mend):
    return classifying(lambda out, y: F.cross_entropy(out if mend else out.argmax(1), y))


@fault("prediction-dtype", "the scores alone", "tuple")
def tuple_as_prediction(mend):
    return feeding(Net(lambda m, x: m.head(x) if mend else (m.head(x), x), head=mlp()), table()[0])


@fault("swapped-arguments", "loss(prediction, target)", "batch[1]")
def target_first(mend):
    return classifying(lambda out, y: F.cross_entropy(*((out, y) if mend else (y, out))))


@fault("swapped-arguments", "loss(prediction, target)")
def target_first_in_silence(mend):
    def loss(out, y):
        return F.binary_cross_entropy(*((out.sigmoid(), y) if mend else (y, out.sigmoid())))

    return classifying(loss, relabel=lambda y: F.one_hot(y).float())


@fault("one-hot-target", "y.argmax(1)", "(8, 4)")
def integer_one_hot(mend):
    return classifying(F.cross_entropy, relabel=lambda y: F.one_hot(y).argmax(1) if mend else F.one_hot(y))


@fault("prediction-dtype", "return the scores from `forward`", "NoneType")
def forward_returns_nothing(mend):
    return feeding(Net(lambda m, x: m.head(x) if mend else None, head=mlp()), table()[0])


@healthy
def uint8_labels():
    return classifying(F.cross_entropy, relabel=torch.Tensor.byte)


@healthy
def reverse_kl_from_a_fixed_prior():
    def loss(out, y):
        return F.kl_div(torch.full_like(out, 1 / CLASSES).log(), out.softmax(1), reduction="batchmean")

    return classifying(loss)
