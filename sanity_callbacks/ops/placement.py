"""CUDA's rules on which operands of a call must share a device, for real faults and rehearsed ones alike."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.observe.calls import Call, Operand, tensors_in
from sanity_callbacks.observe.origins import MOVES, Origin, Origins

PlaceOf = Callable[[Tensor], torch.device | None]

HOST_ONLY = {"numpy": "input", "array": "input", "_pack_padded_sequence": "lengths"}  # the argument read on the host
_ANY_MIX = MOVES | {
    "copy", "tensor", "asarray", "set_data", "set_grad", "view_as", "reshape_as", "expand_as", "resize_as", "deepcopy",
    "is_same_size", "is_set_to", "result_type", "broadcast_tensors", "atleast_1d", "atleast_2d", "atleast_3d",
    "_has_compatible_shallow_copy_type", "backward", "grad", "tensor_split", "new", "_pad_packed_sequence",
}  # fmt: skip
_MAY_STAY_ON_HOST = frozenset({"lengths", "batch_sizes", "input_lengths", "target_lengths", "targets"})
_JOINS = frozenset({"stack", "cat", "concat", "concatenate", "hstack", "vstack", "dstack", "column_stack"})
_OPERATORS = {"rsub": "sub", "rdiv": "div", "rtruediv": "div", "truediv": "div", "rpow": "pow", "floordiv": "div"}


class Placed(NamedTuple):
    """An operand, with the device that it is on or would be on."""

    role: str
    tensor: Tensor
    origin: Origin
    place: torch.device


@cache
def _is_elementwise(name: str) -> bool:
    return name in ("and", "or", "xor", "mod", "where") or torch_internals.is_elementwise(_OPERATORS.get(name, name))


def bound_operands(call: Call, place_of: PlaceOf) -> list[Operand]:
    """The operands that must be on one device. `place_of` gives None for a tensor that could be on either."""
    name, operands = call.name, call.operands
    if name in _ANY_MIX or name.startswith(("new_", "_foreach")) or name.endswith("_like"):
        return operands[:1]

    def on_host(tensor: Tensor) -> bool:
        return (place := place_of(tensor)) is not None and place.type == "cpu"

    if name in ("getitem", "setitem", "index_put"):
        return _bound_in_indexing(call, on_host)
    operands = [operand for operand in operands if operand.role not in _MAY_STAY_ON_HOST]
    if name in _JOINS:
        return operands
    written = operands[0] if call.op.in_place and operands else None
    if _is_elementwise(name):
        return [o for o in operands if o is written or o.tensor.ndim or not on_host(o.tensor)] or operands
    # Elsewhere a 0-dim tensor after the first is a size, a count or a fill value, which Python reads.
    return operands[:1] + [operand for operand in operands[1:] if operand.tensor.ndim]


def _bound_in_indexing(call: Call, on_host: Callable[[Tensor], bool]) -> list[Operand]:
    indexed = call.operands[0]
    indices = [tensor for tensor in tensors_in(call.get("index", call.get("indices"))) if tensor.ndim]
    bound = [indexed]
    if call.name == "getitem" or not on_host(indexed.tensor):  # a write to a host tensor moves its indices there
        bound += [Operand("index", index) for index in indices if not on_host(index)]
    source = call.get("source", call.get("values"))
    if indices and isinstance(source, Tensor) and source.ndim:  # writing to a slice is a copy, which may cross devices
        bound.append(Operand("source", source))
    return bound


def placed(operands: list[Operand], origins: Origins, place_of: PlaceOf) -> list[Placed]:
    places = ((operand, place_of(operand.tensor)) for operand in operands)
    return [Placed(*operand, origins.of(operand.tensor), place) for operand, place in places if place is not None]


def clash(call: Call, origins: Origins, place_of: PlaceOf) -> list[Placed]:
    """The operands that must share a device, if they do not."""
    bound = placed(bound_operands(call, place_of), origins, place_of)
    return bound if len({operand.place for operand in bound}) > 1 else []
