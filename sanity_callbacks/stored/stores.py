"""Finds where a dataset keeps a tensor of the batch. A wrong guess is harmless: only a real batch confirms a match."""

import math
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import is_dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import TensorDataset

from sanity_callbacks.authors import is_frameworks, is_users
from sanity_callbacks.introspect.containers import Path, attributes
from sanity_callbacks.introspect.datasets import file_of, is_array, is_arrow, is_hdf5_group, is_pandas
from sanity_callbacks.introspect.source import words_in
from sanity_callbacks.stored import columns
from sanity_callbacks.stored.columns import Column, Picked

_LABEL_WORD = re.compile(r"label|target|class|(^|_)tag|annot|(^|_)(y|gt)($|_)", re.IGNORECASE)
_MOST_COLUMNS = 2048


class Wanted(NamedTuple):
    """A tensor of the batch, as the first batch had it."""

    path: Path
    shape: tuple[int, ...]
    is_float: bool = False
    is_target: bool = True

    @property
    def key(self) -> Any:
        return self.path[-1] if self.path else None


class _Store(NamedTuple):
    """A place that may hold the tensor."""

    name: str  # for messages
    contents: Any
    key: Any  # the attribute, the column within it, or the position in each record
    is_labelled: bool  # its name says that it holds labels
    is_used: bool = True  # `__getitem__` mentions it
    path: Path | None = None  # where it arrives, if none but torch's or the framework's code handles it

    @property
    def is_positional(self) -> bool:
        """Whether it is an entry of each row's tuple, which a collate function may reorder."""
        return isinstance(self.contents, Picked) and isinstance(self.key, int)


class _Likelihood(NamedTuple):
    """How likely a store is to hold a tensor. The greater is tried first."""

    is_keyed: bool
    has_role: bool
    is_in_its_place: bool
    is_used: bool


class Stores:
    """The places where one dataset keeps data, listed once however many tensors the batch has."""

    def __init__(self, dataset: Any) -> None:
        held = attributes(dataset)
        self._dataset, self._size, self._class_map = dataset, len(dataset), held.get("class_to_idx")
        self._by_clue: defaultdict[Any, list[_Store]] = defaultdict(list)  # by key, by bare name and by path
        self._by_kind: defaultdict[tuple[bool, bool], list[_Store]] = defaultdict(list)
        self._found: dict[tuple[_Likelihood, Wanted], list[Column]] = {}
        for store in _stores(dataset, held):
            self._by_kind[store.is_labelled, store.is_used].append(store)
            for clue in {store.key, str(store.key).strip("_"), store.path}:
                self._by_clue[clue].append(store)

    def find(self, wanted: Wanted) -> list[Column]:
        """The columns that are likeliest to store the tensor. There are several if nothing tells them apart."""
        groups = {
            _Likelihood(False, is_labelled == wanted.is_target, False, is_used): stores
            for (is_labelled, is_used), stores in self._by_kind.items()
        }
        clued = {id(store): store for clue in (wanted.path, wanted.key) for store in self._by_clue.get(clue, ())}
        for store in clued.values():
            is_keyed = isinstance(wanted.key, str) and str(store.key).strip("_") == wanted.key
            has_role, is_in_its_place = store.is_labelled == wanted.is_target, store.key == wanted.key
            rank = _Likelihood(is_keyed or store.path == wanted.path, has_role, is_in_its_place, store.is_used)
            if rank.is_keyed or rank.is_in_its_place:
                groups.setdefault(rank, []).append(store)
        for rank in sorted(groups, reverse=True):
            asked = wanted if rank.is_keyed or rank.is_in_its_place else wanted._replace(path=(...,))
            if (rank, asked) not in self._found:
                self._found[rank, asked] = self._best_of(groups[rank], rank, asked)
            if found := self._found[rank, asked]:
                return found
        return []

    def _best_of(self, equals: list[_Store], rank: _Likelihood, wanted: Wanted) -> list[Column]:
        is_named = rank.is_keyed or (rank.has_role and wanted.is_target)
        may_have_role = is_named or rank.has_role or wanted.is_target or all(store.is_positional for store in equals)
        if not (may_have_role and (is_named or rank.is_used)):
            return []
        found = self._columns_over(equals, wanted, is_named)
        if alike := [column for column in found if column.ndim == len(wanted.shape)]:
            return alike[: 1 if is_named else None]
        if is_named:
            return found[:1]
        if found and found[0].is_of_table and len(found) < math.prod(wanted.shape[1:]):  # the rest is picked unnamed
            others = self._columns_over(self._by_kind.get((False, False), []), wanted, False)
            found += [column for column in others if column.is_of_table]
        return found

    def _columns_over(self, stores: list[_Store], wanted: Wanted, is_named: bool) -> list[Column]:
        found = []
        for store in stores:
            column = columns.over(store.name, store.contents, any_array=wanted.is_target)
            if column and column.rows_shown > self._size and store.path is None and len(wanted.shape) > 1:
                column = columns.in_windows(column, self._size, wanted.shape[1])
            if not column or column.rows_shown != self._size:
                continue
            if (is_named and not store.is_positional) or _fits(column, wanted):
                column.is_direct = store.path == wanted.path and column.kind_of_rows is not list
                column.file_of = partial(file_of, self._dataset)
                if isinstance(self._class_map, dict):
                    column.class_map = self._class_map
                found.append(column)
        return found


