"""Advice is true for the run at hand, whichever rule gives it."""

import math
import operator

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from skorch.helper import predefined_split
from support.crashing import changing, computed, crashed, ending_of
from support.nets import build, finding_of
from support.runs import (
    BATCH,
    CLASSES,
    FEATURES,
    Evaluated,
    Job,
    Net,
    audited,
    audited_block,
    callback_for,
    classifying,
    fitted,
    loader,
    mlp,
    outcome_of,
    table,
    tiny_transformer,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sanity_callbacks import SanityError

IDS = torch.tensor([[3, 4, 5, 6]] * 4)


def of_model(kind, settings=None, **batch):
    """The one finding of a step of this transformers model."""
    model, batch = tiny_transformer(kind, **settings or {}), {"input_ids": IDS} | batch
    return audited_block(lambda: model(**batch).loss.backward(), model, batch).finding


def of_trainer(kind, rows, collator=None, **arguments):
    hugging, callback = pytest.importorskip("support.hugging"), callback_for("transformers")
    trainer = hugging.bert_trainer(callback, model=tiny_transformer(kind), **arguments)
    trainer.train_dataset = rows
    if collator:
        tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "word": 1}, "word"))
        padding = None if collator == "unpadded" else "[PAD]"
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token=padding)
        trainer.data_collator = getattr(transformers, collator, transformers.DataCollatorWithPadding)(tokenizer)
    return trainer, callback


def ending_of_trainer(*given, **arguments):
    trainer, callback = of_trainer(*given, **arguments)
    return ending_of(lambda _: trainer.train(), callback)


class TestInALibrarysModel:
    @pytest.mark.parametrize(
        ("kind", "labels", "advised", "not_advised"),
        [
            ("BertForSequenceClassification", [0, 1, 2, 0], "num_labels=3", "resize_token"),
            ("BertForSequenceClassification", [1, 2, 2, 1], "num_labels=3", "resize_token"),
            ("BertForTokenClassification", [[0, 1, 2, 0]] * 4, "num_labels=3", "resize_token"),
            ("BertForNextSentencePrediction", [0, 1, 2, 0], "correct those rows", "num_labels"),
            ("BertForMaskedLM", [[0, 1, 50, 0]] * 4, "resize_token_embeddings", "num_labels"),
            ("GPT2LMHeadModel", [[0, 1, 50, 0]] * 4, "resize_token_embeddings", "num_labels"),
            ("BertForTokenClassification", [[0, 1, -1, 0]] * 4, "replace it with -100", "pass `ignore_index"),
        ],
    )
    def test_labels_out_of_range(self, kind, labels, advised, not_advised):
        advice = of_model(kind, labels=torch.tensor(labels)).help
        assert advised in advice and not_advised not in advice

    def test_choices_are_no_outputs_of_a_head(self):
        finding = of_model("BertForMultipleChoice", input_ids=IDS.view(2, 2, 4), labels=torch.tensor([0, 2]))
        assert finding.help == "correct those rows"

    def test_token_types_are_no_tokens(self):
        finding = of_model("BertForMaskedLM", labels=IDS, token_type_ids=IDS * 0 + 2)
        assert "`token_type_ids`" in finding.help and "resize" not in finding.help

    @pytest.mark.parametrize("kind", ["BertForMaskedLM", "RobertaForMaskedLM", "OPTForCausalLM", "GPT2LMHeadModel"])
    def test_the_advised_length_is_the_longest_that_works(self, kind):
        ids, settings = IDS.repeat(1, 6), {"max_position_embeddings": 16}
        longest = int(of_model(kind, settings, input_ids=ids, labels=ids).help.rpartition("=")[2].rstrip("`"))
        model = tiny_transformer(kind, **settings)
        model(ids[:, :longest])
        with pytest.raises((IndexError, RuntimeError)):
            model(ids[:, : longest + 1])

    def test_regression_is_advised_only_where_the_model_has_it(self):
        fractions = {"problem_type": "single_label_classification"}
        assert "regression" in of_model("BertForSequenceClassification", fractions, labels=torch.rand(4)).help
        assert of_model("BertForTokenClassification", labels=torch.rand(4, 4)).help == ""

    def test_a_shape_that_clashes_inside_gets_the_batchs_shapes_and_no_edit(self):
        finding = of_model("BloomForCausalLM", labels=IDS, attention_mask=torch.ones(4, 3))
        assert finding.help == "" and '`batch["attention_mask"]` of shape (4, 3)' in str(finding)

    def test_every_label_masked(self):
        trainer, callback = of_trainer("GPT2LMHeadModel", [{"input_ids": [1, 2, 3], "labels": [-100] * 3}] * 16)
        finding = outcome_of(callback, trainer.train).finding
        assert (finding.code, finding.severity) == ("label-range", "warning") and "no label left" in finding.help

    def test_no_call_of_a_library_is_to_be_clamped(self):
        from torchmetrics.functional import mean_squared_log_error

        model, (x, _) = mlp(), table()
        finding = audited_block(lambda: mean_squared_log_error(model(x) - 9, model(x)).backward(), model).finding
        assert (finding.code, finding.help) == ("non-finite", "")


