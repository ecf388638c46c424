"""Finds the tensors and arrays that a value leads to, and the path to each. It runs none of the user's code."""

import gc
import math
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from types import BuiltinFunctionType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from sanity_callbacks.authors import PACKAGE, Author, author, comes_from, is_users
from sanity_callbacks.introspect import graph_internals, torch_internals
from sanity_callbacks.introspect.containers import attributes, has_type
from sanity_callbacks.introspect.descriptions import is_name
from sanity_callbacks.introspect.sites import outward, variables

_SCALARS = frozenset({NoneType, bool, int, float, complex, str, bytes, BuiltinFunctionType})
_COLLECTIONS = (list, tuple, deque, set, dict)
_LONGEST_RECORD = 64  # whose items may be unlike each other, so that a sample would mislead
_DEEPEST = 9
_MOST_OF_A_LEVEL, _MOST_IN_ALL = 12_000, 150_000  # items, beyond which a collection is sampled


@dataclass(eq=False, slots=True)
class Part:
    """A value, and how the value around it gives it."""

    value: Any
    access: str  # such as `.logits` or `[3]`; empty if it has no name that may be shown
    whole: "Part | None" = None
    stands_for: int = 1  # items, if it is one of a sample
    owner: Any = None  # the module whose attribute this is, if it is the first of its path
    size: int = 0  # in bytes, with all that is inside it
    shown: int = 0  # the bytes of the values inside it, which is less if they are slices
    tensors: int = 0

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
        level = [Part(value, name)]
        for depth in range(_DEEPEST):
            below: list[Part] = []
            wholes = sum(_length(part.value) > _LONGEST_RECORD for part in level)
            most = max(_MOST_OF_A_LEVEL // max(wholes, 1), _LONGEST_RECORD)
            for part in level:
                if type(part.value) in _SCALARS or id(part.value) in self._seen:
                    continue
                self._seen[id(part.value)] = part.value
                if has_type(part.value, kinds):
                    yield part
                elif len(self._seen) + len(below) < _MOST_IN_ALL or not depth:
                    stride, inside = _items(part.value, most) or (1, _attributes(part.value))
                    stands_for = part.stands_for * stride
                    below += [
                        Part(one, access, part, stands_for) for access, one in inside if type(one) not in _SCALARS
                    ]
            level = below


def _base_of(value: Any) -> Any:
    return next(base for base in _COLLECTIONS if has_type(value, base)) if has_type(value, _COLLECTIONS) else None


def _length(value: Any) -> int:
    return int(base.__len__(value)) if (base := _base_of(value)) else 0


def _items(value: Any, most: int) -> tuple[int, Iterator[tuple[str, Any]]] | None:
    """A stride, and a collection's items at that stride, each with its index or key."""
    if (base := _base_of(value)) is None:
        return None
    stride = math.ceil(_length(value) / most) | 1  # odd, since items may alternate
    pairs = list(islice(dict.items(value) if base is dict else enumerate(base.__iter__(value)), 0, None, stride))
    return stride, ((_key(key) if base is dict else f"[{key}]", item) for key, item in pairs)


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    if has_type(value, nn.Module) and "_modules" in attributes(value):
        yield from (("", tensor) for _, tensor in torch_internals.registered_tensors(value))
        yield from (("", layer) for layer in torch_internals.submodules(value))
        yield from ((f".{name}", item) for name, item in torch_internals.plain_attributes(value))
    elif type(value) is FunctionType:
        may_hold_tensors = is_users(value) or comes_from(value, "torch.utils.checkpoint")
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True) if may_hold_tensors else ()
        yield from ((f".{name}", item) for name, cell in cells for item in gc.get_referents(cell))
    elif type(value) in (MethodType, GeneratorType) or comes_from(type(value), "itertools", "functools"):
        yield from (("", item) for item in gc.get_referents(value) if not has_type(item, type))
    elif (saved := graph_internals.tensor_in(value)) is not None:
        yield "", saved
    elif _is_open(value):
        held = vars(value) if has_type(value, type) else attributes(value)
        for name, item in list(held.items()):
            if type(name) is str and not name.startswith("__"):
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


def lies_behind_a_cycle(tensors: list[Tensor], at: int) -> bool:
    """Whether a cycle holds one of these tensors, leaving aside the list itself."""
    level: tuple[Any, ...] = (tensors[at],)  # a tuple, of which the call below makes no copy that would hold them too
    seen = set(map(id, level))
    for _ in range(_DEEPEST):
        level = tuple(holder for holder in gc.get_referrers(*level) if holder is not tensors and holder is not level)
        if not level or not seen.isdisjoint(map(id, level)):
            break
        seen.update(map(id, level))
    return bool(level)
