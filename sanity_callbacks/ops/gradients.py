"""Measures gradients and weights without copying them, and finds the call whose backward made a NaN."""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.hooks import RemovableHandle

from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.compiler_internals import never_compiled
from sanity_callbacks.observe.calls import Call, tensors_in
from sanity_callbacks.observe.origins import Origin
from sanity_callbacks.ops import values
from sanity_callbacks.ops.losses import CLASS_LOSSES, LOSSES

_Key = TypeVar("_Key")
Stamp = tuple[int, int]
_HALVES = (torch.float16, torch.bfloat16)


def stamp(gradient: Tensor | None) -> Stamp | None:
    """Changes when a backward pass adds to the gradient. An edit through `.data` leaves it as it is."""
    if gradient is None:
        return None
    local = torch_internals.local_part(gradient)
    return id(gradient), torch_internals.version_of(gradient) + torch_internals.version_of(local)


def _real_values(tensor: Tensor) -> Tensor:
    tensor = torch_internals.local_part(tensor)
    if tensor.layout is not torch.strided:
        tensor = torch_internals.stored_values(tensor)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    return values.readable(tensor)


def norms(tensors: Mapping[_Key, Tensor]) -> dict[_Key, float]:
    """The length of each tensor, or of this rank's part of it, in one read for each device."""
    groups: dict[torch.device, dict[torch.dtype, dict[_Key, Tensor]]] = defaultdict(lambda: defaultdict(dict))
    for key, tensor in tensors.items():
        real = _real_values(tensor)
        groups[real.device][real.dtype][key] = real
    found: dict[_Key, float] = {}
    for device, by_dtype in groups.items():
        parts = []
        for dtype, group in by_dtype.items():
            widens = dtype in _HALVES and device.type == "cuda"  # elsewhere that would copy each tensor
            parts.append(
                torch.stack(torch_internals.norms_at_once([*group.values()], torch.float32 if widens else None))
            )
        lengths = parts[0] if len(parts) == 1 else torch.cat([part.float() for part in parts])
        found |= zip((key for group in by_dtype.values() for key in group), lengths.tolist(), strict=True)
    return found


def not_finite(tensors: Mapping[_Key, Tensor], lengths: Mapping[_Key, float]) -> list[_Key]:
    """Those that hold NaN or inf. An infinite length proves nothing, since the squares may have overflowed."""
    found = []
    for key, length in lengths.items():
        if math.isnan(length) or (math.isinf(length) and not all(map(math.isfinite, _ends(tensors[key])))):
            found.append(key)
    return found


def _ends(tensor: Tensor) -> values.Span:
    return values.span(_real_values(tensor))


# Calls whose backward can turn a finite gradient into one that is not.
_RISKY = (LOSSES - CLASS_LOSSES) | {
    *("sqrt", "rsqrt", "pow", "rpow", "float_power", "square", "exp", "exp2", "expm1", "sinh", "cosh", "erfinv"),
    *("log", "log2", "log10", "log1p", "logit", "xlogy", "lgamma", "digamma", "logsumexp", "logaddexp", "logcumsumexp"),
    *("div", "divide", "truediv", "true_divide", "rdiv", "rtruediv", "reciprocal", "softmax", "log_softmax"),
    *("acos", "asin", "arccos", "arcsin", "acosh", "arccosh", "atanh", "arctanh", "atan2", "arctan2", "hypot", "angle"),
    *("std", "var", "std_mean", "var_mean", "prod", "cumprod"),
    *("norm", "linalg_norm", "linalg_vector_norm", "normalize"),
    *("cdist", "pdist", "dist", "pairwise_distance", "cosine_similarity", "triplet_margin_loss", "lp_pool2d"),
    *("svd", "linalg_svd", "linalg_eig", "linalg_eigh", "linalg_qr", "linalg_cholesky", "linalg_det", "det", "logdet"),
}
_SCALINGS = frozenset({"mul", "div", "divide", "truediv", "true_divide"})  # which are safe with a plain number
_MOST_TRACED = 2000
_MOST_NODES_OF_A_CALL = 16


@dataclass
class _Passage:
    """A gradient on its way through one node: a sum of what came in, and of what went out. Both stay on the device."""

    origin: Origin
    came: Tensor
    went: Tensor


class BackwardTrace:
    """Hooks the backward of the risky calls. Nothing is read unless a gradient turns out not to be finite."""

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []
        self._passages: list[_Passage] = []

    @staticmethod
    def is_risky(name: str) -> bool:
        return name in _RISKY or name == "mul"

    def follow(self, call: Call) -> None:
        if len(call.sources) < 2 and call.name in _SCALINGS and call.args[1:] != (0,):
            return
        results = tensors_in(call.result)
        if not call.made or not results or len(self._handles) >= _MOST_TRACED:
            return
        if call.name == "mul" and not any(source.fields and not source.from_model for source in call.sources):
            return  # a product does harm only with a value that is missing from the data
        result, origin = results[0], call.made[0]
        if result.grad_fn is None or torch_internals.is_transformed(result):
            return
        for node in _nodes_of(call, result):
            self._handles.append(node.register_hook(partial(self._passed, origin)))

    @never_compiled
    def _passed(self, origin: Origin, went: tuple[Tensor | None, ...], came: tuple[Tensor | None, ...]) -> None:
        if is_compiling() or len(self._passages) >= 4 * _MOST_TRACED:
            return
        with suppress(Exception), torch_internals.OffTheRecord():  # an error here would end the user's backward
            self._passages.append(_Passage(origin, _total(came), _total(went)))

    def culprits(self) -> list[Origin]:
        """The calls that were handed a finite gradient and passed on another, in the order of the backward pass."""
        sums = {(at, side): getattr(p, side) for at, p in enumerate(self._passages) for side in ("came", "went")}
        is_finite = {key: math.isfinite(length) for key, length in norms(sums).items()}
        return [p.origin for at, p in enumerate(self._passages) if is_finite[at, "came"] and not is_finite[at, "went"]]

    def stop(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._passages = [], []


def _nodes_of(call: Call, result: Tensor) -> list[Any]:
    """The nodes that this call added to the graph."""
    nodes: list[Any] = [result.grad_fn]
    if call.written:  # the node before the edit is no longer known
        return nodes
    earlier = {tensor.grad_fn for _, tensor in call.operands}
    for node in nodes:
        for following, _ in node.next_functions:
            is_new = following is not None and following not in earlier and following not in nodes
            if is_new and following.next_functions and len(nodes) < _MOST_NODES_OF_A_CALL:
                nodes.append(following)
    return nodes


def _total(gradients: tuple[Tensor | None, ...]) -> Tensor:
    """Finite if all of them are."""
    given = [_real_values(gradient) for gradient in gradients if gradient is not None]
    first, *rest = (part.sum(dtype=torch.float32 if part.dtype is torch.float16 else None) for part in given)
    return sum(rest, first)
