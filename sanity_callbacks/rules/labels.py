"""Class indices that the head has no output for."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sanity_callbacks import values
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.failures import LAYER, PYTHON
from sanity_callbacks.observe.origins import Origin
from sanity_callbacks.observe.sites import Site
from sanity_callbacks.render import counted
from sanity_callbacks.report import Finding, Severity
from sanity_callbacks.rules.classes import disagreement, has_one_logit, head_name, one_logit
from sanity_callbacks.rules.losses import CLASS_LOSSES, Loss, loss_of, target_name
from sanity_callbacks.rules.registry import Rule, When, on_call, register
from sanity_callbacks.rules.step import Step
from sanity_callbacks.values import Outliers, Span

LABEL_RANGE = register(
    Rule(
        "label-range",
        "A class index is outside [0, classes) and is not the `ignore_index`.",
        "Labels count from 1, a padding value is not ignored, or the head is too small. It is found in torch's losses, "
        "in `one_hot`, in a hand-written loss's gather, scatter or indexing, and in the dataset's stored labels. It is "
        "a warning when every label is ignored, so that the mean is NaN.",
        (
            "CUDA error: device-side assert triggered",
            "Assertion `t >= 0 && t < n_classes` failed",
            "Assertion `cur_target >= 0 && cur_target < n_classes' failed",
            "IndexError: Target 10 is out of bounds.",
            "Class values must be smaller than num_classes.",
        ),
        setup="y = y + 1",
        failing="F.cross_entropy(model(x), y)",
        fixed="F.cross_entropy(model(x), y - 1)",
        quiet_for="Labels that the step shifts or filters first; all labels ignored under `sum` or `none`.",
    )
)


class Limits(NamedTuple):
    """What a call asks of its labels."""

    classes: int
    ignore_index: int | None = None
    prediction: Origin | None = None
    takes_ignore_index: bool = False
    taker: str = "the loss"


def is_padding(value: int) -> bool:
    return value < 0 or value == 255


def range_advice(step: Step, bad: list[int], span: Span, limits: Limits) -> str:
    classes, head = limits.classes, head_name(step, limits.prediction)
    if bad == [classes] and span.low >= 1:
        edit = step.advice("subtract 1 in the dataset", skorch="fit on `y - 1`")
        return f"if labels count from 1, {edit}"
    if bad == [255] and classes == 2:
        return "if 255 marks the foreground, divide the mask by 255; if it marks void pixels, ignore it in the loss"
    if len(bad) == 1 and is_padding(bad[0]):
        if not limits.takes_ignore_index:
            return f"if {bad[0]} marks padding or void, mask those entries out first: this call ignores no label"
        edit = f"pass `ignore_index={bad[0]}` to {limits.taker}"
        if limits.taker == "the loss":
            edit = step.advice(edit, skorch=f"pass `criterion__ignore_index={bad[0]}` to the net")
        return f"if {bad[0]} marks padding or unlabelled rows, {edit}"
    if bad[0] < 0 or bad[-1] >= 2 * classes:
        return f"if the labels are codes, map them to 0 to {classes - 1}; if they are mistakes, correct those rows"
    return f"if there are {bad[-1] + 1} classes, give {head} {bad[-1] + 1} outputs; otherwise correct those rows"


def classes_phrase(bad: list[int]) -> str:
    return f"{'class' if len(bad) == 1 else 'classes'} {values.listed(bad)}"


def out_of_range(
    step: Step,
    site: Site | None,
    name: str,
    found: Outliers,
    limits: Limits,
    bound: str | None = None,
    severity: Severity = "error",
) -> Finding:
    classes, declared = limits.classes, step.settings.num_classes
    if site and declared and classes < declared and found.span.low >= 0 and found.span.high < declared:
        return disagreement(step, site, limits.prediction, classes, "`num_classes` is", declared)
    at = found.first[0] if len(found.first) == 1 else found.first
    ignored = f", and {limits.ignore_index} is ignored" if limits.ignore_index not in (None, -100) else ""
    bound = bound or f"the model scores {counted(classes, 'class', 'classes')}"
    return step.finding(
        LABEL_RANGE,
        site,
        f"target contains {classes_phrase(found.values)}, but {bound}",
        range_advice(step, found.values, found.span, limits),
        [
            f"{name} spans {found.span}; valid classes are 0 to {classes - 1}{ignored}",
            f"{found.affected} of {found.total} labels {'is' if found.affected == 1 else 'are'} affected, "
            f"first at index {at}",
        ],
        severity,
        cause=(name, classes),
    )


def _check(step: Step, loss: Loss, labels: Tensor, low: int = 0) -> Iterator[Finding]:
    if loss.classes and (found := values.outliers(labels, low, loss.classes, loss.ignore_index)):
        if has_one_logit(loss):
            yield one_logit(step, loss)
        else:
            limits = Limits(loss.classes, loss.ignore_index, loss.scores, loss.ignore_index is not None)
            yield out_of_range(step, loss.call.site, target_name(step, loss), found, limits)


@on_call(When.GUARD, CLASS_LOSSES)
def check_class_indices(step: Step, call: Call) -> Iterator[Finding]:
    loss = loss_of(step, call)
    if loss is None or not loss.has_index_shape or not loss.prediction.is_floating_point() or loss.is_reversed:
        return
    if loss.target.dtype in loss.index_dtypes or (call.error and values.is_whole(loss.target)):
        yield from _check(step, loss, loss.target)


@on_call(When.GUARD, ("multilabel_margin_loss",))
def check_label_lists(step: Step, call: Call) -> Iterator[Finding]:
    loss = loss_of(step, call)
    if loss and loss.has_scores_shape and loss.target.dtype is torch.int64:
        yield from _check(step, loss, loss.target, low=-1)


@on_call(When.BEFORE, ("ctc_loss",))
def check_transcripts(step: Step, call: Call) -> Iterator[Finding]:
    """CTC reads beyond its scores in silence, on any device."""
    loss = loss_of(step, call)
    if loss is None or not values.is_integer(loss.target) or len(loss.shape) not in (2, 3):
        return
    lengths = torch.as_tensor(call.get("target_lengths", 0), device=loss.target.device).reshape(-1, 1)
    if loss.target.ndim == 1:
        lengths = lengths.sum()
    elif loss.target.ndim != 2 or len(lengths) != len(loss.target):
        return
    is_padded = torch.arange(loss.target.shape[-1], device=loss.target.device) >= lengths
    yield from _check(step, loss, loss.target.long().masked_fill(is_padded, (loss.classes or 1) - 1))


@on_call(When.FAILED, (PYTHON, LAYER))
def explain_checks_made_in_python(step: Step, call: Call) -> Iterator[Finding]:
    """`Categorical.log_prob` and the adaptive softmax test their labels before they make a call."""
    owner, labels = call.get("self", call.site.layer), call.get("value", call.get("argument 2"))
    if isinstance(owner, torch.distributions.Categorical):
        classes = owner.param_shape[-1] if call.op.label.endswith("log_prob") else None
    else:
        classes = owner.n_classes if isinstance(owner, torch.nn.AdaptiveLogSoftmaxWithLoss) else None
    if classes and isinstance(labels, Tensor) and (found := values.outliers(labels, 0, classes)):
        name = step.describe(step.origins.of(labels), "the target")
        yield out_of_range(step, call.site, name, found, Limits(classes))
