"""The scan of clean stored data, against the least that NumPy needs for the same values."""

import time
from collections import Counter
from functools import partial
from statistics import median

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset
from workloads import interleaved, ratios, show

from sanity_callbacks.contract.breaches import rows_outside
from sanity_callbacks.contract.requirements import FINITE, Interval, Need, Requirement
from sanity_callbacks.contract.routes import Route
from sanity_callbacks.stored import search
from sanity_callbacks.stored.stores import Wanted

CLASSES, WIDTH = 1000, 100
ALLOWED = {Need.FINITE: FINITE, Need.IDS: Interval(0, CLASSES - 1, is_whole=True)}
ALLOWED[Need.CLASSES] = ALLOWED[Need.IDS]._replace(ignore=-100)


class Labelled:
    def __init__(self, targets):
        self.targets = targets

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, row):
        return self.targets[row]


def scan(dataset, need):
    is_target = need is Need.CLASSES
    wanted = Wanted((int(is_target),), (8,) if is_target else (8, WIDTH), need is Need.FINITE, is_target)
    requirement = Requirement(need, None, ALLOWED[need], "", None)
    query = search.Query(
        wanted, partial(rows_outside, requirement, Route(None, (), ())), Counter() if is_target else None
    )
    budget = search.Budget()
    budget.seconds_left = 60  # so that a long list is timed whole
    search.search(dataset, [query], budget)
    assert query.rows_read == len(dataset) and not query.matches


def timed(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def compare(name, dataset, need, baseline, target=None):
    times = interleaved({"scan": partial(timed, partial(scan, dataset, need)), "numpy": partial(timed, baseline)}, 7)
    show(f"{name} ({median(times['scan']) * 1e3:.0f} ms)", ratios(times["scan"], times["numpy"]), target, digits=2)


def ends(array):
    return lambda: (array.min(), array.max())


def at_size(size):
    print(f"{size:,} values")
    rng = np.random.default_rng(0)
    matrix, labels = rng.random((size // WIDTH, WIDTH), dtype="float32"), rng.integers(CLASSES, size=size)
    tables = [TensorDataset(torch.from_numpy(array)) for array in (matrix, labels.reshape(-1, WIDTH))]
    compare("float32 matrix, over np.isfinite(x).all()", tables[0], Need.FINITE, lambda: np.isfinite(matrix).all(), 2)
    compare("ids, over min and max", tables[1], Need.IDS, ends(labels), 3)
    compare("labels, over min and max", Labelled(labels), Need.CLASSES, ends(labels), 3)
    padded = np.where(rng.random(size) < 0.3, -100, labels)
    compare("labels, 30% ignored, over min and max", Labelled(padded), Need.CLASSES, ends(padded), 3)
    listed, rows = labels.tolist(), rng.permutation(size)[: size * 4 // 5].tolist()
    compare("a list of labels, over np.asarray", Labelled(listed), Need.CLASSES, partial(np.asarray, listed))
    compare("a shuffled 80% of it", Subset(Labelled(listed), rows), Need.CLASSES, partial(np.asarray, listed))


if __name__ == "__main__":
    at_size(5_000_000)
    at_size(50_000_000)
