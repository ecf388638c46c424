"""Keeps some tensors of the latest batches on the host, where they stay readable after an assert."""

from collections import UserDict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from operator import attrgetter, itemgetter, methodcaller
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sanity_callbacks.introspect import loader_internals, torch_internals
from sanity_callbacks.introspect.compiler_internals import never_compiled, not_compiled_itself
from sanity_callbacks.introspect.containers import Path, leaves
from sanity_callbacks.introspect.patches import Patches
from sanity_callbacks.observe.loader_watch import MOST_BATCHES, LoaderWatch, Pass

Getters = tuple[Callable[[Any], Any], ...]
_Plan = tuple[dict[Path, Getters], bool]  # how to reach each wanted part of a source's batches, and whether to copy

MOST_BYTES = 128 * 2**20
_MOST_TENSORS = 64  # of a batch, before the first step has shown which matter
_MOST_BEFORE_A_STEP = 256  # batches, after which the loader is taken to feed something else than a step
# Another loader's batch has no such part, or the host has no room for its copy.
_NOT_KEPT = (LookupError, AttributeError, TypeError, RuntimeError, MemoryError)


class HostBatch(NamedTuple):
    """What is kept of one batch."""

    source: Pass | None  # None for a batch that no DataLoader served
    number: int | None  # within that pass
    parts: dict[Path, Any]


class Place(NamedTuple):
    """The path, shape and dtype of a tensor in a batch."""

    path: Path
    shape: tuple[int, ...]
    dtype: torch.dtype


def _getters_for(path: Path, holders: Sequence[type]) -> Getters | None:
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


