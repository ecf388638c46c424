"""Traces NaN or inf back to where it began."""

from functools import cache

import torch
from torch import nn

from sanity_callbacks.introspect.sites import Site
from sanity_callbacks.observe.origins import BATCH, OUTSIDE, PARAMETER, UNTRACED, Origin, ancestry
from sanity_callbacks.ops import values
from sanity_callbacks.ops.losses import LOSSES, REGRESSION_LOSSES
from sanity_callbacks.plugin import Finding, Step
from sanity_callbacks.report import Severity
from sanity_callbacks.rules.common.wording import edit_at, non_finite_advice
from sanity_callbacks.update.onset import RUINED_WEIGHTS

NAN = 2
_STEEP = frozenset(
    {"sqrt", "rsqrt", "log", "log2", "log10", "exp", "pow", "acos", "asin", "atanh", "std", "reciprocal"}
)
_MASKS = ("masked_fill", "index_fill")
# Calls that can turn finite inputs into NaN or inf, the likeliest first.
_RISKY = (
    *("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "div", "rdiv", "rtruediv", "reciprocal", "acos", "asin"),
    *("atanh", "logit", "exp", "pow", "square", "std", "var", *_MASKS, "softmax", "log_softmax", "mean"),
)


_FIXES = {
    "log log2 log10 sqrt rsqrt": "keep that call's input above 0, for example with `clamp(min=1e-8)`",
    "div rdiv rtruediv reciprocal": "keep the denominator off 0, for example with `clamp(min=1e-8)`",
    "log1p acos asin atanh logit": "keep that call's input inside its domain, for example with `clamp`",
    "exp": "bound that call's input, for example with `clamp(max=80)`, or scale large inputs",
    "pow": "keep the base above 0 for a power that is not whole, and scale large inputs",
    "std var": "give that call at least 2 values, or pass `correction=0`",
    "softmax log_softmax": "leave each row an entry that is not masked, or mask with `torch.finfo(dtype).min`",
}


def non_finite(step: Step, last: Origin, site: Site, fact: str, severity: Severity) -> Finding:
    first, unseen = _first_non_finite(step, last)
    if first.op in (OUTSIDE, UNTRACED) and not step.names.holders.get(id(first.tensor())):
        first = broken_source(step) or first
    name = step.name_of(first)
    tensor = first.tensor()
    notes = []
    if not first.parents and tensor is not None and (name or first.op in (BATCH, PARAMETER)):
        broken = ~values.readable(tensor).isfinite().cpu()
        at = tuple(broken.nonzero()[0].tolist()) if broken.any() else ()
        notes.append(f"{int(broken.sum())} of its {broken.numel()} values are not finite, first at index {at}")
        is_target = any(
            first is loss.result.parents[1].maker() for loss in step.record.losses if loss.result.parents[1:]
        )
        if first.op is PARAMETER and step.has_trained:
            notes += filter(None, [risky_calls(step, step.record.results, first)])
        role = "the target, " if is_target else "the input, "
        advice = non_finite_advice(non_finite_level(tensor) == NAN, is_target)
        if first.op is PARAMETER:
            role, advice = "the weights, ", _weights_advice(step)
        elif not first.fields and (holder := step.names.holder(tensor)) and holder.module is not None:
            role, advice = "", f"check how {name} is computed"
        cause = RUINED_WEIGHTS if first.op is PARAMETER and step.has_trained else name
        return step.finding("non-finite", site, f"{fact}; it began in {role}{name}", advice, notes, severity, cause)
    suspects = _suspects(first, unseen)
    if empty := next(filter(_is_empty_mean, suspects), None):
        message = f"{fact}; it began in {step.made_by(empty)}, which got no values"
        advice = edit_at(empty.site, "if the selection can be empty, sum it and divide by a count that is at least 1")
        return step.finding("non-finite", empty.site if empty.site.file else site, message, advice, notes, severity)
    culprit = suspects[0]
    if unseen and sum(one.op.name in _RISKY for one in suspects) != 1:
        notes.append("some results before it were already freed, so it may have begun a little earlier")
    if culprit.parents:
        fact += f"; it began in {step.made_by(culprit)}"
    elif culprit.site.file:
        fact += f"; it began in a tensor that is not finite when it is first seen, at {culprit.site}"
    where = culprit.site if culprit.site.file else site
    return step.finding("non-finite", where, fact, _call_advice(step, culprit), notes, severity)


def likeliest_call(step: Step, last: Origin) -> Origin:
    """The call that most likely introduced this result's NaN or inf."""
    return _suspects(*_first_non_finite(step, last))[0]


def _suspects(first: Origin, unseen: list[Origin]) -> list[Origin]:
    """The candidate calls, likeliest first. A division by a plain number, as for accumulation, comes after others."""

    def rank(one: Origin) -> float:
        if one.op.name == "div" and len(one.parents) == 1:
            return len(_RISKY)
        return _RISKY.index(one.op.name) if one.op.name in _RISKY else len(_RISKY) + 1

    suspects = [one for one in (first, *unseen) if not (one.site.by_framework and one.op.name == "div")] or [first]
    return sorted(suspects, key=rank)


def _call_advice(step: Step, culprit: Origin) -> str:
    name = culprit.op.name
    if name == "ctc_loss":
        edit = step.advice("zero-infinity", "pass `zero_infinity=True`", culprit.site)
        return f"a transcript may be longer than its input: drop such rows, or {edit}"
    if name in (*LOSSES - REGRESSION_LOSSES, *_MASKS):
        return "check what reaches the loss: no label on a masked score, no fully masked row, no empty batch"
    return edit_at(culprit.site, next((edit for names, edit in _FIXES.items() if name in names.split()), ""))


def _is_empty_mean(origin: Origin) -> bool:
    return origin.op.name == "mean" and 0 in origin.parents[0].shape


def steep_calls(results: list[Origin], weight: Origin | None = None) -> list[Origin]:
    """The calls between `weight` and these results whose derivative can be NaN or inf for a finite input."""
    behind = (origin for origin in ancestry(results, lambda origin: origin.grad) if origin.op.name in _STEEP)
    return [origin for origin in behind if weight is None or weight in ancestry([origin])]


def risky_calls(step: Step, results: list[Origin], weight: Origin | None = None) -> str | None:
    """A note that lists the `steep_calls`."""
    calls = [*dict.fromkeys(map(step.made_by, steep_calls(results, weight)))][:3]
    return f"calls that can give a gradient that is not finite: {'; '.join(calls)}" if calls else None


def broken_source(step: Step) -> Origin | None:
    """The first batch tensor or weight that holds NaN or inf. This works even if the calls were unobserved."""
    weights = (holder.value for holder in step.names.holders.values() if isinstance(holder.value, nn.Parameter))
    tensors = [*(field.origin.tensor() for field in step.origins.fields), *weights]
    return next(
        (step.origins.of(tensor) for tensor in tensors if tensor is not None and non_finite_level(tensor)), None
    )


def _weights_advice(step: Step) -> str:
    in_training = "look for NaN or inf in the training data, or lower the learning rate and clip the gradients"
    if step.has_trained:
        return f"an earlier update did this: {in_training}"
    return f"check the initialisation, or the checkpoint that was loaded; if it has been trained since, {in_training}"


def _first_non_finite(step: Step, last: Origin) -> tuple[Origin, list[Origin]]:
    """The earliest tensor known to be non-finite, and the freed ones between it and those known to be finite.

    Nothing is kept for this: autograd still holds most of what it will need, and the batch and weights are alive.
    """

    @cache
    def level(origin: Origin) -> int | None:
        """0 if finite, 1 if infinite, 2 if NaN, None if the tensor can no longer be read."""
        if not origin.dtype.is_floating_point:
            return 0
        tensor = origin.tensor()
        if tensor is None or step.origins.find(tensor) is not origin or tensor.layout is not torch.strided:
            return None
        return non_finite_level(tensor)

    while True:
        unseen = list(ancestry(last.parents, lambda origin: level(origin) is None))
        broken = [parent for origin in (last, *unseen) for parent in origin.parents if level(parent)]
        if not broken:
            return last, unseen
        last = max(broken, key=lambda origin: level(origin) or 0)


def non_finite_level(tensor: torch.Tensor) -> int | None:
    """Return 0 if the tensor is finite, `NAN` if it holds NaN, 1 if only inf, and None if it is unreadable."""
    try:
        span = values.span(tensor)
    except values.UnreadableError:
        return None
    return NAN if span.has_nan else int(span.has_nan_or_inf)
