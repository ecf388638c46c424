"""The head's width disagrees with another count of the classes."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from sanity_callbacks.contract.view import Contract
from sanity_callbacks.observe.origins import ancestry
from sanity_callbacks.ops import values
from sanity_callbacks.ops.heads import SCORING_LAYERS, head_of, head_width
from sanity_callbacks.ops.losses import BINARY_LOSSES, CLASS_LOSSES, CROSS_ENTROPIES, Loss
from sanity_callbacks.plugin import Call, Finding, Step, When, on_call, on_step, register
from sanity_callbacks.rules.common.label_advice import head_name
from sanity_callbacks.rules.common.wording import disagreement, target_name

NUM_CLASSES = register(
    "num-classes",
    "The head's width disagrees with the number of classes.",
    "The head is not as wide as the declared `num_classes`, the class weights or a metric. One logit into "
    "cross-entropy is a case of this: its softmax is always 1, so the loss is always 0.",
    (
        "weight tensor should be defined either for all 4 classes or no classes",
        "If `preds` have one dimension more than `target`, `preds.shape[1]` should be equal to number of classes",
    ),
    failing="F.cross_entropy(model(x), y, weight=torch.ones(3))",
    fixed="F.cross_entropy(model(x), y, weight=torch.ones(4))",
    quiet_for="Extra heads when one head matches, CTC's blank, and a head that is wider than the labels seen.",
)


def _has_one_logit(loss: Loss) -> bool:
    head = head_of(loss.scores)
    if head is None:
        return False
    if len(loss.shape) > 1:
        return loss.classes == 1 and head_width(head) == 1
    if head.shape[-1:] != (1,) or not loss.has_scores_shape:
        return False
    # Scores for a list of candidates are ranked with a softmax over the list, against a target that sums to 1.
    return not loss.takes_probabilities or abs(values.span(loss.target.sum()).low - 1) > 0.02


def _has_other_width(loss: Loss) -> bool:
    """Whether the target has a row of class probabilities for each row of scores, but of a different width."""
    shape = loss.target.shape
    is_table = loss.name in CROSS_ENTROPIES and loss.target.is_floating_point() and len(shape) == len(loss.shape) == 2
    return is_table and shape[0] == loss.shape[0] and shape[1] not in (1, loss.classes)


def _one_logit(step: Step, loss: Loss) -> Finding:
    advice = "give the head one output for each class, 2 for a binary task; or keep 1 and use `nn.BCEWithLogitsLoss`"
    return step.finding(
        NUM_CLASSES,
        loss.call.site,
        f"{head_name(step, loss.predicted)} gives 1 score for each row, but {loss.label} needs one for each class",
        step.advice("two-outputs", advice, loss.call.site),
    )


def _class_loss(step: Step, call: Call) -> Loss | None:
    loss = step.loss(call)
    is_usable = loss and loss.classes is not None and not loss.is_reversed and loss.prediction.is_floating_point()
    return loss if is_usable else None


@on_call(When.FAILED, CLASS_LOSSES, codes=NUM_CLASSES, hides=("label-range", "target-shape"))
@on_call(When.AFTER, CLASS_LOSSES, codes=NUM_CLASSES, hides="target-range")
def check_one_logit(step: Step, call: Call) -> Iterator[Finding]:
    if (loss := _class_loss(step, call)) and _has_one_logit(loss):
        yield _one_logit(step, loss)


@on_call(When.GUARD, CLASS_LOSSES, codes=NUM_CLASSES, hides="label-range")
def guard_one_logit(step: Step, call: Call) -> Iterator[Finding]:
    loss = _class_loss(step, call)
    if loss and loss.has_index_shape and _has_one_logit(loss) and values.outliers(loss.target, 0, 1, loss.ignore_index):
        yield _one_logit(step, loss)


@on_call(When.FAILED, CLASS_LOSSES, codes=NUM_CLASSES, hides="target-shape")
def explain_rows_of_another_width(step: Step, call: Call) -> Iterator[Finding]:
    if (loss := _class_loss(step, call)) and loss.classes and _has_other_width(loss) and not _has_one_logit(loss):
        other = f"the rows of {target_name(step, loss)} have"
        finding = disagreement(step, call.site, loss.scores, loss.classes, other, loss.target.shape[1])
        if loss.wanted.maker().op.name == "one_hot" and loss.target.shape[1] < loss.classes:
            finding = replace(finding, help=f"pass `num_classes={loss.classes}` to `one_hot`")
        yield finding


@on_call(When.FAILED, CLASS_LOSSES, codes=NUM_CLASSES)
def explain_class_weights(step: Step, call: Call) -> Iterator[Finding]:
    loss, weight = _class_loss(step, call), call.get("weight")
    if loss is None or not loss.classes or not isinstance(weight, Tensor) or _has_one_logit(loss):
        return
    if weight.numel() != loss.classes and (loss.has_index_shape or loss.has_scores_shape):
        yield disagreement(step, call.site, loss.scores, loss.classes, "the class weights are for", weight.numel())


@on_call(When.FAILED, ("binary_cross_entropy_with_logits",), codes=NUM_CLASSES)
def explain_positive_weights(step: Step, call: Call) -> Iterator[Finding]:
    loss, weight = step.loss(call), call.get("pos_weight")
    if loss and loss.has_scores_shape and isinstance(weight, Tensor) and weight.ndim == 1 and loss.shape:
        width = loss.shape[-1] if len(loss.shape) > 1 else 1
        if len(weight) not in (1, width) and call.error_mentions("size", "shape"):
            yield disagreement(step, call.site, loss.predicted, width, "`pos_weight` is for", len(weight))


@on_step(When.END, codes=NUM_CLASSES)
def check_declared_count(step: Step) -> Iterator[Finding]:
    declared = step.settings.num_classes
    # In a fit, only the training step is checked: validation may use only some of the heads.
    if declared is None or step.is_validation_of_a_fit:
        return
    required = step.state(Contract).on_labels
    heads = [loss for loss in step.record.losses if loss.classes is not None]
    widths = {loss.classes for loss in heads} | {labels.size for labels in required}
    widths |= {loss.classes - 1 for loss in heads if loss.name == "ctc_loss" and loss.classes}
    for loss in step.record.losses:
        if loss.name in BINARY_LOSSES:
            outputs = set(loss.prediction.shape[1:] or (1,))
            widths |= outputs | ({2} if 1 in outputs else set())
    if declared in widths or declared in _head_widths(step):
        return
    if heads:
        site, prediction, width = heads[0].site, heads[0].prediction, heads[0].classes
    elif required:
        site, prediction, width = required[0].site, None, required[0].size
    else:
        return
    yield disagreement(step, site, prediction, width or 0, "`num_classes` is", declared)


def _head_widths(step: Step) -> set[int]:
    """The widths of the final scoring layers. A hand-written loss shows no width of its own."""
    later = list(ancestry(step.record.results, lambda origin: origin.op.name not in SCORING_LAYERS))
    return {head_width(parent) for origin in later for parent in origin.parents if parent.op.name in SCORING_LAYERS}
