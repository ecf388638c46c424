"""Labels that the user has pointed to with `target` and `num_classes`, checked before the step runs.

They stand in for a loss that cannot be seen, and labels that nothing has checked are listed as skipped.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from operator import or_
from typing import Any

import torch
from torch import Tensor

from sanity_callbacks.contract.requirements import DECLARED, Interval, Need, Requirement
from sanity_callbacks.contract.view import Contract
from sanity_callbacks.contract.writer import has_a_label_name
from sanity_callbacks.introspect import containers, torch_internals
from sanity_callbacks.introspect.graph_internals import nodes_behind
from sanity_callbacks.observe.ops import WEIGHTED
from sanity_callbacks.observe.origins import Field, Origin, ancestry
from sanity_callbacks.ops import values
from sanity_callbacks.ops.values import Outliers
from sanity_callbacks.plugin import Crash, Finding, Kind, Step, When, on_crash, on_step
from sanity_callbacks.report import Severity
from sanity_callbacks.rules.common.label_advice import Limits, is_padding
from sanity_callbacks.rules.common.wording import out_of_range

_CONVENTIONAL = ("1", "labels", "label", "target", "targets", "y")
_NODES_OF_A_LOSS = 8  # between a fused loss and `backward`, for sums and scalings
_USES_OF_A_QUANTITY = frozenset({"add", "sub", "rsub", "mul", "div", "lt", "le", "gt", "ge"})
_CODES = ("label-range", "num-classes")


@dataclass
class _Declared:
    """What the label check at the start of the step leaves for later checks."""

    was_checked: bool = False
    field: Field | None = None  # that holds them, until the contract has a requirement for it
    has_own_backward: bool = False  # the loss comes from an autograd Function, as a fused kernel's does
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
    if step.settings.target is not None:
        step.state(_Declared).field = step.origins.field_of(step.origins.of(tensor))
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
            may_be_ignored = (
                step.has_replicas
                or bool(step.record.observer.unseen)
                or (is_padding(found.values[0]) and not step.record.losses)
            )
            yield _finding(step, name, found, "warning" if may_be_ignored else "error")


@on_crash(kind=Kind.PYTHON, saying="out of bounds", codes=_CODES)
def blame_doubted_label(step: Step, crash: Crash) -> Iterator[Finding]:
    """Report the out-of-range label after an out-of-bounds error: an unobserved loss did not ignore it."""
    if doubted := step.state(_Declared).take_doubted():
        yield _finding(step, doubted[0], doubted[1], "error")


@on_step(When.LOSS, codes=_CODES)
def require_declared_range(step: Step) -> None:
    """Have the stored labels scanned against `num_classes`, where no call that was seen has required a range."""
    declared, contract, ignored = step.state(_Declared), step.state(Contract), step.settings.ignore_index
    field, declared.field = declared.field, None
    if field and step.objective and not _checked_fields(step) & field.origin.fields:
        allowed = Interval(0, max(step.settings.num_classes or 0, 2) - 1, -100 if ignored is None else ignored, True)
        doubt = None if ignored is not None else "the loss was not seen, and may ignore a value"
        site = step.objective.site
        contract.add(Requirement(Need.CLASSES, field.origin, allowed, DECLARED, site, is_enforced=False, doubt=doubt))


def _checked_fields(step: Step) -> int:
    """The bits of the fields that a loss of torch's has had in its target, or that a call has required a range of."""
    checked = [loss.target for loss in step.record.losses]
    required = step.state(Contract).of_calls
    checked += [one.tensor for one in required if one.need in (Need.CLASSES, Need.IDS) and one.label != DECLARED]
    return reduce(or_, (origin.fields for origin in checked), 0)


@on_step(When.END, codes=_CODES)
def say_if_the_loss_was_not_seen(step: Step) -> None:
    """List integer labels that a fused or hand-written loss has read, since nothing knows their range."""
    losses = step.record.trained_losses or [*filter(None, [step.record.returned])]
    is_out_of_sight = step.has_replicas or step.record.observer.unseen or step.state(_Declared).has_own_backward
    checked = _checked_fields(step)
    for field in step.origins.fields if losses else ():
        is_used = any(loss.fields & field.origin.fields for loss in losses)
        is_read = is_used or (is_out_of_sight and not step.record.losses)
        if is_read and not checked & field.origin.fields and _may_be_labels(step, field, losses):
            is_declared = step.state(_Declared).was_checked and step.settings.target is not None
            then = (
                "so only `num_classes` checks them"
                if is_declared
                else "so set `target` and `num_classes` to check them"
            )
            step.skip(f"the labels in `{field.name}`", f"no loss of torch's was seen to get them, {then}")
            return


def _may_be_labels(step: Step, field: Field, losses: list[Origin]) -> bool:
    """Whether the integers have the name or the last place of labels, and are no quantity and no mere group ids."""
    is_last = len(step.origins.fields) > 1 and field is step.origins.fields[-1] and isinstance(field.path[-1], int)
    is_named = has_a_label_name(field)
    if field.origin.dtype.is_floating_point or field.origin.dtype is torch.bool or not (is_named or is_last):
        return False
    for use in (origin for origin in ancestry(losses) if origin.fields & field.origin.fields):
        operands = sum(parent.maker() is field.origin for parent in use.parents)
        is_quantity = operands and use.op.name in _USES_OF_A_QUANTITY and (use.from_model or not is_named)
        if is_quantity or operands > 1 or (use.op.name in WEIGHTED and not is_named):
            return False
    return True


@on_step(When.LOSS, codes=_CODES)
def note_own_backward(step: Step) -> None:
    if step.objective and not step.record.losses:
        nearest = islice(nodes_behind([step.objective.value.grad_fn]), _NODES_OF_A_LOSS)
        step.state(_Declared).has_own_backward |= any(map(torch_internals.is_custom_backward, nearest))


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
