"""Reads stored numbers in blocks, whatever holds them."""

import numbers
from collections import UserDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sanity_callbacks.authors import is_users
from sanity_callbacks.contract.breaches import Block
from sanity_callbacks.introspect.containers import attributes
from sanity_callbacks.introspect.datasets import is_array, is_arrow, is_pandas
from sanity_callbacks.ops.values import as_array

Rows = slice | NDArray[np.int64]

UNREADABLE = (TypeError, ValueError, LookupError, RuntimeError, OSError, AttributeError)  # raised by `Column.read`
_BLOCK_ENTRIES = 1 << 17  # a block fits the cache, so that a second pass over it is cheap


@dataclass
class Column:
    """One value or array for each row of a dataset."""

    name: str
    size: int
    read: Callable[[Rows], Block]
    ndim: int = 1
    selection: Any = None  # the rows that the dataset shows, in its order
    rows_per_block: int = _BLOCK_ENTRIES
    kind_of_rows: type | None = None
    is_whole: bool = False  # it holds integers
    is_of_table: bool = False
    stride: int | None = None  # if the dataset's rows are windows on one long series, the step from each to the next
    is_direct: bool = False  # the dataset's `__getitem__` is torch's or the framework's, and changes nothing
    file_of: Callable[[int], str | None] = lambda row: None
    class_map: Mapping[str, int] | None = None  # from each class's name to its label

    @property
    def has_only_integers(self) -> bool:
        """Whether every value is an integer. A list may go on with floats, and a table may have missing values."""
        return self.is_whole and self.kind_of_rows is None and not self.is_of_table

    @property
    def rows_shown(self) -> int:
        return self.size if self.selection is None else len(self.selection)

    def stored_rows(self, shown: NDArray[np.int64]) -> NDArray[np.int64]:
        return shown if self.selection is None else self.selection[shown].astype(np.int64)

    def read_shown(self, shown: NDArray[np.int64]) -> Block:
        return self.read(self.stored_rows(shown))


class Picked(NamedTuple):
    """One entry of each row in a list of tuples, dicts or other objects."""

    rows: Any
    key: Any


class ArrowColumn(NamedTuple):
    """A column of a Hugging Face dataset, read past its format and its transform."""

    dataset: Any
    name: str


def of_table(table: Any, key: Any) -> Any:
    if is_arrow(table):
        return ArrowColumn(table, key)
    if (entries := as_dict(table)) is not None:
        return dict.get(entries, key)
    return table.get(key)  # None for a broken link in an HDF5 file


def as_dict(value: Any) -> dict[Any, Any] | None:
    """The value as a dict, or None. It unwraps a UserDict, such as a tokenizer's output."""
    value = attributes(value).get("data") if issubclass(type(value), UserDict) else value
    return value if issubclass(type(value), dict) else None


def entries_of(record: Any) -> Any:
    """The named parts of a row, read without running any code of its class."""
    entries = as_dict(record)
    return attributes(record) if entries is None else dict(dict.items(entries))


