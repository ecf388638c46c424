"""Findings and advice that several rules give, so that no rule has to import another."""

from types import FrameType
from typing import Any

from sanity_callbacks.authors import module_of
from sanity_callbacks.contract.requirements import DECLARED, Breach
from sanity_callbacks.introspect.sites import Site, outward
from sanity_callbacks.observe.origins import Origin
from sanity_callbacks.ops import values
from sanity_callbacks.ops.losses import Loss
from sanity_callbacks.ops.values import Outliers, dtype_name
from sanity_callbacks.plugin import Finding, Step
from sanity_callbacks.render import counted
from sanity_callbacks.report import Severity
from sanity_callbacks.rules.common.label_advice import Limits, either, range_advice, widen_head

BUILD_ONCE = "build the layer once, in `__init__`, and assign it to an attribute"
DROP_LAST = "pass `drop_last=True` to the training loader"
ENCODE_NAMES = "encode the class names as integers first: `y = LabelEncoder().fit_transform(y)`"
FILL_OR_DROP = "drop or fill the missing values in the data, for example with `nan_to_num`"
MAKE_ROOM = "if these ids are right, make room for at least {}; ids count from 0"
MATCH_SHAPES = "make the model's output and the target describe the same rows, in the same layout"
REGISTER_LAYERS = (
    "hold the module in an `nn.ModuleList`, `nn.ModuleDict` or `nn.ParameterList`, which the model knows of"
)
TENSOR_IN_THE_DATASET = "return it from the dataset as a tensor: of a list, the loader makes one tensor for each place"


def non_finite_advice(has_nan: bool, is_target: bool) -> str:
    """Advise how to clean the data. `nan_to_num` would invent a target, and turns inf into a value that overflows."""
    if not has_nan:
        return "drop those rows, or fix what gave inf as the data was prepared, such as a log or a division by 0"
    return "drop the rows whose target is missing, or mask them out before the loss" if is_target else FILL_OR_DROP


def before_training(edit: str) -> str:
    """Make an edit conditional, for a validation before any training: the model or this data may be at fault."""
    return f"if the training data has this shape too, {edit}; otherwise prepare the validation data in the same way"


def edit_at(site: Site, advice: str) -> str:
    """Return the advice only if the user can edit this call, as they cannot in a library or the framework."""
    return advice if site.is_editable else ""


def target_name(step: Step, loss: Loss) -> str:
    return step.describe(loss.wanted, "the target", loss.call.frame)


def disagreement(step: Step, site: Site, prediction: Origin | None, width: int, other: str, count: int) -> Finding:
    """Build a `num-classes` finding. Once trained, a head is resized only to match the declared `num_classes`."""
    is_settled = step.has_trained and count != step.settings.num_classes
    widen = "" if is_settled else widen_head(step, site, prediction, count)
    advice = either((f"there are {count} classes", widen), (f"there are {width}", "correct the other count"))
    return step.finding(
        "num-classes",
        site,
        f"the model scores {width} classes, but {other} {count}",
        advice if widen else f"make the other count {width}",
        cause=(width, count),
    )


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
    ignored = f", and {limits.ignore_index} is ignored" if limits.ignore_index not in (None, -100) else ""
    bound = bound or f"the model scores {counted(classes, 'class', 'classes')}"
    return step.finding(
        "label-range",
        site,
        f"target contains {values.named(found.values, 'class', 'classes')}, but {bound}",
        range_advice(step, site, found.values, found.span.low, found.total, limits._replace(greatest=found.span.high)),
        [f"{name} spans {found.span}; valid classes are 0 to {classes - 1}{ignored}", found.note("labels")],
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
    if breach.requirement.label == DECLARED:
        return "the loss was not seen, and may not check them"
    call = f"`{breach.requirement.label}`"
    return f"{call} would fail on reaching such a row" if breach.store else f"{call} failed because of this"


def is_in_a_pipeline(frame: FrameType | None) -> bool:
    """Whether the data comes from an earlier step of scikit-learn's, so that an edit of `X` would not reach it."""
    return any(module_of(caller) == "sklearn.pipeline" for caller in outward(frame))
