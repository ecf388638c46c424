import pytest
import torch
import torch.nn.functional as F
from support.conformance import TestConformance as TestConformance
from support.conformance import fault, healthy
from support.jobs import VOCABULARY, feeding, ids, reader
from support.runs import CLASSES, FEATURES, ROWS, Job, Net, audited_block, classifying, mlp, table
from torch import nn


@fault("target-dtype", ("y.long()", "y.to(torch.int64)"), "gather")
def float_labels_in_a_gather(mend):
    return classifying(
        lambda out, y: -out.log_softmax(1).gather(1, y[:, None]).mean(), relabel=lambda y: y if mend else y.float()
    )


@fault("target-shape", "y.unsqueeze(1)")
def gather_without_a_class_dimension(mend):
    return classifying(lambda out, y: -out.log_softmax(1).gather(1, y.unsqueeze(1) if mend else y).mean())


@fault("label-range", "mask those entries out", "F.one_hot")
def padding_into_one_hot(mend):
    def loss(out, y):
        kept = y >= 0 if mend else slice(None)
        return -(F.one_hot(y[kept], CLASSES) * out[kept].log_softmax(1)).mean()

    return classifying(loss, relabel=lambda y: y - 1)


@fault("label-range", ("subtract 1", "y - 1"), "the model scores 4")
def labels_from_one_in_brackets(mend):
    return classifying(
        lambda out, y: -out.log_softmax(1)[torch.arange(len(y)), y].mean(), relabel=lambda y: y if mend else y + 1
    )


@fault("index-range", "make room for at least 23", "words", "id 22")
def token_beyond_the_table(mend):
    x = ids()
    x[:, 0] = 22
    return feeding(reader(23 if mend else VOCABULARY), x)


@fault("index-range", "replace it with a valid id", "id -1", "EmbeddingBag")
def padding_as_an_id(mend):
    x = ids()
    x[:, 0] = 0 if mend else -1
    return Job(nn.Sequential(nn.EmbeddingBag(VOCABULARY, 8), mlp(inputs=8)), x, table()[1], device="cpu")


@fault("index-range", "cut the sequences to 4", "positions")
def sequence_beyond_the_positions(mend):
    def forward(m, x):
        return m.head((x + m.positions(torch.arange(x.shape[1], device=x.device))).mean(1))

    return feeding(
        Net(forward, positions=nn.Embedding(4, FEATURES), head=mlp()), torch.rand(ROWS, 4 if mend else 6, FEATURES)
    )


@fault("index-range", "make room for 6", "codes", "4 positions")
def sequence_beyond_a_sliced_table(mend):
    model = Net(lambda m, x: m.head((x + m.codes[:, : x.shape[1]]).mean(1)), head=mlp())
    model.register_buffer("codes", torch.zeros(1, 6 if mend else 4, FEATURES))
    return feeding(model, torch.rand(ROWS, 6, FEATURES))


@healthy
def negative_labels_counted_from_the_end():
    return classifying(lambda out, y: -out.log_softmax(1)[torch.arange(len(y)), y].mean(), relabel=lambda y: y - 1)


@pytest.mark.parametrize(("key", "code"), [("stage", "index-range"), ("nerTags", "label-range")])
def test_only_a_whole_word_makes_a_key_a_label(key, code):
    batch, weights = {"x": torch.ones(2), key: torch.tensor([0, 7]), "z": torch.ones(2)}, torch.ones(3)
    assert audited_block(lambda: weights[batch[key]], batch=batch).codes == [code]


def test_ids_that_are_copied_into_another_tensor_keep_their_name():
    decoder, batch = nn.Embedding(20, 8), {"labels": torch.tensor([[3, 20, 5]])}

    def step():
        shifted = batch["labels"].new_zeros(1, 3)
        shifted[:, 1:].copy_(batch["labels"][:, :-1])
        decoder(shifted)

    assert 'batch["labels"]' in audited_block(step, decoder, batch).finding.notes[0]


def test_rows_with_an_extra_dimension_are_not_too_long():
    mask = torch.ones(4, 1, 12)
    assert "squeeze" in audited_block(lambda: mask[:, torch.arange(12)], batch=[mask]).finding.help


def test_a_sparse_tensor_counts_negative_ids_from_the_end(monkeypatch):
    matrix = torch.eye(3).to_sparse()
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # the simulated device holds no sparse tensors
    assert audited_block(lambda: matrix.index_select(0, torch.tensor([-1]))).error is None