def _fits(column: Column, wanted: Wanted) -> bool:
    """Whether the column's shape and dtype suit the tensor. A table's column may be one of several in its row."""
    has_shape = column.ndim == len(wanted.shape) or (column.ndim == 1 and column.is_of_table)
    is_single = column.ndim == 1 and wanted.shape[1:] == (1,)
    if wanted.is_float:
        return has_shape or is_single or column.ndim > 1
    is_in_a_bag = len(wanted.shape) == 1 and column.ndim == 2 and not wanted.is_target  # rows laid end to end
    return column.is_whole and (has_shape or is_single or is_in_a_bag)


def _stores(dataset: Any, held: dict[str, Any]) -> Iterator[_Store]:
    """Yield each place where the dataset may keep a tensor, without evaluating any property."""
    kind, size = type(dataset).__name__, len(dataset)
    if isinstance(dataset, TensorDataset):
        for at, tensor in enumerate(dataset.tensors):
            path = (at,) if type(dataset) is TensorDataset else None
            yield _Store(f"`{kind}.tensors[{at}]`", tensor, at, 0 < at == len(dataset.tensors) - 1, path=path)
    elif any(map(is_frameworks, type(dataset).__mro__)) and {"X", "y"} <= held.keys():
        for at, name in enumerate(("X", "y")):
            path = (at,) if is_frameworks(type(dataset)) else None
            value = dict(enumerate(held[name])) if _is_bundle(held[name], size) else held[name]
            yield from _stores_in(value, _Store(name, held[name], name, name == "y", path=path), ())
    else:
        used = words_in(dataset, "__getitem__")
        words = {*used, *_strings_in(held.values())}
        whole = _Store(kind, dataset, "", False, path=() if type(dataset) in (list, tuple) else None)
        if whole.path == () or _is_table(dataset) or is_array(dataset):
            yield from _stores_in(dataset, whole, ())
            return
        for attribute, value in held.items():
            store = _Store(f"{kind}.{attribute}", value, attribute, _is_label_name(attribute), attribute in used)
            yield from _stores_in(dict(enumerate(value)) if _is_bundle(value, size) else value, store, words)


def _stores_in(value: Any, whole: _Store, words: Container[str]) -> Iterator[_Store]:
    """The columns of a table or of a list of records, or else the value itself."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    keys = list(islice(_column_names(value) if _is_table(value) else _keys_of_record(first), _MOST_COLUMNS))
    if not keys:
        yield whole._replace(name=f"`{whole.name}`")
        return
    is_any_mentioned = any(key in words and not _is_label_name(key) for key in keys if isinstance(key, str))
    for key in keys:
        if _is_table(value):
            name, contents = f"`{whole.name}[{_quoted(key)}]`", columns.of_table(value, key)
        else:
            name, contents = "the list of rows" if whole.path == () else f"`{whole.name}`", Picked(value, key)
        is_last = isinstance(first, tuple | list) and 0 < key == len(keys) - 1
        is_labelled = is_last or (isinstance(key, str) and _is_label_name(key)) or (whole.is_labelled and first is None)
        is_used = whole.is_used and (key in words or not is_any_mentioned)
        yield _Store(name, contents, key, is_labelled, is_used, None if whole.path is None else (*whole.path, key))


def _strings_in(held: Iterable[Any]) -> Iterator[str]:
    """Yield the strings in these attributes, as in `self.target = "price"` or `self.features = ["age", "size"]`."""
    for value in held:
        entries = value[:_MOST_COLUMNS] if type(value) in (list, tuple) else [value]
        yield from (entry for entry in entries if type(entry) is str)


def _quoted(key: Any) -> str:
    return f'"{key}"' if isinstance(key, str) else str(key)


def _column_names(table: Any) -> Iterable[Any]:
    if (entries := columns.as_dict(table)) is not None:
        return dict.keys(entries)
    names: Iterable[Any] = table.column_names if is_arrow(table) else table.keys()
    return names


def _keys_of_record(row: Any) -> Iterable[Any]:
    if isinstance(row, tuple) or (isinstance(row, list) and len(set(map(type, row[:8]))) > 1):
        return range(len(row))
    is_record = columns.as_dict(row) is not None or is_dataclass(type(row)) or is_users(type(row))
    keys: Iterable[Any] = columns.entries_of(row) if is_record else ()
    return keys


def _is_bundle(value: Any, size: int) -> bool:
    """Whether the value is a few arrays as long as the dataset, as in `self.arrays = (x, y)`."""
    is_short = isinstance(value, list | tuple) and 0 < len(value) < min(size, _MOST_COLUMNS)
    return is_short and all(is_array(part) and part.shape[:1] == (size,) for part in value)


def _is_label_name(name: str) -> bool:
    return name.strip("_") in ("mask", "masks", "ys") or bool(_LABEL_WORD.search(name))


def _is_table(value: Any) -> bool:
    is_frame = is_pandas(value) and hasattr(value, "columns")
    return columns.as_dict(value) is not None or is_frame or is_arrow(value) or is_hdf5_group(value)
