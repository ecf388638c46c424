"""The head's width disagrees with something else that counts the classes."""

from collections.abc import Iterator

from torch import Tensor

from sanity_callbacks import values
from sanity_callbacks.observe.calls import CONVOLUTIONS, Call
from sanity_callbacks.observe.origins import SAME_VALUES, Origin, ancestry
from sanity_callbacks.observe.sites import Site
from sanity_callbacks.report import Finding
from sanity_callbacks.rules.losses import (
    BINARY_LOSSES,
    CLASS_LOSSES,
    CROSS_ENTROPIES,
    LOG_SOFTMAXES,
    SCORING_LAYERS,
    SIGMOIDS,
    SOFTMAXES,
    Loss,
    loss_of,
    target_name,
)
from sanity_callbacks.rules.registry import Rule, When, on_call, on_step, register
from sanity_callbacks.rules.step import Step

NUM_CLASSES = register(
    Rule(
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
)

_TO_HEAD = (
    SAME_VALUES | SOFTMAXES | LOG_SOFTMAXES | SIGMOIDS | {"getitem", "log", "add", "mul", "div", "mean", "dropout"}
)


def head_of(prediction: Origin) -> Origin | None:
    maker = prediction.maker(_TO_HEAD)
    return maker if maker.op.name in SCORING_LAYERS else None


def head_width(head: Origin) -> int:
    return head.shape[1 if head.op.name in CONVOLUTIONS and len(head.shape) > 1 else -1]


def head_name(step: Step, prediction: Origin | None) -> str:
    head = head_of(prediction) if prediction else None
    name = step.names.layer(head.site.layer) if head else None
    return f"the head `{name}`" if name else "the head"


def disagreement(step: Step, site: Site, prediction: Origin | None, width: int, other: str, count: int) -> Finding:
    head = head_name(step, prediction)
    return step.finding(
        NUM_CLASSES,
        site,
        f"the model scores {width} classes, but {other} {count}",
        f"if there are {count} classes, give {head} {count} outputs; if there are {width}, correct the other count",
        cause=(width, count),
    )


def has_one_logit(loss: Loss) -> bool:
    head = head_of(loss.scores) if loss.scores else None
    if loss.name not in CLASS_LOSSES or head is None:
        return False
    if len(loss.shape) > 1:
        return loss.classes == 1 and head_width(head) == 1
    if head.shape[-1:] != (1,) or not loss.has_scores_shape:
        return False
    # Scores for a list of candidates are ranked with a softmax over the list, against a target that sums to 1.
    return not loss.takes_probabilities or abs(values.span(loss.target.sum()).low - 1) > 0.02


def has_other_width(loss: Loss) -> bool:
    """Rows of class probabilities, as many as there are rows of scores, but of another width."""
    shape = loss.target.shape
    is_table = loss.name in CROSS_ENTROPIES and loss.target.is_floating_point() and len(shape) == len(loss.shape) == 2
    return is_table and shape[0] == loss.shape[0] and shape[1] not in (1, loss.classes)


def one_logit(step: Step, loss: Loss) -> Finding:
    return step.finding(
        NUM_CLASSES,
        loss.call.site,
        f"{head_name(step, loss.predicted)} gives 1 score for each row, but {loss.label} needs one for each class",
        "give the head one output for each class, 2 for a binary task; or keep 1 and use `nn.BCEWithLogitsLoss`",
    )


@on_call(When.FAILED, CLASS_LOSSES)
@on_call(When.AFTER, CLASS_LOSSES)
def check_class_count(step: Step, call: Call) -> Iterator[Finding]:
    loss = loss_of(step, call)
    if loss is None or loss.classes is None or loss.is_reversed or not loss.prediction.is_floating_point():
        return
    weight = call.get("weight")
    if has_one_logit(loss):
        yield one_logit(step, loss)
    elif call.error and has_other_width(loss):
        other = f"the rows of {target_name(step, loss)} have"
        yield disagreement(step, call.site, loss.scores, loss.classes, other, loss.target.shape[1])
    elif (
        isinstance(weight, Tensor)
        and weight.numel() != loss.classes
        and (loss.has_index_shape or loss.has_scores_shape)
    ):
        yield disagreement(step, call.site, loss.scores, loss.classes, "the class weights are for", weight.numel())


@on_call(When.FAILED, ("binary_cross_entropy_with_logits",))
def explain_positive_weights(step: Step, call: Call) -> Iterator[Finding]:
    loss, weight = loss_of(step, call), call.get("pos_weight")
    if loss and loss.has_scores_shape and isinstance(weight, Tensor) and weight.ndim == 1 and loss.shape:
        width = loss.shape[-1] if len(loss.shape) > 1 else 1
        if len(weight) not in (1, width) and call.error_mentions("size", "shape"):
            yield disagreement(step, call.site, loss.predicted, width, "`pos_weight` is for", len(weight))


@on_step(When.END)
def check_declared_count(step: Step) -> Iterator[Finding]:
    declared = step.settings.num_classes
    # A fit is judged by its training step: validation may use only some of the heads.
    if declared is None or step.is_validation_of_a_fit:
        return
    heads = [loss for loss in step.losses if loss.classes is not None]
    widths = {loss.classes for loss in heads} | {use.classes for use in step.label_uses}
    widths |= {loss.classes - 1 for loss in heads if loss.name == "ctc_loss" and loss.classes}
    for loss in step.losses:
        if loss.name in BINARY_LOSSES:
            outputs = set(loss.prediction.shape[1:] or (1,))
            widths |= outputs | ({2} if 1 in outputs else set())
    if declared in widths or declared in _head_widths(step):
        return
    if heads:
        site, prediction, width = heads[0].site, heads[0].prediction, heads[0].classes
    elif step.label_uses:
        site, prediction, width = step.label_uses[0].site, None, step.label_uses[0].classes
    else:
        return
    yield disagreement(step, site, prediction, width or 0, "`num_classes` is", declared)


def _head_widths(step: Step) -> set[int]:
    """Of the scoring layers that feed no other. A loss that is written by hand shows no width of its own."""
    last = [*step.trained_losses, *(loss.result for loss in step.losses)]
    later = list(ancestry(last, lambda origin: origin.op.name not in SCORING_LAYERS))
    return {head_width(parent) for origin in later for parent in origin.parents if parent.op.name in SCORING_LAYERS}
