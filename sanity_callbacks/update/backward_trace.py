"""Finds the call whose backward turned a finite gradient into NaN or inf."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.hooks import RemovableHandle

from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.compiler_internals import never_compiled
from sanity_callbacks.observe.calls import Call, tensors_in
from sanity_callbacks.observe.origins import Origin
from sanity_callbacks.ops.gradients import norms_of, real_values
from sanity_callbacks.ops.losses import CLASS_LOSSES, LOSSES

# Calls whose backward can turn a finite gradient into one that is not.
RISKY_CALLS = (LOSSES - CLASS_LOSSES) | {
    *("sqrt", "rsqrt", "pow", "rpow", "float_power", "square", "exp", "exp2", "expm1", "sinh", "cosh", "erfinv"),
    *("log", "log2", "log10", "log1p", "logit", "xlogy", "lgamma", "digamma", "logsumexp", "logaddexp", "logcumsumexp"),
    *("div", "divide", "truediv", "true_divide", "rdiv", "rtruediv", "reciprocal", "softmax", "log_softmax"),
    *("acos", "asin", "arccos", "arcsin", "acosh", "arccosh", "atanh", "arctanh", "atan2", "arctan2", "hypot", "angle"),
    *("std", "var", "std_mean", "var_mean", "mul", "prod", "cumprod"),
    *("norm", "linalg_norm", "linalg_vector_norm", "normalize"),
    *("cdist", "pdist", "dist", "pairwise_distance", "cosine_similarity", "triplet_margin_loss", "lp_pool2d"),
    *("svd", "linalg_svd", "linalg_eig", "linalg_eigh", "linalg_qr", "linalg_cholesky", "linalg_det", "det", "logdet"),
}
_SCALINGS = frozenset({"mul", "div", "divide", "truediv", "true_divide"})  # which are safe with a plain number
_MOST_TRACED = 2000
_MOST_NODES_OF_A_CALL = 16


@dataclass
class _NodeSums:
    """The sums of the gradients that entered and left one node. Both stay on the device."""

    origin: Origin
    incoming: Tensor
    outgoing: Tensor


class BackwardTrace:
    """Hooks the backward of the risky calls. Nothing is read unless a gradient turns out not to be finite."""

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []
        self._sums: list[_NodeSums] = []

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
            self._handles.append(node.register_hook(partial(self._record, origin)))

    @never_compiled
    def _record(self, origin: Origin, outgoing: tuple[Tensor | None, ...], incoming: tuple[Tensor | None, ...]) -> None:
        if is_compiling() or len(self._sums) >= 4 * _MOST_TRACED:
            return
        with suppress(Exception), torch_internals.Untracked():  # an error here would end the user's backward
            self._sums.append(_NodeSums(origin, _total(incoming), _total(outgoing)))

    def culprits(self) -> list[Origin]:
        """The calls that got a finite gradient and passed on NaN or inf, in the order of the backward pass."""
        sums = {(at, side): getattr(p, side) for at, p in enumerate(self._sums) for side in ("incoming", "outgoing")}
        finite = {key: math.isfinite(norm) for key, norm in norms_of(sums).items()}
        return [p.origin for at, p in enumerate(self._sums) if finite[at, "incoming"] and not finite[at, "outgoing"]]

    def stop(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._sums = [], []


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
    """The sum of the gradients, which is not finite if one of them is not."""
    given = [real_values(gradient) for gradient in gradients if gradient is not None]
    first, *rest = (part.sum(dtype=torch.float32 if part.dtype is torch.float16 else None) for part in given)
    return sum(rest, first)
