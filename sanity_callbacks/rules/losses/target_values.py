"""Targets whose values make no sense to the loss."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sanity_callbacks.ops import values
from sanity_callbacks.ops.losses import BINARY_LOSSES, CROSS_ENTROPIES, SIGNED_LOSSES, Loss
from sanity_callbacks.ops.values import Span
from sanity_callbacks.plugin import Call, Finding, Step, When, on_call, register
from sanity_callbacks.report import Severity
from sanity_callbacks.rules.common.tracing import non_finite
from sanity_callbacks.rules.common.wording import target_name

TARGET_RANGE = register(
    "target-range",
    "The target's values are outside what the loss is defined for.",
    "Binary targets are outside [0, 1], as masks of 0 and 255 are; class probabilities are negative or do not sum "
    "to 1; a margin loss gets 0 where it needs -1. Most losses accept these, and then fall without limit.",
    (
        "all elements of target should be between 0 and 1",
        "Assertion `target_val >= zero && target_val <= one` failed",
    ),
    setup="mask = 255.0 * F.one_hot(y, 4)",
    failing="F.binary_cross_entropy_with_logits(model(x), mask)",
    fixed="F.binary_cross_entropy_with_logits(model(x), mask / 255)",
    quiet_for='`reduction="none"` and zero weights, which mask entries out; rounding; rows of all zeros.',
)

_REWEIGHTINGS = ("mul", "masked_fill", "where", "scatter", "eq")  # after which rows need not sum to 1
_ROUNDING = 0.02  # a few steps of bfloat16 near 1


def _reduced_loss(step: Step, call: Call) -> Loss | None:
    loss = step.loss(call)
    return None if loss is None or loss.reduction == "none" else loss


def _finding(step: Step, loss: Loss, fact: str, need: str, advice: str, severity: Severity = "error") -> Finding:
    name = target_name(step, loss)
    message = f"{name} {fact}, but {loss.label} needs {need}"
    return step.finding(TARGET_RANGE, loss.call.site, message, advice, severity=severity, cause=(name, loss.name))


def _outside_unit_interval(step: Step, loss: Loss, span: Span, severity: Severity = "error") -> Finding:
    if span.low >= 0 and 2 < span.high <= 255 and (span.high == 255 or loss.target.ndim > 2):
        advice = "if these are pixel values, divide them by 255"
        advice += "; if they are class indices, use `nn.CrossEntropyLoss`" * (span.high < 255)
    elif span == (-1, 1):
        advice = "if the classes are -1 and 1, use `(y + 1) / 2`; if -1 marks a missing label, mask those entries out"
    elif span == (1, 2):
        advice = "if the classes are 1 and 2, subtract 1"
    else:
        advice = "scale the targets into [0, 1]; if they are class indices, use `nn.CrossEntropyLoss`"
    return _finding(step, loss, f"spans {span}", "values from 0 to 1", advice, severity)


@on_call(When.GUARD, ("binary_cross_entropy",), codes=(TARGET_RANGE, "non-finite"))
def check_binary_targets(step: Step, call: Call) -> Iterator[Finding]:
    loss = step.loss(call)
    if loss is None or not loss.target.is_floating_point():
        return
    span = values.span(loss.target)
    if span.has_nan:
        yield non_finite(step, loss.wanted, call.site, f"the target of {loss.label} holds NaN", "error")
    elif span.low < 0 or span.high > 1:
        yield _outside_unit_interval(step, loss, span)


@on_call(When.AFTER, BINARY_LOSSES - {"binary_cross_entropy"}, codes=TARGET_RANGE)
def flag_binary_targets(step: Step, call: Call) -> Iterator[Finding]:
    if loss := _reduced_loss(step, call):
        weight = call.get("weight")
        counted = torch.where(weight != 0, loss.target, 0) if isinstance(weight, Tensor) else loss.target
        span = values.span(counted)
        excess = max(-span.low, span.high - 1)
        if excess > _ROUNDING:  # a little more may be the overshoot of a resize
            yield _outside_unit_interval(step, loss, span, "error" if excess > 0.5 else "warning")


@on_call(When.AFTER, CROSS_ENTROPIES, codes=TARGET_RANGE)
def flag_class_probabilities(step: Step, call: Call) -> Iterator[Finding]:
    loss = _reduced_loss(step, call)
    if loss is None or not loss.takes_probabilities:
        return
    advice = "normalise each row, or apply `softmax` if they are logits; for several classes a row, use BCE"
    sums = loss.target.sum(loss.class_dim, dtype=torch.float32)
    # A row of zeros masks its sample out. The minimum is appended, so that one device read is enough.
    least = values.readable(loss.target).min().float() if loss.target.numel() else sums.new_zeros(())
    sums = values.readable(sums.masked_fill(sums == 0, 1))
    span = values.span(torch.cat([sums.flatten(), torch.where(least < -_ROUNDING, least, 1).view(1)]))
    if span.low < 0:
        yield _finding(step, loss, f"spans {values.span(loss.target)}", "probabilities", advice)
    elif max(1 - span.low, span.high - 1) > _ROUNDING and loss.wanted.maker().op.name not in _REWEIGHTINGS:
        yield _finding(
            step, loss, f"has rows whose sums span {values.span(sums)}", "each to sum to 1", advice, "warning"
        )


@on_call(When.AFTER, ("kl_div", "poisson_nll_loss"), codes=TARGET_RANGE)
def flag_negative_targets(step: Step, call: Call) -> Iterator[Finding]:
    loss = _reduced_loss(step, call)
    if loss is None or call.get("log_target"):
        return
    span = values.span(loss.target)
    if span.low < 0 and loss.name == "kl_div":
        advice = "if these are log-probabilities, pass `log_target=True`; if they are logits, apply `softmax`"
        yield _finding(step, loss, f"spans {span}", "probabilities", advice)
    elif span.low < 0:
        yield _finding(step, loss, f"spans {span}", "counts", "fit on the raw counts, not centred ones", "warning")


@on_call(When.AFTER, SIGNED_LOSSES, codes=TARGET_RANGE)
def flag_unsigned_targets(step: Step, call: Call) -> Iterator[Finding]:
    loss = _reduced_loss(step, call)
    if loss and values.span(loss.target) == (0, 1) and values.is_binary(loss.target):
        advice = "if 0 marks the negative class, use `2 * y - 1`"
        yield _finding(step, loss, "holds 0 and 1", "-1 and 1", advice, "warning")
