"""Finds the rows on which a DataLoader has failed: in the traceback, or for a worker by loading them again apart."""

import re
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from sanity_callbacks.observe import containers, loader_internals, loader_watch, sites
from sanity_callbacks.observe.sites import Author, Site
from sanity_callbacks.scan import throwaway

_FRAME_IN_TEXT = re.compile(r'File "(.+)", line (\d+), in (\S+)')
_FETCH_FILE = "fetch.py"
_MOST_PARTS = 64


class Part(NamedTuple):
    """One array or value of a row."""

    kind: str
    shape: tuple[int, ...] | None = None  # of an array, or the length of a list


Row = dict[str, Part]  # by the way to it, as in `["image"]`


@dataclass
class FailedLoad:
    """A batch that a loader could not make."""

    dataset: Any
    problem: str  # the error's type and text
    site: Site
    is_in_collation: bool
    rows: list[int] | None = None  # of the batch
    bad_row: int | None = None  # for which the dataset raised
    contents: list[Row] = field(default_factory=list)  # of the rows that would not collate
    has_own_collation: bool = False


def _iterator_of(error: BaseException) -> Any:
    """The outermost, since a dataset may use a loader of its own."""
    owners = (sites.variables(frame).get("self") for frame in sites.frames_of(error) if _is_torchs_loader(frame))
    iterators = [owner for owner in owners if isinstance(owner, loader_internals.BASE_ITERATOR)]
    return iterators[-1] if iterators and loader_internals.is_ready(iterators[-1]) else None


def _is_torchs_loader(frame: FrameType) -> bool:
    return sites.module_of(frame).startswith("torch.utils.data.")


def batch_number(error: BaseException) -> int | None:
    """Of the batch that was being loaded, if the error is a loader's."""
    iterator = _iterator_of(error)
    return None if iterator is None else int(loader_internals.batches_served(iterator))


def of(error: BaseException) -> FailedLoad | None:
    iterator = _iterator_of(error)
    if iterator is None:
        return None
    if isinstance(iterator, loader_internals.WITH_WORKERS):
        return _in_a_worker(error, iterator)
    return _in_this_process(error, iterator)


def _in_this_process(error: BaseException, iterator: Any) -> FailedLoad | None:
    lines = sites.traceback_lines(error.__traceback__)
    frames = list(lines)
    at = next((at for at, frame in reversed(list(enumerate(frames))) if _is_fetch(frame)), None)
    if at is None:  # the sampler has raised
        return None
    fetch, inside = sites.variables(frames[at]), frames[:at]
    problem = "".join(traceback.format_exception_only(error)).strip()
    dataset, index = loader_internals.dataset_of(iterator), fetch.get("possibly_batched_index")
    has_rows = loader_internals.collates_rows(iterator) and not isinstance(dataset, IterableDataset)
    loaded = fetch.get("data")
    is_loaded = loaded is not None and (has_rows or _is_collation_of(iterator, inside))
    load = FailedLoad(dataset, problem, sites.locate_in(inside, lines)._replace(layer=None), is_loaded)
    load.rows = loader_watch.row_numbers(index) if has_rows else None
    load.has_own_collation = sites.is_users(loader_internals.collate_function_of(iterator))
    if is_loaded and isinstance(loaded, list):
        load.contents = [parts_of(row) for row in loaded]
    elif not is_loaded and load.rows:
        load.bad_row = _row_in_frames(dataset, load.rows, inside)
        if load.bad_row is None:
            _load_again(load)
    return load


def _is_fetch(frame: FrameType) -> bool:
    return _is_torchs_loader(frame) and frame.f_code.co_name == "fetch"


def _is_collation_of(iterator: Any, inside: list[FrameType]) -> bool:
    collate = loader_internals.collate_function_of(iterator)
    code = getattr(collate, "__code__", None) or getattr(getattr(type(collate), "__call__", None), "__code__", None)  # noqa: B004
    return any(frame.f_code is code for frame in inside)


