"""Pretrained models that nobody here wrote, fine-tuned for a few steps. Run by `make test-models`."""

import lightning
import pytest
import torch
from skorch import NeuralNetClassifier
from support.late import assert_confirmed
from support.runs import ROOT, assert_same_weights, callback_for, cold_python, outcome_of, seed, trainer
from torch import nn
from torch.utils.data import DataLoader

pytestmark = pytest.mark.models

BERT, GPT, T5, RESNET = (
    "distilbert/distilbert-base-uncased",
    "distilbert/distilgpt2",
    "google-t5/t5-small",
    "microsoft/resnet-50",
)
TEXTS = ["the film was a delight", "nobody stayed to the end", "it rains", "a long and winding road home"] * 2


@pytest.fixture(scope="module")
def hf():
    return pytest.importorskip("transformers")


class FineTuning(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch, index):
        return self.model(**batch).loss

    def validation_step(self, batch, index):
        self.log("loss", self.model(**batch).loss, batch_size=2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def encode(hf, name, texts=TEXTS, added=()):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.add_tokens(list(added))
    return dict(tokenizer(texts, padding=True, return_tensors="pt"))


def masked(values, encoded):
    return values.masked_fill(encoded["attention_mask"] == 0, -100)


def classification(hf, labels=4, **text):
    encoded = encode(hf, BERT, **text)
    model = hf.AutoModelForSequenceClassification.from_pretrained(BERT, num_labels=labels)
    return model, encoded | {"labels": torch.arange(8) % 4}


def tagging(hf, labels=5):
    encoded = encode(hf, BERT)
    model = hf.AutoModelForTokenClassification.from_pretrained(BERT, num_labels=labels)
    return model, encoded | {"labels": masked(encoded["input_ids"] % 5, encoded)}


def language_model(hf, resize_to=None, **text):
    encoded, model = encode(hf, GPT, **text), hf.AutoModelForCausalLM.from_pretrained(GPT)
    if resize_to:
        model.resize_token_embeddings(resize_to, mean_resizing=False)
    return model, encoded | {"labels": masked(encoded["input_ids"], encoded)}


def translation(hf):
    encoded = encode(hf, T5)
    return hf.AutoModelForSeq2SeqLM.from_pretrained(T5), encoded | {"labels": masked(encoded["input_ids"], encoded)}


def pictures(hf, labels=4):
    model = hf.AutoModelForImageClassification.from_pretrained(RESNET, num_labels=labels, ignore_mismatched_sizes=True)
    return model, {"pixel_values": torch.rand(8, 3, 64, 64), "labels": torch.arange(8) % 4}


def fine_tune(make, hf, *callbacks):
    seed()
    model, columns = make(hf)
    rows = DataLoader([{key: column[row] for key, column in columns.items()} for row in range(8)], batch_size=2)
    task = FineTuning(model)
    trainer(*callbacks, max_steps=3, limit_val_batches=1).fit(task, rows, rows)
    return task


@pytest.mark.parametrize("make", [classification, tagging, language_model, translation, pictures])
def test_healthy(hf, make):
    plain = fine_tune(make, hf)
    for options in ({}, {"rehearse_gpu": True}):
        callback = callback_for("lightning", **options)
        assert_same_weights(fine_tune(make, hf, callback), plain)
        assert callback.report.findings == [] and callback.report.checks > 50
        assert "a bug" not in str(callback.report)


NEW_TOKEN = {"texts": ["a <marker> here"] * 8, "added": ["<marker>"]}
PLANTED = {
    "too few labels": (lambda hf: classification(hf, labels=3), "label-range", "num_labels=4"),
    "too few tags": (lambda hf: tagging(hf, labels=3), "label-range", "num_labels="),
    "too few picture classes": (lambda hf: pictures(hf, labels=3), "label-range", "num_labels=4"),
    "new token in distilbert": (lambda hf: classification(hf, **NEW_TOKEN), "index-range", "word_embeddings"),
    "new token in distilgpt2": (lambda hf: language_model(hf, **NEW_TOKEN), "index-range", "resize_token_embeddings"),
    "long text in distilbert": (
        lambda hf: classification(hf, texts=["so " * 600] * 8),
        "index-range",
        "max_length=512",
    ),
    "long text in distilgpt2": (
        lambda hf: language_model(hf, texts=["so " * 1100] * 8),
        "index-range",
        "max_length=1024",
    ),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_planted_fault(hf, fault):
    make, code, mention = PLANTED[fault]
    callback = callback_for("lightning")
    outcome = outcome_of(callback, lambda: fine_tune(make, hf, callback))
    assert outcome.error and outcome.codes == [code], outcome.report
    (finding,) = outcome.report.findings
    assert (finding.file, "self.model(**batch)" in finding.source) == (__file__, True)
    assert "the call is in transformers/" in str(finding) and mention in str(finding), finding


def test_resizing_mends_the_new_token(hf):
    callback = callback_for("lightning")
    fine_tune(lambda hf: language_model(hf, resize_to=50258, **NEW_TOKEN), hf, callback)
    assert callback.report.findings == []


def test_under_skorch(hf):
    class Logits(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, **encoded):
            return self.model(**encoded).logits

    def fitted(*callbacks, labels=4):
        seed()
        model, columns = classification(hf, labels)
        y = columns.pop("labels")
        settings = {"criterion": nn.CrossEntropyLoss, "batch_size": 2, "max_epochs": 1, "train_split": None}
        return (
            NeuralNetClassifier(Logits(model), callbacks=list(callbacks), verbose=0, **settings).fit(columns, y).module_
        )

    callback = callback_for("skorch")
    assert_same_weights(fitted(callback), fitted())
    assert callback.report.findings == []
    assert "first row 3 of `y`" in str(outcome_of(callback, lambda: fitted(callback, labels=3)).error)


def test_the_example_under_the_trainer(hf):
    done = cold_python(ROOT / "examples/distilbert_trainer.py")
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("error[label-range]") == 1 and "build the model with `num_labels=3`" in done.stdout
    assert "sanity_callbacks: no findings" in done.stdout and float(done.stdout.split()[-1]) > 0.9


@pytest.mark.parametrize(
    ("text", "mentions"),
    [
        ("a <marker> here", ["id 30522", "word_embeddings", "resize_token_embeddings"]),
        ("so " * 600, ["length 602", "512 positions", "max_length=512"]),
    ],
    ids=["new token", "long text"],
)
def test_a_late_row_of_a_tokenised_dataset_is_foreseen(hf, text, mentions):
    tokenizer = hf.AutoTokenizer.from_pretrained(BERT)
    tokenizer.add_tokens(["<marker>"])
    columns = {"text": [*TEXTS * 25, text], "label": [0, 1] * 100 + [0]}
    data = pytest.importorskip("datasets").Dataset.from_dict(columns)
    data = data.map(lambda rows: tokenizer(rows["text"]), batched=True, remove_columns="text")
    rows = DataLoader(data, batch_size=2, collate_fn=hf.DataCollatorWithPadding(tokenizer))
    callback, task = callback_for("lightning"), FineTuning(hf.AutoModelForSequenceClassification.from_pretrained(BERT))
    outcome = outcome_of(callback, lambda: trainer(callback).fit(task, rows))
    assert_confirmed(outcome, "index-range", *mentions, "row 200")
    assert outcome.finding.batch == 100
