"""Compares the first batch with the rows that it was loaded from, to see whether loading changes their values."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sanity_callbacks.contract.routes import ROUTE_CALLS, Term
from sanity_callbacks.ops import values
from sanity_callbacks.ops.values import as_array
from sanity_callbacks.stored.columns import UNREADABLE, Column
from sanity_callbacks.stored.parts import Part

_MOST_VALUES = 1 << 18


def tensor_of(term: Term) -> Tensor | None:
    """The batch's tensor, or else the nearest copy or view of it that is still alive."""
    lineage = reversed(list(term.requirement.tensor.lineage(ROUTE_CALLS)))
    return next((tensor for origin in lineage if (tensor := origin.tensor()) is not None), None)


def stored_values(columns: list[tuple[Part, Column]], rows: list[int]) -> NDArray[Any] | None:
    """The flattened values that these columns hold for these rows of the loader's dataset, or None."""
    found = []
    for part, column in columns:
        outer, own = part.view.shown
        if len(own := own[np.isin(outer, rows)]):
            try:
                found.append(column.read_shown(own).values.reshape(-1))
            except UNREADABLE:
                return None
    return np.concatenate(found) if found else None


def is_as_stored(term: Term, columns: list[tuple[Part, Column]], rows: list[int] | None) -> bool | None:
    """Whether the batch's tensor has the values that are stored for its rows. None if they cannot be compared."""
    tensor = tensor_of(term)
    if tensor is None or not rows or not tensor.numel():
        return None
    if tensor.numel() > _MOST_VALUES and len(tensor) == len(rows):
        count = math.ceil(len(rows) * _MOST_VALUES / tensor.numel())
        tensor, rows = tensor[:count], rows[:count]
    stored = stored_values(columns, rows)
    try:
        return None if stored is None else have_same_values(stored, tensor)
    except values.UnreadableError:
        return None


def have_same_values(stored: NDArray[Any], loaded: Tensor) -> bool:
    """Whether one's values are all among the other's, as a column's are in a row. Order, padding and casts aside."""
    cast = torch.tensor(stored.astype(np.float64)).to(loaded.dtype)
    ours, theirs = (np.unique(as_array(tensor)) for tensor in (cast, values.readable(loaded).cpu()))
    return len(np.intersect1d(ours, theirs, assume_unique=True)) == min(len(ours), len(theirs))