def tagged(length=lambda row: 3 + row % 3, **more):
    return [{"input_ids": [1] * (3 + row % 3), "labels": [0] * length(row)} | more for row in range(16)]


class TestUnderTheTrainer:
    @pytest.mark.parametrize("collator", [None, "DataCollatorWithPadding"])
    @pytest.mark.parametrize(
        ("kind", "advised"),
        [
            ("BertForTokenClassification", "DataCollatorForTokenClassification"),
            ("BertLMHeadModel", "DataCollatorForSeq2Seq"),
        ],
    )
    def test_the_advised_collator_works(self, collator, kind, advised):
        finding = ending_of_trainer(kind, tagged(), collator).finding
        assert advised in finding.help and (collator is None or "labels" in finding.message)
        trainer, callback = of_trainer(kind, tagged(), advised)
        assert outcome_of(callback, trainer.train).codes == []

    def test_a_field_that_no_collator_pads(self):
        rows = [row | {"position_ids": row["labels"], "labels": 0} for row in tagged()]
        finding = ending_of_trainer("BertForSequenceClassification", rows, "DataCollatorWithPadding").finding
        assert "position_ids" in finding.message and "`DataCollatorWithPadding` does not pad it" in finding.help

    def test_a_tokenizer_with_no_padding_token_gives_its_own_edit(self):
        assert ending_of_trainer("BertForTokenClassification", tagged(), "unpadded").codes == []

    def test_a_dataframe_is_no_dataset(self):
        frame = pd.DataFrame({"input_ids": [[1, 2]] * 16, "labels": [0, 1] * 8})
        assert "from_pandas" in ending_of_trainer("BertForSequenceClassification", frame).finding.help

    def test_columns_that_are_kept_are_not_said_to_be_dropped(self):
        rows = [{"input_ids": [1, 2], "target": 0}] * 16
        for removes in (True, False):
            finding = ending_of_trainer("BertForSequenceClassification", rows, remove_unused_columns=removes).finding
            assert ("remove_unused_columns=False" in finding.help) is removes


class TestWhatHasWorked:
    def test_a_layer_keeps_its_size(self, adapter):
        rows = changing(lambda x, y: (x[:4], y), range(24, 32))
        assert crashed(Job(mlp(), rows), adapter).finding.help.startswith(
            "prepare this data in the same way as the rest"
        )

    def test_a_view_that_fixes_the_batch_size_is_named(self):
        model = Net(lambda m, x: m.head(x.view(BATCH, -1)), head=mlp())

        def run(ours):
            with ours[0]:
                Job(model, *table()).fit("loop", [])
                with torch.no_grad():
                    [model.eval()(x) for x, _ in loader(*table(), batch_size=2 * BATCH)]

        assert "that `view` from the tensor" in ending_of(run, callback_for("loop")).finding.help

    def test_a_fitted_net_keeps_its_size(self, X, y):
        with pytest.raises(RuntimeError) as raised:
            build().fit(X, y).predict(X[:, :4])
        assert "in_features" not in raised.value.__notes__[0]

    def test_labels_that_have_had_a_zero_do_not_count_from_one(self, adapter):
        rows = changing(lambda x, y: (x, y + 1), range(24, 32))
        assert "count from 1" not in crashed(Job(mlp(), rows), adapter).finding.help

    def test_an_ignore_index_that_is_in_use_stays(self, adapter):
        job = classifying(nn.CrossEntropyLoss(), relabel=lambda y: torch.tensor([0, -100, 255, 1])[y])
        assert audited(job, adapter).finding.help.endswith("replace it with -100, the `ignore_index` of the loss")

    def test_drop_last_is_not_advised_for_a_batch_that_is_not_the_last(self):
        def run(ours):
            batches = DataLoader(TensorDataset(*table()), batch_sampler=[range(8), range(8), range(3), range(8)])
            with ours[0]:
                for x, _ in batches:
                    model(x.view(BATCH, FEATURES)).sum().backward()

        model = mlp()
        assert "drop_last" not in ending_of(run, callback_for("loop")).finding.help


