"""A first batch whose numbers look odd at a glance, and are right in some projects."""

from collections.abc import Iterator

from sanity_callbacks.observe.ops import NORMS, WEIGHTED
from sanity_callbacks.observe.origins import SAME_VALUES, Origin, ancestry
from sanity_callbacks.ops.losses import BINARY_LOSSES
from sanity_callbacks.plugin import Finding, Step, When, on_step, register
from sanity_callbacks.render import counted, number
from sanity_callbacks.report import phrases
from sanity_callbacks.report.facts import LossFacts, TensorFacts
from sanity_callbacks.step.record import SeenLoss
from sanity_callbacks.step.summary_facts import FirstValues

UNSCALED_INPUT = register(
    "unscaled-input",
    "The first loss is many times chance, and an input has large values.",
    "Pixels of 0 to 255, or a column that was never scaled, reach the first layer as they are. This is a remark, "
    "since such a model can still learn.",
    ("The first losses are in the tens or hundreds.",),
    setup="x.mul_(100)",
    failing="F.cross_entropy(model(x), y).backward()",
    fixed="F.cross_entropy(model(x / x.std()), y).backward()",
    quiet_for="Summed losses, resumed runs, and inputs that the model scales itself.",
)
ONE_CLASS = register(
    "one-class",
    "All training labels are of one class.",
    "Masks were divided by 255 and cast back to integers, a filter kept one class, or sorted rows were split "
    "without a shuffle. This is a remark, since a rare class can be missing from a batch by chance.",
    ("The loss falls to 0 at once, and the accuracy is perfect.",),
    setup="masks, y = y * 85, y * 85 // 256",
    failing="F.cross_entropy(model(x), y).backward()",
    fixed="F.cross_entropy(model(x), masks // 85).backward()",
    quiet_for="Sorted rows whose split holds other classes, small batches, and constant targets that the step makes.",
)

_TIMES_CHANCE, _LARGE_VALUE = 4, 16
_MANY_ROWS, _MANY_MASKS, _MANY_FLAGS = 16, 4, 128  # a mask holds many labels, and a binary one is often rare
_FIRST_LAYERS = WEIGHTED | {"matmul", "mm", "addmm"}
_UNSCALED = SAME_VALUES | {
    "getitem",
    "cat",
    "pad",
    "dropout",
    "interpolate",
    "max_pool2d",
    "avg_pool2d",
    "adaptive_avg_pool2d",
}


def _trained_losses(step: Step) -> list[SeenLoss]:
    known = step.state(FirstValues).losses
    return [loss for loss in step.record.backpropagated_losses() if loss.result in known] if known else []


@on_step(When.END, codes=UNSCALED_INPUT, is_fallback=True)
def mention_unscaled_input(step: Step) -> Iterator[Finding]:
    for loss in () if step.info.is_resumed else _trained_losses(step):
        facts = step.state(FirstValues).losses[loss.result]
        is_inflated = loss.is_weighted and not (loss.classes and loss.reduction == "mean")  # by its weights
        value, chance = None if is_inflated else facts.per_label, facts.chance
        if value and chance and value >= _TIMES_CHANCE * chance and (given := _large_input(step, loss)):
            yield step.finding(
                UNSCALED_INPUT,
                loss.site,
                f"the first loss is {phrases.loss_value(value)}, {value / chance:.0f} times chance, and `{given.name}` "
                f"reaches the first layer with values from {phrases.value_range(given.low, given.high)}",
                "if the input is meant to be scaled, divide pixels by 255 or standardize the columns",
                severity="remark",
                cause="input",
            )


def _large_input(step: Step, loss: SeenLoss) -> TensorFacts | None:
    """A tensor of the batch that has large values, and reaches a layer behind this loss with no arithmetic between."""
    fields = step.state(FirstValues).fields.items()
    large = {one: facts for one, facts in fields if max(abs(facts.low or 0), abs(facts.high or 0)) >= _LARGE_VALUE}
    behind = list(ancestry([loss.prediction])) if large else []
    normalized = {origin.parents[0] for origin in behind if _normalizes(origin)}
    for layer in (origin for origin in behind if origin.op.name in _FIRST_LAYERS and origin not in normalized):
        passed = ancestry(layer.parents[:2], lambda origin: origin in large or origin.op.name in _UNSCALED)
        if found := next((large[origin] for origin in passed if origin in large), None):
            return found
    return None


def _normalizes(origin: Origin) -> bool:
    """Whether the call removes its input's scale. Batch norm in eval mode applies statistics of other data."""
    return origin.op.name in NORMS and (origin.op.name != "batch_norm" or getattr(origin.site.layer, "training", True))


@on_step(When.END, codes=ONE_CLASS, is_fallback=True)
def mention_one_class(step: Step) -> Iterator[Finding]:
    read = step.state(FirstValues)
    for loss in _trained_losses(step):
        if (field := step.origins.field_behind(loss.target)) is None or not field.origin.shape:
            continue
        if loss.name not in BINARY_LOSSES:
            facts: TensorFacts | LossFacts | None = read.losses[loss.result]
        else:  # whose target's range is not read, so it has to be the field itself
            facts = read.fields.get(loss.target.maker())
        has_other_rows = any(
            other.name == loss.name and other.target.fields != loss.target.fields for other in step.record.losses
        )
        if facts is None or facts.low is None or facts.low != facts.high or has_other_rows:
            continue
        shape, stored = field.origin.shape, read.stored_counts.get(field.origin.fields, {})
        counts = {label: count for label, count in stored.items() if label != loss.ignore_index}
        many = _MANY_MASKS if len(shape) > 2 else _MANY_ROWS if (loss.classes or 0) > 2 else _MANY_FLAGS
        if len(counts) == 1 and sum(counts.values()) >= _MANY_ROWS:
            subject = f"all {sum(counts.values()):,} stored labels of `{field.name}`"
        elif not counts and shape[0] >= many:
            subject = f"in the first batch of {counted(shape[0], 'row')}, all labels of `{field.name}`"
        else:
            continue
        scored = f", and the model scores {loss.classes} classes" if loss.classes else ""
        advice = "if there should be others, look at how the labels are scaled, filtered and split"
        message = f"{subject} are {number(facts.low)}{scored}"
        yield step.finding(ONE_CLASS, loss.site, message, advice, severity="remark", cause=field.name)
