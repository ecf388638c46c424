"""Findings and advice that several rules give, so that no rule has to import another."""

from typing import Any, NamedTuple

from sanity_callbacks.checking.step import Step
from sanity_callbacks.facts import values
from sanity_callbacks.facts.contract import Breach
from sanity_callbacks.facts.heads import head_of
from sanity_callbacks.facts.losses import Loss
from sanity_callbacks.facts.values import Outliers, dtype_name
from sanity_callbacks.observe.origins import Origin
from sanity_callbacks.observe.sites import Site
from sanity_callbacks.render import counted
from sanity_callbacks.report import Finding, Severity

BUILD_ONCE = "build the layer once, in `__init__`, and assign it to an attribute"
DROP_LAST = "pass `drop_last=True` to the training loader"
ENCODE_NAMES = "encode the class names as integers first: `y = LabelEncoder().fit_transform(y)`"
FILL_OR_DROP = "drop or fill the missing values in the data, for example with `nan_to_num`"
MATCH_SHAPES = "make the model's output and the target describe the same rows, in the same layout"
REGISTER_LAYERS = (
    "hold the module in an `nn.ModuleList`, `nn.ModuleDict` or `nn.ParameterList`, which the model knows of"
)


def split_name(stage: str) -> str:
    """As in "the training data"."""
    return {"train": "training", "predict": "prediction"}.get(stage, stage)


def target_name(step: Step, loss: Loss) -> str:
    return step.describe(loss.wanted, "the target", loss.call.frame)


def head_name(step: Step, prediction: Origin | None) -> str:
    head = head_of(prediction)
    name = step.names.layer(head.site.layer) if head else None
    return f"the head `{name}`" if name else "the head"


def widen_head(step: Step, site: Site | None, prediction: Origin | None, count: int, edit: str = "widen-head") -> str:
    """`site` is the loss's, which tells whose model it is when the head is out of sight."""
    head = head_of(prediction)
    default = f"give {head_name(step, prediction)} {count} outputs"
    return step.advice(edit, default, head.site if head else site, count=count)


def disagreement(step: Step, site: Site, prediction: Origin | None, width: int, other: str, count: int) -> Finding:
    edit = widen_head(step, site, prediction, count)
    return step.finding(
        "num-classes",
        site,
        f"the model scores {width} classes, but {other} {count}",
        f"if there are {count} classes, {edit}; if there are {width}, correct the other count",
        cause=(width, count),
    )


class Limits(NamedTuple):
    """What a call asks of its labels."""

    classes: int
    ignore_index: int | None = None
    prediction: Origin | None = None
    takes_ignore_index: bool = False
    taker: str = "the loss"


def is_padding(value: int) -> bool:
    return value < 0 or value == 255


def range_advice(step: Step, site: Site | None, bad: list[int], least: float, total: int, limits: Limits) -> str:
    """`least` is the least of `total` labels."""
    classes, count = limits.classes, bad[-1] + 1
    is_vocabulary = any(getattr(module, "num_embeddings", None) == classes for module in step.modules)
    if bad == [255] and classes == 2:
        return "if 255 marks the foreground, divide the mask by 255; if it marks void pixels, ignore it in the loss"
    if len(bad) == 1 and is_padding(bad[0]) and not (is_vocabulary and bad[0] == classes):
        if not limits.takes_ignore_index:
            return f"if {bad[0]} marks padding or void, mask those entries out first: this call ignores no label"
        edit = f"pass `ignore_index={bad[0]}` to {limits.taker}"
        if limits.taker == "the loss":
            edit = step.advice("ignore-label", edit, site, value=bad[0])
        return f"if {bad[0]} marks padding or unlabelled rows, {edit}"
    as_codes = f"if the labels are codes, map them to 0 to {classes - 1}"
    if bad[0] < 0:
        return f"{as_codes}; if they are mistakes, correct those rows"
    # Among this many labels that count from 1, the least is not far above 1.
    if bad == [classes] and 1 <= least <= 1 + 3 * classes / total and not is_vocabulary:
        return f"if labels count from 1, {step.advice('subtract-one', 'subtract 1 in the dataset')}"
    if is_vocabulary:
        edit = widen_head(step, site, limits.prediction, count, "widen-vocabulary")
        return f"if tokens were added, {edit}; otherwise correct those rows"
    rest = as_codes if bad[-1] >= 2 * classes else "otherwise correct those rows"
    return f"if there are {count} classes, {widen_head(step, site, limits.prediction, count)}; {rest}"


def out_of_range(
    step: Step,
    site: Site | None,
    name: str,
    found: Outliers,
    limits: Limits,
    bound: str | None = None,
    severity: Severity = "error",
) -> Finding:
    classes, declared = limits.classes, step.settings.num_classes
    if site and declared and classes < declared and found.span.low >= 0 and found.span.high < declared:
        return disagreement(step, site, limits.prediction, classes, "`num_classes` is", declared)
    at = found.first[0] if len(found.first) == 1 else found.first
    ignored = f", and {limits.ignore_index} is ignored" if limits.ignore_index not in (None, -100) else ""
    bound = bound or f"the model scores {counted(classes, 'class', 'classes')}"
    return step.finding(
        "label-range",
        site,
        f"target contains {values.named(found.values, 'class', 'classes')}, but {bound}",
        range_advice(step, site, found.values, found.span.low, found.total, limits),
        [
            f"{name} spans {found.span}; valid classes are 0 to {classes - 1}{ignored}",
            f"{found.affected} of {found.total} labels {'is' if found.affected == 1 else 'are'} affected, "
            f"first at index {at}",
        ],
        severity,
        cause=(name, classes),
    )


def not_a_tensor(step: Step, site: Site, label: str, prediction: Any) -> Finding:
    kind = type(prediction).__name__
    part = "output[key]" if hasattr(prediction, "keys") else "output[0]"
    part = "output.logits" if hasattr(prediction, "logits") else part
    advice = step.advice("pick-scores", f"pass the loss the scores alone, such as `{part}`")
    advice = "return the scores from `forward`" if prediction is None else advice
    return step.finding("prediction-dtype", site, f"the prediction given to {label} is a {kind}, not a tensor", advice)


def not_floating(step: Step, site: Site, label: str, prediction: Origin) -> Finding:
    cut = prediction
    while cut.parents and not cut.parents[0].dtype.is_floating_point:
        cut = cut.parents[0]
    return step.finding(
        "prediction-dtype",
        site,
        f"the prediction given to {label} is {dtype_name(prediction.dtype)}, but it needs floating-point scores",
        f"pass the model's output as it is, without the `{cut.op.label}`" if cut.parents else "pass the model's output",
        [f"it stopped being a float in {step.made_by(cut)}" if cut.parents else None],
    )


def consequence(breach: Breach) -> str:
    call = f"`{breach.requirement.label}`"
    return f"{call} would fail on reaching such a row" if breach.store else f"{call} has failed on that"