class TestAnErrorWithItsOwnEdit:
    def test_in_the_step(self):
        outcome = audited_block(lambda: mlp()(table()[0]).sum()[0])
        assert "tensor.item()" in str(outcome.error.__cause__) and outcome.finding.help == ""

    def test_advice_that_agrees_stays(self):
        assert "reshape" in audited_block(lambda: table()[0].T.view(-1)).finding.help

    def test_in_the_dataset(self, adapter):
        rows = computed(lambda row: (torch.from_numpy(np.ones(FEATURES, np.float32)[:: -1 if row == 29 else 1]), 0))
        outcome = crashed(Job(mlp(), rows), adapter)
        assert (outcome.codes, outcome.finding.help) == (["unreadable-row"], "")


@pytest.mark.parametrize(
    ("spoil", "mend", "advice"),
    [
        (lambda X, y: (X.astype(float), y), lambda X, y: (X.astype(np.float32), y), "`X.astype(np.float32)`"),
        (lambda X, y: (torch.tensor(X).double(), y), lambda X, y: (X.to(torch.float32), y), "`X.to(torch.float32)`"),
        (lambda X, y: (X, y.astype(np.int32)), lambda X, y: (X, y.astype(np.int64)), "`y.astype(np.int64)`"),
        (lambda X, y: (TensorDataset(torch.tensor(X).double(), torch.tensor(y)), None), None, "in the dataset"),
        (lambda X, y: (TensorDataset(torch.tensor(X), torch.tensor(y + 1)), None), None, "subtract 1 in the dataset"),
    ],
)
def test_skorchs_edits_fit_what_the_net_was_given(X, y, spoil, mend, advice):
    assert advice in finding_of(build(train_split=None), *spoil(X, y)).help
    if mend:
        build(train_split=None).fit(*mend(*spoil(X, y)))


@pytest.mark.parametrize("weight", [lambda: torch.tensor(math.nan), lambda: math.nan], ids=["tensor", "number"])
def test_a_factor_that_is_nan_is_not_to_be_clamped(adapter, weight):
    assert audited(classifying(lambda out, y: F.cross_entropy(out, y) * weight()), adapter).finding.help == ""


def test_class_weights_are_not_missing_data():
    job = classifying(nn.CrossEntropyLoss(torch.tensor([1, 1, math.inf, 1])))
    assert audited(job, "lightning").finding.help == "check how `loss.weight` is computed"


def test_an_argmax_that_was_cast_to_float(adapter):
    finding = audited(classifying(lambda out, y: F.cross_entropy(out.argmax(1).float(), y)), adapter).finding
    assert finding.code == "prediction-dtype" and "argmax" in finding.help


def test_an_error_in_a_loops_header_is_not_about_its_body():
    def work():
        for x in None:
            loss = x.sum()
            loss.backward()

    assert audited_block(work).codes == []


@pytest.mark.parametrize(
    ("spoil", "code"), [(lambda x: x[:4], "input-shape"), (lambda x: x.double(), "input-dtype")], ids=["shape", "dtype"]
)
def test_autocast_is_no_fault_of_a_late_crash(adapter, spoil, code):
    def forward(m, x):
        with torch.autocast("cpu"):
            return m.head(x if x.dtype is torch.float64 else x.bfloat16()).float()

    job = Job(Net(forward, head=nn.Linear(FEATURES, CLASSES)), changing(lambda x, y: (spoil(x), y), range(24, 32)))
    assert crashed(job, adapter).codes == [code]


def lookup_of_one_column():
    x = torch.cat([torch.ones(48, 1), torch.rand(48, 5)], 1)
    return Job(Net(lambda m, x: m.words(x[:, 0]), words=nn.Embedding(2, CLASSES)), x, table()[1])


