"""Measures gradients and weights without copying them."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.ops import values

_Key = TypeVar("_Key")
Stamp = tuple[int, int]
_HALVES = (torch.float16, torch.bfloat16)


def stamp(gradient: Tensor | None) -> Stamp | None:
    """A value that changes when a backward pass adds to the gradient, but not on an edit through `.data`."""
    if gradient is None:
        return None
    local = torch_internals.local_part(gradient)
    return id(gradient), torch_internals.version_of(gradient) + torch_internals.version_of(local)


def real_values(tensor: Tensor) -> Tensor:
    tensor = torch_internals.local_part(tensor)
    if tensor.layout is not torch.strided:
        tensor = torch_internals.stored_values(tensor)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    return values.readable(tensor)


def norms_of(tensors: Mapping[_Key, Tensor]) -> dict[_Key, float]:
    """The norm of each tensor, or of this rank's part of it, in one read for each device."""
    groups: dict[torch.device, dict[torch.dtype, dict[_Key, Tensor]]] = defaultdict(lambda: defaultdict(dict))
    for key, tensor in tensors.items():
        real = real_values(tensor)
        groups[real.device][real.dtype][key] = real
    found: dict[_Key, float] = {}
    for device, by_dtype in groups.items():
        parts = []
        for dtype, group in by_dtype.items():
            widens = dtype in _HALVES and device.type == "cuda"  # elsewhere that would copy each tensor
            parts.append(
                torch.stack(torch_internals.foreach_norm([*group.values()], torch.float32 if widens else None))
            )
        norms = parts[0] if len(parts) == 1 else torch.cat([part.float() for part in parts])
        found |= zip((key for group in by_dtype.values() for key in group), norms.tolist(), strict=True)
    return found


def not_finite(tensors: Mapping[_Key, Tensor], norms: Mapping[_Key, float]) -> list[_Key]:
    """The keys of the tensors that hold NaN or inf. An infinite norm is no proof, since the squares may overflow."""
    found = []
    for key, norm in norms.items():
        if math.isnan(norm) or (math.isinf(norm) and values.span(real_values(tensors[key])).has_nan_or_inf):
            found.append(key)
    return found
