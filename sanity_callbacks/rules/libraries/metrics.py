"""Arguments that torchmetrics rejects. It checks them in Python, so they are read from the traceback."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sanity_callbacks.authors import comes_from, module_of
from sanity_callbacks.ops import values
from sanity_callbacks.ops.values import dtype_name
from sanity_callbacks.plugin import Crash, Finding, Step, on_crash
from sanity_callbacks.rules.common.label_advice import Limits
from sanity_callbacks.rules.common.wording import MATCH_SHAPES, disagreement, out_of_range

_CODES = ("swapped-arguments", "num-classes", "label-range", "target-shape", "target-dtype", "target-range")


def _metric_arguments(crash: Crash) -> dict[str, Any] | None:
    """The variables of the outermost torchmetrics function that takes a prediction and a target."""
    found = None
    for frame in crash.frames:
        if comes_from(frame, "torchmetrics"):
            given = frame.f_locals
            if isinstance(given.get("preds"), Tensor) and isinstance(given.get("target"), Tensor):
                found = (vars(given["self"]) if "self" in given else {}) | dict(given) | {"<module>": module_of(frame)}
    return found


@on_crash(library="torchmetrics", codes=_CODES)
def explain_metric(step: Step, crash: Crash) -> Iterator[Finding]:
    given = _metric_arguments(crash)
    if given is None or crash.mentions("device"):
        return
    scores, target, site = given["preds"], given["target"], crash.site
    predicted, wanted = step.origins.of(scores), step.origins.of(target)
    metric = f"the metric {step.layer(given['self'])}" if "self" in given else "the metric"
    name = step.describe(wanted, "the target")
    classes, labels = given.get("num_classes"), given.get("num_labels")
    is_classification = ".classification." in given["<module>"]
    has_class_dim = scores.is_floating_point() and scores.ndim == target.ndim + 1
    if is_classification and wanted.from_model and target.is_floating_point() and not predicted.from_model:
        message = f"{metric} got the target first and the prediction second"
        yield step.finding(
            "swapped-arguments", site, message, "pass the prediction first: `metric(prediction, target)`"
        )
    elif classes and has_class_dim and scores.shape[1] != classes and scores.shape[2:] == target.shape[1:]:
        yield disagreement(step, site, predicted, scores.shape[1], f"{metric} is for", classes)
    elif labels and scores.shape == target.shape and scores.ndim > 1 and scores.shape[1] != labels:
        yield disagreement(step, site, predicted, scores.shape[1], f"{metric} is for", labels)
    elif scores.shape != target.shape and crash.mentions("shape"):
        message = (
            f"{name} has shape {tuple(target.shape)}, but the prediction given to {metric} has {tuple(scores.shape)}"
        )
        yield step.finding("target-shape", site, message, MATCH_SHAPES)
    elif is_classification and target.is_floating_point() and crash.mentions("int or long", "floating", "float"):
        message = f"{name} is {dtype_name(target.dtype)}, but {metric} needs integers"
        yield step.finding("target-dtype", site, message, "cast the target for the metric: `y.long()`")
    elif is_classification and values.is_integer(target):
        yield from _range_faults(step, crash, given, metric)


def _range_faults(step: Step, crash: Crash, given: dict[str, Any], metric: str) -> Iterator[Finding]:
    scores, target, ignore_index = given["preds"], given["target"], given.get("ignore_index")
    classes = given.get("num_classes") or 2
    chosen = step.origins.of(scores).maker()
    head = chosen.parents[0] if chosen.op.name in ("argmax", "max") and chosen.parents else None
    width = head.shape[1] if head and len(head.shape) > 1 else None
    found = values.outliers(target, 0, classes, ignore_index)
    predicts_more = scores.dtype is torch.int64 and values.outliers(scores, 0, classes)
    if width and width > classes and (predicts_more or (found and found.span.low >= 0 and found.span.high < width)):
        yield disagreement(step, crash.site, head, width, f"{metric} is for", classes)
    elif found:
        name = step.describe(target, "the target")
        if "num_labels" in given:
            message = f"{name} spans {found.span}, but {metric} needs 0 and 1"
            yield step.finding("target-range", crash.site, message, "pass 0 or 1 for each label")
        else:
            limits = Limits(classes, ignore_index, takes_ignore_index=True, taker="the metric")
            yield out_of_range(step, crash.site, name, found, limits, f"{metric} is for {classes}")
