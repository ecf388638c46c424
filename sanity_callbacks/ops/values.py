"""Reads a few numbers about a tensor: reduced where it lives, and brought to the host in one go."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.render import affected, number

_INT64 = torch.iinfo(torch.int64)
MOST_VALUES_SHOWN = 6
# Any other dtype has to be copied into one of these to find its least and greatest.
REDUCIBLE = frozenset({
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64,
    torch.float16, torch.bfloat16, torch.float32, torch.float64,
})  # fmt: skip


class UnreadableError(Exception):
    """The tensor's values cannot be read without breaking the run. The text says why."""


class Span(NamedTuple):
    """The least and the greatest of some values."""

    low: float
    high: float

    @property
    def is_empty(self) -> bool:
        return self.low > self.high

    @property
    def has_nan(self) -> bool:
        return math.isnan(self.low) or math.isnan(self.high)

    @property
    def has_nan_or_inf(self) -> bool:
        return not self.is_empty and not all(map(math.isfinite, self))

    def __str__(self) -> str:
        return f"{number(self.low)} to {number(self.high)}"


class Outliers(NamedTuple):
    """The entries of an index tensor that lie outside their range."""

    values: list[int]  # distinct and sorted
    affected: int
    total: int
    first: tuple[int, ...]
    span: Span  # of all entries that are not ignored

    def note(self, noun: str) -> str:
        at = self.first[0] if len(self.first) == 1 else self.first
        return f"{affected(self.affected, f'{self.total} {noun}')}, first at index {at}"


def named(values: Sequence[float], noun: str = "", plural: str = "") -> str:
    """A short list of values after a noun, as in "classes 10, 20, 30"."""
    words = ["NaN" if math.isnan(value) else number(value) for value in values]
    shown = ", ".join(words[:MOST_VALUES_SHOWN]) + (f", ... {words[-1]}" if len(words) > MOST_VALUES_SHOWN else "")
    return f"{noun if len(words) == 1 else plural} {shown}".strip()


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
    if tensor.device.type in ("xla", "lazy"):
        raise UnreadableError("a read would make XLA compile a graph")
    if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise UnreadableError("their memory has been freed, as sharding does")
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise UnreadableError("a CUDA graph is being captured")
    return tensor


def detached_number(number: Tensor) -> Tensor:
    """A detached loss that is safe to keep. The result of `mse_loss` and its like owns the memory of all its terms."""
    with suppress(RuntimeError, NotImplementedError):  # it has no storage
        if number.untyped_storage().nbytes() > number.nbytes:
            return number.detach().clone()
    return number.detach()


def _unexpanded(tensor: Tensor) -> Tensor:
    """The same values without the repeats of an `expand`, which a reduction would copy out."""
    for dim, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def span(tensor: Tensor, ignore: int | None = None) -> Span:
    """The least and greatest entry other than `ignore`, in one read."""
    tensor = _unexpanded(readable(tensor))
    if not tensor.numel():
        return Span(math.inf, -math.inf)
    if tensor.numel() == 1 and ignore is None:
        value = tensor.item()
        return Span(value, value)
    return Span(*ends(tensor, ignore).tolist())


def ends(tensor: Tensor, ignore: int | None = None) -> Tensor:
    """The minimum and maximum of a non-empty tensor, as a tensor that is still on its device."""
    tensor = _unexpanded(readable(tensor))
    if ignore is not None:
        tensor = tensor.long()  # as uint8, 156 would equal -100
        ignored = tensor == ignore
        low, high = tensor.masked_fill(ignored, _INT64.max).min(), tensor.masked_fill(ignored, _INT64.min).max()
        return torch.stack((low, high))
    if tensor.dtype is torch.bool:
        tensor = tensor.view(torch.uint8)
    elif tensor.dtype not in REDUCIBLE:
        tensor = tensor.float() if tensor.is_floating_point() else tensor.long()
    # `aminmax` would copy a tensor that is not contiguous, such as channels-last images.
    return torch.stack(torch.aminmax(tensor) if tensor.is_contiguous() else (tensor.amin(), tensor.amax()))


def read_together(pairs: Sequence[Tensor]) -> list[Span]:
    """Read results of `ends` with one transfer for each device. They are copied as bytes, since dtypes differ."""
    on_host = list(pairs)
    for device in {pair.device for pair in pairs if not pair.is_cpu}:
        places = [at for at, pair in enumerate(pairs) if pair.device == device]
        packed = torch.cat([pairs[at].view(torch.uint8) for at in places]).cpu()
        for at, part in zip(places, packed.split([pairs[at].nbytes for at in places]), strict=True):
            on_host[at] = part.clone().view(pairs[at].dtype)  # the clone is aligned
    return [Span(*pair.tolist()) for pair in on_host]


def outliers(
    tensor: Tensor, low: float, size: float, ignore: int | None = None, within: Span | None = None
) -> Outliers | None:
    """The entries outside [low, size). Only when there are some does the tensor come to the host.

    `within` is its span, if that has been read already.
    """
    found = within or span(tensor, ignore)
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


def as_array(values: Any) -> NDArray[Any]:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    tensor = (values.float() if values.dtype is torch.bfloat16 else values).detach().cpu().resolve_neg()
    # Through an alias, since a tensor whose own storage NumPy has seen can never be resized again.
    return from_dlpack(to_dlpack(tensor)).numpy()
