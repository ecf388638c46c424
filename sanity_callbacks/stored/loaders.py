"""Which rows a loader serves, and whose code loads them. None of that code runs here, except in `load`."""

import random
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import islice
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import data

from sanity_callbacks.authors import package_of
from sanity_callbacks.introspect import samplers, torch_internals
from sanity_callbacks.introspect.containers import attributes, leaves
from sanity_callbacks.introspect.samplers import is_a, is_listing
from sanity_callbacks.ops.values import as_array
from sanity_callbacks.stored.columns import Column
from sanity_callbacks.stored.parts import Indices, Part, as_indices

# Wrappers that only move each batch, with the attribute that holds the loader inside.
_MOVERS = {"DataLoaderShard": "base_dataloader", "_FabricDataLoader": "_dataloader"}
_DEEPEST_CALLABLE = 4  # as in a dataset's `Compose`, its list, a `Lambda` and that one's function
_MOST_ENTRIES = 64


class NotScannableError(Exception):
    """The text says why a loader's stored data cannot be reached."""


class Draws(NamedTuple):
    """The rows that a run can draw."""

    rows: Indices | slice
    is_certain: bool  # its first pass draws every one of them


class Loader:
    """A `DataLoader`, perhaps subclassed or inside a wrapper, of which a run takes at most so many batches."""

    def __init__(self, loader: Any, most_batches: float) -> None:
        while type(loader).__name__ in _MOVERS and not vars(loader).get("skip_batches"):
            loader = vars(loader)[_MOVERS[type(loader).__name__]]
        self._most_batches = most_batches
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

    def passes_on(self, part: Part, column: Column) -> bool:
        """Whether a batch is these stored values, stacked."""
        return column.is_direct and part.is_plain and self.is_plain and self.inner.collate_fn is data.default_collate

    def packages_that_load(self, part: Part | None) -> set[str]:
        """The packages whose code collates a batch and loads this part's rows. "" stands for the user's code."""
        packages = set(_packages_in(self.inner.collate_fn, _DEEPEST_CALLABLE))
        if part is not None:
            packages.update([package_of(type(part.dataset))] if part.is_plain else [""])
            packages.update(_packages_in(attributes(part.dataset), _DEEPEST_CALLABLE))
        return packages

    @property
    def rows_in_last_batch(self) -> int | None:
        """The size of the last batch. None if that cannot be known, or if the run ends before it."""
        batches, rows = self.inner.batch_sampler, samplers.rows_in_a_pass(self.inner)
        if rows is None or len(batches) > self._most_batches:
            return None
        return int((0 if batches.drop_last else rows % batches.batch_size) or batches.batch_size)

    @property
    def share(self) -> NDArray[np.bool_] | None:
        """A mask of its split's rows, if the sampler lists them: several loaders may share one dataset."""
        sampler = attributes(self.inner.batch_sampler).get("sampler")
        rows = attributes(sampler)["indices"] if is_a(sampler, data.SubsetRandomSampler) else sampler
        return self._marked(as_indices(rows)) if is_listing(rows) else None

    @cached_property
    def may_draw(self) -> NDArray[np.bool_]:
        """A mask of the rows that the run may draw. An unknown sampler may draw any."""
        return self._marked(self.draws.rows if self.draws else slice(None))

    @cached_property
    def draws(self) -> Draws | None:
        """The rows that the run can draw, or None for a sampler that torch did not write."""
        batches, most = self.inner.batch_sampler, self._most_batches
        if type(batches).__name__ == "_IndexBatchSamplerWrapper":  # Lightning notes the rows that it predicts
            batches = vars(batches)["_batch_sampler"]
        if type(batches).__name__ == "BatchSamplerShard":  # accelerate deals the batches out to the ranks
            batches, most = batches.batch_sampler, most * batches.num_processes
        if type(batches) in (list, tuple) and all(map(is_listing, batches)):
            listed = map(as_indices, batches[: int(min(most, len(batches)))])
            return Draws(np.concatenate([np.empty(0, dtype=np.int64), *listed]), True)
        if not is_a(batches, data.BatchSampler) or not samplers.is_plain(sampler := batches.sampler):
            return None
        count = len(sampler)
        served = int(min(count - count % batches.batch_size * batches.drop_last, most * batches.batch_size))
        if is_listing(sampler):
            return Draws(as_indices(sampler[:served]), True)
        if is_a(sampler, data.SequentialSampler):
            return Draws(slice(served), True)
        if is_a(sampler, data.RandomSampler):
            size = len(sampler.data_source)
            return Draws(slice(size), served >= size and not sampler.replacement)
        if is_a(sampler, data.SubsetRandomSampler):
            return Draws(as_indices(sampler.indices), served == count)
        if is_a(sampler, data.WeightedRandomSampler):
            return Draws(np.flatnonzero(as_array(sampler.weights) > 0), False)
        return Draws(slice(len(sampler.dataset) if sampler.shuffle else served * sampler.num_replicas), False)

    def load(self, rows: list[int]) -> Any:
        """Load these rows as a batch with the user's code, and restore the RNG states. Only for a trial run."""
        states = random.getstate(), np.random.get_state()
        settings = {"collate_fn": self.inner.collate_fn, "generator": torch.Generator()}
        try:
            with torch.random.fork_rng(devices=[]):
                return next(iter(data.DataLoader(self.dataset, batch_sampler=[rows], **settings)))
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])

    def _marked(self, rows: Indices | slice) -> NDArray[np.bool_]:
        marks = np.zeros(len(self.dataset), dtype=bool)
        marks[rows] = True
        return marks


def _packages_in(value: Any, depth: int) -> Iterator[str]:
    """Yield the package of the value, if callable, and of the callables it holds, such as a dataset's transforms."""
    kind, held = type(value), []
    if kind is MethodType:
        held = [value.__func__, value.__self__]
    elif issubclass(kind, partial):
        held = [value.func, *value.args, *value.keywords.values()]
    elif kind in (list, tuple, dict):
        held = list(islice(value.values() if kind is dict else value, _MOST_ENTRIES))
    elif callable(value) and not isinstance(value, type):
        yield package_of(value if kind is FunctionType else kind)
        held = list(attributes(value).values())
    for part in held if depth else ():
        yield from _packages_in(part, depth - 1)