def _row_in_frames(dataset: Any, rows: list[int], inside: list[FrameType]) -> int | None:
    """The first argument of some `__getitem__`, unless the code has rebound it."""
    holders = [_holder_of(dataset, row) for row in rows]
    for frame in reversed(inside):
        if frame.f_code.co_name == "__getitem__" and frame.f_code.co_argcount > 1:
            owner, index = (sites.variables(frame).get(name) for name in frame.f_code.co_varnames[:2])
            for row, (holder, own_row) in zip(rows, holders, strict=True):
                if owner is holder and isinstance(index, int) and index == own_row:
                    return row
    return None


def _holder_of(dataset: Any, row: int) -> tuple[Any, int]:
    """The dataset inside any subsets and concatenations, and its own number for the row."""
    if isinstance(dataset, Subset) and 0 <= row < len(dataset.indices):
        return _holder_of(dataset.dataset, int(dataset.indices[row]))
    if isinstance(dataset, ConcatDataset):
        for part, start, end in zip(
            dataset.datasets, [0, *dataset.cumulative_sizes], dataset.cumulative_sizes, strict=False
        ):
            if start <= row < end:
                return _holder_of(part, row - start)
    return dataset, row


def _in_a_worker(error: BaseException, iterator: Any) -> FailedLoad | None:
    """Only the text of a worker's traceback reaches this process."""
    text = str(error.args[0]) if error.args else str(error)
    frames = _FRAME_IN_TEXT.findall(text.rpartition("Traceback (most recent call last)")[2])
    fetches = [at for at, (file, _, name) in enumerate(frames) if file.endswith(_FETCH_FILE) and name == "fetch"]
    if not fetches:
        return None
    inside = frames[fetches[0] + 1 :]
    places = [(file, int(line)) for file, line, _ in inside if sites.author_of_file(file) is Author.USER]
    problem = next(line for line in text.rpartition('  File "')[2].splitlines()[1:] if line[:1].strip())
    is_in_collation = "collate_fn(" in text.partition(f"line {frames[fetches[0]][1]}, in fetch")[2].split("\n")[1]
    load = FailedLoad(
        loader_internals.dataset_of(iterator), problem, Site(*places[-1]) if places else Site(), is_in_collation
    )
    load.has_own_collation = sites.is_users(loader_internals.collate_function_of(iterator))
    with suppress(AttributeError):  # its pass began before the run
        if loader_internals.collates_rows(iterator):
            load.rows = loader_watch.pass_of(iterator).rows(loader_internals.batches_served(iterator))
    _load_again(load)
    return load


def _load_again(load: FailedLoad) -> None:
    """A fault that is random, or gone, leaves the row unknown."""

    def look() -> tuple[int | None, list[Row]]:
        contents = []
        for row in load.rows or ():
            try:
                contents.append(parts_of(load.dataset[row]))
            except Exception as error:
                return row if type(error).__name__ in load.problem.partition(":")[0] else None, []
        return None, contents

    if load.rows:
        with suppress(throwaway.NoAnswerError):
            bad_row, contents = throwaway.run_apart(look, throwaway.TIME_LIMIT_SECONDS)
            load.bad_row, load.contents = (None, contents) if load.is_in_collation else (bad_row, [])


def parts_of(row: Any) -> Row:
    found: Row = {}
    pending = [("", row)]
    for way, value in pending:
        shape = value.shape if isinstance(value, Tensor) or type(value).__module__ == "numpy" else None
        is_numbers = isinstance(value, list) and all(isinstance(entry, int | float) for entry in value[:8])
        if shape is not None:
            found[way] = Part(type(value).__name__ if shape else "number", tuple(shape))
        elif isinstance(value, list) and way and (is_numbers or len(value) > 4):
            found[way] = Part("list", (len(value),))
        elif isinstance(value, tuple | list | dict) or hasattr(type(value), "keys"):
            found[way] = Part(type(value).__name__, None if hasattr(value, "keys") else (len(value),))
            pending += [(way + access, part) for _, access, part in containers.children(value)][
                : _MOST_PARTS - len(pending)
            ]
        else:
            found[way] = Part("number", ()) if isinstance(value, int | float) else Part(type(value).__name__)
    return found
