import pytest
import torch
import torch.nn.functional as F
from support.conformance import TestConformance as TestConformance
from support.conformance import fault
from support.jobs import ctc
from support.runs import CLASSES, ROWS, audited_block, classifying, tiny_transformer
from torch import nn


@fault("label-range", ("subtract 1", "y - 1"), "class 4", "1 to 4", "2 of 8", "index 3")
def labels_from_one(mend):
    return classifying(F.cross_entropy, relabel=lambda y: y if mend else y + 1)


@fault("label-range", "ignore_index=-1", "class -1")
def padding_not_ignored(mend):
    return classifying(nn.CrossEntropyLoss(ignore_index=-1 if mend else -100), relabel=lambda y: y - 1)


@fault("label-range", "4 outputs", "classes 2, 3")
def head_too_small(mend):
    return classifying(F.cross_entropy, CLASSES if mend else 2)


@fault("label-range", "map them to 0 to 3", "classes 10, 20, 30")
def labels_are_codes(mend):
    return classifying(F.multi_margin_loss, relabel=lambda y: y if mend else y * 10)


@fault("label-range", "divide the mask by 255", "class 255")
def mask_of_0_and_255_as_classes(mend):
    return classifying(F.cross_entropy, 2, lambda y: (y % 2 * 255 // (255 if mend else 1)).byte())


@fault("label-range", ("subtract 1", "y - 1"))
def label_lists_from_one(mend):
    return classifying(F.multilabel_margin_loss, relabel=lambda y: (y if mend else y + 1)[:, None].repeat(1, CLASSES))


@fault("label-range", "6 outputs", "class 5")
def ctc_label_beyond_the_alphabet(mend):
    job = ctc(torch.tensor([[1, 5, 99]] * ROWS))  # the 99 is padding, past the given length
    job.model[1] = nn.Linear(8, 6 if mend else CLASSES)
    return job


@fault("label-range", 'reduction="sum"', "every label", severity="warning")
def every_label_ignored(mend):
    def loss(out, y):
        return (
            F.cross_entropy(out, y, reduction="sum") / (y >= 0).sum().clamp(min=1) if mend else F.cross_entropy(out, y)
        )

    return classifying(loss, relabel=lambda y: y * 0 - 100)


@fault("label-range", ("subtract 1", "y - 1"))
def labels_from_one_in_a_distribution(mend):
    def loss(out, y):
        return -torch.distributions.Categorical(logits=out).log_prob(y).mean()

    return classifying(loss, relabel=lambda y: y if mend else y + 1)


def advice_for(labels, classes):
    scores = torch.randn(len(labels), classes)
    return audited_block(lambda: F.cross_entropy(scores, torch.tensor(labels))).finding.help


@pytest.mark.parametrize(
    ("labels", "counts_from_one"),
    [([1, 2, 20], True), ([0, 2, 20], False), ([1, 2, 21], False), ([13, 20] * 50, False), ([3, 9, 15, 20], True)],
)
def test_when_labels_are_said_to_count_from_one(labels, counts_from_one):
    assert ("count from 1" in advice_for(labels, 20)) == counts_from_one


def test_a_head_that_is_far_too_narrow_may_be_widened():
    assert "give the head 10 outputs" in advice_for(list(range(10)), 2)


def test_a_library_head_is_widened_by_its_option():
    model = tiny_transformer("DistilBertForSequenceClassification", hidden_dim=8)
    batch = {"input_ids": torch.ones(3, 5).long(), "labels": torch.arange(3)}
    assert "`num_labels=3`" in audited_block(lambda: model(**batch), model, batch).finding.help
    own_loss = audited_block(lambda: F.cross_entropy(model(batch["input_ids"]).logits, batch["labels"]), model)
    assert "`num_labels=3`" in own_loss.finding.help
    batch["labels"] = torch.tensor([0, 1, -1])
    assert "replace it with -100" in audited_block(lambda: model(**batch), model, batch).finding.help


def test_a_token_beyond_the_vocabulary_keeps_its_name_and_is_not_shifted_down():
    model = tiny_transformer("GPT2LMHeadModel")
    batch = {"input_ids": torch.ones(1, 4).long(), "labels": torch.tensor([[1, 1, 50, 2]])}
    finding = audited_block(lambda: model(**batch), model, batch).finding
    assert "resize_token_embeddings" in finding.help and 'batch["labels"]' in finding.notes[0]


def test_an_accelerator_ends_a_label_list_at_any_negative_label(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # the simulated device would refuse it, as the host does
    outcome = audited_block(lambda: F.multilabel_margin_loss(torch.ones(1, 3), torch.tensor([[0, -100, 9]])))
    assert isinstance(outcome.error.__cause__, RuntimeError)
