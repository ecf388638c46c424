import torch
import torch.nn.functional as F
from support.conformance import TestConformance as TestConformance
from support.conformance import fault, healthy
from support.jobs import binary
from support.runs import CLASSES, ROWS, Job, Net, classifying, mlp, table
from torch import nn


@fault("num-classes", "4 outputs", "1000", "`num_classes` is 4")
def head_not_replaced(mend):
    return classifying(F.cross_entropy, CLASSES if mend else 1000, options={"num_classes": CLASSES})


@fault("num-classes", "correct the other count", "class weights are for 3")
def too_few_class_weights(mend):
    return classifying(nn.CrossEntropyLoss(torch.ones(CLASSES if mend else 3)))


@fault("num-classes", "correct the other count", "pos_weight")
def too_few_positive_weights(mend):
    return classifying(
        nn.BCEWithLogitsLoss(pos_weight=torch.ones(CLASSES if mend else 3)), relabel=lambda y: F.one_hot(y).float()
    )


@fault("num-classes", "2 for a binary task", "1 score")
def one_logit_with_indices(mend):
    return classifying(F.cross_entropy, 2 if mend else 1, lambda y: y % 2)


@fault("num-classes", "nn.BCEWithLogitsLoss", "1 score")
def one_logit_in_silence(mend):
    return binary(lambda y: y, F.binary_cross_entropy_with_logits if mend else F.cross_entropy)


@healthy
def a_declared_head_with_a_hand_written_loss():
    def loss(out, y):
        return -(out[0].log_softmax(1) * y).sum() + F.cross_entropy(out[1], y.argmax(1) % 2)

    model = Net(lambda m, x: (m.head(x), m.domain(x)), head=mlp(), domain=mlp(2))
    return Job(model, table()[0], torch.randn(ROWS, CLASSES).softmax(1), loss, {"num_classes": CLASSES})


@healthy
def a_list_ranked_by_one_score_each():
    return classifying(
        lambda out, y: F.cross_entropy(out.squeeze(1), y.softmax(0)), relabel=torch.Tensor.float, outputs=1
    )
