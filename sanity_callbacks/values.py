"""Reads a few numbers about a tensor: reduced where it lives, and brought to the host in one go."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sanity_callbacks import torch_internals

_INT64 = torch.iinfo(torch.int64)
MOST_VALUES_SHOWN = 6


class UnreadableError(Exception):
    """The tensor's values cannot be read without breaking the run. The text says why."""


class Span(NamedTuple):
    low: float
    high: float

    @property
    def is_empty(self) -> bool:
        return self.low > self.high

    @property
    def has_nan(self) -> bool:
        return math.isnan(self.low) or math.isnan(self.high)

    def __str__(self) -> str:
        return f"{number(self.low)} to {number(self.high)}"


class Outliers(NamedTuple):
    """The entries of an index tensor that lie outside their range."""

    values: list[int]  # distinct and sorted
    affected: int
    total: int
    first: tuple[int, ...]
    span: Span  # of all entries that are not ignored


def number(value: float) -> str:
    return str(int(value)) if math.isfinite(value) and value == int(value) and abs(value) < 1e15 else f"{value:.4g}"


def listed(values: list[int]) -> str:
    shown = ", ".join(map(str, values[:MOST_VALUES_SHOWN]))
    return shown if len(values) <= MOST_VALUES_SHOWN else f"{shown}, ... {values[-1]}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)


def readable(tensor: Tensor) -> Tensor:
    tensor = torch_internals.local_part(tensor)
    if torch_internals.is_transformed(tensor):
        raise UnreadableError("they are inside vmap or another torch.func transform")
    if tensor.is_meta or torch_internals.is_fake(tensor) or torch_internals.is_tracing():
        raise UnreadableError("they are being traced, or hold no data")
    if tensor.is_nested or tensor.layout is not torch.strided or tensor.is_complex():
        raise UnreadableError("they are nested, sparse or complex")
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise UnreadableError("a CUDA graph is being captured")
    return tensor


def span(tensor: Tensor, ignore: int | None = None) -> Span:
    """The least and greatest entry other than `ignore`, in one read."""
    tensor = readable(tensor)
    if not tensor.numel():
        return Span(math.inf, -math.inf)
    if tensor.numel() == 1 and ignore is None:
        value = tensor.item()
        return Span(value, value)
    if not tensor.is_floating_point():
        tensor = tensor.long()  # as uint8, 156 would equal -100
    if ignore is None:
        return Span(*torch.stack(torch.aminmax(tensor)).tolist())
    tensor = tensor.long()
    ignored = tensor == ignore
    ends = tensor.masked_fill(ignored, _INT64.max).min(), tensor.masked_fill(ignored, _INT64.min).max()
    return Span(*torch.stack(ends).tolist())


def outliers(tensor: Tensor, low: float, size: float, ignore: int | None = None) -> Outliers | None:
    """The entries outside [low, size). Only when there are some does the tensor come to the host."""
    found = span(tensor, ignore)
    if found.is_empty or found.has_nan or (found.low >= low and found.high < size):
        return None
    entries = readable(tensor).cpu().long()
    outside = (entries < low) | (entries >= min(size, _INT64.max))
    if ignore is not None:
        outside &= entries != ignore
    if not outside.any():
        return None
    first = tuple(int(at) for at in torch.unravel_index(outside.flatten().byte().argmax(), outside.shape or (1,)))
    return Outliers(entries[outside].unique().tolist(), int(outside.sum()), entries.numel(), first, found)


def holds(condition: Tensor) -> bool:
    return bool(readable(condition).all())


def is_whole(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or holds(readable(tensor).frac() == 0)


def is_binary(tensor: Tensor) -> bool:
    tensor = readable(tensor).float()
    return holds((tensor == 0) | (tensor == 1))


def is_one_hot(tensor: Tensor, dim: int) -> bool:
    return is_binary(tensor) and holds(readable(tensor).float().sum(dim) == 1)
