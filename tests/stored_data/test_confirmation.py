"""A foreseen failure gets its level from the code in its way, and the batch that holds its row settles it."""

import itertools
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.late import LATE, assert_confirmed, batches, holding, with_late
from support.loops import learner, train_epoch, update
from support.nets import build
from support.runs import (
    BATCH,
    CLASSES,
    ROWS,
    Job,
    Stored,
    Task,
    Watching,
    assert_same_weights,
    assert_unchanged,
    audited,
    callback_for,
    fitted,
    is_finite,
    mlp,
    outcome_of,
    seed,
    table,
)
from torch import nn
from torch.utils.data import DataLoader, Sampler, TensorDataset

from sanity_callbacks import SanityWarning, watch
from sanity_callbacks.stored.suspect_rows import MOST_AUDITS


def bad_table():
    x, y = table()
    return x, with_late(y, 9)


def clamping():
    return Stored(bad_table()[1].tolist(), lambda label: min(label, 3))


def watched(train, **options):
    block = Watching(**options)

    def run():
        with block:
            train()

    return outcome_of(block, run)


def hugging_face(labels, **arguments):
    hugging, callback = pytest.importorskip("support.hugging"), callback_for("transformers")
    return outcome_of(callback, hugging.bert_trainer(callback, training=hugging.texts(labels), **arguments).train)


def test_with_only_skorchs_code_in_the_way_it_is_an_error_before_any_update():
    callback = callback_for("skorch")
    outcome = outcome_of(callback, lambda: build(callbacks=[callback], train_split=None).fit(*bad_table()))
    assert outcome.error and outcome.foretold is None and f"row {LATE}" in str(outcome.error)


def test_with_only_the_trainers_code_in_the_way_it_is_an_error_before_any_update():
    outcome = hugging_face(with_late([0, 1, 2] * 16, 3))
    assert outcome.error and outcome.foretold is None and f"row {LATE}" in str(outcome.error)


@pytest.mark.parametrize("limit", [{"num_train_epochs": 0.3}, {"max_steps": 2}])
def test_a_trainer_that_may_end_before_the_row_is_not_stopped_for_it(limit):
    hugging = pytest.importorskip("support.hugging")
    labels, seen = [0, 1, 2] * 16, []
    plain = hugging.bert_trainer(training=[row | {"labels": at} for at, row in enumerate(hugging.texts())], **limit)
    plain.training_step = lambda model, inputs, *_: seen.extend(inputs["labels"].tolist()) or torch.zeros(())
    plain.train()
    labels[next(row for row in range(ROWS) if row not in seen)] = 3
    outcome = hugging_face(labels, **limit)
    assert (outcome.error, outcome.finding.severity) == (None, "warning")


def test_the_users_step_makes_it_a_warning_and_the_users_loading_a_remark(adapter):
    def loss(out, y):
        return F.cross_entropy(out, y)

    x, y = bad_table()
    in_the_step, in_loading = audited(Job(mlp(), x, y, loss), adapter), audited(Job(mlp(), Stored(y)), adapter)
    assert [finding.severity for finding in in_the_step.foretold.findings] == ["warning"]
    assert (in_loading.foretold.findings, in_loading.warned) == ([], [])
    for outcome in (in_the_step, in_loading):
        assert_confirmed(outcome, "label-range", "class 9", f"row {LATE}")
        assert outcome.finding.batch == LATE // BATCH


def test_a_row_whose_loading_changes_the_labels_is_skipped_and_still_confirmed(adapter):
    outcome = audited(Job(mlp(), Stored(bad_table()[1] + 1, lambda label: label - 1)), adapter)
    assert f"row {LATE} of `Stored.targets` holds class 10, but" in str(outcome.foretold.skipped)
    assert (outcome.foretold.findings, outcome.foretold.remarks) == ([], [])
    assert "class 9" in outcome.finding.message and outcome.error


def test_the_advice_knows_all_the_labels_and_not_only_the_batchs(adapter):
    x, y = table()
    y[32:40], y[44] = torch.tensor([1, 2, 3, 4] * 2), 6
    outcome = audited(Job(mlp(), x, y, lambda out, y: F.cross_entropy(out, y)), adapter)
    assert outcome.finding.batch == 4 and "if there are 7 classes" in outcome.finding.help


def test_fail_on_warning_stops_at_once(adapter):
    outcome = audited(Job(mlp(), *bad_table(), lambda out, y: F.cross_entropy(out, y)), adapter, fail_on="warning")
    assert outcome.error and outcome.foretold is None


LOADINGS = {
    "shuffled": {"shuffle": True},
    "workers": {"num_workers": 2, "prefetch_factor": 2},
    "shuffled workers": {"shuffle": True, "num_workers": 1, "persistent_workers": True},
}


