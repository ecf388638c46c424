"""A dataset as a tree of subsets and concatenations over label columns, searched block by block."""

import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from sanity_callbacks.scan import columns, stores
from sanity_callbacks.scan.columns import Column, Rows
from sanity_callbacks.scan.stores import Wanted

BUDGET_SECONDS = 2.0

Mask = NDArray[np.bool_]
Indices = NDArray[np.int64]


class Bounds(NamedTuple):
    low: int
    classes: int
    ignore: int | None

    def outside(self, labels: NDArray[Any]) -> Mask | None:
        """Which entries are out of range, or None if none is. A block fits the cache, so later passes are cheap."""
        if not labels.size:
            return None
        if labels.dtype == np.int64 and self.low == 0:
            unsigned = labels.view(np.uint64)  # a negative number reads as a huge one
            if unsigned.max() < self.classes:
                return None
            mask: Mask = unsigned >= self.classes
        else:
            if labels.min() >= self.low and labels.max() < self.classes:
                return None
            labels = labels.astype(np.float64)
            mask = (labels <= self.low - 1) | (labels >= self.classes)
        if self.ignore is not None:
            mask &= labels != self.ignore
        return mask if mask.any() else None

    def offenders(self, labels: NDArray[Any]) -> list[int]:
        mask = self.outside(labels)
        return [] if mask is None else sorted({int(value) for value in np.unique(labels[mask]) if np.isfinite(value)})


@dataclass
class Search:
    bounds: Bounds
    crops: tuple[Any, ...] = ()
    gaps: list[str] = field(default_factory=list)  # why some rows were not read
    rows_read: int = 0
    seconds_spent: float = 0.0


class Node(Protocol):
    size: int

    def bad_rows(self, rows: Indices | None, search: Search) -> Mask | None:
        """For each of these rows, or for all, whether it holds a bad label. None if none does."""

    def labels(self, rows: Indices, search: Search) -> NDArray[Any]:
        """The labels in these rows that are out of range."""

    def least_label(self, search: Search) -> float: ...

    def locate(self, row: int) -> tuple[Column, int]: ...


class Leaf:
    def __init__(self, column: Column) -> None:
        self.column, self.size = column, column.size

    def _blocks(self, rows: Indices | None, search: Search) -> Iterator[tuple[int, columns.Block]]:
        total, step = self.size if rows is None else len(rows), self.column.rows_per_block
        for start in range(0, total, step):
            began = time.perf_counter()
            wanted: Rows = slice(start, min(start + step, total)) if rows is None else rows[start : start + step]
            yield start, self.column.read(wanted).cropped(search.crops)
            if self.column.may_be_lazy:
                search.seconds_spent += time.perf_counter() - began

    def bad_rows(self, rows: Indices | None, search: Search) -> Mask | None:
        total, bad = self.size if rows is None else len(rows), None
        for start, block in self._blocks(rows, search):
            if self.column.may_be_lazy and search.seconds_spent > BUDGET_SECONDS:
                search.gaps.append(f"it stopped at its budget of {BUDGET_SECONDS:g} s, after {start} of {total} rows")
                break
            search.rows_read += block.row_count
            if (outside := search.bounds.outside(block.values)) is not None:
                bad = np.zeros(total, dtype=bool) if bad is None else bad
                bad[start + block.rows_with(outside)] = True
        return bad

    def labels(self, rows: Indices, search: Search) -> NDArray[Any]:
        found: list[int] = []
        deadline = time.perf_counter() + BUDGET_SECONDS / 4
        for _, block in self._blocks(rows, search):
            found += search.bounds.offenders(block.values)
            if time.perf_counter() > deadline:
                break
        return np.array(found, dtype=np.int64)

    def least_label(self, search: Search) -> float:
        least, deadline = np.inf, time.perf_counter() + BUDGET_SECONDS / 4
        for _, block in self._blocks(None, search):
            least = min(least, block.values[block.values >= 0].min(initial=search.bounds.classes))
            if least == 0 or time.perf_counter() > deadline:
                return 0
        return float(least)

    def locate(self, row: int) -> tuple[Column, int]:
        return self.column, row