def in_windows(column: Column, count: int, width: int) -> Column | None:
    """View one long series as `count` windows, or return None. Each row holds the part that the next one lacks."""
    stride = max(1, round((column.size - width) / count))
    if column.selection is not None or stride > width + 1 or (count - 1) * stride + max(width, stride) > column.size:
        return None

    def read(rows: Rows) -> Block:
        if isinstance(rows, slice):
            block = column.read(slice(rows.start * stride, rows.stop * stride))
        else:
            block = column.read((rows[:, None] * stride + np.arange(stride)).reshape(-1))
        if block.ends is not None:
            raise ValueError("the series has entries of different lengths")
        return Block(block.values.reshape(-1, stride, *block.values.shape[1:]))

    step = max(1, column.rows_per_block // stride)
    return replace(column, size=count, read=read, ndim=column.ndim + 1, rows_per_block=step, stride=stride)


def over(name: str, store: Any, any_array: bool) -> Column | None:
    """A column that reads the store, if it holds numbers. `any_array` admits anything with a shape and a dtype."""
    if is_users(getattr(type(store), "__getitem__", None)):  # to read it would run the user's code
        return None
    try:
        column = _column(name, store, any_array)
        first = column.read(slice(0, 1)) if column and column.size else None
    except UNREADABLE:
        return None
    if column is None or first is None or first.values.dtype.kind not in "biuf":
        return None
    column.is_whole = first.values.dtype.kind != "f"
    is_ragged = first.ends is not None or column.kind_of_rows is not None
    entries = max(first.values.size, 16 if is_ragged and column.ndim > 1 else 1)
    column.rows_per_block = max(1, _BLOCK_ENTRIES // entries)
    return column


def _column(name: str, store: Any, any_array: bool) -> Column | None:
    if isinstance(store, ArrowColumn):
        return _arrow_column(name, store)
    if isinstance(store, list | tuple):  # a Picked is one too
        return _list_column(name, store)
    is_series = is_pandas(store)
    if is_series and not isinstance(store.dtype, np.dtype):
        return _extension_column(name, store.array)
    store = store.to_numpy() if is_series else store
    is_readable = is_array(store) or (any_array and hasattr(store, "shape") and hasattr(store, "dtype"))
    if not is_readable or not len(store.shape):
        return None
    if isinstance(store, Tensor) and not store.is_cpu and not any_array:  # it would have to be copied to the host
        return None
    column = _list_column(name, store) if getattr(store.dtype, "kind", "") == "O" else _array_column(name, store)
    column.is_of_table = is_series
    return column


def _extension_column(name: str, array: Any) -> Column:
    """A column over pandas' categories or nullable numbers, which are converted a block at a time."""

    def read(rows: Rows) -> Block:
        values = np.asarray(array[rows])
        return _block_of(values) if values.dtype.kind == "O" else Block(values)

    return Column(name, len(array), read, is_of_table=True)


def _array_column(name: str, array: Any) -> Column:
    if isinstance(array, Tensor) and array.is_cpu and array.dtype is not torch.bfloat16:
        array = as_array(array)

    def read(rows: Rows) -> Block:
        if isinstance(rows, slice) or isinstance(array, np.ndarray | Tensor):
            return Block(as_array(array[rows]))
        distinct, places = np.unique(rows, return_inverse=True)  # HDF5 takes only rising indices
        return Block(as_array(array[distinct])[places])

    return Column(name, array.shape[0], read, ndim=len(array.shape))


def _list_column(name: str, store: Any) -> Column:
    entries, pick = (store.rows, _picker(store)) if isinstance(store, Picked) else (store, None)

    def read(rows: Rows) -> Block:
        part = entries[rows] if isinstance(rows, slice) else [entries[row] for row in rows.tolist()]
        return _block_of(list(map(pick, part)) if pick else part)

    first = (pick(entries[0]) if pick else entries[0]) if len(entries) else 0
    ndim = 1 + (np.ndim(first[:1]) if isinstance(first, list | tuple) else getattr(first, "ndim", 0))
    return Column(name, len(entries), read, ndim, kind_of_rows=type(first))


def _picker(store: Picked) -> Callable[[Any], Any]:
    first = store.rows[0]
    if type(first) is dict or isinstance(first, list | tuple):
        return itemgetter(store.key)
    return lambda record: entries_of(record)[store.key]


def _block_of(rows: Any) -> Block:
    first = rows[0]
    if first is None or isinstance(first, numbers.Number | np.generic):
        return Block(_numbers(rows))
    if not isinstance(first, list | tuple | np.ndarray | Tensor):  # a path or an image, which is not decoded
        raise TypeError(f"a {type(first).__name__} holds no numbers")
    if isinstance(first, list) and first and isinstance(first[0], numbers.Number):
        values, lengths = _numbers(list(chain.from_iterable(rows))), np.array([len(row) for row in rows])
        is_even = bool((lengths == lengths[0]).all())
        return Block(values.reshape(len(rows), -1)) if is_even else Block(values, np.cumsum(lengths))
    arrays = [as_array(row) for row in rows]
    if len({array.shape for array in arrays}) == 1:
        return Block(_as_numbers(np.stack(arrays)))
    lengths = np.array([len(array) if array.ndim else 1 for array in arrays])
    values = np.concatenate([array.reshape(-1) for array in arrays])
    return Block(_as_numbers(values), np.cumsum([array.size for array in arrays]), lengths)


def _as_numbers(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind not in "biuf":
        raise TypeError(f"an array of {array.dtype} holds no numbers")
    return array


def _numbers(entries: Any) -> NDArray[Any]:
    array = np.asarray(entries if isinstance(entries, list | tuple) else entries.tolist())
    if array.dtype.kind in "biuf":
        return array
    # None and the like are no numbers, and the dataset must be doing something about them.
    return np.array([entry if isinstance(entry, numbers.Real) else np.nan for entry in entries], dtype=np.float64)


def _arrow_column(name: str, store: ArrowColumn) -> Column | None:
    import pyarrow.compute as compute

    column, order = store.dataset.data.column(store.name), getattr(store.dataset, "_indices", None)
    if not hasattr(column.type, "value_type") and column.type.num_fields:  # an image, as bytes and a path
        return None

    def read(rows: Rows) -> Block:
        part = (column[rows] if isinstance(rows, slice) else column.take(rows)).combine_chunks()
        part, ends, lengths = getattr(part, "storage", part), None, None
        while hasattr(part, "flatten"):
            offsets = np.concatenate([[0], np.cumsum(compute.list_value_length(part).fill_null(0).to_numpy())])
            lengths = np.diff(offsets) if lengths is None else lengths
            part, ends = part.flatten(), offsets[1:] if ends is None else offsets[ends]
        values = _as_numbers(part.to_numpy(zero_copy_only=False))
        is_even = ends is not None and lengths is not None and (np.diff(ends, prepend=0) == lengths[0]).all()
        return Block(values.reshape(len(ends), -1)) if is_even and ends is not None else Block(values, ends, lengths)

    ndim = 2 if hasattr(column.type, "value_type") else 1
    selection = None if order is None else order.column(0).to_numpy()
    names = getattr(store.dataset.info.features.get(store.name), "names", None)  # `features` would copy them all
    class_map = {name: label for label, name in enumerate(names)} if names else None
    return Column(name, len(column), read, ndim, selection, is_of_table=True, class_map=class_map)
