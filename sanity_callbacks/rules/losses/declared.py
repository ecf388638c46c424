"""Labels that the user has pointed to with `target` and `num_classes`, checked before the step runs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sanity_callbacks.contract.view import Contract
from sanity_callbacks.introspect import containers
from sanity_callbacks.ops import values
from sanity_callbacks.ops.values import Outliers
from sanity_callbacks.plugin import Crash, Finding, Kind, Step, When, on_crash, on_step
from sanity_callbacks.report import Severity
from sanity_callbacks.rules.common.label_advice import Limits, is_padding
from sanity_callbacks.rules.common.wording import out_of_range

_CONVENTIONAL = ("1", "labels", "label", "target", "targets", "y")
_CODES = ("label-range", "num-classes")


@dataclass
class _Declared:
    """What the label check at the start of the step leaves for later checks."""

    was_checked: bool = False
    doubted: tuple[str, Outliers] | None = None  # one value out of range, which the loss may yet ignore

    def take_doubted(self) -> tuple[str, Outliers] | None:
        doubted, self.doubted = self.doubted, None
        return doubted


@on_step(When.START, codes=_CODES)
def check_declared_labels(step: Step) -> Iterator[Finding]:
    classes = step.settings.num_classes
    labels = _find_labels(step)
    if labels is None or classes is None:
        return
    tensor, name = labels
    if not values.is_whole(tensor):
        step.skip("the declared labels", f"{name} holds fractions, not class indices")
        return
    step.checks += 1
    step.state(_Declared).was_checked = True
    ignore_index = step.settings.ignore_index
    # One logit stands for two classes.
    found = values.outliers(tensor, 0, max(classes, 2), -100 if ignore_index is None else ignore_index)
    if found is None:
        return
    certain = step.settings.target is not None
    if ignore_index is None and len(found.values) == 1:
        if found.values[0] in {getattr(module, "ignore_index", None) for module in step.modules}:
            return
        if not step.info.is_compiled:  # the loss will show whether it ignores this value
            step.state(_Declared).doubted = name, found
            return
        certain = certain and found.span == (1, classes)  # as labels that count from 1 do
    yield _finding(step, name, found, "error" if certain else "warning")


@on_step(When.LOSS, codes=_CODES)
@on_step(When.END, codes=_CODES)
def settle_doubted_label(step: Step) -> Iterator[Finding]:
    if doubted := step.state(_Declared).take_doubted():
        name, found = doubted
        if found.values[0] not in {loss.ignore_index for loss in step.record.losses}:
            may_be_ignored = bool(step.record.observer.unseen) or (
                is_padding(found.values[0]) and not step.record.losses
            )
            yield _finding(step, name, found, "warning" if may_be_ignored else "error")


@on_crash(kind=Kind.PYTHON, saying="out of bounds", codes=_CODES)
def blame_doubted_label(step: Step, crash: Crash) -> Iterator[Finding]:
    """Report the out-of-range label after an out-of-bounds error: an unobserved loss did not ignore it."""
    if doubted := step.state(_Declared).take_doubted():
        yield _finding(step, doubted[0], doubted[1], "error")


@on_step(When.END, codes=_CODES)
def say_if_no_label_was_checked(step: Step) -> None:
    saw_labels = (
        step.state(_Declared).was_checked
        or step.state(Contract).on_labels
        or any(loss.classes for loss in step.record.losses)
    )
    if step.settings.num_classes and step.may_train and not saw_labels:
        why = "no loss with class indices was seen; set `target` to say where the labels are in the batch"
        if step.settings.target is None:
            step.skip("`num_classes`", why)


def _finding(step: Step, name: str, found: Outliers, severity: Severity) -> Finding:
    classes = step.settings.num_classes or 0
    limits = Limits(classes, step.settings.ignore_index, takes_ignore_index=True)
    return out_of_range(step, None, name, found, limits, f"`num_classes` is {classes}", severity)


def _find_labels(step: Step) -> tuple[Tensor, str] | None:
    path, batch = step.settings.target, step.batch
    if path is None:
        if step.info.is_compiled and step.settings.num_classes and step.stage != "predict":
            for place in _CONVENTIONAL:
                with suppress(LookupError):
                    return _labels_at(batch, place)
        return None
    if batch is None:
        step.skip("`target`", "the batch is not known before the step")
        return None
    try:
        return _labels_at(batch, path)
    except LookupError as error:
        if step.stage != "predict":
            step.skip("`target`", error.args[0])
        if step.may_train:
            step.complaints.append(f"option 'target' is {path!r}, but {error.args[0]}")
        return None


def _labels_at(batch: Any, path: str) -> tuple[Tensor, str]:
    value, name = containers.follow(batch, "batch", tuple(path.split(".")))
    if not isinstance(value, Tensor):
        raise LookupError(f"`{name}` is a {type(value).__name__}, not a tensor")
    return value, f"`{name}`"
