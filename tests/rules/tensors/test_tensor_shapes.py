import torch
import torch.nn.functional as F
from support.crashing import TestCrashes as TestCrashes
from support.crashing import changing, computed, crash, late_rows
from support.jobs import recurrent, with_model
from support.runs import (
    CLASSES,
    FEATURES,
    Job,
    Net,
    mlp,
)
from torch import nn


@crash("tensor-shape", "multiple of 5", "48", "(8, 6)")
def view_of_a_wrong_width(mend):
    return with_model(lambda m, x: m.head(x.view(-1, FEATURES if mend else 5)))


@crash("tensor-shape", "not contiguous", "`reshape`")
def view_after_a_transpose(mend):
    def forward(m, x):
        turned = x.view(-1, 2, 3).transpose(1, 2)
        return m.head(turned.reshape(-1, 6) if mend else turned.view(-1, 6))

    return with_model(forward)


@crash("tensor-shape", "`torch.cat`", "size 4 in dimension 1", "has 6", "dim=1")
def joined_along_the_rows(mend):
    return with_model(lambda m, x: torch.cat([m.head(x), x], int(mend)))


@crash("tensor-shape", "transpose the second")
def product_without_a_transpose(mend):
    return with_model(lambda m, x: m.head(x) @ (m.head(x).T if mend else m.head(x)))


@crash("tensor-shape", "[:, None]")
def row_weights_against_columns(mend):
    return with_model(lambda m, x: m.head(x) * (x.sum(1)[:, None] if mend else x.sum(1)))


@crash("tensor-shape", "unpacks 3 sizes", "2 dimensions")
def shape_unpacked_into_three(mend):
    def forward(m, x):
        rows, _, _ = (x[:, None] if mend else x).shape
        return m.head(x[:rows])

    return with_model(forward)


def pictures(late_side):
    return computed(lambda row: (torch.rand(1, *[late_side if row in late_rows() else 8] * 2), row % CLASSES))


@crash("tensor-shape", "train batch 3", "size 8 in dimension 2", "has 9", "(8, 1, 9, 9), and had (8, 1, 8, 8)")
def skip_connection_meets_an_odd_size(mend):
    def forward(m, x):
        up = F.interpolate(F.max_pool2d(m.stem(x), 2), scale_factor=2)
        return torch.cat([up, x], 1).mean((2, 3))

    return Job(Net(forward, stem=nn.Conv2d(1, 3, 1)), pictures(10 if mend else 9))


@crash("tensor-shape", "train batch 3", "had shape (8, 3, 8, 8) in the first batch")
def operand_that_no_variable_holds(mend):
    model = Net(lambda m, x: m.stem(x).view(-1, 4, 48).mean(2), stem=nn.Conv2d(1, 3, 1))
    return Job(model, pictures(8 if mend else 9))


@crash("input-shape", "train batch 3", "takes 64 features, but got 81")
def larger_pictures_in_a_later_batch(mend):
    return Job(nn.Sequential(nn.Flatten(), nn.Linear(64, CLASSES)), pictures(8 if mend else 9))


@crash("input-shape", "train batch 3", "(8, 1, 2, 2)")
def picture_smaller_than_the_kernel(mend):
    return Job(Net(lambda m, x: m.stem(x).mean((2, 3)), stem=nn.Conv2d(1, CLASSES, 3)), pictures(3 if mend else 2))


@crash("tensor-shape", "train batch 3", "empty")
def greatest_of_no_rows(mend):
    def loss(out, y):
        chosen = out[y > 0]
        return out.sum() if mend and not len(chosen) else chosen.max()

    return Job(mlp(), changing(lambda x, y: (x, 0), late_rows()), loss=loss)


@crash("tensor-shape", "train batch 3", "k=min(")
def five_best_of_fewer(mend):
    def loss(out, y):
        chosen = out[y > 0, 0]
        return chosen.topk(min(5, len(chosen)) if mend else 5).values.sum()

    return Job(mlp(), changing(lambda x, y: (x, 0), late_rows()[:5]), loss=loss)


@crash("tensor-shape", "train batch 3", "length 0", "row")
def empty_sequence_is_packed(mend):
    rows = computed(lambda row: (torch.full((3, FEATURES), float(mend or row not in late_rows())), 0))
    return Job(recurrent(lengths=lambda x: x[:, :, 0].sum(1).long()), rows)
