import torch
import torch.nn.functional as F
from support.conformance import TestConformance as TestConformance
from support.conformance import fault
from support.jobs import Scored
from support.runs import CLASSES, ROWS, classifying
from torchmetrics.classification import BinaryAccuracy, MulticlassAccuracy, MulticlassAUROC, MultilabelAccuracy


@fault("num-classes", "correct the other count", "MulticlassAccuracy", "is for 3")
def metric_for_fewer_classes(mend):
    return classifying(Scored(MulticlassAccuracy(CLASSES if mend else 3)))


@fault("label-range", "ignore_index=-100` to the metric")
def metric_does_not_ignore_padding(mend):
    metric = MulticlassAccuracy(CLASSES, ignore_index=-100 if mend else None)
    return classifying(Scored(metric), relabel=lambda y: y.where(torch.arange(ROWS) % 8 > 0, -100))


@fault("swapped-arguments", "metric(prediction, target)")
def metric_with_the_target_first(mend):
    return classifying(Scored(MulticlassAccuracy(CLASSES), lambda m, out, y: m(out, y) if mend else m(y, out)))


@fault("target-shape", "the same rows", "BinaryAccuracy")
def binary_metric_for_two_logits(mend):
    return classifying(Scored(BinaryAccuracy(), lambda m, out, y: m(out[:, 1] if mend else out, y)), 2, lambda y: y % 2)


@fault("target-dtype", "for the metric", "MulticlassAUROC")
def metric_with_float_targets(mend):
    return classifying(
        Scored(MulticlassAUROC(CLASSES), lambda m, out, y: m.update(out, y.long() if mend else y.float()))
    )


@fault("target-range", "0 or 1 for each label")
def multilabel_metric_with_counts(mend):
    scored = Scored(
        MultilabelAccuracy(CLASSES), lambda m, out, y: m(out, y.clamp(max=1) if mend else y), lambda out, y: out.mean()
    )
    return classifying(scored, relabel=lambda y: F.one_hot(y) * 2)
