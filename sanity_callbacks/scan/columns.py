"""Reads stored labels in blocks, whatever holds them."""

import numbers
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Rows = slice | NDArray[np.int64]

_BLOCK_ENTRIES = 1 << 16


class Block(NamedTuple):
    values: NDArray[Any]
    ends: NDArray[np.int64] | None = None  # for rows of different lengths, laid end to end

    @property
    def row_count(self) -> int:
        return len(self.values if self.ends is None else self.ends)

    def rows_with(self, entries: NDArray[np.bool_]) -> NDArray[np.intp]:
        if self.ends is None:
            return np.flatnonzero(entries.reshape(len(entries), -1).any(axis=1))
        return np.searchsorted(self.ends, np.flatnonzero(entries), side="right")

    def cropped(self, crops: tuple[Any, ...]) -> "Block":
        """As the step slices the batch. Where that cannot be copied, fetching the row has the last word."""
        values = self.values
        try:
            for crop in crops if self.ends is None and values.ndim > 1 else ():
                values = values[crop]
        except IndexError:
            return self
        return Block(values, self.ends)


@dataclass
class Column:
    name: str
    size: int
    read: Callable[[Rows], Block]
    may_be_lazy: bool = True
    rows_per_block: int = _BLOCK_ENTRIES
    ndim: int = 1
    selection: Any = None  # the rows that the dataset shows, in its order
    file_of: Callable[[int], str | None] = lambda row: None

    @property
    def rows_shown(self) -> int:
        return self.size if self.selection is None else len(self.selection)


class Picked(NamedTuple):
    """One entry of each row in a list of tuples or dicts."""

    rows: Any
    key: Any


class ArrowColumn(NamedTuple):
    dataset: Any
    name: str


def is_pandas(value: Any) -> bool:
    return _is_instance(value, "pandas.core.base", "PandasObject")


def is_arrow(value: Any) -> bool:
    return _is_instance(value, "datasets.arrow_dataset", "Dataset")


def _is_instance(value: Any, module: str, name: str) -> bool:
    """A library that nobody has imported has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def over(name: str, store: Any) -> Column | None:
    """A column over the store, if that holds numbers."""
    if isinstance(store, ArrowColumn):
        column = _arrow_column(name, store)
    elif isinstance(store, list | tuple):  # a Picked is one too
        column = _list_column(name, store)
    elif is_pandas(store):
        array = store.to_numpy()
        column = _list_column(name, array) if array.dtype.kind == "O" else _array_column(name, array)
    elif hasattr(store, "shape") and hasattr(store, "dtype") and len(store.shape):
        is_objects = getattr(store.dtype, "kind", "") == "O"
        column = _list_column(name, store) if is_objects else _array_column(name, store)
    else:
        return None
    try:
        first = column.read(slice(0, 1)) if column.size else None
    except (TypeError, ValueError):
        return None
    if first is None or first.values.dtype.kind not in "biuf":
        return None
    column.rows_per_block = max(1, _BLOCK_ENTRIES // max(first.values.size, 1 if first.ends is None else 16))
    return column


def _as_array(values: Any) -> NDArray[Any]:
    if isinstance(values, Tensor):
        return (values.float() if values.dtype is torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def _array_column(name: str, array: Any) -> Column:
    if isinstance(array, Tensor) and array.is_cpu and array.dtype is not torch.bfloat16:
        array = _as_array(array)

    def read(rows: Rows) -> Block:
        if isinstance(rows, slice) or isinstance(array, np.ndarray | Tensor):
            return Block(_as_array(array[rows]))
        distinct, places = np.unique(rows, return_inverse=True)  # HDF5 takes only rising indices
        return Block(_as_array(array[distinct])[places])

    return Column(name, array.shape[0], read, ndim=len(array.shape))


def _list_column(name: str, store: Any) -> Column:
    entries, pick = (store.rows, itemgetter(store.key)) if isinstance(store, Picked) else (store, None)

    def read(rows: Rows) -> Block:
        part = entries[rows] if isinstance(rows, slice) else [entries[row] for row in rows.tolist()]
        part = list(map(pick, part)) if pick else part
        if isinstance(part[0], numbers.Number | np.generic):
            return Block(_numbers(part))
        if isinstance(part[0], list) and not (part[0] and isinstance(part[0][0], list)):
            return Block(_numbers(list(chain.from_iterable(part))), np.cumsum([len(row) for row in part]))
        if not isinstance(part[0], list | tuple | np.ndarray | Tensor):  # a path or an image, which is not decoded
            raise TypeError(f"{type(part[0]).__name__} is no label")
        arrays = [_as_array(row).reshape(-1) for row in part]
        return Block(np.concatenate(arrays), np.cumsum([len(row) for row in arrays]))

    first = (pick(entries[0]) if pick else entries[0]) if len(entries) else 0
    ndim = 1 + (1 if isinstance(first, list | tuple) else getattr(first, "ndim", 0))
    return Column(name, len(entries), read, may_be_lazy=isinstance(first, np.ndarray | Tensor) and ndim > 1, ndim=ndim)


def _numbers(entries: Any) -> NDArray[Any]:
    array = np.asarray(entries if isinstance(entries, list | tuple) else entries.tolist())
    if array.dtype.kind in "biuf":
        return array
    # None and the like are no class indices, and the dataset must be doing something about them.
    return np.array([entry if isinstance(entry, numbers.Real) else np.nan for entry in entries], dtype=np.float64)


def _arrow_column(name: str, store: ArrowColumn) -> Column:
    import pyarrow.compute as compute

    column, order = store.dataset.data.column(store.name), getattr(store.dataset, "_indices", None)
    if not hasattr(column.type, "value_type") and column.type.num_fields:  # an image, as bytes and a path
        return Column(name, 0, lambda rows: Block(np.empty(0)))

    def read(rows: Rows) -> Block:
        part = (column[rows] if isinstance(rows, slice) else column.take(rows)).combine_chunks()
        part, ends = getattr(part, "storage", part), None
        while hasattr(part, "flatten"):
            offsets = np.cumsum([0, *compute.list_value_length(part).fill_null(0).to_numpy()])
            part, ends = part.flatten(), offsets[1:] if ends is None else offsets[ends]
        return Block(part.to_numpy(zero_copy_only=False), ends)

    ndim = 2 if hasattr(column.type, "value_type") else 1
    return Column(name, len(column), read, ndim=ndim, selection=None if order is None else order.column(0).to_numpy())
