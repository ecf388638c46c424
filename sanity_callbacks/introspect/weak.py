"""Containers that keep nothing of the user's alive."""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from sanity_callbacks.introspect import torch_internals

_Item = TypeVar("_Item")


class WeakList(Generic[_Item]):
    """An ordered set of weakly referenced objects. They are compared by identity, and need no hash."""

    def __init__(self, items: Iterable[_Item] = ()) -> None:
        self._by_id: weakref.WeakValueDictionary[int, _Item] = weakref.WeakValueDictionary()
        self.extend(items)

    def extend(self, items: Iterable[_Item]) -> None:
        self._by_id.update(weak_values({id(item): item for item in items}))

    def __iter__(self) -> Iterator[_Item]:
        return iter([*self._by_id.values()])

    def __len__(self) -> int:
        return len(self._by_id)

    def __contains__(self, item: object) -> bool:
        return id(item) in self._by_id


def weak_values(entries: Mapping[Any, Any]) -> "weakref.WeakValueDictionary[Any, Any]":
    """A weak-valued copy of the mapping, without the values that cannot be weakly referenced."""
    weak: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
    for key, value in entries.items():
        with suppress(TypeError):
            weak[key] = value
    return weak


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
