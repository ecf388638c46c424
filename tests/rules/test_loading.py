from fractions import Fraction

import numpy as np
import pandas as pd
import torch
from crashing import LATE_ROW, assert_explained, changing, computed, crash, crashed
from crashing import TestCrashes as TestCrashes
from late import holding
from support import (
    CLASSES,
    FEATURES,
    ROWS,
    Job,
    mlp,
    table,
)
from torch.utils.data import IterableDataset, Subset


def broken(x, y):
    raise OSError("image file is truncated")


@crash("uneven-rows", "`row[0]` is of shape (7,) in row 29, but of shape (6,) in row 24", "batch 3", "collat")
def one_longer_row(mend):
    return Job(mlp(), changing(lambda x, y: (x if mend else torch.ones(7), y)))


@crash("uneven-rows", "`row[0]` is of shape (7,) in row 29", "batch 3")
def one_longer_row_in_a_worker(mend):
    return Job(mlp(), changing(lambda x, y: (x if mend else torch.ones(7), y)), loading={"num_workers": 1})


@crash("uneven-rows", "the row is None in row 29", "leave such rows out")
def none_for_a_row(mend):
    return Job(mlp(), changing(lambda x, y: (x, y) if mend else None))


@crash("uneven-rows", "`row[1]` is a Fraction", "make it a tensor")
def an_object_in_every_row(mend):
    return Job(mlp(), changing(lambda x, y: (x, y if mend else Fraction(y)), range(ROWS)))


@crash("uneven-rows", "[7]", "[6]", "pad")
def stream_in_a_worker(mend):
    class Stream(IterableDataset):
        def __len__(self):
            return ROWS

        def __iter__(self):
            return ((torch.ones(FEATURES + (row == LATE_ROW and not mend)), 0) for row in range(ROWS))

    return Job(mlp(), Stream(), loading={"num_workers": 1})


@crash("unreadable-row", "cannot load row 29", "truncated", "raise OSError")
def damaged_file(mend):
    return Job(mlp(), changing(broken, () if mend else [LATE_ROW]), loading={"shuffle": True})


@crash("unreadable-row", "cannot load row 29", "truncated")
def damaged_file_in_a_worker(mend):
    return Job(mlp(), changing(broken, () if mend else [LATE_ROW]), loading={"shuffle": True, "num_workers": 2})


@crash("unreadable-row", "row 29", "`.iloc`")
def gap_in_a_frames_index(mend):
    labels = pd.Series(np.arange(ROWS + 1) % CLASSES).drop(LATE_ROW)
    return Job(mlp(), computed(lambda row: (torch.ones(FEATURES), (labels.iloc if mend else labels)[row])))


@crash("unreadable-row", "row 48", "`__len__`")
def length_one_too_many(mend):
    x, y = table()
    return Job(mlp(), computed(lambda row: (x[row], y[row]), ROWS + (not mend)))


def test_the_rows_file_is_named():
    def read(self, row):
        return torch.from_numpy(np.load(self.files[row])), 0

    files = [f"{row}.npy" for row in range(ROWS)]
    for file in files[:LATE_ROW]:
        np.save(file, np.ones(FEATURES, "float32"))
    job = Job(mlp(), Subset(holding(read, files=files), range(5, 40)))
    assert_explained(crashed(job, "lightning"), "unreadable-row", "row 24 (29.npy)")


def test_a_bug_in_a_padding_function_is_not_blamed_on_the_lengths():
    job = Job(mlp(), changing(lambda x, y: (torch.ones(7), y), [1]), loading={"collate_fn": lambda rows: rows.pad})
    assert crashed(job, "lightning").codes == []
