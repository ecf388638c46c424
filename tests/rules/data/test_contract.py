"""Faults in a late stored row. Each is told of before any update, and stops the run by its own batch."""

import functools

import torch
import torch.nn.functional as F
from support.conformance import TestConformance as TestConformance
from support.conformance import fault, healthy
from support.jobs import VOCABULARY, binary, feeding, ids, reader
from support.late import LATE, with_late
from support.runs import FEATURES, ROWS, Job, Net, mlp, table
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Subset

late_fault = functools.partial(fault, is_late=True)


def pad(rows):
    texts, labels = zip(*rows, strict=True)
    return pad_sequence([torch.tensor(text) for text in texts], batch_first=True), torch.tensor(labels)


def normalised():
    return nn.Sequential(nn.Linear(FEATURES, 10), nn.BatchNorm1d(10), mlp(inputs=10))


@late_fault("index-range", "at least 24", "id 23", "words", "1 of 48 rows", "row 37")
def late_word_id(mend):
    return feeding(reader(24 if mend else VOCABULARY), with_late(ids(), 23, 2))


@late_fault("index-range", "if -1 marks padding", "id -1")
def late_padding_id(mend):
    return feeding(reader(), with_late(ids(), 0 if mend else -1, 4))


@late_fault("index-range", "cut the sequences to 6", "length 9", "places", "row 37")
def late_long_text(mend):
    def forward(m, x):
        return m.head((m.words(x) + m.places(torch.arange(x.shape[1], device=x.device))).mean(1))

    rows = [([1] * (9 if row == LATE else 2 + row % 3), row % 4) for row in range(ROWS)]
    model = Net(forward, words=nn.Embedding(VOCABULARY, 8), places=nn.Embedding(6, 8), head=mlp(inputs=8))
    rows = [(text[:6], label) for text, label in rows] if mend else rows
    return Job(model, Subset(rows, range(ROWS)), loading={"collate_fn": pad})


@late_fault("non-finite", "nan_to_num", "NaN", "(Linear)", "row 37")
def late_nan_feature(mend):
    x = with_late(table()[0], torch.nan, 3)
    return feeding(mlp(), x.nan_to_num() if mend else x)


@late_fault("non-finite", "drop those rows", "-inf", "F.mse_loss")
def late_infinite_target(mend):
    return Job(mlp(1), table()[0], with_late(torch.rand(ROWS, 1), 0 if mend else -torch.inf), F.mse_loss)


@late_fault("target-range", "divide them by 255", "target 255", "row 37")
def late_pixel_value(mend):
    return binary(lambda y: with_late(y, 1 if mend else 255), lambda out, y: F.binary_cross_entropy(out.sigmoid(), y))


@late_fault("last-batch", "drop_last=True", "BatchNorm1d", "49 rows in batches of 8")
def lone_last_row(mend):
    return Job(normalised(), *table(ROWS + 1), loading={"drop_last": mend})


@healthy
def late_word_id_that_the_model_clamps():
    model = reader()
    model.words.register_forward_pre_hook(lambda layer, given: given[0].clamp(max=VOCABULARY - 1))
    return feeding(model, with_late(ids(), 23, 2))


@healthy
def late_nan_in_an_unread_column():
    return feeding(Net(lambda m, x: m.head(x[:, :4]), head=mlp(inputs=4)), with_late(table()[0], torch.nan, 5))


@healthy
def two_last_rows():
    return Job(normalised(), *table(ROWS + 2))
