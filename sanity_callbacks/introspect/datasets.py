"""Reads what a dataset holds for a row, without loading the row."""

import os
import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from sanity_callbacks.authors import is_users
from sanity_callbacks.introspect.best_effort import best_effort
from sanity_callbacks.introspect.containers import attributes, children, has_type
from sanity_callbacks.introspect.paths import DATA_SUFFIX
from sanity_callbacks.render import without_secrets

FILE_NAMES = ("files", "paths", "filenames", "image_paths", "image_files", "images", "file", "path", "filename")


def is_pandas(value: Any) -> bool:
    return _is_instance(value, "pandas.core.base", "PandasObject")


def is_arrow(value: Any) -> bool:
    return _is_instance(value, "datasets.arrow_dataset", "Dataset")


def is_hdf5_group(value: Any) -> bool:
    return _is_instance(value, "h5py", "Group") and bool(value)  # a closed file is false


def is_array(value: Any) -> bool:
    return issubclass(type(value), np.ndarray | Tensor) or (_is_instance(value, "h5py", "Dataset") and bool(value))


def _is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance` by module and class name, with no import. A library that is not imported has no instances."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def holder_of(dataset: Any, row: int) -> tuple[Any, int]:
    """The dataset inside any `Subset` and `ConcatDataset` that holds the row, and the row's index in it."""
    if has_type(dataset, Subset) and 0 <= row < len(dataset.indices):
        return holder_of(dataset.dataset, int(dataset.indices[row]))
    if has_type(dataset, ConcatDataset):
        for part, (start, end) in zip(dataset.datasets, pairwise([0, *dataset.cumulative_sizes]), strict=False):
            if start <= row < end:
                return holder_of(part, row - start)
    return dataset, row


@best_effort(None)
def file_of(dataset: Any, row: int, length: Callable[[Any], int | None] = len) -> str | None:
    """The file of a row, where the dataset that holds the row lists one for each of its rows."""
    dataset, row = holder_of(dataset, row)
    for attribute, value in attributes(dataset).items():
        if is_pandas(value) and hasattr(value, "columns"):
            value = next((value[name].to_numpy() for name in FILE_NAMES if name in value.columns), ())
        if _is_stock(value, list | tuple | np.ndarray) and row < (length(value) or 0) == length(dataset):
            entry = value[row]
            if has_type(entry, tuple | list):
                entry = next((part for _, _, part in children(entry)), None)
            if _is_file(entry, is_listed=attribute.lstrip("_") in FILE_NAMES):
                return without_secrets(str(os.fspath(entry)))
    return None


def _is_stock(value: Any, kinds: Any) -> bool:
    """Whether the value is of one of these kinds, and its class is not the user's, whose methods must not run."""
    return has_type(value, kinds) and not is_users(type(value))


def _is_file(entry: Any, is_listed: bool) -> bool:
    """Whether the entry is a file path, as opposed to free text such as a sentence or an address."""
    if not _is_stock(entry, str):
        return _is_stock(entry, os.PathLike)
    return os.path.isfile(entry) or (bool(DATA_SUFFIX.search(entry)) and (is_listed or len(entry.split()) == 1))
