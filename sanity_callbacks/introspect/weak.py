"""Containers that keep nothing of the user's alive."""

import gc
import weakref
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, MutableMapping, ValuesView
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from sanity_callbacks.introspect import torch_internals

_Item = TypeVar("_Item")


class WeakValues(MutableMapping[Any, _Item]):
    """A mapping that holds its values weakly, and leaves out those that cannot be.

    `WeakValueDictionary` gives each reference a callback. Python 3.11 crashes if a collection begins just as an object
    with several such references is freed, and finds some of them to be garbage, as those of a finished run are.
    """

    def __init__(self, entries: Mapping[Any, _Item] | None = None) -> None:
        self._references: dict[Any, weakref.ref[_Item]] = {}
        self.update(entries or {})

    def __getitem__(self, key: Any) -> _Item:
        if (value := self._references[key]()) is None:
            raise KeyError(key)
        return value

    def __setitem__(self, key: Any, value: _Item) -> None:
        if key not in self:
            self._references.pop(key, None)  # so that it comes last
        with suppress(TypeError):
            self._references[key] = weakref.ref(value)

    def __delitem__(self, key: Any) -> None:
        del self._references[key]

    def __contains__(self, key: object) -> bool:
        return key in self._references and self._references[key]() is not None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.alive())

    def __len__(self) -> int:
        return len(self.alive())

    def items(self) -> ItemsView[Any, _Item]:
        return self.alive().items()

    def values(self) -> ValuesView[_Item]:
        return self.alive().values()

    def alive(self) -> dict[Any, _Item]:
        return {key: value for key, reference in [*self._references.items()] if (value := reference()) is not None}


class WeakList(Generic[_Item]):
    """An ordered set of weakly referenced objects. They are compared by identity, and need no hash."""

    def __init__(self, items: Iterable[_Item] = ()) -> None:
        self._by_id: WeakValues[_Item] = WeakValues()
        self.extend(items)

    def extend(self, items: Iterable[_Item]) -> None:
        self._by_id.update({id(item): item for item in items})

    def __iter__(self) -> Iterator[_Item]:
        return iter(self._by_id.values())

    def __len__(self) -> int:
        return len(self._by_id)

    def __contains__(self, item: object) -> bool:
        return id(item) in self._by_id


def weak_batch(batch: Any) -> Callable[[], Any]:
    """A function that rebuilds the batch from weak references. A freed tensor comes back as a meta tensor."""
    kind = type(batch)
    if issubclass(kind, Tensor) and not batch.is_nested:
        return partial(_tensor_or_its_layout, weakref.ref(batch), batch.shape, batch.dtype)
    with suppress(TypeError):
        return weakref.ref(batch)
    if issubclass(kind, dict):
        entries = {key: weak_batch(part) for key, part in batch.items()}
        return lambda: {key: part() for key, part in entries.items()}
    if issubclass(kind, list | tuple):
        parts, make = list(map(weak_batch, batch)), getattr(kind, "_make", list if kind is list else tuple)
        return lambda: make([part() for part in parts])
    return lambda: batch


def _tensor_or_its_layout(reference: "weakref.ref[Tensor]", shape: torch.Size, dtype: torch.dtype) -> Tensor:
    tensor = reference()
    with torch_internals.Untracked():
        return torch.empty(shape, dtype=dtype, device="meta") if tensor is None else tensor


def instances_of(base: type[_Item]) -> list[_Item]:
    """All live instances of the class. It searches the heap, so it is slow.

    `gc.get_objects()` would hold the tuples that other threads are building, and make those threads fail.
    """
    kinds = [base]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return [value for value in gc.get_referrers(*kinds) if issubclass(type(value), base)]
