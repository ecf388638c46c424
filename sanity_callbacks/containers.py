"""Finds the tensors and layers in nested batches and attributes, and names them as the user would."""

import numbers
from collections import UserDict, deque
from collections.abc import Iterator, Mapping
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from sanity_callbacks.observe.sites import is_frameworks

Path = tuple[Any, ...]

_MOST_CHILDREN = 512
_MOST_NODES = 8192
_SCALARS = (str, bytes, numbers.Number)
_CLOSED = (*_SCALARS, type, FunctionType, MethodType, ModuleType, Dataset, DataLoader, Optimizer, Iterator)


class Leaf(NamedTuple):
    value: Any
    name: str
    path: Path
    parents: tuple[Any, ...]


def children(value: Any) -> Iterator[tuple[Any, str, Any]]:
    """Each part of a container as (key, how Python spells the access, part). No property is evaluated."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        yield from ((name, f".{name}", part) for name, part in zip(value._fields, value, strict=True))
    elif isinstance(value, list | tuple | deque):
        yield from ((index, f"[{index}]", part) for index, part in enumerate(value))
    elif isinstance(value, Mapping):
        entries = value.data if isinstance(value, UserDict) else value
        yield from (
            (key, f'["{key}"]' if isinstance(key, str) else f"[{key!r}]", part) for key, part in entries.items()
        )
    elif value is not None and not isinstance(value, _CLOSED) and not is_frameworks(type(value)):
        for name, part in attributes(value).items():
            if name.startswith("_") and isinstance(part, Mapping):  # a store behind `__getattr__`, as in graph batches
                yield from ((key, f".{key}", stored) for key, _, stored in children(part))
            else:
                yield name, f".{name}", part


def attributes(value: Any) -> dict[str, Any]:
    declared = (vars(cls).get("__slots__", ()) for cls in type(value).__mro__)
    slots = [name for names in declared for name in ([names] if isinstance(names, str) else names)]
    filled = {name: getattr(value, name) for name in slots if not name.startswith("__") and hasattr(value, name)}
    return filled | dict(getattr(value, "__dict__", {}))


def leaves(value: Any, name: str, depth: int = 6, kinds: tuple[type, ...] = (Tensor, nn.Module)) -> Iterator[Leaf]:
    """The tensors and modules inside `value`, nearest first."""
    pending = deque([Leaf(value, name, (), ())])
    opened: dict[int, Any] = {}
    while pending and len(opened) < _MOST_NODES:
        node = pending.popleft()
        if isinstance(node.value, kinds):
            yield node
        elif len(node.path) < depth and id(node.value) not in opened:
            opened[id(node.value)] = node.value
            parents = (*node.parents, node.value)
            for key, access, part in islice(children(node.value), _MOST_CHILDREN):
                if isinstance(part, kinds) or not (part is None or isinstance(part, _SCALARS)):
                    pending.append(Leaf(part, node.name + access, (*node.path, key), parents))


def follow(value: Any, name: str, path: Path) -> tuple[Any, str]:
    """The part at `path` and its name. Keys may be spelt as text. LookupError says what is there instead."""
    for step in path:
        parts = list(children(value)) if not isinstance(value, Tensor) else []
        found = [part for part in parts if str(part[0]) == str(step)]
        if not found and isinstance(value, list | tuple) and str(step).lstrip("-").isdigit():
            found = [parts[int(step)]] if -len(parts) <= int(step) < len(parts) else []
        if not found:
            has = ", ".join(repr(key) for key, _, _ in parts[:12]) or "no parts"
            raise LookupError(f"`{name}` has no {step!r}; it has {has}")
        _, access, value = found[0]
        name += access
    return value, name
