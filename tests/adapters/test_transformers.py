"""What is particular to Hugging Face's Trainer. The conformance suite covers the rules."""

import contextlib
import copy
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.nn.functional as F
from support.crashing import assert_explained, ending_of
from support.runs import assert_same_weights, callback_for, cold_python, outcome_of, script, tiny_transformer
from torch import nn

pytest.importorskip("accelerate")
from support.hugging import USUAL, bert_trainer, texts
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, T5Config, T5ForConditionalGeneration, Trainer

from sanity_callbacks import Report, SanityError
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


def test_class_counts_go_by_the_models_label_names():
    names = {0: "bad", 1: "<so so>", 2: "good"}
    model = tiny_transformer("BertForSequenceClassification", id2label=names, intermediate_size=8)
    bert_trainer(callback := SanityCallback(), model=model).train()
    assert "bad: 16  <so so>: 16  good: 16" in str(callback.report)
    assert "&lt;so so&gt;" in callback.report._repr_html_()
    assert Report.from_dict(json.loads(json.dumps(callback.report.to_dict()))).class_names == names
    bert_trainer(callback).train()
    assert callback.report.class_names == {}


@pytest.mark.parametrize("last_label", [2, 3])
def test_the_trainers_own_data_parallel(last_label):
    class InAThread(nn.DataParallel):
        def __init__(self, module):
            nn.Module.__init__(self)
            self.module, self.device_ids = module, [0, 1]

        def forward(self, **batch):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(self.module, **batch).result()

    class OnTwoDevices(Trainer):
        def _wrap_model(self, model, *args, **kwargs):
            return InAThread(model)

    callback = SanityCallback(target="labels", num_classes=3, ignore_index=-100)
    training = texts((0, 1, last_label) * 16)
    outcome = outcome_of(callback, bert_trainer(callback, training=training, kind=OnTwoDevices).train)
    assert outcome.codes == ["label-range"] * (last_label == 3)
    assert last_label == 3 or ("replicas of DataParallel" in outcome.skipped and "`num_classes`" in outcome.skipped)


@pytest.mark.parametrize("last_label", [2, 3])
def test_a_loop_of_another_library_that_calls_the_model_itself(last_label):
    class Rewritten(Trainer):
        def _inner_training_loop(self, *args, **kwargs):
            self.create_optimizer()
            for batch in self.get_train_dataloader():
                self.model.train()(**batch).loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()

    callback = SanityCallback(scan_labels=False)
    outcome = outcome_of(callback, bert_trainer(callback, training=texts((0, last_label) * 16), kind=Rewritten).train)
    assert (outcome.codes, outcome.report.batches) == (["label-range"] * (last_label == 3), {"train": 1})
    assert "loop has been replaced" in outcome.skipped


def test_a_project_wide_audit_of_a_loop_that_is_assigned_to_the_class():
    script("[tool.sanity_callbacks]\nenabled = true\n", "pyproject.toml")
    text = """
        import inspect, textwrap, torch, transformers.trainer
        from transformers import Trainer, TrainingArguments

        source, names = textwrap.dedent(inspect.getsource(Trainer._inner_training_loop)), vars(transformers.trainer)
        exec(source.replace("_inner", "_fast_inner", 1), names)
        Trainer._inner_training_loop = names["_fast_inner_training_loop"]

        class Scorer(torch.nn.Linear):
            def forward(self, x, labels):
                return {"loss": torch.nn.functional.cross_entropy(super().forward(x), labels)}

        settings = TrainingArguments("out", use_cpu=True, report_to=[], save_strategy="no")
        Trainer(Scorer(4, 3), settings, train_dataset=[{"x": torch.ones(4), "labels": 3}] * 8).train()
    """
    assert "error[label-range]" in cold_python(script(text)).stdout


def test_an_evaluation_of_several_sets_has_one_report():
    trainer = bert_trainer(callback := SanityCallback())
    trainer.evaluate({"a": texts(), "b": texts()})
    assert (callback.report.batches, callback.report.scanned_rows) == ({"validation": 2}, 96)
    trainer.evaluate()
    assert callback.report.batches == {"validation": 1}
