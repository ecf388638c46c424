"""Tests rows of numbers on the host against one requirement of the contract."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sanity_callbacks.contract.requirements import Interval, Need, Requirement
from sanity_callbacks.contract.routes import Route


class Block(NamedTuple):
    """Some rows of a column."""

    values: NDArray[Any]
    ends: NDArray[np.int64] | None = None  # for rows of different lengths, laid end to end
    outer_lengths: NDArray[np.int64] | None = None  # of such rows, if they have further dimensions

    @property
    def row_count(self) -> int:
        return len(self.values if self.ends is None else self.ends)

    @property
    def entries_per_row(self) -> Any:
        return self.values.size // max(1, len(self.values)) if self.ends is None else np.diff(self.ends, prepend=0)

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The size of each row's first dimension."""
        if self.ends is None:
            return np.full(len(self.values), self.values.shape[1] if self.values.ndim > 1 else 1)
        return np.diff(self.ends, prepend=0) if self.outer_lengths is None else self.outer_lengths

    def rows_with(self, entries: NDArray[np.bool_]) -> NDArray[np.intp]:
        if self.ends is None:
            return np.flatnonzero(entries.reshape(len(entries), -1).any(axis=1))
        return np.searchsorted(self.ends, np.flatnonzero(entries), side="right")

    def cropped(self, crops: tuple[Any, ...]) -> "Block":
        """The rows sliced as the step slices the batch. If that cannot be reproduced, loading the row decides."""
        if self.ends is not None:
            return self._cut(crops[0], self.ends) if crops else self
        values = self.values
        try:
            for crop in crops if values.ndim > 1 else ():
                values = values[crop]
        except IndexError:
            return self
        return self._replace(values=values)

    def _cut(self, crop: tuple[Any, ...], ends: NDArray[np.int64]) -> "Block":
        """Cut only the start off rows of different lengths, since where they end in the batch depends on padding."""
        start = crop[1].start if len(crop) == 2 and isinstance(crop[1], slice) else None
        lengths = self.entries_per_row
        if not start or start < 0 or (lengths != self.lengths).any():
            return self
        places = np.arange(len(self.values)) - np.repeat(ends - lengths, lengths)
        return Block(self.values[places >= start], np.cumsum(np.maximum(lengths - start, 0)))


def rows_outside(requirement: Requirement, route: Route, block: Block) -> NDArray[np.intp] | None:
    if requirement.need is Need.LENGTH:
        too_long = np.flatnonzero(_lengths(requirement, route, block) > requirement.size)
        return too_long if len(too_long) else None
    if requirement.need is Need.FINITE and route.crops and requirement.allowed.outside(block.values) is None:
        return None  # the whole block is faster to test than a slice of it
    block = block.cropped(route.crops)
    outside = requirement.allowed.outside(block.values)
    return None if outside is None else block.rows_with(outside)


def rows_holding(requirement: Requirement, route: Route, value: float, block: Block) -> NDArray[np.intp]:
    """The indices of the rows that give the call this value."""
    block = block.cropped(route.crops)
    values = np.trunc(block.values) if requirement.allowed.is_whole and block.values.dtype.kind == "f" else block.values
    return block.rows_with(values != values if value != value else values == value)


def first_column(requirement: Requirement, route: Route, row: Block) -> int | None:
    """The first column in which one row of a table of numbers is not finite. None for any other breach."""
    if requirement.need is not Need.FINITE or row.ends is not None or row.values.ndim != 2 or row.values.size < 2:
        return None
    columns = Block(np.arange(row.values.size)[None]).cropped(route.crops).values.ravel()
    return next(iter(columns[~np.isfinite(row.values[0, columns])].tolist()), None)


def _lengths(requirement: Requirement, route: Route, block: Block) -> NDArray[np.int64]:
    """The lengths of the stored rows, after the step's slicing."""
    lengths = block.lengths
    cuts = [crop[1] for crop in route.crops if len(crop) > 1 and isinstance(crop[1], slice)]
    if not cuts or lengths.max() <= requirement.size:
        return lengths
    distinct, places = np.unique(lengths, return_inverse=True)
    spans = [range(length) for length in distinct]
    for cut in cuts:
        spans = [span[cut] for span in spans]
    return np.array([len(span) for span in spans])[places]


def offenders(requirement: Requirement, route: Route, block: Block) -> list[float]:
    """The distinct values that break the requirement, sorted, in rows that `rows_outside` has found."""
    if requirement.need is Need.LENGTH:
        return distinct_outside(requirement.allowed, _lengths(requirement, route, block))
    found = distinct_outside(requirement.allowed, block.cropped(route.crops).values)
    return found or distinct_outside(requirement.allowed, block.values)  # among longer rows, padding is cut instead


def distinct_outside(allowed: Interval, found: NDArray[Any]) -> list[float]:
    outside = allowed.outside(found)
    if outside is None:
        return []
    distinct: list[float] = np.unique(found[outside].astype(np.int64 if allowed.is_whole else np.float64)).tolist()
    return distinct
