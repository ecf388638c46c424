"""The range that integers are known to have from how they were made, so that they need not be read back."""

import math
from operator import add, floordiv, mul, sub
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.observe.calls import Call, tensors_in
from sanity_callbacks.observe.origins import COPIES, MOVES, REORDERINGS, RESHAPES, Origins


class Bounds(NamedTuple):
    """The least and the greatest value that a tensor can hold."""

    low: float
    high: float
    version: int = 0  # of the tensor: an edit in place voids the bounds


_WIDE = (torch.int64, torch.int32)
_PICK_VALUES = MOVES | COPIES | REORDERINGS | RESHAPES | {
    "long", "int", "getitem", "select", "narrow", "unbind", "split", "chunk", "repeat", "tile", "repeat_interleave",
    "flip", "roll", "index_select", "gather", "masked_select",
}  # fmt: skip
# The position of `dim` among the arguments, and its default. None stands for the flattened tensor.
_POSITIONS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("argmax", "argmin", "max", "min"), (1, None)),
    **dict.fromkeys(("sort", "argsort"), (1, -1)),
    **dict.fromkeys(("topk", "kthvalue"), (2, -1)),
    "multinomial": (99, -1),
}
_ARITHMETIC = {"add": add, "sub": sub, "mul": mul, "floordiv": floordiv, "floor_divide": floordiv}
MAKERS = frozenset({
    *_PICK_VALUES, *_POSITIONS, *_ARITHMETIC, "where", "nonzero", "argwhere", "arange", "randperm", "randint", "cat",
    "stack", "remainder", "mod", "clamp", "unique", "setitem",
})  # fmt: skip


def known(origins: Origins, tensor: Tensor) -> Bounds | None:
    origin = origins.find(tensor)
    bounds: Bounds | None = origin.bounds if origin else None
    return bounds if bounds and bounds.version == torch_internals.version_of(tensor) else None


def remember(origins: Origins, tensor: Tensor, low: float, high: float) -> None:
    origins.of(tensor).bounds = Bounds(low, high, torch_internals.version_of(tensor))


def follow(origins: Origins, call: Call) -> None:
    """Record the bounds of this call's integer results."""
    results = tensors_in(call.args[:1] if call.name == "setitem" else call.result)
    for slot, result in enumerate(results):
        is_index = result.dtype in _WIDE and not torch_internals.is_transformed(result)
        if is_index and (bounds := _derived(origins, call, slot, len(results))):
            remember(origins, result, bounds.low, bounds.high)


def _derived(origins: Origins, call: Call, slot: int, results: int) -> Bounds | None:
    name, first = call.name, call.args[0] if call.args else None
    if name in ("arange", "randperm", "randint"):
        return _of_factory(name, [value for value in call.args if isinstance(value, int | float | Tensor)], call)
    if name in ("cat", "stack"):
        return _union([known(origins, part) for part in tensors_in(first)])
    if not isinstance(first, Tensor):
        return None
    if name in _POSITIONS and slot == results - 1 and (results > 1 or name not in ("max", "min")):
        dim = call.argument("dim", *_POSITIONS[name])
        return Bounds(0, (first.numel() if dim is None or not first.ndim else first.shape[dim]) - 1)
    if name in ("nonzero", "argwhere") or (name == "where" and len(call.args) == 1 and not call.kwargs):
        sizes = first.shape[slot : slot + 1] if isinstance(call.result, tuple) else first.shape
        return Bounds(0, max(sizes, default=1) - 1)
    if name == "setitem":  # a permutation is inverted by filling an empty tensor
        was_empty = origins.of(first).parents[0].op.name in ("empty", "empty_like", "new_empty")
        return known(origins, call.args[2]) if was_empty and isinstance(call.args[2], Tensor) else None
    before = None if call.op.in_place else known(origins, first)
    if name in _PICK_VALUES or (name in ("unique", "sort", "topk") and slot == 0):
        return before if name != "repeat_interleave" or len(call.args) + len(call.kwargs) > 1 else None
    return _of_arithmetic(call, before)


def _of_factory(name: str, numbers: list[Any], call: Call) -> Bounds | None:
    is_plain = all(isinstance(number, int) for number in numbers) and not {"end", "high", "step"} & set(call.kwargs)
    if not numbers or not is_plain or min(numbers[2:], default=1) < 0:
        return None
    return Bounds(0, numbers[0] - 1) if len(numbers) == 1 else Bounds(numbers[0], numbers[1] - 1)


def _of_arithmetic(call: Call, before: Bounds | None) -> Bounds | None:
    if call.name == "clamp":
        limits = dict(zip(("min", "max"), call.args[1:], strict=False)) | call.kwargs
        low, high = limits.get("min"), limits.get("max")
        if not all(limit is None or isinstance(limit, int) for limit in (low, high)):
            return None
        ends = before[:2] if before else (-math.inf, math.inf)
        raised = [end if low is None else max(end, low) for end in ends]
        lowered = [end if high is None else min(end, high) for end in raised]
        return Bounds(lowered[0], lowered[1])
    other = call.args[1] if len(call.args) == 2 and not call.kwargs else None
    if not isinstance(other, int) or other < (0 if call.name in ("add", "sub") else 1):
        return None
    if call.name in ("remainder", "mod"):
        return Bounds(0, other - 1)
    operation = _ARITHMETIC.get(call.name)
    return Bounds(operation(before.low, other), operation(before.high, other)) if before and operation else None


def _union(parts: list[Bounds | None]) -> Bounds | None:
    found = [part for part in parts if part]
    if not found or len(found) < len(parts):
        return None
    return Bounds(min(part.low for part in found), max(part.high for part in found))
