"""How a tensor of the batch reached a call, and what must hold before a stored value is blamed for that call."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sanity_callbacks.facts.contract import Need, Requirement
from sanity_callbacks.facts.cuts import ALL, CUTS, SPELT, may_drop_values, parts_of
from sanity_callbacks.facts.heads import head_of, head_width
from sanity_callbacks.observe import branches
from sanity_callbacks.observe.names import Names
from sanity_callbacks.observe.origins import (
    BATCH,
    CASTS,
    COPIES,
    MOVES,
    OUTSIDE,
    PARAMETER,
    SAME_VALUES,
    Field,
    Origin,
    Origins,
    ancestry,
)

ROUTE_CALLS = SAME_VALUES | SPELT


class NoProofError(Exception):
    """The text says why stored values cannot be judged."""


class Route(NamedTuple):
    """The slices and casts between a tensor of the batch and a call."""

    field: Field
    crops: tuple[Any, ...]
    casts: tuple[torch.dtype, ...]

    def applied_to(self, tensor: Tensor) -> Tensor:
        for crop in self.crops:
            tensor = tensor[crop]
        for dtype in self.casts:
            tensor = tensor.to(dtype)
        return tensor


def route_to(origins: Origins, last: Origin) -> Route | None:
    """None if the tensor is computed. Raises NoProofError if it is some other pick from the batch than a slice."""
    first, *later = reversed(list(last.lineage(ROUTE_CALLS)))
    field = origins.field_of(first) if first.op is BATCH else None
    if field is None:
        return None
    crops, casts, has_rows_first, is_padded = [], [], True, False
    for origin in later:
        before, name = origin.parents[0], origin.op.name
        parts = parts_of(origin)
        if name in SPELT and origin.index is None:
            raise NoProofError(f"the step picks among the values of `{field.name}`")
        if may_drop_values(origin):
            keeps_rows = parts[0] == ALL or (parts[0] is ... and len(parts) <= len(before.shape))
            if has_rows_first and keeps_rows and not (is_padded and any(map(_counts_from_the_end, parts))):
                crops.append(parts)
            elif math.prod(origin.shape) < math.prod(before.shape):
                raise NoProofError(f"the step picks among the values of `{field.name}`")
        elif name == "pad":
            is_padded = True
        elif name not in MOVES | CASTS | COPIES and origin.shape != before.shape:
            has_rows_first = False
        elif name not in MOVES | CASTS | COPIES | CUTS and not name.startswith(("view", "reshape", "broadcast")):
            has_rows_first = False  # a square tensor may have been transposed
        if origin.dtype != before.dtype:
            casts.append(origin.dtype)
    return Route(field, tuple(crops), tuple(casts))


def _counts_from_the_end(part: Any) -> bool:
    start = part.start if isinstance(part, slice) else part
    return isinstance(start, int) and start < 0


def require_fixed_limit(origins: Origins, names: Names, requirement: Requirement) -> None:
    """The limit must be the same in every batch."""
    if requirement.need is Need.CLASSES:
        _require_fixed_classes(origins, requirement)
    elif requirement.table and not _is_fixed_table(names, requirement, requirement.table):
        raise NoProofError("the table may be made anew for each batch")


def _is_fixed_table(names: Names, requirement: Requirement, table: Origin) -> bool:
    """It is an embedding's, or its length is that of a tensor which the model holds."""
    if hasattr(requirement.site.layer, "num_embeddings"):
        return True
    for origin in ancestry([table], lambda origin: not may_drop_values(origin)):
        is_held = origin.op is PARAMETER or (origin.op is OUTSIDE and id(origin.tensor()) in names.holders)
        if is_held and (origin is table.maker(SAME_VALUES) or origin.shape[:1] == table.shape[:1]):
            return True
    return False


def require_untested_size(requirement: Requirement) -> None:
    """A step may cut a sequence, grow a table or skip a layer only when it must."""
    for code in requirement.size_readers:
        if branches.tests_a_size(code, only_rows=requirement.need is Need.ROWS):
            raise NoProofError(f"`{code.co_qualname}` may test the batch's size")


def _require_fixed_classes(origins: Origins, requirement: Requirement) -> None:
    """A pointer network scores each position, and a sliced head each class seen so far: more in a later batch."""
    classes, scores = requirement.size, requirement.table
    if scores and (head := head_of(scores)):
        after_head = ancestry([scores], lambda origin: origin is not head)
        slices = [origin for origin in after_head if origin.op.name == "getitem"]
        if head_width(head) == classes and not any(map(_picks_one_output, slices)):
            return
        if any(classes in origin.shape and classes not in origin.parents[0].shape for origin in slices):
            raise NoProofError("the step slices the scores, so their width may differ in other batches")
    lengths = {size + spare for field in origins.fields for size in field.origin.shape[1:] for spare in (0, 1)}
    is_a_weights_size = any(classes in parameter.shape[:1] for parameter in origins.parameters)
    if classes in lengths and not (is_a_weights_size and scores is None):
        raise NoProofError("the number of classes may follow the batch's shape")


def _picks_one_output(sliced: Origin) -> bool:
    parts = parts_of(sliced)
    return isinstance(parts[-1], int) and (... in parts or len(parts) == len(sliced.parents[0].shape))


def require_no_wider_layer(origins: Origins, names: Names, requirement: Requirement, results: list[Origin]) -> None:
    """Other rows may go to another head or table, which `results` do not depend on."""
    head = head_of(requirement.table) if requirement.need is Need.CLASSES else None
    layer = head.site.layer if head else requirement.site.layer if requirement.need is Need.IDS else None
    weight = _own_weight(layer)
    if weight is None:
        return
    used = set(ancestry([*results, requirement.tensor]))
    depth = str(names.layer(layer)).count(".")
    for name, other_layer in names.registered_modules():
        other = _own_weight(other_layer)
        if other is None or origins.find(other) in used or name.count(".") != depth:
            continue
        is_alike = other.shape[1:] == weight.shape[1:] and (head is not None or type(other_layer) is type(layer))
        if is_alike and len(other) > requirement.size:
            raise NoProofError(f"its row may go to `{name}`, which this batch did not use")


def _own_weight(layer: nn.Module | None) -> Tensor | None:
    weight = None if layer is None else dict(layer.named_parameters(recurse=False)).get("weight")
    return None if weight is None or is_lazy(weight) or not weight.ndim else weight
