"""Keeps track of the rows that each DataLoader of a run has drawn lately, with no Python call at any batch."""

import inspect
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, filterfalse
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary, ref

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from sanity_callbacks.authors import Author, author_of
from sanity_callbacks.introspect import loader_internals
from sanity_callbacks.introspect.compiler_internals import never_compiled
from sanity_callbacks.introspect.lengths import stored_length
from sanity_callbacks.introspect.patches import Patches
from sanity_callbacks.introspect.samplers import row_numbers
from sanity_callbacks.introspect.sites import outward

BATCHES_FETCHED_AHEAD = 4  # by a framework or a wrapper, at most
# A whole window of accumulation may be loaded before its first step, and the host may run far ahead of the device.
MOST_BATCHES = 1024
_ROWS_REMEMBERED, _LEAST_WINDOW, _USUAL_BATCH_SIZE = 32_768, 34, 32


class Pass:
    """One pass of a loader over its dataset."""

    def __init__(self, loader: DataLoader[Any], iterator: Any) -> None:
        self.loader, self.iterator = ref(loader), ref(iterator)
        self.dataset_id = id(loader.dataset)  # a script may make a loader for each epoch, or hold it in no variable
        self.batches_skipped: int = getattr(loader.batch_sampler, "skip_batches", 0)  # by accelerate, on resuming
        self.has_rows = not isinstance(loader.dataset, IterableDataset) and getattr(loader, "in_order", True)
        self._prefetched = loader.num_workers * (loader.prefetch_factor or 0)
        window = min(max(_ROWS_REMEMBERED // (loader.batch_size or _USUAL_BATCH_SIZE), _LEAST_WINDOW), MOST_BATCHES)
        self._latest: deque[tuple[int, Any]] = deque(maxlen=self._prefetched + window)
        self._is_exhausted = False
        frames = (frame for frame in outward(sys._getframe()) if author_of(frame) is not Author.PLUMBING)
        caller = next((frame for frame in frames if not frame.f_code.co_flags & inspect.CO_GENERATOR), None)
        self.begun_at = (caller.f_code, caller.f_lineno) if caller else None  # as in a `for` statement

    def noting(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Wrap the sampler's iterator to record each batch's rows. `append` returns None, so nothing is filtered."""
        noted = map(itemgetter(1), filterfalse(self._latest.append, enumerate(batches)))
        return chain(noted, iter(self._end, None))

    @never_compiled
    def _end(self) -> None:
        self._is_exhausted = True

    @property
    def is_under_way(self) -> bool:
        return self.iterator() is not None

    @property
    def is_used_up(self) -> bool:
        """Whether its last batch has been drawn. A framework that knows the length asks for no more."""
        batches = getattr(self.loader(), "batch_sampler", None)
        if self._is_exhausted or type(batches) is not BatchSampler:
            return self._is_exhausted
        rows = stored_length(batches.sampler) or stored_length(getattr(self.loader(), "dataset", None))
        drawn = self._latest[-1][0] + 1 if self._latest else 0
        return bool(rows) and drawn >= (rows or 0) // batches.batch_size

    @property
    def latest_served(self) -> int | None:
        """The index of the batch served last. None before the first, and once the sampler is exhausted."""
        number = self._latest[-1][0] - self._prefetched if self._latest and not self._is_exhausted else -1
        return number if number >= 0 else None

    @property
    def served(self) -> int:
        """How many batches have left the loader. A pass that is over has served all that it drew."""
        iterator = self.iterator()
        if iterator is None:
            return self._latest[-1][0] + 1 if self._latest else 0
        return int(loader_internals.batches_served(iterator))

    def rows(self, batch: int) -> list[int] | None:
        """The rows of a batch, if it is recent enough to be remembered."""
        at = batch - self._latest[0][0] if self._latest and self.has_rows else -1
        return row_numbers(self._latest[at][1]) if 0 <= at < len(self._latest) else None


def rows_in_order(loader: Any, batch: int) -> list[int] | None:
    """The rows of a batch whose sampling was not recorded. None unless the loader is sequential."""
    batches = loader.batch_sampler if type(loader) is DataLoader else None
    if type(batches) is not BatchSampler or type(batches.sampler) is not SequentialSampler:
        return None
    return list(range(stored_length(batches.sampler) or 0)[batch * batches.batch_size :][: batches.batch_size]) or None


class LoaderWatch:
    """The latest pass of each loader that this thread iterates between `start` and `stop`."""

    def __init__(self, worker_loop: Callable[..., None]) -> None:
        self._worker_loop = worker_loop  # the workers run this instead of torch's loop
        self.latest: WeakKeyDictionary[DataLoader[Any], Pass] = WeakKeyDictionary()
        self._newest: Pass | None = None
        self.when_a_pass_begins: dict[object, Callable[[Pass], None]] = {}  # by listener
        self._patches = Patches()
        self._thread: int | None = None

    def start(self) -> None:
        if self._thread is None:
            self._thread = threading.get_ident()
            self._patches.add(DataLoader, loader_internals.MAKE_ITERATOR, self._make_iterator)
            self._patches.add(loader_internals.BASE_ITERATOR, loader_internals.START_PASS, self._start_pass)

    def stop(self) -> None:
        self._patches.remove()
        self._thread = None
        self.latest.clear()
        self._newest = None

    def passes(self) -> list[Pass]:
        """The latest passes, newest first. The newest outlives its loader, which a loop may hold in no variable."""
        return list(dict.fromkeys([*filter(None, [self._newest]), *reversed(list(self.latest.values()))]))

    def pass_of(self, loader: Any) -> Pass | None:
        return self.latest.get(loader) if loader is not None and type(loader).__hash__ is not None else None

    def _make_iterator(self, make: Callable[[Any], Any], loader: Any) -> Any:
        with loader_internals.workers_running(self._worker_loop):
            iterator = make(loader)
        if type(iterator) is loader_internals.IN_PROCESS:
            self._follow(iterator, loader)
        return iterator

    def _start_pass(self, start: Callable[..., None], iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        start(iterator, loader, *args, **kwargs)
        if type(iterator) is loader_internals.WITH_WORKERS:
            self._follow(iterator, loader)

    def _follow(self, iterator: Any, loader: Any) -> None:
        if threading.get_ident() == self._thread and type(loader).__hash__ is not None:
            self.latest.pop(loader, None)  # so that the newest comes last
            begun = self._newest = self.latest[loader] = Pass(loader, iterator)
            loader_internals.route_rows(iterator, begun.noting)
            for notify in [*self.when_a_pass_begins.values()]:
                notify(begun)
