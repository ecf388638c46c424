"""Takes a dataset apart into the datasets that hold its rows, through subsets, concatenations and wrappers."""

from collections.abc import Callable, Iterator, Sized
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset

from sanity_callbacks.introspect.containers import attributes
from sanity_callbacks.introspect.datasets import is_arrow

Indices = NDArray[np.int64]

_MOST_WRAPPERS = 4


def as_indices(indices: Any) -> Indices:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    return np.asarray(indices.cpu() if isinstance(indices, Tensor) else indices, dtype=np.int64).reshape(-1)


class Shown(NamedTuple):
    """Pairs of row numbers: in the loader's dataset, and in a dataset within it."""

    outer: Indices
    own: Indices


class View:
    """Maps a nested dataset's rows to those of the loader's dataset. The mapping is computed only on demand."""

    def __init__(self, size: int, parent: "View | None" = None, indices: Any = None, start: int = 0) -> None:
        """The dataset of the `parent` view takes these `indices` of this one, or all its rows from `start` on."""
        self.size, self._parent, self._indices, self._start = size, parent, indices, start
        self.most_rows: int = size if parent is None else min(size, parent.most_rows)
        self.is_whole: bool = indices is None and (parent is None or parent.is_whole)
        self.offset: int = start + (parent.offset if parent else 0)  # of a whole dataset's first row

    def is_only_source(self) -> bool:
        """Whether every row of the loader's dataset comes from this one."""
        if self._parent is None:
            return True
        return (self._indices is not None or self.size == self._parent.size) and self._parent.is_only_source()

    @cached_property
    def shown(self) -> Shown:
        if self._parent is None or self.is_whole:
            own = np.arange(self.size)
            return Shown(own + self.offset, own)
        outer, own = self._parent.shown
        if self._indices is not None:
            return Shown(outer, as_indices(self._indices)[own] % max(self.size, 1))
        inside = (own >= self._start) & (own < self._start + self.size)
        return Shown(outer[inside], own[inside] - self._start)


class Part(NamedTuple):
    """A dataset that holds its own rows."""

    dataset: Any
    view: View
    is_plain: bool  # only torch's own subsets and concatenations are around it


def parts_of(dataset: Any, holds_data: Callable[[Any], bool]) -> Iterator[Part]:
    """Yield the datasets that hold the rows. One with no data may wrap another, and transform it row for row."""
    pending = [(Part(dataset, View(len(dataset)), True), 0)]
    while pending:
        (dataset, view, is_plain), wrappers = pending.pop()
        if isinstance(dataset, Subset) and view.size == len(dataset.indices):
            inner_view = View(len(cast(Sized, dataset.dataset)), view, dataset.indices)
            pending.append((Part(dataset.dataset, inner_view, is_plain and type(dataset) is Subset), wrappers))
        elif isinstance(dataset, ConcatDataset):
            ends, is_plain = dataset.cumulative_sizes, is_plain and type(dataset) is ConcatDataset
            for inner, start, end in reversed(list(zip(dataset.datasets, [0, *ends], ends, strict=False))):
                pending.append((Part(inner, View(end - start, view, start=start), is_plain), wrappers))
        elif wrappers < _MOST_WRAPPERS and not holds_data(dataset) and (inner := _wrapped(dataset, view)) is not None:
            pending.append((Part(inner, view, False), wrappers + 1))
        else:
            yield Part(dataset, view, is_plain)


def _wrapped(dataset: Any, view: View) -> Any:
    inner = (value for value in attributes(dataset).values() if isinstance(value, Dataset) or is_arrow(value))
    return next((value for value in inner if hasattr(value, "__len__") and len(value) == view.size), None)
