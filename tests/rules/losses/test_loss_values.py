import pytest
import torch
import torch.nn.functional as F
from support.crashing import TestCrashes as TestCrashes
from support.crashing import assert_explained, crash, crashed, ending_of
from support.late import Run, Stepping, serving
from support.runs import (
    audited,
    audited_block,
    callback_for,
    classifying,
    mlp,
    table,
    tiny_transformer,
)


@crash("loss-not-scalar", "shape (8,)", "mean")
def loss_for_each_row(mend):
    return classifying(lambda out, y: F.cross_entropy(out, y, reduction="mean" if mend else "none"))


@crash("loss-not-scalar", "shape (8, 4)", "mean")
def squares_that_are_never_reduced(mend):
    return classifying(lambda out, y: out.square().mean() if mend else out.square())


def stepped(step, batch, **parts):
    return Run(Stepping(step, **parts), serving(batch, batch))


def explained(run):
    return ending_of(lambda callbacks: run.fit(*callbacks), callback_for("lightning"))


def test_an_unreduced_loss_that_is_logged():
    def step(self, batch):
        loss = F.cross_entropy(self.head(batch[0]), batch[1], reduction="none")
        self.log("loss", loss)

    assert_explained(explained(stepped(step, table(), head=mlp())), "loss-not-scalar", "(48,)", "one loss for each row")


IDS, LABELS = torch.ones(4, 3, dtype=torch.int64), torch.tensor([0, 1, 0, 1])


@pytest.mark.parametrize(
    ("kind", "step", "mentions"),
    [
        ("BertModel", lambda m, batch: m.bert(batch["input_ids"]).loss, ["`BertModel`", "last_hidden_state", "a head"]),
        ("BertModel", lambda m, batch: m.bert(batch["input_ids"])["loss"], ["`BertModel`", "a head"]),
        ("BertForSequenceClassification", lambda m, batch: m.bert(**batch).loss / 2, ["rename `label` to `labels`"]),
        ("BertForSequenceClassification", lambda m, batch: m.bert(**batch)["loss"], ['"input_ids", "label"']),
    ],
)
def test_a_model_that_returns_no_loss(kind, step, mentions):
    run = stepped(step, {"input_ids": IDS, "label": LABELS}, bert=tiny_transformer(kind))
    assert_explained(explained(run), "missing-loss", *mentions)


def test_labels_for_a_model_that_takes_none():
    run = stepped(lambda m, batch: m.head(**batch), {"input": IDS, "labels": LABELS}, head=mlp())
    assert_explained(explained(run), "missing-loss", "takes no `labels`")


def test_a_dict_without_the_loss():
    run = stepped(lambda m, batch: {"train_loss": m.head(batch[0]).sum()}, table(), head=mlp())
    assert_explained(explained(run), "missing-loss", '"train_loss"', 'under "loss"')


def test_a_criterion_that_returns_nothing(adapter):
    job = classifying(lambda out, y: None)
    if adapter == "lightning":  # for which None skips a batch
        assert audited(job, adapter).codes == []
    else:
        assert_explained(crashed(job, adapter), "missing-loss", "None")


def test_none_that_is_no_loss_is_left_alone():
    outcome = audited_block(lambda: None + 1)
    assert (outcome.codes, type(outcome.error)) == ([], TypeError)


def test_a_criterion_that_the_model_lacks_is_left_alone():
    model = mlp()
    outcome = audited_block(lambda: model.loss(model(table()[0])), model)
    assert (outcome.codes, type(outcome.error)) == ([], AttributeError)
