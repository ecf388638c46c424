"""The classes of each split: their counts, and whether validation has those of training."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from skorch import NeuralNetClassifier
from skorch.dataset import ValidSplit
from support.late import batches, holding
from support.runs import (
    CLASSES,
    FEATURES,
    ROWS,
    Evaluated,
    Stored,
    callback_for,
    fitted,
    mlp,
    outcome_of,
    table,
    trainer,
)
from torch import nn
from torch.utils.data import SubsetRandomSampler

SORTED = torch.arange(ROWS) // 12


def labelled(labels, **loading):
    return batches(torch.randn(len(labels), FEATURES), labels, **loading)


def folder(*names, renumber=lambda label: label):
    samples = [(f"{name}/{row}.png", label) for label, name in enumerate(names) for row in range(8)]

    def read(self, row):
        return torch.ones(FEATURES), renumber(self.samples[row][1])

    class_to_idx = {name: label for label, name in enumerate(names)}
    return batches(holding(read, len(samples), samples=samples, class_to_idx=class_to_idx))


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_sorted_rows_split_in_two(sanity_steps):
    outcome = fitted(Evaluated(mlp()), labelled(SORTED[:36]), labelled(SORTED[36:]), num_sanity_val_steps=sanity_steps)
    assert (outcome.codes, outcome.error, len(outcome.warned)) == (["label-mismatch"], None, 1)
    assert "holds classes 0, 1, 2" in outcome.warned[0] and "validation data holds class 3" in outcome.warned[0]
    assert outcome.report.class_counts == {"train": {0: 12, 1: 12, 2: 12}, "validation": {3: 12}}


def test_samplers_that_split_one_dataset():
    loaders = (labelled(SORTED, sampler=SubsetRandomSampler(part)) for part in (range(36), range(36, ROWS)))
    outcome = fitted(Evaluated(mlp()), *loaders)
    assert outcome.codes == ["label-mismatch"] and outcome.report.class_counts["validation"] == {3: 12}


@pytest.mark.parametrize(("stratified", "codes"), [(False, ["label-mismatch"]), (True, [])])
def test_skorchs_split(stratified, codes):
    callback = callback_for("skorch")
    net = NeuralNetClassifier(mlp(), criterion=nn.CrossEntropyLoss, callbacks=[callback], max_epochs=1, verbose=0)
    net.set_params(train_split=ValidSplit(4, stratified=stratified))
    assert outcome_of(callback, lambda: net.fit(table()[0], SORTED.numpy())).codes == codes


def test_a_folder_that_validation_lacks():
    outcome = fitted(Evaluated(mlp()), folder("ash", "birch", "cedar"), folder("ash", "cedar"))
    assert "'cedar' is class 1 in the validation data, and 2 in the training data" in str(outcome.finding)


def test_class_names_in_another_order():
    datasets = pytest.importorskip("datasets")

    def split(*names):
        rows = datasets.Dataset.from_dict({"x": table()[0].tolist(), "label": [0, 1] * 24})
        rows = rows.cast_column("label", datasets.ClassLabel(names=list(names))).with_format("torch")
        return batches(rows, collate_fn=lambda rows: list(torch.utils.data.default_collate(rows).values()))

    assert fitted(Evaluated(mlp()), split("bad", "good"), split("good", "bad")).codes == ["label-mismatch"]
    assert fitted(Evaluated(mlp()), split("bad", "good"), split("bad", "good")).codes == []


LOOK_ALIKES = {
    "a rare class is missing": lambda: (labelled(SORTED), labelled(SORTED[:30])),
    "a class is new": lambda: (labelled(SORTED[:30]), labelled(SORTED)),
    "the last folder is missing": lambda: (folder("ash", "birch", "cedar"), folder("ash", "birch")),
    "folders are renumbered": lambda: (folder("ash", "birch", "cedar"), folder("ash", "cedar", renumber=(2).__mul__)),
    "labels are merged": lambda: (labelled(SORTED[:24]), batches(Stored(SORTED[24:], lambda label: label - 2))),
    "none is labelled": lambda: (labelled(SORTED), labelled(torch.cat([SORTED[:8], SORTED * 0 - 100]))),
}


@pytest.mark.parametrize("case", LOOK_ALIKES)
def test_a_look_alike_is_clean(case):
    assert fitted(Evaluated(mlp()), *LOOK_ALIKES[case]()).codes == []


def test_retrieval_validates_on_new_classes():
    class Retrieval(Evaluated):
        def validation_step(self, batch, index):
            vectors = self.net(batch[0])
            self.log("loss", F.cross_entropy(vectors @ vectors.T, torch.arange(len(vectors))))

    assert fitted(Retrieval(mlp()), labelled(SORTED[:36]), labelled(SORTED[36:])).codes == []


def test_the_counts_leave_out_what_the_loss_ignores_and_keep_what_it_refuses():
    labels = np.array([0, 0, 1, -100] * 12)
    assert fitted(Evaluated(mlp()), batches(Stored(labels))).report.class_counts == {"train": {0: 24, 1: 12}}
    labels[-1] = CLASSES
    handed_on = batches(table()[0], torch.tensor(labels))
    assert fitted(Evaluated(mlp()), handed_on).report.class_counts == {"train": {0: 24, 1: 12, 4: 1}}
    assert fitted(Evaluated(mlp()), batches(Stored(labels))).report.class_counts == {}  # loading may yet mend it


def test_the_test_split_is_counted():
    callback = callback_for("lightning")
    trainer(callback).test(Evaluated(mlp()), labelled(SORTED[6:24]), verbose=False)
    assert callback.report.class_counts == {"test": {0: 6, 1: 12}}
