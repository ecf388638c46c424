"""Tests a later batch against the contract of the first step, and says where in the dataset a bad value lies."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sanity_callbacks.contract.breaches import Block, distinct_outside, first_column
from sanity_callbacks.contract.requirements import Breach, Need
from sanity_callbacks.contract.routes import Term
from sanity_callbacks.ops.values import as_array
from sanity_callbacks.render import affected

_ABOUT_SIZES = (Need.LENGTH, Need.ROWS)


def offenders(term: Term, tensor: Any) -> list[float]:
    """The distinct values that break the requirement, sorted, in a tensor of a batch."""
    if not isinstance(tensor, Tensor):
        return []
    requirement, route = term
    try:
        tensor = torch.atleast_1d(route.applied_to(tensor.detach().cpu()))
        found = np.array([tensor.shape[requirement.dim]]) if requirement.need in _ABOUT_SIZES else as_array(tensor)
    except IndexError:  # it lacks what the step slices out
        return []
    return distinct_outside(requirement.allowed, found)


def bad_positions(term: Term, tensor: Tensor) -> list[int]:
    """The indices along the batch dimension of the rows that break the requirement."""
    if term.requirement.need in _ABOUT_SIZES or not tensor.ndim:
        return []
    return [at for at, row in enumerate(tensor.detach().cpu().split(1)) if offenders(term, row)]


def breaches(tensors: Iterable[tuple[Term, Any]], subject: str) -> Iterator[tuple[Breach, list[int]]]:
    """Yield each breach in these tensors, with the positions in the batch that cause it."""
    for term, tensor in tensors:
        field = term.route.field
        if not (found := offenders(term, tensor)):
            continue
        breach, positions = Breach(term.requirement, subject, found), bad_positions(term, tensor)
        if positions:
            count = affected(len(positions), f"its {len(tensor)} rows")
            column = first_column(*term, Block(as_array(tensor[positions[0]][None])))
            place = f"position {positions[0]}" + ("" if column is None else f", in column {column}")
            breach.evidence.append(f"in `{field.name}`, {count}, first at {place}")
        if term.requirement.need is Need.CLASSES:
            labels = torch.atleast_1d(tensor.detach().cpu()).double()
            breach.least, breach.total = float(labels.clamp(min=0).min()), labels.numel()
            breach.greatest = float(labels.max())
        yield breach, positions
