"""A target and a prediction that are broadcast against each other, which raises nothing."""

from collections.abc import Iterator
from itertools import permutations

import torch
from torch import Tensor

from sanity_callbacks.observe.origins import OUTSIDE, Origin, ancestry
from sanity_callbacks.ops.heads import SIGMOIDS
from sanity_callbacks.ops.losses import CLASS_LOSSES, LOSSES, REGRESSION_LOSSES
from sanity_callbacks.plugin import Call, Finding, Step, When, on_call
from sanity_callbacks.report import Severity
from sanity_callbacks.rules.common.target_wording import KEEPS_LAYOUT, same_shape_advice, shape_finding
from sanity_callbacks.rules.common.wording import edit_at
from sanity_callbacks.step.findings import IfTrained

_TARGET_SHAPE = "target-shape"


def _crossed_shape(first: Tensor, second: Tensor) -> tuple[int, ...] | None:
    """The broadcast shape, if two tensors with one entry for each row were crossed into all pairs of rows."""
    if first.ndim == second.ndim or first.numel() != second.numel() or first.numel() < 2:
        return None
    shape = torch.broadcast_shapes(first.shape, second.shape)
    return tuple(shape) if shape.numel() > first.numel() else None


@on_call(When.AFTER, LOSSES - CLASS_LOSSES - {"ctc_loss", "cosine_embedding_loss"}, codes=_TARGET_SHAPE)
def flag_broadcast(step: Step, call: Call) -> Iterator[Finding]:
    if (loss := step.loss(call)) and (crossed := _crossed_shape(loss.prediction, loss.target)):
        note = f"{loss.label} broadcasts them to {crossed}, and so compares every row with every other"
        severity: Severity = "warning" if loss.reduction == "none" else "error"
        yield shape_finding(
            step, loss, f"the prediction has {loss.shape}", same_shape_advice(step, loss), note, severity
        )


@on_call(When.AFTER, REGRESSION_LOSSES, codes=_TARGET_SHAPE)
def flag_crossed_target(step: Step, call: Call) -> Iterator[Finding]:
    """Flag a target that was broadcast to all pairs of rows before the loss got it, as (N,) + (N, 1) is."""
    if (loss := step.loss(call)) is None:
        return
    need = f"the prediction has {loss.shape}"
    rows = loss.shape[0] if loss.shape[1:] in ((), (1,)) and loss.shape else 0
    if made := _crossing(loss.predicted, loss.wanted) or _crossing(loss.wanted, loss.predicted):
        yield shape_finding(step, loss, need, *_advice_and_note(step, made), "warning")
    elif rows > 1 and loss.wanted.shape == (rows, rows) and loss.wanted.maker().op is OUTSIDE:  # made before the step
        note = f"{loss.label} compares the {rows} predictions with every row of it"
        advice = f"if the target was computed from tensors of shapes ({rows},) and ({rows}, 1), give those one shape"
        yield shape_finding(step, loss, need, advice, note, "warning")


@on_call(When.AFTER, ("sub", "rsub"), codes=_TARGET_SHAPE)
def flag_written_out_crossed_target(step: Step, call: Call) -> Iterator[IfTrained]:
    for predicted, wanted in permutations(call.sources, 2):
        if predicted.grad and not wanted.grad and (made := _crossing(predicted, wanted)):
            advice, note = _advice_and_note(step, made)
            message = f"the target has shape {wanted.shape}, but the prediction has {predicted.shape}"
            yield IfTrained(step.finding(_TARGET_SHAPE, call.site, message, advice, [note], "warning"))


def _crossing(predicted: Origin, wanted: Origin) -> Origin | None:
    """The combination of an (N,) and an (N, 1) behind an (N, N) target, if the model predicts N numbers."""
    rows = wanted.shape[0] if len(wanted.shape) == 2 else 0
    if not predicted.from_model or predicted.shape not in ((rows,), (rows, 1)) or wanted.shape != (rows, rows):
        return None
    crossed = (
        made
        for made in ancestry([wanted], lambda one: one.shape == wanted.shape)
        if made.op.name in ("add", "sub", "mul", "where")
    )
    return next(
        (made for made in crossed if {one.shape for one in made.parents} == {(rows,), (rows, 1)} and rows > 1), None
    )


def _advice_and_note(step: Step, crossing: Origin) -> tuple[str, str]:
    rows = crossing.shape[0]
    advice = edit_at(crossing.site, f"give both operands at {crossing.site} one shape, as with `squeeze(1)` on one")
    return (
        advice,
        f"{step.made_by(crossing)} broadcasts ({rows},) with ({rows}, 1), and so pairs every row with every other",
    )


@on_call(When.AFTER, REGRESSION_LOSSES, codes=_TARGET_SHAPE)
def flag_lone_prediction(step: Step, call: Call) -> Iterator[Finding]:
    """Flag a model that returns one prediction for several rows, which the loss broadcasts over the targets."""
    loss = step.loss(call)
    if loss is None or not loss.predicted.from_model or not step.origins.field_of(loss.wanted) or loss.has_scores_shape:
        return
    rows = len(loss.target) if loss.target.ndim else 0
    has_one_row = loss.prediction.numel() * rows == loss.target.numel() and loss.prediction.numel() > 0
    inputs = [field for field in step.origins.fields if field.origin.fields & loss.predicted.fields]
    if rows > 1 and has_one_row and any(field.origin.shape[:1] == (rows,) for field in inputs):
        note = f"{loss.label} broadcasts that one prediction over all {rows} rows"
        advice = "return one prediction for each row: look for an index or a reduction that takes the batch dimension"
        yield shape_finding(step, loss, f"the prediction has {loss.shape}", advice, note, "warning")


@on_call(When.AFTER, ("sub", "rsub"), codes=_TARGET_SHAPE)
def flag_written_out_broadcast(step: Step, call: Call) -> Iterator[IfTrained]:
    """Flag `prediction - y` that broadcasts to all pairs of rows. An `unsqueeze` on either side shows intent."""
    if sorted(len(source.shape) for source in call.sources) != [1, 2]:
        return
    if call.op.in_place or any(tensor.is_nested for _, tensor in call.operands):
        return
    for (_, prediction), (_, target) in (call.operands, call.operands[::-1]):
        crossed = _crossed_shape(prediction, target)
        if not crossed or len(crossed) != 2:
            return
        head = step.origins.of(prediction).maker(KEEPS_LAYOUT | SIGMOIDS | {"squeeze", "flatten", "relu", "tanh"})
        field = step.origins.of(target).maker(KEEPS_LAYOUT)
        if head.op.name == "linear" and not field.parents and (entry := step.origins.field_of(field)):
            message = (
                f"`{entry.name}` has shape {tuple(target.shape)}, but the prediction has {tuple(prediction.shape)}"
            )
            note = f"their difference has shape {crossed}, and so compares every row with every other"
            advice = "give the target the prediction's shape: `y.view_as(prediction)`"
            yield IfTrained(step.finding(_TARGET_SHAPE, call.site, message, advice, [note], "warning"))
