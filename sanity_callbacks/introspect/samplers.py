"""What torch's samplers are known to do. Those of the user are never asked, not even for their length."""

from typing import Any

from torch.utils import data

from sanity_callbacks.introspect.best_effort import best_effort

_PLAIN_SAMPLERS = (
    *(data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler),
    data.DistributedSampler,
)


def is_a(sampler: Any, known: Any) -> bool:
    """Whether it draws and counts its rows with the code of this class."""
    kind = type(sampler)
    if kind.__name__ == "SeedableRandomSampler" and kind.__module__.startswith("accelerate."):
        kind = data.RandomSampler
    methods = ("__iter__", "__len__", "num_samples")
    return issubclass(kind, known) and all(getattr(kind, name, None) is getattr(known, name, None) for name in methods)


def is_listing(sampler: Any) -> bool:
    """Whether it is the row numbers themselves."""
    return type(sampler) in (list, tuple, range) or type(sampler).__name__ in ("ndarray", "Tensor")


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
