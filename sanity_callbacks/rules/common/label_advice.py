"""Advice on labels that the head has no output for."""

from typing import NamedTuple

from sanity_callbacks.crash.history import History
from sanity_callbacks.introspect.sites import Site
from sanity_callbacks.observe.origins import Origin
from sanity_callbacks.ops.heads import head_of, head_width
from sanity_callbacks.plugin import Step
from sanity_callbacks.render import counted
from sanity_callbacks.step import libraries

_FROM_NAN = (-(2**63), -(2**31))
_MOST_SIGNED_CLASSES = 5  # as in a scale of sentiments
_BY_CHANCE = 0.01  # a class that is missing less often than this is taken not to exist


class Limits(NamedTuple):
    """The labels that a call accepts."""

    classes: int
    ignore_index: int | None = None
    prediction: Origin | None = None
    takes_ignore_index: bool = False
    taker: str = "the loss"
    has_ignored_labels: bool = False
    greatest: float | None = None  # of the labels


def is_padding(value: int) -> bool:
    return value < 0 or value == 255


def either(*choices: tuple[str, str]) -> str:
    """Join the choices as "if `condition`, `edit`; if ...", leaving out those that have no edit."""
    return "; ".join(f"if {condition}, {edit}" for condition, edit in choices if edit)


def head_name(step: Step, prediction: Origin | None) -> str:
    head = head_of(prediction)
    name = step.names.layer(head.site.layer) if head else None
    return f"the head `{name}`" if name else "the head"


def widen_head(step: Step, site: Site | None, prediction: Origin | None, count: int) -> str:
    """Advise giving the head `count` outputs. If no head was seen, the loss's `site` shows whose model it is."""
    head, name = head_of(prediction), head_name(step, prediction)
    if head and prediction and head_width(head) not in prediction.shape:  # its scores were regrouped, as choices are
        return ""
    return step.advice(
        "widen-head", f"give {name} {counted(count, 'output')}", head.site if head else site, count=count, head=name
    )


def range_advice(step: Step, site: Site | None, bad: list[int], least: float, total: int, limits: Limits) -> str:
    """Advise how to fix the out-of-range labels in `bad`. `least` is the minimum of all `total` labels."""
    classes, count = limits.classes, bad[-1] + 1
    is_vocabulary = _scores_tokens(step, site, limits)
    if bad == [255] and classes == 2:
        return "if 255 marks the foreground, divide the mask by 255; if it marks void pixels, ignore it in the loss"
    if len(bad) == 1 and is_padding(bad[0]) and not (is_vocabulary and bad[0] == classes):
        return _unlabelled_advice(step, bad[0], limits) or _padding_advice(step, site, bad[0], limits)
    as_codes = ("the labels are codes", f"map them to 0 to {classes - 1}")
    if bad[0] < 0:
        return either(as_codes, ("they are mistakes", "correct those rows"))
    are_more = "tokens were added" if is_vocabulary else f"there are {count} classes"
    widen = (are_more, widen_head(step, site, limits.prediction, count))
    # Among this many labels that count from 1, the least is not far above 1.
    may_count_from_one = bad == [classes] and 1 <= least <= 1 + 3 * classes / total and not is_vocabulary
    if may_count_from_one and classes not in step.state(History).counted_from_zero:
        subtract = ("labels count from 1", step.data_advice("subtract-one", "subtract 1 in {data}"))
        may_lack_zero = (classes / count) ** total > _BY_CHANCE and (step.may_train or not step.has_trained)
        return either(subtract, widen) if may_lack_zero else either(subtract)
    if bad[-1] >= 2 * classes and not is_vocabulary:
        return either(widen, as_codes)
    return f"{either(widen)}; otherwise correct those rows" if widen[1] else "correct those rows"


def _unlabelled_advice(step: Step, value: int, limits: Limits) -> str | None:
    """Advice for a value that marks missing labels, where ignoring it would hide them or leave no label."""
    if value in _FROM_NAN:
        return "that is what a cast makes of NaN: drop the rows whose label is missing"
    if value == limits.greatest == -1 and not step.may_train:
        return "if this split has no labels, as many test splits have not, evaluate on one that has"
    return None


def _padding_advice(step: Step, site: Site | None, value: int, limits: Limits) -> str:
    is_in_a_library = site is not None and site.is_in_a_library and limits.taker == "the loss"
    if not limits.takes_ignore_index:
        edit = "take those entries out of the data" if is_in_a_library else "mask those entries out first"
        return f"if {value} marks padding or void, {edit}: this call ignores no label"
    edit = f"pass `ignore_index={value}` to {limits.taker}"
    edit = step.advice("ignore-label", edit, value=value) if limits.taker == "the loss" else edit
    if limits.ignore_index is not None:  # only one value can be ignored
        replace = f"replace it with {limits.ignore_index}, the `ignore_index` of {limits.taker}"
        is_chosen = limits.ignore_index != -100
        if is_in_a_library or limits.has_ignored_labels or (is_chosen and step.has_trained):
            edit = replace
        elif is_chosen:
            edit = f"{replace}, or {edit}"
    shift = ""  # to ignore -1 would then drop a whole class
    if value == -1 and limits.greatest is not None and limits.classes <= _MOST_SIGNED_CLASSES:
        if limits.classes == 2 and limits.greatest == 1:
            shift = "if the classes are -1 and 1, use `(y + 1) // 2`; "
        elif limits.greatest <= limits.classes - 2:
            shift = "if the classes count from -1, add 1; "
    return f"{shift}if {value} marks padding or unlabelled rows, {edit}"


def _scores_tokens(step: Step, site: Site | None, limits: Limits) -> bool:
    """Whether the head scores a vocabulary. A matching embedding alone is weak proof: BERT has 2 token types."""
    head = head_of(limits.prediction)
    if (place := head.site if head else site) and (task := libraries.task_at(place, step.modules)):
        return task in (libraries.TOKENS, libraries.CHARACTERS)
    is_for_each_token = head is not None and len(head.shape) > 2 and limits.classes > 2
    return is_for_each_token and any(getattr(layer, "num_embeddings", 0) == limits.classes for layer in step.modules)
