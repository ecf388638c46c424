"""Calls whose CUDA kernel asserts on these values."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from support.runs import ACCELERATOR


class Asserting(NamedTuple):
    code: str
    call: Callable


def moved(data):
    return torch.as_tensor(data).to(ACCELERATOR)


def rand(*shape):
    return moved(torch.rand(shape))


IDS, LABELS, SCORES = "index-range", "label-range", "wrong-activation"
CALLS = {
    "cross_entropy": Asserting(LABELS, lambda: F.cross_entropy(rand(2, 3), moved([0, 3]))),
    "multi_margin_loss": Asserting(LABELS, lambda: F.multi_margin_loss(rand(2, 3), moved([0, 3]))),
    "one_hot with a NumPy count": Asserting(LABELS, lambda: F.one_hot(moved([4]), np.int64(4))),
    "BCE's input": Asserting(SCORES, lambda: F.binary_cross_entropy(rand(2) + 2, rand(2))),
    "BCE's target": Asserting("target-range", lambda: F.binary_cross_entropy(rand(2), rand(2) + 2)),
    "embedding": Asserting(IDS, lambda: F.embedding(moved([4]), rand(4, 2))),
    "gather": Asserting(IDS, lambda: rand(3).gather(0, moved([-1]))),
    "scatter": Asserting(IDS, lambda: rand(3).scatter(0, moved([3]), 1.0)),
    "index_select": Asserting(IDS, lambda: rand(3).index_select(np.int64(0), moved([3]))),
    "index_copy": Asserting(IDS, lambda: rand(3).index_copy(0, moved([-1]), rand(1))),
    "a list of ids": Asserting(IDS, lambda: rand(4, 5)[:, [0, 1, 7]]),
    "an array of ids": Asserting(IDS, lambda: rand(4, 5)[np.array([9, 0])[::-1].copy()]),
    "a range of ids": Asserting(IDS, lambda: rand(4, 5)[:, range(6)]),
    "take_along_dim": Asserting(IDS, lambda: torch.take_along_dim(rand(3), moved([7]))),
    "put_": Asserting(IDS, lambda: rand(3).put_(moved([7]), rand(1))),
    "max_unpool": Asserting(IDS, lambda: F.max_unpool2d(rand(1, 1, 1, 2), moved([[[[0, 8]]]]), 2)),
    "masked_scatter": Asserting(IDS, lambda: rand(4, 2).masked_scatter(rand(4, 1) >= 0, rand(7))),
    "repeat_interleave": Asserting(IDS, lambda: rand(2).repeat_interleave(moved([1, 2]), output_size=5)),
    "embedding_bag": Asserting(IDS, lambda: F.embedding_bag(moved([0, 1, 2]), rand(4, 2), moved([0, 9]))),
    "multinomial of zeros": Asserting(SCORES, lambda: torch.multinomial(rand(2, 3) * 0, 1)),
    "multinomial of inf": Asserting("non-finite", lambda: torch.multinomial(rand(2, 3) / 0, 1)),
    "bernoulli_": Asserting(SCORES, lambda: rand(3).bernoulli_(moved([0.5, 2.0, 0.1]))),
    "poisson": Asserting(SCORES, lambda: torch.poisson(moved([-1.0]))),
}
