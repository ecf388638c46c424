"""Finds the tensors and arrays that a value leads to, and the path to each. It runs none of the user's code."""

import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import DataLoader, Dataset

from sanity_callbacks.authors import PACKAGE, Author, author, comes_from, is_users
from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.containers import attributes, has_type
from sanity_callbacks.introspect.descriptions import is_name
from sanity_callbacks.introspect.sites import outward, variables

_SCALARS = frozenset({NoneType, bool, int, float, complex, str, bytes, FunctionType, BuiltinFunctionType, MethodType})
_SEQUENCES = (list, tuple, deque, set)
_DEEPEST, _MOST_OF_ONE_VALUE, _MOST_IN_ALL = 9, 40_000, 120_000  # parts


@dataclass(eq=False, slots=True)
class Part:
    """A value, and how the value around it gives it."""

    value: Any
    access: str  # such as `.logits` or `[3]`; empty if it has no name that may be shown
    whole: "Part | None" = None
    size: int = 0  # in bytes, with all that is inside it

    def path(self) -> list["Part"]:
        """The parts from the variable down to this one."""
        return [*self.whole.path(), self] if self.whole else [self]

    @property
    def is_data(self) -> bool:
        return any(has_type(part.value, Dataset | DataLoader) for part in self.path())


class Search:
    """Opens each object once, for the first variable that leads to it."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}

    def pass_over(self, values: Iterable[Any]) -> None:
        self._seen |= {id(value): value for value in values}

    def is_new(self, value: Any) -> bool:
        return id(value) not in self._seen

    def leaves(self, name: str, value: Any, kinds: Any) -> Iterator[Part]:
        """The values of these kinds inside `value`, nearest first."""
        room = min(_MOST_OF_ONE_VALUE, max(_MOST_IN_ALL - len(self._seen), 100))
        level = [Part(value, name)]
        for _ in range(_DEEPEST):
            below: list[Part] = []
            for part in level:
                if type(part.value) in _SCALARS or id(part.value) in self._seen:
                    continue
                self._seen[id(part.value)] = part.value
                if has_type(part.value, kinds):
                    yield part
                elif room > 0:
                    inside = [Part(inner, access, part) for access, inner in islice(_inside(part.value), room)]
                    below += inside
                    room -= len(inside)
            level = below


def _inside(value: Any) -> Iterator[tuple[str, Any]]:
    if sequence := next((base for base in _SEQUENCES if has_type(value, base)), None):
        items = list(islice(sequence.__iter__(value), _MOST_OF_ONE_VALUE))
        yield from ((f"[{at}]", item) for at, item in enumerate(items) if type(item) not in _SCALARS)
    elif has_type(value, dict):
        pairs = list(islice(dict.items(value), _MOST_OF_ONE_VALUE))
        yield from ((_key(key), item) for key, item in pairs if type(item) not in _SCALARS)
    elif has_type(value, nn.Module) and "_modules" in attributes(value):
        yield from (("", tensor) for _, tensor in torch_internals.registered_tensors(value))
        yield from (("", layer) for layer in nn.Module.children(value))
        yield from ((f".{name}", item) for name, item in torch_internals.plain_attributes(value))
    elif _is_open(value):
        held = vars(value) if has_type(value, type) else attributes(value)
        for name, item in list(held.items()):
            if type(item) not in _SCALARS and type(name) is str and not name.startswith("__"):
                yield f".{name}", item


def _key(key: Any) -> str:
    return f'["{key}"]' if type(key) is str and is_name(key) else ""


def _is_open(value: Any) -> bool:
    """Whether to look at the attributes. Of classes and Python modules, only the user's can hold a run's tensors."""
    if has_type(value, ModuleType):
        held = attributes(value)
        return type(file := held.get("__file__")) is str and author(file, held.get("__name__", "")) is Author.USER
    if has_type(value, type):
        return is_users(value)
    return not (has_type(value, np.ndarray | np.generic) or comes_from(type(value), PACKAGE, "logging"))


def reachable(frames: Iterable[FrameType]) -> set[int]:
    """The ids of all containers and tensors that these frames, any thread or any module leads to."""
    running = (frame for last in sys._current_frames().values() for frame in outward(last))
    level: list[Any] = [sys.modules]
    level += [[variables(frame), frame.f_globals] for frame in {*frames, *running} if not comes_from(frame, PACKAGE)]
    seen: set[int] = set()
    while level:
        new = {key: value for value in level if (key := id(value)) not in seen}
        seen.update(new)
        level = list(filter(gc.is_tracked, gc.get_referents(*new.values())))
    return seen