@pytest.mark.parametrize("loading", LOADINGS)
def test_it_is_confirmed_before_the_kernel(adapter, loading, sim):
    x, y = table(400)
    y[333], asserts = 9, sim.asserts
    settings = LOADINGS[loading] | {"generator": torch.Generator().manual_seed(1)}
    outcome = audited(Job(mlp(), x, y, lambda out, y: F.cross_entropy(out, y), loading=settings), adapter, "sim:0")
    assert_confirmed(outcome, "label-range", "row 333")
    assert sim.asserts == asserts and outcome.report.batches == {"train": 2}
    assert "of the batch is row 333 of the dataset" in str(outcome.error)


@pytest.mark.parametrize("window", [2, 3, 6])
def test_with_lightnings_accumulation(window):
    outcome = fitted(Task(mlp()), batches(*bad_table()), accumulate_grad_batches=window)
    assert (outcome.finding.severity, outcome.finding.batch, len(outcome.warned)) == ("error", LATE // BATCH, 1)


@pytest.mark.parametrize("window", [2, 3, 6])
def test_with_the_trainers_accumulation_which_loads_a_window_ahead(window):
    hugging, callback = pytest.importorskip("support.hugging"), callback_for("transformers")

    class Own(hugging.Trainer):
        def compute_loss(self, model, inputs, **given):
            return model(**inputs).loss

    rows = hugging.texts(with_late([0, 1, 2] * 16, 3))
    run = hugging.bert_trainer(callback, training=rows, kind=Own, gradient_accumulation_steps=window)
    outcome = outcome_of(callback, run.train)
    assert (outcome.finding.severity, len(outcome.warned)) == ("error", 1)
    assert f"is row {LATE} of the dataset" in str(outcome.error) and outcome.report.batches["train"] == 2


def one_ahead(loader):
    given = iter(loader)
    following = next(given)
    for latest in given:
        current, following = following, latest
        yield current
    yield following


def in_windows(loader):
    given = iter(loader)
    while window := list(itertools.islice(given, 4)):
        yield from ((x.double().float(), y.int().long()) for x, y in window)


def peeking(loader):
    for number, batch in enumerate(loader):
        yield batch
        with torch.no_grad():
            sum(len(y) for _, y in itertools.islice(loader, 1 if number else None))


def prepared(loader):
    return pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(loader)


def beside_another(loader):
    return (labelled for labelled, _ in zip(loader, batches(*table()), strict=True))


@pytest.mark.parametrize("row", [9, LATE, ROWS - 1])
@pytest.mark.parametrize("feed", [one_ahead, peeking, prepared, beside_another])
def test_in_a_loop_that_fetches_more_than_its_step_takes(feed, row):
    x, y = table()
    y[row] = 9
    outcome = watched(lambda: train_epoch(*learner(), feed(batches(x, y))))
    assert_confirmed(outcome, "label-range", f"row {row}")
    assert outcome.finding.batch == row // BATCH


@pytest.mark.parametrize("row", [9, 33, ROWS - 1])
def test_in_a_loop_that_fetches_a_window_at_a_time(row):
    x, y = table()
    x[row, 0], (model, optimizer) = torch.nan, learner()
    outcome = watched(lambda: train_epoch(model, optimizer, in_windows(batches(x, y))))
    assert outcome.error and outcome.codes == ["non-finite"] and is_finite(model)


def test_a_harmless_suspect_in_a_window_is_withdrawn():
    outcome = watched(lambda: train_epoch(*learner(), in_windows(batches(clamping()))))
    assert (len(outcome.foretold.remarks), outcome.report.remarks, outcome.codes) == (1, [], [])


def test_in_a_loop_that_resumes_by_skipping_batches():
    x, y = table(96)
    y[90] = 9
    outcome = watched(lambda: train_epoch(*learner(), itertools.islice(batches(x, y), 7, None)))
    assert_confirmed(outcome, "label-range", "row 90")


@pytest.mark.parametrize(("left_out", "codes"), [({2}, ["label-range"]), ({2, 4}, [])])
def test_a_batch_that_is_left_out_clears_only_its_own_rows(left_out, codes):
    x, y = bad_table()
    y[20] = 9

    def kept():
        yield from (batch for number, batch in enumerate(batches(x, y)) if number not in left_out)

    outcome = watched(lambda: train_epoch(*learner(), kept()))
    assert (outcome.codes, bool(outcome.error)) == (codes, bool(codes))


def test_a_crash_after_the_watched_pass_takes_the_place_of_the_warning():
    learning, loader = learner(), batches(*bad_table())
    with pytest.warns(SanityWarning), pytest.raises(IndexError), watch() as report:
        for most in (2, None):
            train_epoch(*learning, itertools.islice(loader, most))
    (finding,) = report.findings
    assert finding.severity == "error" and f"first row {LATE} of" in str(finding)


def breaks_early(model, optimizer):
    train_epoch(model, optimizer, itertools.islice(batches(*bad_table()), 3))


def zips_with_a_shorter_loader(model, optimizer):
    for (x, y), _ in zip(batches(*bad_table()), batches(*table(16)), strict=False):
        update(optimizer, F.cross_entropy(model(x), y))


def grows_its_head(model, optimizer):
    for number, (x, y) in enumerate(batches(*bad_table())):
        if number == 2:
            model[2] = nn.Linear(10, 10)
            optimizer.add_param_group({"params": model[2].parameters()})
        update(optimizer, F.cross_entropy(model(x), y))


@pytest.mark.parametrize(
    ("train", "codes"),
    [(breaks_early, ["label-range"]), (zips_with_a_shorter_loader, ["label-range"]), (grows_its_head, [])],
)
def test_a_loop_that_never_fails_trains_on(train, codes):
    seed()
    train(*(plain := learner()))
    seed()
    learning = learner()
    outcome = watched(lambda: train(*learning))
    assert (outcome.error, outcome.codes) == (None, codes)
    assert_same_weights(learning[0], plain[0])


def test_a_lone_last_row_in_a_plain_loop_is_a_remark():
    model = nn.Sequential(mlp(), nn.BatchNorm1d(CLASSES))
    outcome = watched(lambda: train_epoch(*learner(model), itertools.islice(batches(*table(ROWS + 1)), 3)))
    assert (outcome.codes, [remark.code for remark in outcome.report.remarks]) == ([], ["last-batch"])


def test_a_harmless_value_does_not_clear_another(adapter):
    y = table()[1].tolist()
    y[12], y[LATE] = -1, 9
    outcome = audited(Job(mlp(), Stored(y, lambda label: max(label, 0))), adapter)
    assert "class 9" in outcome.finding.message and outcome.finding.batch == LATE // BATCH


def test_one_audit_settles_all_rows_of_a_value(adapter):
    y = [9 if row >= BATCH and row % 2 else row % CLASSES for row in range(ROWS)]
    outcome = assert_unchanged(lambda: Job(mlp(), Stored(y, lambda label: min(label, 3))), adapter)
    assert (outcome.report.batches, outcome.report.remarks) == ({"train": 2}, [])


def test_a_loader_gets_a_few_audits_at_most(adapter):
    def make():
        ids, labels = np.arange(80) % 5, np.arange(80) % CLASSES
        ids[8:40:8], labels[40:72:8] = range(20, 24), range(10, 14)
        rows = holding(lambda own, row: (own.ids[row] % 5, own.labels[row] % CLASSES), 80, ids=ids, labels=labels)
        return Job(nn.Embedding(5, CLASSES), rows)

    report = assert_unchanged(make, adapter).report
    assert report.batches == {"train": 1 + MOST_AUDITS}
    assert [remark.code for remark in report.remarks] == ["label-range"]


def test_a_suspect_is_watched_for_one_pass():
    class Later(Sampler):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter(range(ROWS if self.passes > 1 else 32))

    def train():
        learning, loader = learner(), DataLoader(clamping(), BATCH, sampler=Later())
        for _ in range(3):
            train_epoch(*learning, loader)

    report = watched(train).report
    assert (report.batches, [remark.code for remark in report.remarks]) == ({"train": 1}, ["label-range"])


def test_the_users_sampler_and_dataset_are_used_as_without_the_audit(adapter, monkeypatch):
    def calls_of(run):
        calls = []

        class Noting(Sampler):
            def __iter__(self):
                calls.append("iter")
                return iter(range(ROWS))

            def __len__(self):
                calls.append("len")
                return ROWS

        dataset = clamping()
        run(Job(mlp(), dataset, loading={"sampler": Noting()}))
        return calls, dataset.fetched

    monkeypatch.delattr(os, "fork", raising=False)
    assert calls_of(lambda job: audited(job, adapter)) == calls_of(lambda job: job.fit(adapter, []))


def test_an_ignored_code_gets_no_audit(adapter):
    job = Job(mlp(), clamping())
    report = audited(job, adapter, ignore=["label-range"]).report
    assert (report.batches, report.remarks) == ({"train": 1}, [])


def test_a_fault_in_the_validation_data_waits_for_its_own_batch():
    def train():
        model, optimizer = learner()
        train_epoch(model, optimizer, batches(*table()))
        with torch.no_grad():
            for x, y in DataLoader(TensorDataset(*bad_table()), BATCH):
                F.cross_entropy(model.eval()(x), y)

    outcome = watched(train)
    assert (outcome.finding.stage, outcome.finding.batch, len(outcome.warned)) == ("validation", LATE // BATCH, 1)
