"""A finite loss with a NaN or infinite gradient, traced to the call whose backward produced it."""

import math
from collections.abc import Iterator

from sanity_callbacks.observe.origins import Origin, ancestry
from sanity_callbacks.ops import gradients, values
from sanity_callbacks.plugin import Finding, Step
from sanity_callbacks.rules.common import update_wording
from sanity_callbacks.rules.common.wording import FILL_OR_DROP, edit_at
from sanity_callbacks.update.onset import on_non_finite_backward
from sanity_callbacks.update.view import Update, Updates, on_non_finite_update

_NON_FINITE = "non-finite"
_MASK_FIRST = "mask its input, not its result: after `where` or a mask, backward still multiplies the NaN or inf by 0"
_ABOVE_ZERO = "keep its input above 0, as in `{name}(x + 1e-8)` or `{name}(x.clamp(min=1e-8))`"
_INSIDE_DOMAIN = "keep its input inside the ends, as in `{name}(x.clamp(-1 + 1e-6, 1 - 1e-6))`"
_BOUNDED = "bound its input, as in `{name}(x.clamp(max=80))`, or use `F.softplus`, `torch.sigmoid` or `logsumexp`"
_NONZERO_DENOMINATOR = "keep the denominator off 0 before the division, for example with `clamp(min=1e-8)`"
# By the call's name: why its gradient is not finite, and the fix.
_CAUSES = {
    name: cause
    for names, cause in {
        "sqrt rsqrt": ("its derivative is infinite at 0, and NaN below", _ABOVE_ZERO),
        "log log2 log10 log1p xlogy": ("its derivative is infinite at 0", _ABOVE_ZERO),
        "pow float_power": (
            "a power below 1 has an infinite derivative at 0",
            "keep the base above 0: `(x + 1e-8) ** p`",
        ),
        "acos asin arccos arcsin atanh arctanh": ("its derivative is infinite at -1 and 1", _INSIDE_DOMAIN),
        "exp exp2 expm1 sinh cosh": ("its result overflowed, and backward multiplies by that", _BOUNDED),
        "div divide truediv true_divide rdiv rtruediv reciprocal": ("it divides by 0", _NONZERO_DENOMINATOR),
        "std": ("its derivative is not finite where all values are equal", "use `(x.var(...) + 1e-8).sqrt()`"),
        "softmax log_softmax logsumexp": (
            "an entire row is masked",
            "mask with `torch.finfo(scores.dtype).min` in place of -inf",
        ),
    }.items()
    for name in names.split()
}


@on_non_finite_update(codes=_NON_FINITE)
def flag_non_finite_gradient(step: Step, updates: Updates) -> Iterator[Finding]:
    update = updates.latest
    if update is None or updates.has_broken_loss:  # such a loss has its own finding, even if ignored
        return
    broken = update.non_finite_parameters
    names = update_wording.parameter_names(step, broken)
    whose = f"the gradient of {update_wording.layers(step, broken)}"
    extent = f"{len(broken)} of the {len(update.applied)} gradients that {update.optimizer.kind} applies"
    notes = [f"{extent} hold NaN or inf" + (f", first that of `{names[0]}`" if names else "")]
    if (number := _non_finite_pass(update)) is not None:
        message = f"the loss of backward pass {number} is not finite, so the first update makes the weights NaN"
        advice = f"look for NaN or inf in that batch: {FILL_OR_DROP}"
        yield step.finding(_NON_FINITE, update.round.passes[number - 1].site, message, advice, notes, cause="gradient")
        return
    message = f"the loss is finite, but {whose} is not"
    site = update.round.passes[-1].site if update.round.passes else None
    culprit = _culprit(updates, update)
    if field := _non_finite_field(step, updates, culprit):
        notes.insert(0, f"`{field}` holds NaN or inf, which a mask keeps from the loss but not from its gradient")
        advice = f"replace those values before any call uses them, as with `{field}.nan_to_num()`, and keep the mask"
    elif culprit:
        reasons, advice = _cause_and_fix(culprit)
        notes[:0] = reasons
    else:
        advice = "run this step under `torch.autograd.detect_anomaly()` to find the call"
    if culprit:
        message, site = f"{message}; it began in the backward of {step.made_by(culprit)}", culprit.site
    yield step.finding(_NON_FINITE, site or update.site, message, advice, notes, cause="gradient")


@on_non_finite_backward(codes=_NON_FINITE)
def flag_non_finite_backward(step: Step, culprit: Origin) -> Iterator[Finding]:
    reasons, advice = _cause_and_fix(culprit)
    message = f"the loss is finite, but a gradient is not; it began in the backward of {step.made_by(culprit)}"
    yield step.finding(_NON_FINITE, culprit.site, message, advice, reasons, "warning", cause="gradient")


def _cause_and_fix(culprit: Origin) -> tuple[list[str], str]:
    name = culprit.op.name
    reason, fix = _CAUSES.get(name, (None, "keep its input where the call has a finite derivative"))
    advice = edit_at(culprit.site, f"{fix.format(name=name)}; if a mask follows the call, {_MASK_FIRST}")
    return [f"the usual cause with `{name}`: {reason}"] if reason else [], advice


def _non_finite_pass(update: Update) -> int | None:
    for number, backward in enumerate(update.round.passes, 1):
        if backward.loss is not None and not math.isfinite(values.span(backward.loss).low):
            return number
    return None


def _culprit(updates: Updates, update: Update) -> Origin | None:
    """The last call in backward that made a non-finite gradient for these parameters. Earlier ones may be masked."""
    non_finite_parameters = {updates.ran[key] for key in update.non_finite_parameters if key in updates.ran}
    culprits = updates.trace.culprits()
    leading = (
        call for call in reversed(culprits) if not non_finite_parameters.isdisjoint(ancestry([call], lambda o: o.grad))
    )
    return next(leading, None) if non_finite_parameters else next(reversed(culprits), None)


def _non_finite_field(step: Step, updates: Updates, culprit: Origin | None) -> str | None:
    behind = {field.name for field in step.origins.fields if culprit is None or field.origin.fields & culprit.fields}
    alive = {name: tensor for name in behind if (held := updates.fields.get(name)) and (tensor := held()) is not None}
    return min(gradients.not_finite(alive, gradients.norms_of(alive)), default=None)
