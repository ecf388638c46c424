"""A loss that is NaN or infinite, traced back to where that began."""

import math
from collections.abc import Iterator

import torch

from sanity_callbacks import values
from sanity_callbacks.observe.origins import BATCH, PARAMETER, Origin, ancestry
from sanity_callbacks.observe.sites import SCALER_MODULE, Site
from sanity_callbacks.report import Finding, Severity
from sanity_callbacks.rules.labels import LABEL_RANGE
from sanity_callbacks.rules.losses import LOSSES
from sanity_callbacks.rules.registry import Rule, When, on_step, register
from sanity_callbacks.rules.step import Step

NON_FINITE = register(
    Rule(
        "non-finite",
        "The loss is NaN or infinite.",
        "One such step turns every weight into NaN. The finding names where it began: an input, the target, a "
        "parameter or a call. It is a warning under a gradient scaler, which skips such steps, and outside training.",
        ("loss=nan", "Function 'LogSoftmaxBackward0' returned nan values in its 0th output", "Input y contains NaN."),
        setup="x[0, 0] = torch.nan",
        failing="F.cross_entropy(model(x), y).backward()",
        fixed="F.cross_entropy(model(x.nan_to_num()), y).backward()",
        quiet_for="Masks of -inf, and NaN that never reaches the loss.",
    )
)

LOSS_VALUE = "the span of the latest loss"  # kept so that no other rule reads it again
FILL_OR_DROP = "drop or fill the missing values in the data, for example with `nan_to_num`"
_MASKS = ("masked_fill", "index_fill")
# Calls that can turn finite numbers into others, the likeliest first.
_RISKY = (
    *("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "div", "rdiv", "rtruediv", "reciprocal", "acos", "asin"),
    *("atanh", "logit", "exp", "pow", "std", "var", *_MASKS, "softmax", "log_softmax", "mean"),
)


@on_step(When.LOSS)
def flag_non_finite_loss(step: Step) -> Iterator[Finding]:
    objective = step.objective
    if objective is None or not objective.value.is_floating_point():
        return
    value = values.span(objective.value)
    step.memory[LOSS_VALUE] = value
    if value.is_empty or (math.isfinite(value.low) and math.isfinite(value.high)):
        return
    if any(finding.severity == "error" for finding in step.findings):  # that is the cause
        return
    earlier = set(ancestry([objective.origin]))
    for loss in step.losses:
        is_mean = loss.reduction == "mean" and loss.result in earlier
        if is_mean and loss.labels is not None and values.span(loss.labels, loss.ignore_index).is_empty:
            yield step.finding(
                LABEL_RANGE,
                loss.site,
                f"every label is the ignored value {loss.ignore_index}, so the mean loss is NaN",
                'if such batches are expected, use `reduction="sum"` and divide by a count that is at least 1',
                severity="warning",
            )
            return
    is_scaled = step.scene.scales_gradients or any(origin.site.is_within(SCALER_MODULE) for origin in earlier)
    severity: Severity = "error" if objective.trained and not is_scaled else "warning"
    fact = f"the loss is {'NaN' if value.has_nan else 'infinite'}"
    yield non_finite(step, objective.origin, objective.site, fact, severity)


def non_finite(step: Step, last: Origin, site: Site, fact: str, severity: Severity) -> Finding:
    first, unseen = _beginning(step, last)
    name = step.name_of(first)
    tensor = first.tensor()
    notes = []
    if not first.parents and tensor is not None and (name or first.op in (BATCH, PARAMETER)):
        broken = ~values.readable(tensor).isfinite().cpu()
        at = tuple(broken.nonzero()[0].tolist()) if broken.any() else ()
        notes.append(f"{int(broken.sum())} of its {broken.numel()} values are not finite, first at index {at}")
        is_target = any(first is loss.result.parents[1].maker() for loss in step.losses if loss.result.parents[1:])
        role = "the weights" if first.op is PARAMETER else "the target" if is_target else "the input"
        advice = (
            "check the initialisation, or the checkpoint that was loaded" if first.op is PARAMETER else FILL_OR_DROP
        )
        return step.finding(NON_FINITE, site, f"{fact}; it began in {role}, {name}", advice, notes, severity, name)
    risky = sorted((o for o in (first, *unseen) if o.op.name in _RISKY), key=lambda o: _RISKY.index(o.op.name))
    culprit = risky[0] if risky else first
    if unseen and (len(risky) != 1):
        notes.append("some results before it were already freed, so it may have begun a little earlier")
    if culprit.op.name == "ctc_loss":
        advice = "a transcript may be longer than its input: drop such rows, or pass `zero_infinity=True`"
    elif culprit.op.name in (*LOSSES, *_MASKS):
        advice = "check what reaches the loss: no label on a masked score, no row masked whole, no empty batch"
    else:
        advice = "keep that call's input inside its domain, for example with `clamp(min=1e-8)`, and scale large inputs"
    began = f"; it began in {step.made_by(culprit)}" if culprit.parents else ""
    return step.finding(NON_FINITE, culprit.site if culprit.site.file else site, fact + began, advice, notes, severity)


def _beginning(step: Step, last: Origin) -> tuple[Origin, list[Origin]]:
    """The earliest tensor known to be broken, and the freed ones between it and those known to be sound.

    Nothing is kept for this: autograd still holds most of what it will need, and the batch and weights are alive.
    """
    verdicts: dict[Origin, int | None] = {}

    def damage(origin: Origin) -> int | None:
        """0 if finite, 1 if infinite, 2 if NaN, None if it cannot be told any more."""
        if origin not in verdicts:
            tensor = origin.tensor()
            if not origin.dtype.is_floating_point:
                verdicts[origin] = 0
            elif tensor is None or step.origins.find(tensor) is not origin or tensor.layout is not torch.strided:
                verdicts[origin] = None
            else:
                span = values.span(tensor)
                verdicts[origin] = 2 if span.has_nan else int(not span.is_empty and not all(map(math.isfinite, span)))
        return verdicts[origin]

    while True:
        unseen = list(ancestry(last.parents, lambda origin: damage(origin) is None))
        broken = [parent for origin in (last, *unseen) for parent in origin.parents if damage(parent)]
        if not broken:
            return last, unseen
        last = max(broken, key=lambda origin: damage(origin) or 0)
