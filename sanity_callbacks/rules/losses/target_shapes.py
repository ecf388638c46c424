"""The target and the prediction do not line up."""

import math
from collections.abc import Iterator

import torch

from sanity_callbacks.observe.origins import Origin, ancestry
from sanity_callbacks.ops import values
from sanity_callbacks.ops.heads import LOG_SOFTMAXES, head_of
from sanity_callbacks.ops.losses import CLASS_LOSSES, LOSSES, Loss
from sanity_callbacks.ops.probes import fails_in_backward
from sanity_callbacks.plugin import Call, Finding, Step, When, on_call, register
from sanity_callbacks.rules.common.label_advice import either
from sanity_callbacks.rules.common.target_wording import KEEPS_LAYOUT, same_shape_advice, shape_finding
from sanity_callbacks.rules.common.wording import MATCH_SHAPES, edit_at
from sanity_callbacks.step.findings import IfTrained

TARGET_SHAPE = register(
    "target-shape",
    "The target and the prediction do not line up.",
    "Labels have shape (N, 1), the class dimension comes last, or the batch sizes differ. (N, 1) against (N,) "
    "raises nothing in a regression loss: it compares every row with every other.",
    (
        "0D or 1D target tensor expected, multi-target not supported",
        "Expected target size [8, 4], got [8, 7]",
        "Expected input batch_size (16) to match target batch_size (8)",
        "Target size (torch.Size([8])) must be the same as input size (torch.Size([8, 1]))",
        "Using a target size (torch.Size([8])) that is different to the input size (torch.Size([8, 1]))",
    ),
    setup="y = y.view(-1, 1)",
    failing="F.cross_entropy(model(x), y)",
    fixed="F.cross_entropy(model(x), y.squeeze(1))",
    quiet_for="A target that is broadcast on purpose, such as one value for all rows.",
)

_MOVE_CLASSES = "if the classes come last, move them to dimension 1: `logits.movedim(-1, 1)`"
_KEEP_BATCH = "keep the batch dimension of the scores: use `squeeze` only with a `dim`"


@on_call(When.FAILED, LOSSES, codes=TARGET_SHAPE)
def explain_target_shape(step: Step, call: Call) -> Iterator[Finding]:
    loss = step.loss(call)
    if loss is None:
        return
    if loss.name in CLASS_LOSSES:
        if _is_lone_row(loss) and call.error_mentions("size mismatch"):
            yield shape_finding(step, loss, f"{loss.label} needs ()", _KEEP_BATCH)
        elif _indices_misfit(loss):
            yield shape_finding(step, loss, f"{loss.label} needs {loss.index_shape}", _index_advice(step, loss))
    elif loss.name == "ctc_loss":
        if call.error_mentions("size", "dimension", "expected input_lengths"):
            advice = "give the scores as (time, batch, classes), and one length for each row that fits within them"
            yield shape_finding(step, loss, f"the scores of {loss.label} have {loss.shape}", edit_at(call.site, advice))
    elif loss.name == "cosine_embedding_loss" and loss.target.ndim > 1:
        yield shape_finding(step, loss, f"{loss.label} needs {loss.shape[:-1]}", "give one sign a row: `y.flatten()`")
    elif not loss.has_scores_shape and _shapes_clash(loss):
        yield shape_finding(step, loss, f"the prediction has {loss.shape}", same_shape_advice(step, loss))


@on_call(When.FAILED, ("sub", "rsub", "mul"), codes=TARGET_SHAPE)
def explain_written_out_loss(step: Step, call: Call) -> Iterator[Finding]:
    """Explain a hand-written loss: the head's output does not fit a batch tensor that the model never got."""
    if len(call.operands) != 2 or not call.error_mentions("must match the size"):
        return
    for (_, prediction), (_, target) in (call.operands, call.operands[::-1]):
        predicted, wanted = step.origins.of(prediction), step.origins.of(target)
        field = step.origins.field_of(wanted)
        is_unused = not wanted.fields & predicted.fields
        if field and is_unused and head_of(predicted) and (len(step.origins.fields) == 2 or call.site.layer is None):
            message = (
                f"the target, from `{field.name}`, has shape {wanted.shape}, but the prediction has {predicted.shape}"
            )
            yield step.finding(TARGET_SHAPE, call.site, message, MATCH_SHAPES)


def _shapes_clash(loss: Loss) -> bool:
    if loss.name.startswith("binary_cross_entropy"):
        return True
    is_paired = loss.name == "cosine_embedding_loss" and tuple(loss.target.shape) == loss.shape[:-1]
    return not is_paired and loss.call.error_mentions("size", "shape", "dimension", "target tensor expected")