def _is_on_the_host(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested


def _needs_a_copy(tensor: Tensor) -> bool:
    """Whether keeping this very tensor would hold on to more than its values.

    To free pinned memory after an assert aborts the process, a worker's shared memory takes a file descriptor, and a
    slice, an array or a graph holds all that it came from.
    """
    if type(tensor) is not Tensor or tensor.requires_grad or tensor.is_pinned():
        return True
    storage = tensor.untyped_storage()
    return storage.is_shared() or not storage.resizable() or storage.nbytes() > tensor.nbytes


class HostBatches:
    """Keeps every tensor but images until the first step has shown which ones matter, and then only those.

    The oldest batches go once there are more than `MOST_BATCHES`, or they take more than `MOST_BYTES`.
    """

    def __init__(self, loaders: LoaderWatch) -> None:
        self._loaders = loaders
        self._kept: deque[tuple[Pass | None, int | None, dict[Path, Any], int]] = deque()  # each with its bytes
        self._bytes = 0
        self._wanted: set[Path] | None = None
        self._plans: dict[Pass | None, _Plan] = {}
        self._patches = Patches()
        self._routed: WeakKeyDictionary[Any, Callable[[], Any]] = WeakKeyDictionary()  # by iterator
        self._sees_moves = False
        self.places: list[Place] = []  # in the first batch of the newest source

    @property
    def kept(self) -> list[HostBatch]:
        """The kept batches, oldest first, without the tensors that have since been refilled or moved to a device."""
        found, seen = [], set[int]()
        for source, number, parts, _ in reversed(self._kept.copy()):  # a prefetching thread may be adding to it
            own = {path: part for path, part in parts.items() if id(part) not in seen and part.is_cpu}
            seen.update(map(id, own.values()))
            found.append(HostBatch(source, number, own))
        return found[::-1]

    def start(self) -> None:
        if self not in self._loaders.when_a_pass_begins:
            self._loaders.when_a_pass_begins[self] = self._keep_loaded_batches
            self._follow_passes_under_way()

    def _follow_passes_under_way(self) -> None:
        for under_way in self._loaders.latest.values():
            self._keep_loaded_batches(under_way)

    def _keep_loaded_batches(self, source: Pass) -> None:
        """Hook this pass's iterator to keep its batches. A patch of its class would cost every step four calls."""
        if (iterator := source.iterator()) is None:
            return
        for ended in [known for known in self._plans if known and not known.is_under_way]:
            del self._plans[ended]
        self._routed[iterator] = partial(self._keep, source, None)
        loader_internals.route_batches(iterator, self._routed[iterator])

    def keep_moved_batches(self, owner: Any, method: str) -> None:
        """Keep the first argument of this method, which moves a batch. It is for sources that are no DataLoader."""
        if not self._kept and not self._sees_moves:
            self._sees_moves = True
            self._patches.add(owner, method, self._keep_and_move)

    def stop(self) -> None:
        self._loaders.when_a_pass_begins.pop(self, None)
        self._sees_moves = False
        self._patches.remove()
        while self._routed:
            loader_internals.unroute_batches(*self._routed.popitem())
        self._kept, self._bytes, self.places = deque(), 0, []
        self._plans.clear()

    def want(self, paths: set[Path], is_needed: Callable[[HostBatch], bool] = lambda batch: True) -> None:
        """From now on keep these parts too, and of the batches so far only those that are needed."""
        self._wanted = wanted = (self._wanted or set()) | paths
        self._plans.clear()
        self._follow_passes_under_way()
        kept, self._kept, self._bytes = self.kept, deque(), 0
        for source, number, earlier in filter(is_needed, kept):
            needed = {path: part for path, part in earlier.items() if path in wanted}
            size = sum(part.nbytes for part in needed.values())
            self._kept.append((source, number, needed, size))
            self._bytes += size

    def _keep_and_move(self, move: Callable[..., Any], batch: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._keep(None, batch)  # first, since the move may be what raises
        return move(batch, *args, **kwargs)

    @not_compiled_itself
    def _keep(self, source: Pass | None, batch: Any) -> Any:
        """Keep this batch, or load the next of this pass and keep that. It is all that we add to a later step."""
        number = None
        if source:
            iterator = source.iterator()
            batch = loader_internals.batch_loader_of(iterator)(iterator)
            number = loader_internals.batches_served(iterator)
        wanted, copies = self._plans.get(source) or self._plan_for(source, batch)
        parts, size, kept = {}, 0, self._kept
        for path, getters in wanted.items():
            part = batch
            try:
                for getter in getters:
                    part = getter(part)
                if part.is_cpu and size + (more := part.nbytes) <= MOST_BYTES:
                    if self._wanted is None:  # before the first step, where there is time to hide it from any mode
                        with torch_internals.Untracked():
                            part = part.detach().clone()
                    elif copies or torch_internals.base_of(part) is not None:
                        part = (part.detach() if part.requires_grad else part).clone()
                    parts[path], size = part, size + more
            except _NOT_KEPT:
                continue
        kept.append((source, number, parts, size))
        self._bytes += size
        while kept and (self._bytes > MOST_BYTES or len(kept) > MOST_BATCHES):
            self._bytes -= kept.popleft()[-1]
        return batch

    @never_compiled
    def _plan_for(self, source: Pass | None, batch: Any) -> _Plan:
        """Work out from a source's first batch how to keep its batches, which spares each later step these tests."""
        if self._wanted is None and len(self._kept) >= _MOST_BEFORE_A_STEP:
            self.want(set())
        wanted, getters, places = self._wanted, {}, []
        copies = wanted is None  # what may never matter must not outlive its batch
        with torch_internals.Untracked():
            tensors = islice(leaves(batch, "", kinds=(Tensor,)), _MOST_TENSORS if wanted is None else None)
            for part, _, path, parents in tensors:
                if not _is_on_the_host(part):
                    continue
                places.append(Place(path, tuple(part.shape), part.dtype))
                is_image = part.ndim > 2 and part.is_floating_point()
                is_wanted = not is_image if wanted is None else path in wanted
                if is_wanted and (access := _getters_for(path, [*map(type, parents)])) is not None:
                    getters[path], copies = access, copies or _needs_a_copy(part)
        self.places = places
        if wanted is not None:
            self._plans[source] = getters, copies
            if source and not getters and (load := self._routed.pop(source.iterator(), None)):
                loader_internals.unroute_batches(source.iterator(), load)
        return getters, copies
