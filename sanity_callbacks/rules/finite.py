"""A loss that is NaN or infinite, traced back to where that began."""

import re
from collections.abc import Iterator
from itertools import islice

from sanity_callbacks.checking import tracing
from sanity_callbacks.checking.registry import ErrorIfApplied, Rule, When, on_call, on_step, register
from sanity_callbacks.checking.step import Step
from sanity_callbacks.checking.tracing import non_finite
from sanity_callbacks.facts import asserting, values
from sanity_callbacks.facts.optimizers import is_scaled
from sanity_callbacks.observe import failures
from sanity_callbacks.observe.calls import Call, tensors_in
from sanity_callbacks.observe.origins import Origin, ancestry
from sanity_callbacks.observe.sites import SCALER_MODULE
from sanity_callbacks.report import Finding

NON_FINITE = register(
    Rule(
        "non-finite",
        "The loss, a gradient or the data is NaN or infinite.",
        "One such step turns every weight into NaN. The finding names where it began: an input, the target, a "
        "parameter, a call, or the backward of a call such as `sqrt` at 0, whose loss is finite and whose gradient is "
        "not. It is an error only where it would reach the weights. It is a warning where the gradients stay finite "
        "or are cleaned before the update, under a gradient scaler, which skips such steps, and outside training.",
        ("loss=nan", "Function 'LogSoftmaxBackward0' returned nan values in its 0th output", "Input y contains NaN."),
        setup="x[0, 0] = torch.nan",
        failing="F.cross_entropy(model(x), y).backward()",
        fixed="F.cross_entropy(model(x.nan_to_num()), y).backward()",
        quiet_for="Masks of -inf, and NaN that never reaches the loss.",
    )
)

_COMPLAINT = re.compile(
    r"\b(nans?|inf|infinity|finite|invalid values|invalid numeric|positive-definite)\b", re.IGNORECASE
)
_MOST_VARIABLES = 200
_GUARD_EMPTY_MEAN = 'if such batches are expected, use `reduction="sum"` and divide by a count that is at least 1'


@on_step(When.LOSS, codes=(NON_FINITE, "label-range"), is_fallback=True)
def flag_non_finite_loss(step: Step) -> Iterator[Finding | ErrorIfApplied]:
    objective = step.objective
    if objective is None or not objective.value.is_floating_point():
        return
    value = objective.span
    if not value.has_nan_or_inf:
        return
    if not value.has_nan and _is_scalers_overflow(objective.origin):
        return
    earlier = set(ancestry([objective.origin]))
    for loss in step.record.losses:
        is_mean = loss.reduction == "mean" and loss.result in earlier
        if is_mean and loss.labels is not None and values.span(loss.labels, loss.ignore_index).is_empty:
            yield step.finding(
                "label-range",
                loss.site,
                f"every label is the ignored value {loss.ignore_index}, so the mean loss is NaN",
                step.advice("guard-empty-mean", _GUARD_EMPTY_MEAN, loss.site),
                severity="warning",
            )
            return
    is_skipped = step.info.scales_gradients or is_scaled(objective.origin)
    fact = f"the loss is {'NaN' if value.has_nan else 'infinite'}"
    finding = non_finite(step, objective.origin, objective.site, fact, "warning")
    yield ErrorIfApplied(finding) if objective.trained and not is_skipped else finding


def _is_scalers_overflow(scaled: Origin) -> bool:
    """A scaler starts high on purpose, and comes down."""
    if not scaled.site.is_within(SCALER_MODULE) or not scaled.parents:
        return False
    unscaled = scaled.parents[0].tensor()
    return unscaled is None or not tracing.damage_of(unscaled)


@on_call(When.FAILED, codes=NON_FINITE, is_fallback=True)
def explain_refused_nan(step: Step, call: Call) -> Iterator[Finding]:
    """A distribution, a metric or a test of the user's has raised on it."""
    if call.error is None or not _COMPLAINT.search(str(call.error)):
        return
    in_frames = (value for _, value in failures.variables_on_the_way(call.error))
    for tensor in tensors_in([*call.args, *call.kwargs.values(), *islice(in_frames, _MOST_VARIABLES)]):
        if damage := tracing.damage_of(tensor):
            taker = "this line" if call.op.label == "Python code" else f"`{call.op.label.removesuffix('.__init__')}`"
            fact = f"{taker} refuses a tensor that holds {'NaN' if damage == tracing.NAN else 'inf'}"
            yield non_finite(step, step.origins.of(tensor), call.site, fact, "error")
            return
    if source := tracing.broken_source(step):  # the values have left torch, or are gone
        yield non_finite(step, source, call.site, "this line fails on NaN or inf", "error")
    elif call.name == "backward" and (risky := tracing.risky_calls(step, step.record.results)):
        advice = "keep the input of such a call inside its domain, as in `sqrt(x + 1e-8)`"
        yield step.finding(NON_FINITE, call.site, "the loss is finite, but a gradient is NaN", advice, [risky])


@on_call(When.ASSERTED, codes=NON_FINITE)
def suspect_nan_probabilities(step: Step, call: Call) -> Iterator[Finding]:
    for taker in asserting.fed_by_the_model(step.record)[:1]:
        others = [origin for origin in asserting.unchecked_calls(step.record) if origin is not taker]
        notes = [
            "the batches on the host are clean, and this call asserts on NaN and on values outside [0, 1]",
            tracing.risky_calls(step, [taker]),
            f"other calls that can assert: {'; '.join(map(step.made_by, others[:3]))}" if others else None,
        ]
        advice = "lower the learning rate or clip the gradients; a run with `batches=-1` finds where the NaN begins"
        message = f"the input of `{taker.op.label}` has most likely turned NaN"
        yield step.finding(NON_FINITE, taker.site, message, advice, notes)