def _is_lone_row(loss: Loss) -> bool:
    """Whether the scores have lost their batch dimension of 1, while the target has kept it."""
    return (
        len(loss.shape) == 1 and loss.target.shape == (1,) and loss.shape != (1,) and loss.name != "multi_margin_loss"
    )


def _indices_misfit(loss: Loss) -> bool:
    if loss.has_index_shape or loss.takes_probabilities or not loss.shape:
        return False
    return loss.prediction.is_floating_point() or not loss.has_scores_shape  # an argmax has the labels' shape


def _index_advice(step: Step, loss: Loss) -> str:
    given, scores = tuple(loss.target.shape), loss.predicted
    if scores.op.is_slice and isinstance(scores.index, int) and scores.parents[0].shape[:1] == given[:1]:
        return (
            f"drop the `[{scores.index}]` at {scores.site}: that output is a tensor, so it picks one row of the batch"
        )
    for dim, size in enumerate(given):
        if size == 1 and given[:dim] + given[dim + 1 :] == loss.index_shape:
            return step.advice("squeeze-target", f"drop the extra dimension: `y.squeeze({dim})`", dim=dim)
        is_image = len(given) == 4 and dim in (1, 3) and size in (3, 4)
        if is_image and given[:dim] + given[dim + 1 :] == loss.index_shape:
            return "if the masks are RGB images, map each colour to its class index, or load them in palette mode"
    if len(loss.shape) > 2 and given == loss.shape[:-1]:
        return _MOVE_CLASSES
    if len(loss.shape) == 2 and loss.target.numel() == loss.shape[0]:
        return "flatten the target as the scores were: `y.flatten()`"
    if view := _view_that_mixes_rows(loss):
        next_layer = "" if step.has_trained else f", and size the next layer for {math.prod(view.shape) // given[0]}"
        advice = f"the `{view.op.name}` at {view.site} mixes the rows: use `x.flatten(1)`{next_layer}"
        return edit_at(view.site, advice)
    return _hot_rows_advice(step, loss)


def _view_that_mixes_rows(loss: Loss) -> Origin | None:
    """The `view` or `reshape` that flattened a batch of images into the wrong number of rows."""
    for view in ancestry([loss.predicted]) if loss.target.ndim else ():
        is_of_images = view.op.name in ("view", "reshape") and len(view.parents[0].shape) == 4 and len(view.shape) == 2
        if is_of_images and view.parents[0].shape[0] == loss.target.shape[0] != view.shape[0] == loss.shape[0]:
            return view
    return None


def _hot_rows_advice(step: Step, loss: Loss) -> str:
    """Advice for a target of one-hot or multi-hot rows that was reshaped, or else the generic advice."""
    field = step.origins.field_behind(loss.wanted)
    has_hot_rows = field and field.origin.shape[1:][-1:] == (loss.classes,) and values.is_binary(loss.target)
    if field and has_hot_rows and loss.target.numel() == math.prod(loss.index_shape) * field.origin.shape[-1]:
        several = step.advice("use-multi-label-loss", "use `nn.BCEWithLogitsLoss` with float targets", loss.call.site)
        one = step.advice("target-indices", "pass the indices: `y.argmax(-1)`", dim=-1)
        return either(("the rows are one-hot", one), ("a row can have several classes", several))
    return MATCH_SHAPES


@on_call(When.AFTER, CLASS_LOSSES - {"linear_cross_entropy"}, codes=TARGET_SHAPE, hides="target-range")
def flag_classes_last(step: Step, call: Call) -> Iterator[Finding | IfTrained]:
    loss = step.loss(call)
    if loss is None:
        return
    if _is_lone_row(loss):
        if fails_in_backward(call.function, (2,), torch.float32, torch.int64):
            yield IfTrained(
                shape_finding(step, loss, f"{loss.label} needs ()", _KEEP_BATCH, "this fails only in backward")
            )
    elif _classes_come_last(loss):
        note = f"the scores of shape {loss.shape} come from a linear layer, whose outputs are in the last dimension"
        yield shape_finding(
            step, loss, f"{loss.label} reads dimension 1 as the classes", _MOVE_CLASSES, note, "warning"
        )


def _classes_come_last(loss: Loss) -> bool:
    """Whether the scores are (batch, tokens, classes), which fits by chance if tokens and classes are as many."""
    if len(loss.shape) < 3 or loss.predicted.maker(KEEPS_LAYOUT | LOG_SOFTMAXES).op.name != "linear":
        return False
    if loss.takes_probabilities:
        sums = [values.span(loss.target.sum(dim)) for dim in (1, -1)]
        is_normalised = [abs(low - 1) < 0.02 and abs(high - 1) < 0.02 for low, high in sums]
        return is_normalised == [False, True]
    return loss.shape[1] == loss.shape[-1]
