"""What is particular to Hugging Face's Trainer. The conformance suite covers the rules."""

import contextlib
import copy
from pathlib import Path

import pytest
import torch.nn.functional as F
from support.crashing import assert_explained, ending_of
from support.runs import assert_same_weights, callback_for, tiny_transformer

pytest.importorskip("accelerate")
from support.hugging import USUAL, bert_trainer, texts
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, T5Config, T5ForConditionalGeneration, Trainer

from sanity_callbacks import SanityError
from sanity_callbacks.transformers import SanityCallback, internals


def trained(trainer, **arguments):
    trainer.train(**arguments)
    return trainer.model


def failed(task="train", options=None, **settings):
    callback = callback_for("transformers", **options or {})
    return ending_of(lambda callbacks: getattr(bert_trainer(*callbacks, **settings), task)(), callback)


@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_healthy_run_is_audited_and_unchanged(accumulation, capsys):
    settings, callback = {"gradient_accumulation_steps": accumulation, "eval_strategy": "epoch"}, SanityCallback()
    assert_same_weights(trained(bert_trainer(callback, **settings)), trained(bert_trainer(**settings)))
    assert (callback.report.findings, callback.report.batches) == ([], {"train": 1, "validation": 1})
    assert capsys.readouterr().err.count("sanity_callbacks: no findings") == 1


def test_a_resumed_run_and_its_checkpoint():
    trained(bert_trainer(SanityCallback(), save_strategy="steps", save_steps=4))
    checkpoint, callback = Path("out/checkpoint-4"), SanityCallback()
    assert [file.name for file in checkpoint.iterdir() if b"sanity" in file.read_bytes().lower()] == []
    resumed = [trained(bert_trainer(*given), resume_from_checkpoint=str(checkpoint)) for given in ([callback], [])]
    assert_same_weights(*resumed)
    assert callback.report.batches == {"train": 1}


@pytest.mark.parametrize("labels", [(0, 1, 2), (3, 3, 3)])
def test_the_trainer_calls_no_hook_of_ours_while_it_trains(labels):
    callback, listed = SanityCallback(), []
    trainer = bert_trainer(callback, training=texts(labels * 8))
    before = list(trainer.callback_handler.callbacks)
    trainer.model.register_forward_pre_hook(lambda *_: listed.append(callback in trainer.callback_handler.callbacks))
    with contextlib.suppress(SanityError):
        trainer.train()
    assert (set(listed), trainer.callback_handler.callbacks) == ({False}, before)


def test_a_callback_that_is_added_later():
    trainer, callback = bert_trainer(training=texts([3] * 16)), SanityCallback()
    trainer.add_callback(callback)
    assert_explained(ending_of(lambda _: trainer.train(), callback), "label-range")


@pytest.mark.parametrize("task", ["train", "evaluate"])
def test_a_narrow_head_is_mended_with_num_labels(task):
    rows = texts([0, 1, 2, 3] * 4)
    assert_explained(failed(task, training=rows, validation=rows), "label-range", "`num_labels=4`")


def test_the_evaluation_set_is_scanned_before_the_first_update():
    datasets = pytest.importorskip("datasets")
    outcome = failed(validation=datasets.Dataset.from_list(texts([0] * 20 + [7])), eval_strategy="epoch")
    assert_explained(outcome, "label-range", "the validation data", "row 20")
    assert outcome.report.batches == {"train": 1}


def test_labels_under_another_name():
    outcome = failed(training=texts(key="sentiment"))
    assert_explained(outcome, "missing-loss", "BertForSequenceClassification", "remove_unused_columns", "label_names")


def test_a_model_without_a_head():
    assert_explained(failed(model=tiny_transformer("BertModel")), "missing-loss", "`BertModel`", "a head")


def test_texts_that_are_not_padded():
    rows = texts()
    rows[29]["input_ids"].append(5)
    assert_explained(failed(training=rows), "uneven-rows", "a list of 5 in row 29", "DataCollatorWithPadding")


def test_a_late_crash_gives_the_row():
    outcome = failed(training=texts([0] * 29 + [7] + [0] * 18), options={"scan_labels": False})
    assert_explained(outcome, "label-range", "is row 29 of the dataset")
    assert type(outcome.error) is IndexError


def test_a_subclass_with_its_own_loss():
    class Own(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            labels = inputs.pop("labels")
            return F.cross_entropy(model(**inputs).logits, labels.float())

    assert_explained(failed(kind=Own), "target-dtype", "labels.float()")


def test_seq2seq_with_generation():
    model = T5ForConditionalGeneration(
        T5Config(vocab_size=50, d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1, decoder_start_token_id=0)
    )
    rows, callback = texts([[2, 3, 1]] * 16), SanityCallback()
    settings = Seq2SeqTrainingArguments(
        **USUAL, predict_with_generate=True, generation_max_length=3, eval_strategy="epoch"
    )
    models = [
        trained(Seq2SeqTrainer(copy.deepcopy(model), settings, train_dataset=rows, eval_dataset=rows, callbacks=given))
        for given in ([callback], [])
    ]
    assert_same_weights(*models)
    assert (callback.report.findings, callback.report.batches) == ([], {"train": 1, "validation": 1})


def test_the_trainers_internals_are_where_we_read_them():
    found, trainer = [], bert_trainer(max_steps=2)

    def note(*_):
        found.append((internals.calling_trainer(), internals.running_batch_index()))

    trainer.model.register_forward_hook(note)
    trainer.train()
    assert found == [(trainer, 0), (trainer, 1)], "the training loop no longer counts its batches in `step`"
    for name in (internals.TRAINING_LOOP, *internals.PREPARE_INPUTS, "_remove_unused_columns"):
        assert hasattr(Trainer, name), f"the Trainer no longer has `{name}`"
