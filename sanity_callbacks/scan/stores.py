"""Finds where a dataset keeps its labels. A wrong guess is harmless: only a fetched row can prove a label bad."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset, TensorDataset

from sanity_callbacks.containers import Path, attributes
from sanity_callbacks.observe.sites import is_frameworks
from sanity_callbacks.observe.source import words_in
from sanity_callbacks.scan import columns
from sanity_callbacks.scan.columns import ArrowColumn, Column, Picked, is_arrow, is_pandas

LABEL_NAMES = ("targets", "labels", "y", "masks", "target", "label", "tags", "ner_tags", "ys", "mask", "class")
PAIR_NAMES = ("samples", "imgs")
FILE_NAMES = ("files", "paths", "filenames", "image_paths", "image_files", "images", "file", "path", "filename")
_LABEL_WORD = re.compile(r"label|target|class|tag|annot|(^|_)(y|gt)($|_)", re.IGNORECASE)


class Wanted(NamedTuple):
    """The tensor of the batch that the labels arrive in."""

    path: Path
    ndim: int

    @property
    def key(self) -> Any:
        return self.path[-1] if self.path else None

    @property
    def names(self) -> tuple[str, ...]:
        return (self.key, *LABEL_NAMES) if isinstance(self.key, str) else LABEL_NAMES


class _Store(NamedTuple):
    attribute: str
    key: str  # the attribute, or the column within it
    name: str
    contents: Any


def find(dataset: Any, wanted: Wanted) -> Column | None:
    size, held = len(dataset), attributes(dataset)
    used = words_in(dataset, "__getitem__")

    def likelihood(store: _Store) -> tuple[bool, bool, bool]:
        key = store.key.strip("_")
        is_named = key in (*wanted.names, *PAIR_NAMES) or bool(_LABEL_WORD.search(key))
        return key == wanted.key, is_named, store.attribute in used

    ranked = sorted(_stores(dataset, held, wanted, used), key=likelihood, reverse=True)
    for (_, is_named, _), equals in groupby(ranked, likelihood):
        readable = filter(None, (columns.over(store.name, store.contents) for store in equals))
        found = [column for column in readable if column.rows_shown == size]
        if not is_named:  # then it must be the only one that could hold these class indices
            found = [c for c in found if c.ndim == wanted.ndim and c.read(slice(0, 1)).values.dtype.kind in "iu"]
        if found and (is_named or len(found) == 1):
            best = max(found, key=lambda column: column.ndim == wanted.ndim)
            best.file_of = partial(_file_of, held, size)
            return best
    return None


def wrapped_dataset(dataset: Any) -> Any:
    """The dataset that this one only transforms, row for row."""
    inner = (value for value in attributes(dataset).values() if isinstance(value, Dataset) or is_arrow(value))
    return next((value for value in inner if hasattr(value, "__len__") and len(value) == len(dataset)), None)


def _stores(dataset: Any, held: dict[str, Any], wanted: Wanted, used: tuple[str, ...]) -> Iterator[_Store]:
    """Each place that may hold the labels. No property is evaluated."""
    kind = type(dataset).__name__
    if isinstance(dataset, TensorDataset):
        tensors = dataset.tensors
        at = wanted.key if isinstance(wanted.key, int) and wanted.key < len(tensors) else len(tensors) - 1
        yield _Store("tensors", "targets", f"`{kind}.tensors[{at}]`", tensors[at])
        return
    if is_frameworks(type(dataset)) and "y" in held:  # skorch's, whose X is not for the loss
        held, kind = {"y": held["y"]}, ""
    words = (*wanted.names, *used, *(value for value in held.values() if isinstance(value, str)))
    for attribute, value in [("", dataset), *held.items()]:
        name, is_named = f"{kind}.{attribute}".strip("."), attribute.strip("_") in wanted.names
        if _is_table(value):
            keys = value.column_names if is_arrow(value) else value.keys()
            for key in _label_keys(value, keys, words, is_named):
                contents = ArrowColumn(value, key) if is_arrow(value) else value[key]
                yield _Store(attribute, attribute if is_named else str(key), f'`{name}["{key}"]`', contents)
        elif is_named:
            yield _Store(attribute, attribute, f"`{name}`", value)
        elif not attribute or attribute in used or attribute.strip("_") in PAIR_NAMES or _LABEL_WORD.search(attribute):
            first = value[0] if isinstance(value, list | tuple) and value else None
            if (key := _row_key(first, wanted, words)) is not None:
                shown = f"`{name}`" if attribute else "the list of rows"
                yield _Store(attribute, key if isinstance(key, str) else attribute or "y", shown, Picked(value, key))
            elif attribute:
                yield _Store(attribute, attribute, f"`{name}`", value)


def _is_table(value: Any) -> bool:
    return isinstance(value, dict) or is_arrow(value) or (is_pandas(value) and hasattr(value, "columns"))


def _label_keys(table: Any, keys: Any, words: tuple[str, ...], is_named: bool) -> list[Any]:
    named = [word for word in dict.fromkeys(words) if word in keys]
    if named or not is_pandas(table):
        return named
    return [key for key, dtype in table.dtypes.items() if dtype.kind in "iu" or is_named][:2]


def _row_key(row: Any, wanted: Wanted, words: tuple[str, ...]) -> Any:
    """Where the label is in each row of a list, if its rows are records."""
    if isinstance(row, Mapping):
        keys = [word for word in words if word in row]
        return next((key for key in keys if key in wanted.names or _LABEL_WORD.search(key)), None)
    is_record = isinstance(row, tuple) or (isinstance(row, list) and len({type(entry) for entry in row[:8]}) > 1)
    if is_record and len(row) > 1:
        return wanted.key if isinstance(wanted.key, int) and wanted.key < len(row) else 1
    return None


def _file_of(held: dict[str, Any], size: int, row: int) -> str | None:
    for attribute, value in held.items():
        if is_pandas(value) and hasattr(value, "columns"):
            value = next((value[name].to_numpy() for name in FILE_NAMES if name in value.columns), ())
        elif attribute.lstrip("_") not in (*PAIR_NAMES, *FILE_NAMES):
            continue
        if isinstance(value, list | tuple | np.ndarray) and len(value) == size:
            entry = value[row][0] if isinstance(value[row], tuple | list) else value[row]
            if isinstance(entry, str | os.PathLike):
                return os.fspath(entry)
    return None
