"""What a run has shown before the step that fails: a batch that worked, and the rows that the loader has drawn."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sanity_callbacks.introspect.containers import leaves
from sanity_callbacks.observe.origins import Origin
from sanity_callbacks.ops.values import dtype_name

_MOST_TENSORS = 64


class Layout(NamedTuple):
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def layouts_of(batch: Any) -> dict[str, Layout]:
    tensors = islice(leaves(batch, "batch", kinds=(Tensor,)), _MOST_TENSORS)
    return {name: Layout(tuple(t.shape), t.dtype, t.device) for t, name, *_ in tensors if not t.is_nested}


def differences(first: dict[str, Layout], later: dict[str, Layout]) -> list[str]:
    """As in "`batch[0]` is float64, and was float32"."""
    found = [f"`{name}` is missing" for name in first if name not in later]
    found += [f"`{name}` is new" for name in later if first and name not in first]
    for name, now in later.items():
        was = first.get(name, now)
        if now.dtype != was.dtype:
            found.append(f"`{name}` is {dtype_name(now.dtype)}, and was {dtype_name(was.dtype)}")
        elif now.shape != was.shape:
            found.append(f"`{name}` has shape {now.shape}, and had {was.shape}")
    return found


class Served(NamedTuple):
    """The rows of one batch, and the loader that drew them."""

    rows: list[int]
    loader: Any
    number: int  # of the batch, in its pass


@dataclass
class History:
    """Empty in the first step of a run."""

    first_batch: dict[str, Layout] = field(default_factory=dict)
    is_of_this_loader: bool = False  # or else that batch is another stage's
    # Autograd numbers its nodes. These are the first number of this step, if known, and the first step's range.
    first_node: int | None = None
    nodes_of_first_step: range = range(0)
    earlier_calls: Callable[[], Iterable[Origin]] = tuple  # the results of the first step of each loader
    counted_from_zero: frozenset[int] = frozenset()  # the class counts of the losses that have had a label 0
    has_gradients_off: bool = False  # for good, as a crash shows once every block has been left
    is_still_first_step: bool = False  # the framework is running its backward or its update
