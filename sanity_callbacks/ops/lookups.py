"""The ids that an indexing call takes, each with the size that it has to stay below."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.ops import EMBEDDINGS, INDEXING_ALONG_DIM
from sanity_callbacks.observe.origins import OUTSIDE, PARAMETER, SAME_VALUES, Origin, Origins
from sanity_callbacks.ops.heads import LOG_SOFTMAXES, SOFTMAXES, head_of, head_width
from sanity_callbacks.ops.probes import take_along_dim_checks_range

BRACKETS = frozenset({"getitem", "setitem", "index_put"})
_UNPOOLING = frozenset({"max_unpool1d", "max_unpool2d", "max_unpool3d"})
INDEXING = EMBEDDINGS | BRACKETS | _UNPOOLING | {"one_hot", "take", "put", "take_along_dim", *INDEXING_ALONG_DIM}

_WRAPPING = BRACKETS | {"take", "put", "index_fill"}
_ELEMENTWISE = frozenset({"getitem", "log", "exp", "neg", "add", "sub", "rsub", "mul", "div", "pow", "clamp"})


class Lookup(NamedTuple):
    """One tensor of ids, and the dimension that it picks from."""

    ids: Tensor
    size: float
    indexed: Tensor | None = None
    dim: int = 0
    wraps: bool = False  # negative ids count from the end

    @property
    def least(self) -> float:
        return -self.size if self.wraps else 0

    @property
    def is_bounded(self) -> bool:
        return self.size != math.inf


def _whole_number(value: Any) -> int | None:
    """The value as an int if it is a Python or NumPy integer, since torch accepts both. Otherwise None."""
    return int(value) if isinstance(value, numbers.Integral) else None


def _lookups(call: Call) -> list[Lookup]:
    name, indexed = call.name, call.get("input")
    if name == "one_hot":
        classes = call.get("num_classes", -1)
        classes = int(classes) if isinstance(classes, Tensor) and classes.numel() == 1 else _whole_number(classes)
        return [Lookup(call.get("tensor", indexed), classes if classes and classes > 0 else math.inf)]
    if name in EMBEDDINGS:
        table = call.get("weight")
        return [Lookup(indexed, table.shape[0], table)] if isinstance(table, Tensor) and table.ndim == 2 else []
    if not isinstance(indexed, Tensor) or indexed.is_nested or not indexed.ndim:
        return []
    index, dim = call.get("index", call.get("indices")), call.get("dim")
    if name in BRACKETS:
        return _bracket_lookups(indexed, index)
    if name in _UNPOOLING:
        return [Lookup(index, _unpooled_size(call, indexed), None, indexed.ndim - 1)]
    if dim is None and name in ("take", "put", "take_along_dim"):
        return [Lookup(index, indexed.numel(), indexed)]
    if name == "take_along_dim" and not call.error and not take_along_dim_checks_range():
        return []
    if (dim := _whole_number(dim)) is not None and -indexed.ndim <= dim < indexed.ndim:
        return [Lookup(index, indexed.shape[dim], indexed, dim % indexed.ndim)]
    return []


def _unpooled_size(call: Call, pooled: Tensor) -> int:
    """The number of entries in each channel of the result."""
    dims = int(call.name[-2])
    if (given := call.get("output_size")) is not None:
        return int(math.prod(given[-dims:]))
    kernel = call.get("kernel_size")
    settings = (kernel, call.get("stride", kernel), call.get("padding", 0))
    by_dim = (value if isinstance(value, Sequence) else [value] * dims for value in settings)
    sides = zip(pooled.shape[-dims:], *by_dim, strict=False)
    return int(math.prod((side - 1) * stride + size - 2 * padding for side, size, stride, padding in sides))


def _bracket_lookups(indexed: Tensor, index: Any) -> list[Lookup]:
    parts = [_as_index(part) for part in (index if _is_read_as_tuple(index) else [index])]
    widths = [_dims_used(part) for part in parts]
    lookups, dim = [], 0
    for part, width in zip(parts, widths, strict=True):
        if isinstance(part, Tensor) and not _is_mask(part) and dim < indexed.ndim:
            lookups.append(Lookup(part, indexed.shape[dim], indexed, dim))
        dim += max(0, indexed.ndim - sum(widths)) if part is Ellipsis else width
    return lookups if all(lookup.ids.numel() for lookup in lookups) else []


def _is_read_as_tuple(index: Any) -> bool:
    """Whether torch reads the index as a tuple, as it does a short list that holds anything but numbers."""
    is_short_list = isinstance(index, list) and len(index) < 32
    return isinstance(index, tuple) or (is_short_list and not all(isinstance(part, numbers.Number) for part in index))


def _as_index(part: Any) -> Any:
    """Convert a list, range or array to the index tensor that torch makes of it."""
    if isinstance(part, Tensor) or not (isinstance(part, Sequence) or getattr(part, "ndim", 0) > 0):
        return part
    try:
        ids = torch.tensor(part.copy() if hasattr(part, "strides") else part, device="cpu")
    except (TypeError, ValueError, RuntimeError):  # torch will refuse it too
        return None
    return ids if _is_mask(ids) else ids.long()


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _dims_used(part: Any) -> int:
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    return part.ndim if isinstance(part, Tensor) and _is_mask(part) else 1


def of_call(call: Call) -> list[Lookup]:
    is_sparse = isinstance(indexed := call.get("input"), Tensor) and indexed.is_sparse
    wraps = call.name in _WRAPPING or is_sparse
    return [lookup._replace(wraps=wraps) for lookup in _lookups(call) if isinstance(lookup.ids, Tensor)]


def is_stored(table: Origin) -> bool:
    """Whether the table is a tensor from before the step, at most moved, cast or reshaped."""
    return table.maker(SAME_VALUES).op in (PARAMETER, OUTSIDE)


def scores(origins: Origins, lookup: Lookup) -> Origin | None:
    """The origin of the indexed tensor, if it holds a model's scores and the index picks among the classes."""
    if lookup.indexed is None or lookup.dim == 0:
        return None
    origin = origins.of(lookup.indexed)
    maker = origin.maker(SAME_VALUES | _ELEMENTWISE)
    if head := head_of(maker):
        return origin if head_width(head) == lookup.size else None
    return origin if maker.op.name in SOFTMAXES | LOG_SOFTMAXES or maker.op.label.endswith(" code") else None
