"""Words for a target whose shape does not fit the prediction."""

from sanity_callbacks.observe.origins import CASTS, COPIES, MOVES
from sanity_callbacks.ops import values
from sanity_callbacks.ops.heads import head_of
from sanity_callbacks.ops.losses import CLASS_LOSSES, Loss
from sanity_callbacks.plugin import Finding, Step
from sanity_callbacks.report import Severity
from sanity_callbacks.rules.common.label_advice import either, widen_head
from sanity_callbacks.rules.common.wording import MATCH_SHAPES, target_name

KEEPS_LAYOUT = MOVES | CASTS | COPIES


def same_shape_advice(step: Step, loss: Loss) -> str:
    if loss.target.numel() == loss.prediction.numel():
        y = "y.to_numpy()" if hasattr(step.info.data[1], "to_numpy") else "y"  # a Series has no `reshape`
        shape = ", ".join(map(str, (-1, *loss.shape[1:])))
        default = "give the target the prediction's shape: `y.view_as(prediction)`"
        return step.advice("reshape-target", default, array=y, shape=shape)
    if tuple(loss.target.shape) == loss.shape[:1] and len(loss.shape) == 2 and values.is_whole(loss.target):
        edit = step.advice("use-class-loss", "use `nn.CrossEntropyLoss` with int64 labels", loss.call.site)
        return either(("the target holds class indices", edit))
    if (
        len(loss.shape) == 2
        and loss.target.ndim in (1, 2)
        and len(loss.target) == loss.shape[0]
        and not step.has_trained
    ):
        width = loss.target.numel() // len(loss.target)
        widen = widen_head(step, loss.call.site, loss.predicted, width) if head_of(loss.predicted) else ""
        return either(("the target is right", widen)) or MATCH_SHAPES
    return MATCH_SHAPES


def shape_finding(
    step: Step, loss: Loss, need: str, advice: str, note: str | None = None, severity: Severity = "error"
) -> Finding:
    if note is None and loss.name in CLASS_LOSSES:
        note = f"the scores have shape {loss.shape}, and dimension {loss.class_dim} is read as the classes"
    message = f"{target_name(step, loss)} has shape {tuple(loss.target.shape)}, but {need}"
    field = step.origins.field_behind(loss.wanted)
    is_reshaped = field is not None and field.origin.shape != tuple(loss.target.shape)
    notes = [note, f"in the batch it has shape {field.origin.shape}" if field and is_reshaped else None]
    if is_reshaped and loss.call.site.is_in_a_library:  # whose scores are flattened, and so hide the input's shape
        inputs = [one for one in step.origins.fields if one.origin.fields & loss.predicted.fields and one is not field]
        notes += [f"the scores come from `{one.name}` of shape {one.origin.shape}" for one in inputs[:1]]
    return step.finding("target-shape", loss.call.site, message, advice, notes, severity)
