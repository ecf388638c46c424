"""What torch's samplers are known to do. The user's own samplers are never called, not even for their length."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data

from sanity_callbacks.authors import comes_from
from sanity_callbacks.introspect.best_effort import best_effort

_PLAIN_SAMPLERS = (
    *(data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler),
    data.DistributedSampler,
)


def is_a(sampler: Any, known: Any) -> bool:
    """Whether the sampler is of this class, and overrides neither how it iterates nor its length."""
    kind = type(sampler)
    if kind.__name__ == "SeedableRandomSampler" and comes_from(kind, "accelerate"):
        kind = data.RandomSampler
    methods = ("__iter__", "__len__", "num_samples")
    return issubclass(kind, known) and all(getattr(kind, name, None) is getattr(known, name, None) for name in methods)


def is_listing(sampler: Any) -> bool:
    """Whether the sampler is a plain sequence or array of indices."""
    return type(sampler) in (list, tuple, range, np.ndarray, Tensor)


def is_plain(sampler: Any) -> bool:
    return is_listing(sampler) or any(is_a(sampler, known) for known in _PLAIN_SAMPLERS)


@best_effort(None)
def rows_in_a_pass(loader: Any) -> int | None:
    batches = loader.batch_sampler
    return len(batches.sampler) if is_a(batches, data.BatchSampler) and is_plain(batches.sampler) else None


@best_effort(None)
def batches_in_a_pass(loader: Any) -> int | None:
    batches = loader.batch_sampler
    return len(batches) if is_listing(batches) or rows_in_a_pass(loader) is not None else None


def row_numbers(drawn: Any) -> list[int] | None:
    """The indices that a batch sampler drew, or None if they are not a sequence of integers. It reads no lazy batch."""
    try:
        return [int(row) for row in drawn] if is_listing(drawn) else None
    except (TypeError, ValueError):
        return None
