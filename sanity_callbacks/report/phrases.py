"""Words that the summary line and the table share."""

import math

from sanity_callbacks import render
from sanity_callbacks.report.contents import Contents
from sanity_callbacks.report.facts import LossFacts


def value_range(low: float | None, high: float | None) -> str:
    if low is None or high is None:
        return ""
    if math.isnan(low) or math.isnan(high):
        return "holds NaN"
    return f"all {render.number(low)}" if low == high else f"{render.number(low)} to {render.number(high)}"


def loss_value(value: float) -> str:
    """Format a loss with two decimals, like the chance level, unless that would hide the value or be long."""
    if math.isnan(value):
        return "NaN"
    return f"{value:.2f}" if value == 0 or 0.01 <= abs(value) < 1e6 else f"{value:.2g}"


def against_chance(loss: LossFacts) -> str:
    """The loss beside its chance level, as in "1.41 (chance 1.39)"."""
    if loss.chance is not None and loss.mean is not None:
        return f"{loss_value(loss.mean)} for each label (chance {loss.chance:.2f})"
    value = "" if loss.value is None else loss_value(loss.value)
    if loss.chance is None:
        return value
    each = "" if loss.reduction == "mean" else " for each label"
    summed = " summed" if loss.reduction == "sum" else ""
    chance = f"chance {loss.chance:.2f}{each}"
    return f"{value}{summed} ({chance})" if value else chance


def labels_against_classes(loss: LossFacts) -> str:
    """The labels' range beside the number of classes, as in "labels 0 to 3 for 4 classes"."""
    classes = "" if loss.classes is None else render.counted(loss.classes, "class", "classes")
    labels = value_range(loss.low, loss.high)
    return f"labels {labels} for {classes}" if labels else classes


def ignored(report: Contents, with_codes: bool = True) -> str:
    """What was ignored, as in "1 ignored finding (wrong-mode), 1 ignored rule (non-finite)"."""
    kinds = (
        (sum(report.ignored_findings.values()), "ignored finding", list(report.ignored_findings)),
        (len(report.ignored_rules), "ignored rule", report.ignored_rules),
    )
    return ", ".join(
        render.counted(count, noun) + (f" ({', '.join(codes)})" if with_codes else "")
        for count, noun, codes in kinds
        if count
    )
