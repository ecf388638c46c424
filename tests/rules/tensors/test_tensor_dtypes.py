import torch
import torch.nn.functional as F
from support.crashing import TestCrashes as TestCrashes
from support.crashing import changing, crash, late_rows
from support.jobs import with_model
from support.runs import (
    CLASSES,
    Job,
    classifying,
    mlp,
)


@crash("tensor-dtype", "float64", "`self.slope`", "torch.float32")
def doubles_in_a_product(mend):
    slope = torch.ones(CLASSES, CLASSES, dtype=torch.float32 if mend else torch.float64)
    return with_model(lambda m, x: m.head(x).index_put((torch.arange(4),), m.slope), slope=slope)


@crash("tensor-dtype", "needs int64 indices", "float32")
def floats_as_indices(mend):
    return with_model(lambda m, x: m.head(x)[torch.arange(len(x)).to(torch.int64 if mend else torch.float32)])


@crash("tensor-dtype", "int64", "`Tensor.mean`")
def mean_of_matches(mend):
    def loss(out, y):
        right = (out.argmax(1) == y).to(torch.float32 if mend else torch.int64)
        return F.cross_entropy(out, y) + right.mean()

    return classifying(loss)


@crash("tensor-dtype", "~mask")
def one_minus_a_mask(mend):
    return with_model(lambda m, x: m.head(x * (~(x > 0) if mend else 1 - (x > 0))))


@crash("input-dtype", "train batch 3", "float64, and was float32")
def one_row_of_doubles(mend):
    return Job(mlp(), changing(lambda x, y: (x if mend else x.double(), y)))


@crash("target-dtype", "train batch 3", "float")
def labels_turn_into_floats(mend):
    return Job(mlp(), changing(lambda x, y: (x, y if mend else float(y)), late_rows()))
