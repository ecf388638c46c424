"""Labels that the user has pointed to with `target` and `num_classes`, checked before the step runs."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from sanity_callbacks import containers, values
from sanity_callbacks.observe import detours, source
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.failures import LAYER, PYTHON
from sanity_callbacks.report import Finding, Severity
from sanity_callbacks.rules.labels import Limits, is_padding, out_of_range
from sanity_callbacks.rules.registry import When, on_call, on_step
from sanity_callbacks.rules.step import Step
from sanity_callbacks.values import Outliers

_CONVENTIONAL = ("1", "labels", "label", "target", "targets", "y")
_CHECKED, _DOUBTED = "declared labels checked", "declared labels in doubt"


class _Labels(NamedTuple):
    tensor: Tensor
    name: str


@on_step(When.START)
def check_declared_labels(step: Step) -> Iterator[Finding]:
    classes = step.settings.num_classes
    labels = _find_labels(step)
    if labels is None or classes is None:
        return
    if not values.is_whole(labels.tensor):
        step.skipped["the declared labels"] = f"{labels.name} holds fractions, not class indices"
        return
    step.checks += 1
    step.memory[_CHECKED] = True
    ignore_index = step.settings.ignore_index
    # One logit stands for two classes.
    found = values.outliers(labels.tensor, 0, max(classes, 2), -100 if ignore_index is None else ignore_index)
    if found is None:
        return
    certain = step.settings.target is not None
    if ignore_index is None and len(found.values) == 1:
        if found.values[0] in {getattr(module, "ignore_index", None) for module in step.observer.modules}:
            return
        if is_padding(found.values[0]) or _sets_ignore_index(step):
            if not step.scene.step_is_compiled:  # the loss will show whether it ignores this value
                step.memory[_DOUBTED] = labels.name, found
                return
            certain = False
    yield _finding(step, labels.name, found, "error" if certain else "warning")


@on_step(When.LOSS)
@on_step(When.END)
def settle_doubted_label(step: Step) -> Iterator[Finding]:
    if doubted := step.memory.pop(_DOUBTED, None):
        name, found = doubted
        if found.values[0] not in {loss.ignore_index for loss in step.losses}:
            may_be_ignored = bool(step.observer.unseen) or (is_padding(found.values[0]) and not step.losses)
            yield _finding(step, name, found, "warning" if may_be_ignored else "error")


@on_call(When.FAILED, (LAYER, PYTHON))
def blame_doubted_label(step: Step, call: Call) -> Iterator[Finding]:
    """The loss was out of sight, and has not ignored the value."""
    if call.error_mentions("out of bounds") and (doubted := step.memory.pop(_DOUBTED, None)):
        yield _finding(step, doubted[0], doubted[1], "error")


@on_step(When.END)
def say_if_no_label_was_checked(step: Step) -> Iterator[Finding]:
    saw_labels = _CHECKED in step.memory or step.label_uses or any(loss.classes for loss in step.losses)
    if step.settings.num_classes and step.may_train and not saw_labels:
        why = "no loss with class indices was seen; set `target` to say where the labels are in the batch"
        if step.settings.target is None:
            step.skipped["`num_classes`"] = why
    yield from ()


def _finding(step: Step, name: str, found: Outliers, severity: Severity) -> Finding:
    classes = step.settings.num_classes or 0
    limits = Limits(classes, step.settings.ignore_index, takes_ignore_index=True)
    return out_of_range(step, None, name, found, limits, f"`num_classes` is {classes}", severity)


def _find_labels(step: Step) -> _Labels | None:
    path, batch = step.settings.target, step.scene.batch
    if path is None:
        if step.scene.step_is_compiled and step.settings.num_classes and step.scene.stage != "predict":
            for place in _CONVENTIONAL:
                with suppress(LookupError):
                    return _labels_at(batch, place)
        return None
    if batch is None:
        step.skipped["`target`"] = "the batch is not known before the step"
        return None
    try:
        return _labels_at(batch, path)
    except LookupError as error:
        if step.scene.stage != "predict":
            step.skipped["`target`"] = error.args[0]
        if step.may_train:
            step.complaints.append(f"option 'target' is {path!r}, but {error.args[0]}")
        return None


def _labels_at(batch: Any, path: str) -> _Labels:
    value, name = containers.follow(batch, "batch", tuple(path.split(".")))
    if not isinstance(value, Tensor):
        raise LookupError(f"`{name}` is a {type(value).__name__}, not a tensor")
    return _Labels(value, f"`{name}`")


def _sets_ignore_index(step: Step) -> bool:
    """Whether the model's own code passes `ignore_index` to a loss."""
    modules = step.observer.modules
    owners = [*modules, *detours.users_classes(modules)]
    return any(source.passes_keyword(value, "ignore_index") for owner in owners for value in vars(owner).values())