def rows_of(x, y=lambda row: 0):
    return computed(lambda row: (x(row), y(row)))


def lenet():
    model = Net(lambda m, x: m.head(x.view(-1, 8)), head=nn.Linear(8, CLASSES))
    return Job(model, torch.rand(48, 1, 4, 4), table()[1])


MISTAKES = {
    "classes of -1 and 1": (lambda: classifying(F.cross_entropy, 2, lambda y: y % 2 * 2 - 1), "`(y + 1) // 2`"),
    "classes from -1": (lambda: classifying(F.cross_entropy, relabel=lambda y: y - 1), "count from -1, add 1"),
    "a missing label": (lambda: classifying(F.cross_entropy, relabel=lambda y: y / y), "target is missing"),
    "one column of ids": (lookup_of_one_column, "cast only this part"),
    "no channel dimension": (
        lambda: Job(nn.Conv2d(3, CLASSES, 5), torch.rand(48, 5, 5), table()[1]),
        "the channel dimension is missing",
    ),
    "a grey picture": (
        lambda: Job(
            nn.Sequential(nn.Flatten(), mlp(inputs=75)), rows_of(lambda row: torch.ones(3 - 2 * (row == 29), 5, 5))
        ),
        'convert("RGB")',
    ),
    "a view that mixes rows": (lenet, "`x.flatten(1)`, and size the next layer for 16"),
    "one_hot with no count": (
        lambda: classifying(lambda out, y: F.cross_entropy(out, F.one_hot(y).float()), 6),
        "`num_classes=6`",
    ),
    "scores for a loss": (lambda: classifying(lambda out, y: out[0]), "if these are the model's scores"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_edit_is_that_of_the_likeliest_cause(adapter, mistake):
    make, advice = MISTAKES[mistake]
    assert advice in crashed(make(), adapter).finding.help


def test_a_sanity_check_does_not_resize_a_layer_that_may_fit_the_training_data():
    x, y = table()
    advice = fitted(Evaluated(mlp()), loader(x, y), loader(x[:, :5], y)).finding.help
    assert advice.startswith("if the training data has this shape too")


def test_a_split_with_no_labels():
    x, y = table()
    assert "this split has no labels" in fitted(Evaluated(mlp()), loader(x, y), loader(x, y * 0 - 1)).finding.help


def test_validation_data_is_mended_and_not_what_has_trained(X, y):
    held_out = TensorDataset(torch.tensor(X).double(), torch.tensor(y))
    assert "in the validation data" in finding_of(build(train_split=predefined_split(held_out)), X, y).help


def test_the_advised_step_of_a_pipeline_takes_a_sparse_matrix(X, y):
    def pipeline(*steps):
        return make_pipeline(OneHotEncoder(), *steps, build(mlp(inputs=2), iterator_train__shuffle=False))

    with pytest.raises(SanityError) as raised:
        pipeline().fit(X[:, :1] > 0, y)
    step = raised.value.report.findings[0].help.split("`")[1]
    assert pipeline(eval(step, {"FunctionTransformer": FunctionTransformer, "operator": operator, "np": np})).fit(
        X[:, :1] > 0, y
    )


def test_gradients_that_were_turned_off_for_good():
    def run(ours):
        torch.set_grad_enabled(False)
        try:
            Job(mlp(), *table()).fit("loop", ours)
        finally:
            torch.set_grad_enabled(True)

    assert "set_grad_enabled(True)" in ending_of(run, callback_for("loop")).finding.help


def test_a_column_that_the_trainer_has_dropped_before_its_transform():
    rows = pytest.importorskip("datasets").Dataset.from_dict({"text": [[1, 2]] * 16, "labels": [0] * 16})
    rows.set_transform(lambda batch: {"input_ids": batch["text"], "labels": batch["labels"]})
    assert "remove_unused_columns=False" in ending_of_trainer("BertForSequenceClassification", rows).finding.help


def test_no_collator_is_advised_for_tags_that_are_not_aligned():
    rows = tagged(length=lambda row: 1 + row % 2)
    finding = ending_of_trainer("BertForTokenClassification", rows, "DataCollatorWithPadding").finding
    assert "align them" in finding.help and "DataCollator" not in finding.help
