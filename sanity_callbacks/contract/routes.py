"""How a tensor of the batch reached a call."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sanity_callbacks.contract.requirements import Requirement
from sanity_callbacks.observe.origins import BATCH, CASTS, COPIES, MOVES, SAME_VALUES, Field, Origin, Origins
from sanity_callbacks.ops.cuts import ALL, CUTS, SPELT, may_drop_values, parts_of

ROUTE_CALLS = SAME_VALUES | SPELT


class NoRouteError(Exception):
    """A call's tensor cannot be traced to stored values. The text says why."""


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
    """The route from the batch to this tensor, or None if it is computed.

    Raises NoRouteError if the tensor is picked from the batch in some other way than by slicing.
    """
    first, *later = reversed(list(last.lineage(ROUTE_CALLS)))
    field = origins.field_of(first) if first.op is BATCH else None
    if field is None:
        return None
    crops, casts, has_rows_first, is_padded = [], [], True, False
    for origin in later:
        before, name = origin.parents[0], origin.op.name
        parts = parts_of(origin)
        if name in SPELT and origin.index is None:
            raise NoRouteError(f"the step picks among the values of `{field.name}`")
        if may_drop_values(origin):
            keeps_rows = parts[0] == ALL or (parts[0] is ... and len(parts) <= len(before.shape))
            if has_rows_first and keeps_rows and not (is_padded and any(map(_counts_from_the_end, parts))):
                crops.append(parts)
            elif math.prod(origin.shape) < math.prod(before.shape):
                raise NoRouteError(f"the step picks among the values of `{field.name}`")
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


class Term(NamedTuple):
    """A requirement of the contract, with the route from the batch to the call."""

    requirement: Requirement
    route: Route
