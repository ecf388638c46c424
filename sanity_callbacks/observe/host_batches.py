"""Keeps some tensors of the last few batches as they were on the host, where an assert leaves them be."""

from collections import UserDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from operator import attrgetter, itemgetter, methodcaller
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sanity_callbacks.observe import loader_internals, loader_watch, torch_internals
from sanity_callbacks.observe.compiler_internals import never_compiled, not_compiled_itself
from sanity_callbacks.observe.containers import Path, leaves
from sanity_callbacks.observe.loader_watch import LoaderWatch, Pass
from sanity_callbacks.observe.patches import Patches

Getters = tuple[Callable[[Any], Any], ...]
_Kept = tuple[Pass | None, int, Iterable[Path], Iterable[Any]]  # a HostBatch in the form that is cheapest to make

_PLAIN = frozenset({list, tuple, dict})
_NO_SUCH_PART = (LookupError, AttributeError, TypeError)  # in another loader's batch
_MOST_TENSORS = 64  # of a batch, before the first step has shown which matter


class HostBatch(NamedTuple):
    """What is kept of one batch."""

    source: Pass | None  # None for a batch that no DataLoader served
    number: int  # within that pass
    parts: dict[Path, Any]


def getters_for(path: Path, holders: Sequence[type]) -> Getters | None:
    """Built-in functions that lead to a part of a batch. None if it would take the user's own code."""
    getters: list[Callable[[Any], Any]] = []
    for key, holder in zip(path, holders, strict=True):
        if issubclass(holder, UserDict):
            getters += [attrgetter("data"), itemgetter(key)]
        elif issubclass(holder, dict):
            getters.append(methodcaller("get", key))
        elif isinstance(key, int):
            getters.append(itemgetter(key))
        elif issubclass(holder, Mapping):
            return None
        else:
            getters.append(attrgetter(key))
    return tuple(getters)


def _picker_of(paths: list[Path]) -> Callable[[Any], Any] | None:
    """Takes all these parts from a batch in one call. None if one of them is nested."""
    if not paths or any(len(path) != 1 for path in paths):
        return None
    keys = [key for (key,) in paths]
    return itemgetter(*keys, keys[0])  # the first key twice, since only several give a tuple


def _is_on_the_host(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested


def _needs_a_copy(tensor: Tensor) -> bool:
    """Whether keeping this very tensor would hold on to more than its values.

    To free pinned memory after an assert aborts the process, and a slice or a graph holds all that it came from.
    """
    if type(tensor) is not Tensor or tensor.requires_grad or tensor.is_pinned():
        return True
    storage = tensor.untyped_storage()
    is_borrowed = not (storage.resizable() or storage.is_shared())  # from a NumPy array
    return is_borrowed or storage.nbytes() > tensor.nbytes


class _Plan(NamedTuple):
    """How to keep the batches of one source, as its first has shown. It spares each later step those tests."""

    getters: dict[Path, Getters]
    copies: bool
    pick_all: Callable[[Any], Any] | None  # for a flat batch whose parts need no copy


class HostBatches:
    """Every tensor but pictures until the first step has shown which ones matter, and then only those."""

    def __init__(self, loaders: LoaderWatch) -> None:
        self._loaders = loaders
        self._kept: deque[_Kept] = deque(maxlen=loader_watch.BATCHES_REMEMBERED)
        self._wanted: dict[Path, Getters] | None = None
        self._plans: dict[Pass | None, _Plan] = {}
        self._patches = Patches()
        self._routed: WeakKeyDictionary[Any, Callable[[], Any]] = WeakKeyDictionary()  # by iterator
        self._sees_moves = False

    @property
    def kept(self) -> list[HostBatch]:
        """The oldest first."""
        return [
            HostBatch(source, number, dict(zip(paths, parts, strict=False)))
            for source, number, paths, parts in self._kept
        ]

    def start(self) -> None:
        if self._loaders.when_a_pass_begins is None:
            self._loaders.when_a_pass_begins = self._keep_loaded_batches
            for under_way in self._loaders.latest.values():
                self._keep_loaded_batches(under_way)

    def _keep_loaded_batches(self, source: Pass) -> None:
        """On the iterator itself: a patch of its class would cost every step four calls."""
        iterator_of_pass: Callable[[], Any] = source.iterator
        if (iterator := iterator_of_pass()) is None:
            return
        load_batch, batches_served = loader_internals.batch_loader_of(iterator), loader_internals.batches_served
        plans = self._plans
        for ended in [known for known in plans if known and known.iterator() is None]:
            del plans[ended]

        @not_compiled_itself
        def load_and_keep() -> Any:
            iterator = iterator_of_pass()
            batch = load_batch(iterator)
            if (plan := plans.get(source)) and plan.pick_all and type(batch) in _PLAIN:
                try:
                    self._kept.append((source, batches_served(iterator), plan.getters, plan.pick_all(batch)))
                    return batch
                except _NO_SUCH_PART:
                    pass
            self._keep(source, batches_served(iterator), batch)
            return batch

        self._routed[iterator] = load_and_keep
        loader_internals.route_batches(iterator, load_and_keep)

    def keep_moved_batches(self, owner: Any, method: str) -> None:
        """For a source that is no DataLoader: the method takes a batch on the host first."""
        if not self._kept and not self._sees_moves:
            self._sees_moves = True
            self._patches.add(owner, method, self._keep_and_move)

    def stop(self) -> None:
        self._loaders.when_a_pass_begins, self._sees_moves = None, False
        self._patches.remove()
        while self._routed:
            loader_internals.unroute_batches(*self._routed.popitem())
        self._kept.clear()
        self._plans.clear()

    def want(self, parts: dict[Path, Getters]) -> None:
        self._wanted = wanted = (self._wanted or {}) | parts
        self._plans.clear()
        for at, (source, number, kept) in enumerate(self.kept):
            kept = {path: part for path, part in kept.items() if path in wanted}
            self._kept[at] = source, number, kept.keys(), kept.values()

    def _keep_and_move(self, move: Callable[..., Any], batch: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._keep(None, 0, batch)  # first, since the move may be what raises
        return move(batch, *args, **kwargs)

    @never_compiled
    def _keep(self, source: Pass | None, number: int, batch: Any) -> None:
        if (plan := self._plans.get(source)) is None:
            self._keep_first(source, number, batch)
            return
        parts = {}
        for path, getters in plan.getters.items():
            part = batch
            try:
                for getter in getters:
                    part = getter(part)
                parts[path] = Tensor.detach(part).clone() if plan.copies else part
            except _NO_SUCH_PART:
                continue
        self._kept.append((source, number, parts.keys(), parts.values()))

    def _keep_first(self, source: Pass | None, number: int, batch: Any) -> None:
        wanted, parts = self._wanted, {}
        with torch_internals.OffTheRecord():
            tensors = islice(leaves(batch, "", kinds=(Tensor,)), _MOST_TENSORS if wanted is None else None)
            for part, _, path, _ in tensors:
                is_picture = part.ndim > 2 and part.is_floating_point()
                if (not is_picture if wanted is None else path in wanted) and _is_on_the_host(part):
                    parts[path] = part
            if copies := any(map(_needs_a_copy, parts.values())):
                parts = {path: part.detach().clone() for path, part in parts.items()}
        self._kept.append((source, number, parts.keys(), parts.values()))
        if wanted is not None:
            getters = {path: wanted[path] for path in parts}
            self._plans[source] = _Plan(getters, copies, None if copies else _picker_of([*getters]))
