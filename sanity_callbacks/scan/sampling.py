"""Which rows a loader can draw, worked out without iterating it."""

from typing import Any

import numpy as np
from torch.utils import data

from sanity_callbacks.scan.layout import Mask, as_indices


def drawable_rows(loader: Any, size: int, most_batches: float) -> Mask | None:
    """None for a sampler whose choice we cannot know."""
    batches = loader.batch_sampler
    drawable = np.zeros(size, dtype=bool)
    if isinstance(batches, list | tuple):
        for batch in batches[: int(min(most_batches, len(batches)))]:
            drawable[as_indices(batch)] = True
        return drawable
    if not _iterates_as(batches, data.BatchSampler):
        return None
    sampler = batches.sampler

    def reach(length: int) -> int:
        """How many rows of a fixed order are served."""
        served = length - length % batches.batch_size if batches.drop_last else length
        return int(min(served, most_batches * batches.batch_size))

    if _iterates_as(sampler, data.SequentialSampler):
        drawable[: reach(len(sampler))] = True
    elif _iterates_as(sampler, data.RandomSampler):
        drawable[: len(sampler.data_source)] = True
    elif _iterates_as(sampler, data.SubsetRandomSampler):
        drawable[as_indices(sampler.indices)] = True
    elif _iterates_as(sampler, data.WeightedRandomSampler):
        drawable[np.flatnonzero(sampler.weights.cpu().numpy() > 0)] = True
    elif _iterates_as(sampler, data.DistributedSampler) and sampler.dataset is loader.dataset:
        drawable[: size if sampler.shuffle else reach(len(sampler)) * sampler.num_replicas] = True
    elif isinstance(sampler, list | tuple | range | np.ndarray):
        drawable[as_indices(sampler[: reach(len(sampler))])] = True
    else:
        return None
    return drawable


def _iterates_as(sampler: Any, known: Any) -> bool:
    return isinstance(sampler, known) and type(sampler).__iter__ is known.__iter__
