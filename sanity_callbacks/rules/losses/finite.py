"""A loss that is NaN or infinite, traced back to where that began."""

import re
from collections.abc import Iterator
from itertools import islice

from sanity_callbacks.authors import SCALER_MODULE
from sanity_callbacks.crash.asserts import asserting
from sanity_callbacks.introspect.error_text import text_of
from sanity_callbacks.observe.calls import tensors_in
from sanity_callbacks.observe.origins import BATCH, Origin, ancestry
from sanity_callbacks.ops import values
from sanity_callbacks.ops.heads import SIGMOIDS, SOFTMAXES
from sanity_callbacks.ops.optimizers import is_scaled
from sanity_callbacks.plugin import Crash, Finding, Kind, Step, When, on_crash, on_step, register
from sanity_callbacks.rules.common import tracing
from sanity_callbacks.rules.common.tracing import non_finite
from sanity_callbacks.step.findings import ErrorIfApplied
from sanity_callbacks.step.record import SeenLoss

NON_FINITE = register(
    "non-finite",
    "The loss, a gradient or the data is NaN or infinite.",
    "One such step turns every weight into NaN. The finding names where it began: an input, the target, a "
    "parameter, a call, or the backward of a call such as `sqrt` at 0, whose loss is finite and whose gradient is "
    "not. It is an error only where it would reach the weights. It is a warning where the gradients stay finite "
    "or are cleaned before the update, under a gradient scaler, which skips such steps, and outside training. "
    "Later in a run it is a warning, once the weights are NaN or a scaler skips every step.",
    ("loss=nan", "Function 'LogSoftmaxBackward0' returned nan values in its 0th output", "Input y contains NaN."),
    setup="x[0, 0] = torch.nan",
    failing="F.cross_entropy(model(x), y).backward()",
    fixed="F.cross_entropy(model(x.nan_to_num()), y).backward()",
    quiet_for="Masks of -inf, NaN that never reaches the loss, and range tests that restore the weights.",
)

_NON_FINITE_WORDS = re.compile(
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
    emptied = [loss for loss in step.record.losses if loss.result in earlier and _ignores_every_label(loss)]
    if mean := next((loss for loss in emptied if loss.reduction == "mean"), None):
        yield _nothing_to_average(step, mean)
        return
    is_skipped = step.info.scales_gradients or is_scaled(objective.origin)
    fact = f"the loss is {'NaN' if value.has_nan else 'infinite'}"
    finding = non_finite(step, objective.origin, objective.site, fact, "warning")
    if emptied and (division := tracing.likeliest_call(step, objective.origin)).op.name == "div":
        summed = (loss for loss in emptied if loss.reduction == "sum" and loss.result in division.parents[:1])
        finding = next((_nothing_to_average(step, loss) for loss in summed), finding)
    yield ErrorIfApplied(finding) if objective.trained and not is_skipped else finding


def _ignores_every_label(loss: SeenLoss) -> bool:
    return loss.labels is not None and values.span(loss.labels, loss.ignore_index).is_empty


def _nothing_to_average(step: Step, loss: SeenLoss) -> Finding:
    edit = _GUARD_EMPTY_MEAN if loss.reduction == "mean" else "divide by a count that is at least 1"
    advice = step.advice("guard-empty-mean", "" if loss.site.is_in_a_library else edit, loss.site)
    message = f"every label is the ignored value {loss.ignore_index}, so the mean loss is NaN"
    return step.finding("label-range", loss.site, message, advice, severity="warning")


def _is_scalers_overflow(scaled: Origin) -> bool:
    """Whether only the gradient scaler made the loss infinite. It starts with a high scale on purpose."""
    if not scaled.site.is_within(SCALER_MODULE) or not scaled.parents:
        return False
    unscaled = scaled.parents[0].tensor()
    return unscaled is None or not tracing.non_finite_level(unscaled)


@on_crash(codes=NON_FINITE, is_fallback=True)
def explain_refused_nan(step: Step, crash: Crash) -> Iterator[Finding]:
    """Explain an error that a distribution, a metric or the user's own check has raised on NaN or inf."""
    if not _NON_FINITE_WORDS.search(text_of(crash.error)):
        return
    call, in_frames = crash.call, islice((value for _, value in crash.variables()), _MOST_VARIABLES)
    for tensor in tensors_in([*call.args, *call.kwargs.values(), *in_frames] if call else [*in_frames]):
        if level := tracing.non_finite_level(tensor):
            taker = f"`{call.op.label.removesuffix('.__init__')}`" if call else "this line"
            fact = f"{taker} refuses a tensor that holds {'NaN' if level == tracing.NAN else 'inf'}"
            yield non_finite(step, step.origins.of(tensor), crash.site, fact, "error")
            return
    if source := tracing.broken_source(step):  # the values have left torch, or are gone
        yield non_finite(step, source, crash.site, "this line fails on NaN or inf", "error")
    elif call and call.name == "backward" and (risky := tracing.risky_calls(step, step.record.results)):
        is_editable = any(origin.site.is_editable for origin in tracing.steep_calls(step.record.results))
        advice = "keep the input of such a call inside its domain, as in `sqrt(x + 1e-8)`" if is_editable else ""
        yield step.finding(NON_FINITE, crash.site, "the loss is finite, but a gradient is NaN", advice, [risky])


@on_crash(kind=Kind.DEVICE_ASSERT, codes=NON_FINITE)
def suspect_nan_probabilities(step: Step, crash: Crash) -> Iterator[Finding]:
    taker = crash.asserted
    if taker is None or not asserting.asserts_on_nan(taker) or any(map(_is_computed_target, taker.parents[1:])):
        return
    if taker.parents[0].maker().op.name in SIGMOIDS | SOFTMAXES:  # other values may as well have left [0, 1]
        notes = [
            "no other call is left that could have asserted, and only NaN takes its input out of [0, 1]",
            tracing.risky_calls(step, [taker]),
        ]
        advice = step.rerun_advice("finds where the NaN begins")
        message = f"the input of `{taker.op.label}` has most likely turned NaN"
        yield step.finding(NON_FINITE, taker.site, message, advice, notes)


def _is_computed_target(operand: Origin) -> bool:
    """Whether the target is neither from the batch nor a constant, so that no check has covered its values."""
    return operand.maker().op is not BATCH and not operand.maker().op.name.startswith(("ones", "zeros"))