class Unread:
    """A dataset whose labels were not found."""

    def __init__(self, size: int) -> None:
        self.size = size

    def bad_rows(self, rows: Indices | None, search: Search) -> None:
        return None

    def labels(self, rows: Indices, search: Search) -> NDArray[Any]:
        return np.empty(0, dtype=np.int64)

    def least_label(self, search: Search) -> float:
        return 0

    def locate(self, row: int) -> tuple[Column, int]:
        raise LookupError("a row that was not read cannot hold a bad label")


class Selection:
    def __init__(self, parent: Node, indices: Any, is_visible: bool = True) -> None:
        """`is_visible` says that the user knows the parent's row numbers, as with a Subset."""
        self.parent, self._indices, self.size, self.is_visible = parent, indices, len(indices), is_visible

    def _parent_rows(self, rows: Indices | None) -> Indices:
        self._indices = as_indices(self._indices)
        chosen: Indices = self._indices if rows is None else self._indices[rows]
        return chosen % self.parent.size if chosen.size and chosen.min() < 0 else chosen

    def bad_rows(self, rows: Indices | None, search: Search) -> Mask | None:
        if rows is not None or self.size * 8 < self.parent.size:
            return self.parent.bad_rows(self._parent_rows(rows), search)
        bad = self.parent.bad_rows(None, search)  # reading in order is faster, and usually ends the matter
        return None if bad is None else bad[self._parent_rows(None)]

    def labels(self, rows: Indices, search: Search) -> NDArray[Any]:
        return self.parent.labels(self._parent_rows(rows), search)

    def least_label(self, search: Search) -> float:
        return self.parent.least_label(search)

    def locate(self, row: int) -> tuple[Column, int]:
        column, parent_row = self.parent.locate(int(self._parent_rows(np.array([row]))[0]))
        return column, parent_row if self.is_visible else row


class Chain:
    def __init__(self, parts: Sequence[Node]) -> None:
        self.parts = parts
        self.starts = [0, *np.cumsum([part.size for part in parts]).tolist()]
        self.size: int = self.starts[-1]

    def _shares(self, rows: Indices | None) -> Iterator[tuple[Node, Any, Indices | None]]:
        for part, start in zip(self.parts, self.starts, strict=False):
            if rows is None:
                yield part, slice(start, start + part.size), None
            elif (inside := (rows >= start) & (rows < start + part.size)).any():
                yield part, inside, rows[inside] - start

    def bad_rows(self, rows: Indices | None, search: Search) -> Mask | None:
        bad = None
        for part, place, share in self._shares(rows):
            if (found := part.bad_rows(share, search)) is not None:
                bad = np.zeros(self.size if rows is None else len(rows), dtype=bool) if bad is None else bad
                bad[place] = found
        return bad

    def labels(self, rows: Indices, search: Search) -> NDArray[Any]:
        return np.concatenate(
            [part.labels(share, search) for part, _, share in self._shares(rows) if share is not None]
        )

    def least_label(self, search: Search) -> float:
        return min(part.least_label(search) for part in self.parts)

    def locate(self, row: int) -> tuple[Column, int]:
        at = bisect_right(self.starts, row) - 1
        return self.parts[at].locate(row - self.starts[at])


def as_indices(indices: Any) -> Indices:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    return np.asarray(indices.cpu() if isinstance(indices, Tensor) else indices, dtype=np.int64).reshape(-1)


def describe(dataset: Any, wanted: Wanted, search: Search, depth: int = 0) -> Node:
    if isinstance(dataset, Subset) and len(dataset) == len(dataset.indices):
        return Selection(describe(dataset.dataset, wanted, search), dataset.indices)
    if isinstance(dataset, ConcatDataset):
        return Chain([describe(part, wanted, search) for part in dataset.datasets])
    if column := stores.find(dataset, wanted):
        return Leaf(column) if column.selection is None else Selection(Leaf(column), column.selection, False)
    if depth < 4 and (inner := stores.wrapped_dataset(dataset)) is not None:
        return describe(inner, wanted, search, depth + 1)
    search.gaps.append(f"no stored labels were found in `{type(dataset).__name__}`")
    return Unread(len(dataset))
