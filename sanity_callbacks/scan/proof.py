"""What must hold before a stored label is blamed: stored labels are often not what the loss gets."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from sanity_callbacks import containers, values
from sanity_callbacks.containers import Path
from sanity_callbacks.observe import source
from sanity_callbacks.observe.origins import BATCH, CASTS, COPIES, MOVES, SAME_VALUES, Field, Origin, ancestry
from sanity_callbacks.rules.classes import head_of, head_width
from sanity_callbacks.rules.step import LabelUse, Step
from sanity_callbacks.scan.fetching import fetch_row
from sanity_callbacks.scan.layout import Bounds


class NoProofError(Exception):
    """The text says why the stored labels cannot be judged."""


class Route(NamedTuple):
    """How a tensor of the batch became the labels of a call."""

    field: Field
    crops: tuple[Any, ...]
    casts: tuple[torch.dtype, ...]


def route_to(step: Step, use: LabelUse) -> Route:
    first, *later = reversed(list(use.labels.lineage(SAME_VALUES | {"getitem"})))
    field = step.origins.field_of(first) if first.op is BATCH else None
    if field is None:
        raise NoProofError("the loss's target is not a tensor of the batch as it was loaded")
    if use.unsettled_fields & first.fields:
        raise NoProofError(f"the step may rewrite `{field.name}`, or branch on it")
    crops, casts, has_rows_first = [], [], True
    for origin in later:
        before = origin.parents[0]
        if origin.op.name == "getitem" and origin.index is None:
            raise NoProofError(f"the step picks among the labels of `{field.name}`")
        if math.prod(origin.shape) < math.prod(before.shape):
            parts = origin.index if isinstance(origin.index, tuple) else ()
            keeps_rows = parts[:1] == (slice(None),) or (parts[:1] == (...,) and len(parts) <= len(before.shape))
            if not (has_rows_first and keeps_rows):
                raise NoProofError(f"the step picks among the labels of `{field.name}`")
            crops.append(parts)
        elif origin.op.name not in MOVES | CASTS | COPIES:
            has_rows_first = False
        if origin.dtype != before.dtype:
            casts.append(origin.dtype)
    return Route(field, tuple(crops), tuple(casts))


def require_fixed_classes(step: Step, use: LabelUse) -> None:
    """A pointer network scores each position, and a sliced head each class seen so far: more in a later batch."""
    head = head_of(use.scores) if use.scores else None
    if head and use.scores:
        slices = [o for o in ancestry([use.scores], lambda origin: origin is not head) if o.op.name == "getitem"]
        if head_width(head) == use.classes and not any(map(_picks_one_output, slices)):
            return
        if any(use.classes in origin.shape and use.classes not in origin.parents[0].shape for origin in slices):
            raise NoProofError("the step slices the scores, so their width may differ in other batches")
    lengths = {size + spare for field in step.origins.fields for size in field.origin.shape[1:] for spare in (0, 1)}
    is_a_weights_size = any(use.classes in parameter.shape[:1] for parameter in step.origins.parameters)
    if use.classes in lengths and not (is_a_weights_size and use.scores is None):
        raise NoProofError("the number of classes may follow the batch's shape")


def _picks_one_output(sliced: Origin) -> bool:
    parts = sliced.index if isinstance(sliced.index, tuple) else (sliced.index,)
    return isinstance(parts[-1], int) and (... in parts or len(parts) == len(sliced.parents[0].shape))


def require_certain_failure(step: Step, use: LabelUse, stored: list[int]) -> None:
    if any(source.catches_errors(file, line) for file, line in use.user_lines):
        raise NoProofError("some are out of range, but the step catches the loss's errors")
    head = head_of(use.scores) if use.scores else None
    weight = getattr(head.site.layer, "weight", None) if head else None
    if head is None or not isinstance(weight, Tensor) or min(stored, default=0) < 0:
        return
    used = set(ancestry([*step.trained_losses, *(loss.result for loss in step.losses)]))
    depth = str(step.names.layer(head.site.layer)).count(".")
    for name, layer in step.names.registered_modules():
        other = dict(layer.named_parameters(recurse=False)).get("weight")
        if other is None or is_lazy(other) or step.origins.find(other) in used:
            continue
        if name.count(".") == depth and other.shape[1:] == weight.shape[1:] and len(other) > use.classes:
            raise NoProofError(
                f"some are out of range, but their rows may go to `{name}`, which this batch did not use"
            )


def require_same_label(loader: Any, row: int, path: Path, route: Route, stored: list[int], bounds: Bounds) -> None:
    try:
        labels, _ = containers.follow(fetch_row(loader, row), "batch", path)
        labels = labels if isinstance(labels, Tensor) else torch.as_tensor(labels)
        for crop in route.crops:
            labels = labels[crop]
        for dtype in route.casts:
            labels = labels.to(dtype)
    except Exception as error:
        raise NoProofError(f"row {row} looks out of range, but fetching it raised {type(error).__name__}") from None
    found = values.outliers(labels, *bounds)
    if found is None or not set(found.values) & set(stored):
        raise NoProofError("the dataset or the collate function changes the stored labels")
