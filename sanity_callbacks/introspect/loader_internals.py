"""Every use of the private parts of torch's DataLoader."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import dataloader
from torch.utils.data._utils import worker

# A subclass of these may look into its own sampler's iterator, as a loader that saves its state does.
IN_PROCESS, WITH_WORKERS = dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter
BASE_ITERATOR = dataloader._BaseDataLoaderIter

MAKE_ITERATOR = "_get_iterator"  # of a DataLoader
BATCHES_SERVED = "_num_yielded"  # of an iterator
START_PASS = "_reset"  # of an iterator with workers, before it hands them any row

WORKER_LOOP, WORKER_ERROR = worker._worker_loop, ExceptionWrapper

_starting_workers: set[object] = set()
_lock = threading.Lock()


@contextmanager
def workers_running(loop: Callable[..., None]) -> Iterator[None]:
    """Make workers that start in this block run `loop`, unless somebody else has replaced torch's.

    This does not use `Patch`, whose wrapper a spawned worker would unpickle as the original.
    """
    block = object()
    try:
        with _lock:
            _starting_workers.add(block)
            if worker._worker_loop is WORKER_LOOP:
                worker._worker_loop = loop
        yield
    finally:
        with _lock:
            _starting_workers.discard(block)
            if worker._worker_loop is loop and not _starting_workers:
                worker._worker_loop = WORKER_LOOP


def route_rows(iterator: Any, through: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
    iterator._sampler_iter = through(iterator._sampler_iter)


def route_batches(iterator: Any, load: Callable[[], Any]) -> None:
    """Make the iterator get its batches from `load`. The iterator stores it, so it must not refer back strongly."""
    iterator._next_data = load


def unroute_batches(iterator: Any, load: Callable[[], Any]) -> None:
    if vars(iterator).get("_next_data") is load:
        del iterator._next_data


def is_ready(iterator: Any) -> bool:
    """Whether the iterator is initialised. It is not if its constructor raised."""
    return hasattr(iterator, BATCHES_SERVED)


batches_served = attrgetter(BATCHES_SERVED)
dataset_of = attrgetter("_dataset")
settings_of_fetcher = attrgetter("dataset", "collate_fn", "auto_collation")
batch_loader_of = attrgetter("__class__._next_data")
