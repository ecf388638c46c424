"""The label scan of a clean dataset, against the least that NumPy needs for the same labels."""

import time
from functools import partial
from statistics import median

import numpy as np
from torch.utils.data import Dataset, Subset
from workloads import interleaved, ratios, spread

from sanity_callbacks.scan import layout, stores

CLASSES = 1000


class Labelled(Dataset):
    def __init__(self, targets):
        self.targets = targets

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, row):
        return self.targets[row]


def scan(dataset):
    search = layout.Search(layout.Bounds(0, CLASSES, -100))
    assert layout.describe(dataset, stores.Wanted((1,), 1), search).bad_rows(None, search) is None
    assert not search.gaps


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(name, dataset, baseline_name, baseline):
    times = interleaved({"scan": partial(timed, partial(scan, dataset)), "numpy": partial(timed, baseline)}, rounds=5)
    ratio = spread(ratios(times["scan"], times["numpy"]))
    print(f"  {name:<34}{median(times['scan']) * 1e3:7.1f} ms  {ratio} x {baseline_name}")


def at_size(size):
    rng = np.random.default_rng(0)
    array = rng.integers(CLASSES, size=size)
    padded = np.where(rng.random(size) < 0.3, -100, array)
    listed, indices = array.tolist(), rng.permutation(size)[: size * 4 // 5].tolist()
    print(f"{size:,} labels")
    compare("int64 array", Labelled(array), "min and max", lambda: (array.min(), array.max()))
    compare("int64 array, 30% ignored", Labelled(padded), "min and max", lambda: (padded.min(), padded.max()))
    compare("list", Labelled(listed), "np.asarray", partial(np.asarray, listed))
    compare(
        "shuffled 80% subset of the list", Subset(Labelled(listed), indices), "np.asarray", partial(np.asarray, listed)
    )


if __name__ == "__main__":
    at_size(5_000_000)
    at_size(50_000_000)
