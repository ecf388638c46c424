"""Which rows a loader serves, and what comes out of it for a row. Its own code runs only in a throwaway process."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import data

from sanity_callbacks.observe import torch_internals
from sanity_callbacks.observe.containers import attributes, leaves
from sanity_callbacks.scan import throwaway
from sanity_callbacks.scan.columns import Column
from sanity_callbacks.scan.parts import Indices, Part, as_indices
from sanity_callbacks.scan.throwaway import NoAnswerError

# Wrappers that only move each batch, with the attribute that holds the loader inside.
_MOVERS = {"DataLoaderShard": "base_dataloader", "_FabricDataLoader": "_dataloader"}
_BATCHES_HELD_BACK = 3  # by a wrapper that looks ahead
_MOST_BATCHES_SEEN = 256  # of a wrapper, which may repeat its batches for ever


class NotScannableError(Exception):
    """The text says why a loader's stored data cannot be reached."""


class Loader:
    """A `DataLoader`, perhaps subclassed or inside a wrapper, of which a run takes at most so many batches."""

    def __init__(self, loader: Any, most_batches: float = math.inf) -> None:
        while type(loader).__name__ in _MOVERS and not vars(loader).get("skip_batches"):
            loader = vars(loader)[_MOVERS[type(loader).__name__]]
        self._outer, self._most_batches = loader, most_batches
        held = loader if issubclass(type(loader), data.DataLoader) else attributes(loader)
        inner = {id(leaf.value): leaf.value for leaf in leaves(held, "", depth=3, kinds=(data.DataLoader,))}
        if len(inner) != 1:
            raise NotScannableError("they do not come from one DataLoader")
        (self.inner,) = inner.values()
        self.dataset = self.inner.dataset
        if isinstance(self.dataset, data.IterableDataset) or not hasattr(self.dataset, "__len__"):
            raise NotScannableError("the dataset is a stream")
        if self.inner.batch_sampler is None:
            raise NotScannableError("the dataset makes its own batches")
        self.is_plain = loader is self.inner and torch_internals.iterates_plainly(loader)
        self._seconds_left = throwaway.TIME_LIMIT_SECONDS

    @property
    def changes_nothing(self) -> bool:
        """Whether a batch is the dataset's rows, stacked."""
        return self.is_plain and self.inner.collate_fn is data.default_collate

    def passes_on(self, part: Part, column: Column) -> bool:
        """Whether only torch's or the framework's code stands between the stored values and the batch."""
        return column.is_direct and part.is_plain and self.changes_nothing

    @property
    def batch_size(self) -> int:
        batches = self.inner.batch_sampler
        return int(getattr(batches, "batch_size", None) or (len(batches[0]) if isinstance(batches, list) else 1))

    @property
    def rows_in_an_epoch(self) -> int | None:
        """None if that cannot be known."""
        batches = self.inner.batch_sampler
        is_known = _iterates_as(batches, data.BatchSampler) and hasattr(batches.sampler, "__len__")
        return len(batches.sampler) if is_known else None

    @property
    def rows_in_last_batch(self) -> int | None:
        """None if that cannot be known, or if the run ends before it."""
        batches, rows = self.inner.batch_sampler, self.rows_in_an_epoch
        if rows is None or len(batches) > self._most_batches:
            return None
        return int((0 if batches.drop_last else rows % batches.batch_size) or batches.batch_size)

    @property
    def share(self) -> NDArray[np.bool_] | None:
        """The rows that make up its split, if the sampler lists them: several loaders may share one dataset."""
        sampler = getattr(self.inner.batch_sampler, "sampler", None)
        rows = sampler.indices if sampler is not None and _iterates_as(sampler, data.SubsetRandomSampler) else sampler
        if not isinstance(rows, list | tuple | range | np.ndarray | torch.Tensor):
            return None
        is_listed = np.zeros(len(self.dataset), dtype=bool)
        is_listed[as_indices(rows)] = True
        return is_listed

    @cached_property
    def drawn(self) -> NDArray[np.bool_]:
        """For each row, whether the run can draw it. Raises NoAnswerError."""
        rows = self._known_rows()
        drawn = np.zeros(len(self.dataset), dtype=bool)
        drawn[self._apart(self._one_epoch) if rows is None else rows] = True
        return drawn

    def _known_rows(self) -> Indices | slice | None:
        batches = self.inner.batch_sampler
        if isinstance(batches, list | tuple):
            return self._one_epoch()
        if not _iterates_as(batches, data.BatchSampler):
            return None
        sampler = batches.sampler

        def reach() -> int:
            """How many rows of a fixed order are served."""
            served = len(sampler) - len(sampler) % batches.batch_size * batches.drop_last
            return int(min(served, self._most_batches * batches.batch_size))

        if _iterates_as(sampler, data.SequentialSampler):
            return slice(reach())
        if _iterates_as(sampler, data.RandomSampler) or type(sampler).__name__ == "SeedableRandomSampler":
            return slice(len(sampler.data_source))
        if _iterates_as(sampler, data.SubsetRandomSampler):
            return as_indices(sampler.indices)
        if _iterates_as(sampler, data.WeightedRandomSampler):
            return np.flatnonzero(sampler.weights.cpu().numpy() > 0)
        if _iterates_as(sampler, data.DistributedSampler) and sampler.dataset is self.dataset:
            return slice(None if sampler.shuffle else reach() * sampler.num_replicas)
        return as_indices(sampler[: reach()]) if isinstance(sampler, list | tuple | range | np.ndarray) else None

    def _one_epoch(self) -> Indices:
        batches = islice(self.inner.batch_sampler, int(min(self._most_batches, len(self.dataset))))
        return np.concatenate([np.empty(0, dtype=np.int64), *map(as_indices, batches)])

    def serves(self, row: int | None, is_sought: Callable[[Any], bool]) -> bool:
        """Whether the batch with this row, or else the last one, is as sought when it comes out. Raises NoAnswerError.

        The row is loaded among its neighbours, and a wrapper gets it at its place in the epoch, since a collate
        function may drop a bad row and a wrapper a whole batch.
        """
        rows, size = np.flatnonzero(self.drawn), self.batch_size
        count = len(self.inner) if hasattr(self.inner.batch_sampler, "__len__") else -(-len(rows) // size)
        if row is None:
            place, suspects = count - 1, rows[len(rows) - (self.rows_in_last_batch or size) :]
        else:
            at = int(np.searchsorted(rows, row)) // size
            place, suspects = min(at, count - 1), rows[at * size : (at + 1) * size]

        def look() -> bool:
            if self.inner.num_workers:
                torch_internals.pose_as_worker(self.inner)
            suspect = self._load(suspects)
            if self.is_plain:
                return is_sought(suspect)
            ordinary = self._load(rows[:size] if place else rows[-size:])
            served = self._through_wrapper(ordinary, suspect, place, count)
            return any(map(is_sought, islice(served, _MOST_BATCHES_SEEN)))

        return bool(self._apart(look))

    def serves_alone(self, rows: Indices, look: Callable[[Any], Any]) -> list[Any]:
        """What `look` sees in a batch of each row. Raises NoAnswerError."""
        if not self.is_plain:
            raise NoAnswerError("a wrapper may change it")

        def look_at_each() -> list[Any]:
            if self.inner.num_workers:
                torch_internals.pose_as_worker(self.inner)
            return [look(self._load(rows[at : at + 1])) for at in range(len(rows))]

        seen: list[Any] = self._apart(look_at_each)
        return seen

    def _load(self, rows: Indices) -> Any:
        settings = {"collate_fn": self.inner.collate_fn, "generator": torch.Generator()}
        return next(iter(data.DataLoader(self.dataset, batch_sampler=[rows.tolist()], **settings)))

    def _through_wrapper(self, ordinary: Any, suspect: Any, place: int, count: int) -> Iterator[Any]:
        """What the wrapper gives out once it has taken the suspect batch, in an epoch that ends soon after."""
        served = 0

        def batches() -> Iterator[Any]:
            nonlocal served
            for at in range(min(count, place + 1 + _BATCHES_HELD_BACK)):
                served += 1
                is_near = abs(at - place) <= _BATCHES_HELD_BACK  # a wrapper may edit a batch in place
                yield suspect if at == place else copy.deepcopy(ordinary) if is_near else spare

        spare = copy.deepcopy(ordinary)
        torch_internals.serve_instead(self.inner, batches)
        for batch in self._outer:
            if not served or served > count:  # it takes its batches from elsewhere, or has begun again
                return
            if served > place:
                yield batch

    def _apart(self, work: Callable[[], Any]) -> Any:
        if self._seconds_left <= 0:
            raise NoAnswerError("loading it would take too long")
        began = time.monotonic()
        try:
            return throwaway.run_apart(work, self._seconds_left)
        finally:
            self._seconds_left -= max(time.monotonic() - began, throwaway.TIME_LIMIT_SECONDS / 16)


def _iterates_as(sampler: Any, known: Any) -> bool:
    return isinstance(sampler, known) and type(sampler).__iter__ is known.__iter__
