"""Every use of the private parts of torch's DataLoader."""

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

from torch.utils.data import dataloader

# A subclass of these may look into its own sampler's iterator, as a loader that saves its state does.
IN_PROCESS, WITH_WORKERS = dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter
BASE_ITERATOR = dataloader._BaseDataLoaderIter

MAKE_ITERATOR = "_get_iterator"  # of a DataLoader
START_PASS = "_reset"  # of an iterator with workers, before it hands them any row
ROWS = "_sampler_iter"


def route_rows(iterator: Any, through: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
    iterator._sampler_iter = through(iterator._sampler_iter)


def route_batches(iterator: Any, load: Callable[[], Any]) -> None:
    """`load` stands in for `batch_loader_of(iterator)`. It lives on this iterator, so it must not hold on to it."""
    iterator._next_data = load


def unroute_batches(iterator: Any, load: Callable[[], Any]) -> None:
    if vars(iterator).get("_next_data") is load:
        del iterator._next_data


def is_ready(iterator: Any) -> bool:
    """Not if its constructor has raised."""
    return hasattr(iterator, "_num_yielded")


batches_served = attrgetter("_num_yielded")
dataset_of = attrgetter("_dataset")
collate_function_of = attrgetter("_collate_fn")
collates_rows = attrgetter("_auto_collation")
batch_loader_of = attrgetter("__class__._next_data")
