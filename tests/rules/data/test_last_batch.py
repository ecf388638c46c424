import torch
import torch.nn.functional as F
from support.crashing import TestCrashes as TestCrashes
from support.crashing import assert_explained, computed, crash, ending_of
from support.jobs import recurrent
from support.runs import (
    BATCH,
    CLASSES,
    FEATURES,
    Evaluated,
    Job,
    Net,
    callback_for,
    loader,
    mlp,
    table,
    trainer,
)
from torch import nn


def short(model, rows, mend, loss=F.cross_entropy, width=(FEATURES,)):
    dataset = computed(lambda row: (torch.randn(width), row % CLASSES), rows)
    return Job(model, dataset, loss=loss, options={"scan_labels": False}, loading={"drop_last": mend})


@crash("last-batch", "only 1 row", "BatchNorm1d", "drop_last")
def lone_row_meets_batch_norm(mend):
    return short(nn.Sequential(nn.BatchNorm1d(FEATURES), mlp()), 41, mend)


@crash("last-batch", "only 5 rows", "x.size(0)", "drop_last")
def view_spells_out_the_batch_size(mend):
    return short(Net(lambda m, x: m.head(x.view(BATCH, -1)), head=mlp()), 45, mend)


@crash("last-batch", "only 4 rows", "drop_last")
def view_that_fills_the_batch_size_wrongly(mend):
    return short(Net(lambda m, x: m.head(x.view(BATCH, -1)), head=mlp()), 44, mend)


@crash("last-batch", "only 5 rows", "first state")
def first_state_for_a_full_batch(mend):
    return short(recurrent(lambda x: torch.zeros(1, BATCH, 8)), 45, mend, width=(3, FEATURES))


@crash("last-batch", "only 1 row", "squeeze(-1)")
def bare_squeeze(mend):
    return short(mlp(1), 41, mend, lambda out, y: F.binary_cross_entropy_with_logits(out.squeeze(), y % 2 * 1.0))


@crash("last-batch", "only 5 rows")
def noise_for_a_full_batch(mend):
    return short(Net(lambda m, x: m.head(x + torch.randn(BATCH, FEATURES)), head=mlp()), 45, mend)


def test_evaluation_is_not_told_to_drop_rows():
    task = Evaluated(Net(lambda m, x: m.head(x.view(BATCH, -1)), head=mlp()))
    loaders = loader(*table()), loader(*table(45))
    outcome = ending_of(lambda callbacks: trainer(*callbacks).fit(task, *loaders), callback_for("lightning"))
    assert_explained(outcome, "last-batch", "45 rows in batches of 8 leave 5", "validation batch 5")
    assert "drop_last" not in outcome.finding.help
