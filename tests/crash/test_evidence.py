"""A crash that no rule explains gains its moment, its layer, its batch and its rows, in the report too."""

import json
import pickle
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.crashing import changing, computed, crashed, ending_of
from support.evidence import ending, told
from support.loops import learner, train_epoch, update
from support.runs import (
    CLASSES,
    FEATURES,
    Evaluated,
    Job,
    Net,
    Task,
    callback_for,
    execute,
    loader,
    mlp,
    script,
    table,
    trainer,
    warm_programs,
)
from torch import nn
from torch.utils.data import DataLoader

from sanity_callbacks import Report, watch


class Picky(nn.Module):
    def forward(self, x):
        assert x.sum() < 1000
        return x


def late_outlier():
    model = Net(lambda m, x: m.head(m.gate(x * 2)), gate=Picky(), head=mlp())
    return Job(model, changing(lambda x, y: (x + 500, y)))


def test_a_late_crash_has_its_moment_its_value_its_layer_and_its_rows(adapter):
    outcome = crashed(late_outlier(), adapter, report_path="report.json")
    evidence = outcome.report.evidence
    assert (evidence.error, evidence.stage, evidence.batch, evidence.file) == ("AssertionError", "train", 3, __file__)
    assert outcome.error.__notes__ == [str(evidence)]
    for fact in ("`x` is a float32 tensor of shape (8, 6) with values 1 to 1001", "gate` (Picky)", "rows 24 to 31"):
        assert fact in str(evidence)
    assert Report.from_dict(json.loads(Path("report.json").read_text())).evidence == evidence
    assert pickle.loads(pickle.dumps(outcome.report)).evidence == evidence
    assert str(evidence) in str(outcome.report) and "ended by AssertionError" in str(outcome.report)
    assert "(Picky)" in outcome.report._repr_html_()


def test_the_layers_input_is_traced_to_the_batch(adapter):
    job = Job(Net(lambda m, x: m.head(m.gate(x + 500)), gate=Picky(), head=mlp()), *table())
    assert "gate` (Picky), whose input comes from `batch[0]`" in str(crashed(job, adapter).report.evidence)


def test_a_batch_that_differs_from_the_first(adapter):
    def loss(out, y):
        assert len(y) == 8
        return F.cross_entropy(out, y)

    outcome = crashed(Job(mlp(), *table(44), loss), adapter, ignore="last-batch")
    assert "in this one `batch[0]` has shape (4, 6), and had (8, 6)" in str(outcome.report.evidence)


def stack_columns(rows):
    return [
        torch.from_numpy(np.stack(column).astype(np.asarray(column[0]).dtype)) for column in zip(*rows, strict=True)
    ]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_row_that_stands_out_under_the_users_collation(workers):
    def collate(rows):
        return torch.stack([x for x, _ in rows]), torch.tensor([y[0] for _, y in rows])

    def work():
        rows = computed(lambda row: (torch.ones(FEATURES), [] if row == 29 else [row % CLASSES]))
        train_epoch(*learner(), DataLoader(rows, 8, collate_fn=collate, num_workers=workers))

    assert "`row[1]` is an empty list in row 29, but a list of 1 int in row 24" in told(work)


def test_rows_that_are_all_alike_show_their_odd_part_first():
    rows = computed(lambda row: (np.ones(3), np.array(["Jane Roe"], dtype=object)))
    said = told(lambda: next(iter(DataLoader(rows, 8, collate_fn=stack_columns))))
    assert said.startswith("in row 0, `row[1]` is an object array of shape (1,) that holds str") and "Jane" not in said


def test_a_loader_that_no_variable_holds_still_gives_its_batch():
    def work():
        model, optimizer = learner()
        for index, (x, y) in enumerate(loader(*table())):
            update(optimizer, F.cross_entropy(model(x), y) + 1 / (3 - index))

    evidence = ending(work).report.evidence
    assert evidence.batch == 3 and "rows 24 to 31" in str(evidence)


@pytest.mark.parametrize("last_batch", [0, 2, 99])
def test_a_crash_after_the_loop_is_in_no_batch(last_batch):
    def work():
        (model, optimizer), batches, scores = learner(), loader(*table()), []
        for index, (x, y) in enumerate(batches):
            update(optimizer, F.cross_entropy(model(x), y))
            if index == last_batch:
                break
        return max(scores)

    evidence = ending(work).report.evidence
    assert (evidence.stage, evidence.batch) == (None, None) and "rows" not in str(evidence)


def test_an_error_that_says_it_all_gains_nothing():
    def work():
        raise ValueError("pass --data first")

    assert told(work) is None
    assert (
        told(lambda: trainer(val_check_interval=99).fit(Evaluated(mlp()), loader(*table()), loader(*table()))) is None
    )


class TrialPruned(RuntimeError):
    pass


class StopTraining(Exception):
    pass


@pytest.mark.parametrize("kind", [TrialPruned, StopTraining, KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("at", [0, 3])
def test_an_exception_that_steers_the_run_gains_nothing(adapter, kind, at):
    def loss(out, y):
        if next(batches) == at:
            raise signal
        return F.cross_entropy(out, y)

    signal, batches, callback = kind(), iter(range(99)), callback_for(adapter)
    try:
        Job(mlp(), *table(), loss).fit(adapter, [callback])
    except BaseException as error:
        assert not hasattr(error, "__notes__")
    assert signal.__traceback__ and not hasattr(signal, "__notes__") and callback.report.evidence is None


@pytest.mark.parametrize(("name", "base"), [("SignalTooShort", ValueError), ("PruningError", RuntimeError)])
def test_an_error_that_only_sounds_like_a_signal(name, base):
    def work(rows=()):
        if not rows:
            raise type(name, (base,), {})()

    assert "`rows` is an empty tuple" in told(work)


@pytest.mark.parametrize("before", ["peek", "fit"])
def test_another_loop_is_not_taken_for_the_training(before):
    def work():
        batches = loader(*table())
        _ = next(iter(batches)) if before == "peek" else trainer().fit(Task(mlp()), batches)
        for scores in [[]]:
            max(scores)

    assert ending(work).report.evidence.batch is None


def test_a_collation_that_sorts_its_rows_gets_no_row_number():
    def collate(rows):
        rows.sort(key=lambda row: -len(row[0]))
        return [label + 1 for _, label in rows]

    rows = computed(lambda row: (torch.ones(row + 1), row or None))
    assert "is None in one row" in ending(lambda: next(iter(DataLoader(rows, 4, collate_fn=collate)))).finding.message


def test_lightnings_sanity_check_is_named():
    class Reading(Evaluated):
        def on_train_start(self):
            self.steps = 0

        def validation_step(self, batch, index):
            return self.steps

    def fit(callbacks):
        trainer(*callbacks).fit(Reading(mlp()), loader(*table()), loader(*table()))

    said = str(ending_of(fit, callback_for("lightning")).report.evidence)
    assert "sets `self.steps` in `on_train_start`" in said and "sanity check" in said


def test_a_data_modules_setup_comes_before_the_callbacks():
    class Data(lightning.LightningDataModule):
        def setup(self, stage):
            Path("rows.csv").read_text()

    outcome = ending_of(lambda ours: trainer(*ours).fit(Task(mlp()), Data()), callback_for("lightning"))
    assert "rows.csv does not exist" in outcome.error.__notes__[0] == str(outcome.report.evidence)


def test_the_block_is_covered_after_a_callbacks_fit():
    def work():
        trainer(callback_for("lightning")).fit(Task(mlp()), loader(*table()))
        torch.load("best.ckpt")

    assert "best.ckpt does not exist" in told(work)


def test_a_callbacks_evidence_is_not_repeated_by_the_block_around_it():
    callback = callback_for("lightning", report_path="report.json")
    with pytest.raises(AssertionError) as raised, watch(report_path="report.json") as outer:
        late_outlier().fit("lightning", [callback])
    assert raised.value.__notes__ == [str(callback.report.evidence)] and outer.evidence is None
    assert json.loads(Path("report.json").read_text())["evidence"]["batch"] == 3


SCRIPT = """
    import sys
    import lightning
    import torch

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def main():
        if "after" in sys.argv:
            quiet = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu", "max_epochs": 1}
            lightning.Trainer(**quiet).fit(Task(), torch.utils.data.DataLoader(torch.ones(8, 2), 2))
        torch.load("runs/best.ckpt")

    try:
        main()
    except OSError:
        if "exit" in sys.argv:
            sys.exit(1)
        raise
"""


@pytest.mark.parametrize(
    ("command", "words", "status"), [("run", [], 1), ("run", ["after"], 1), ("run", ["exit"], 1), ("check", [], 2)]
)
def test_the_command_covers_the_whole_script(command, words, status):
    Path("runs").mkdir()
    Path("runs/last.ckpt").touch()
    done = execute(warm_programs() / "sanity-callbacks", command, "--report-path", "r.json", script(SCRIPT), *words)
    assert (done.returncode, done.stdout.count("holds last.ckpt")) == (status, 1), done.stdout
    assert json.loads(Path("r.json").read_text())["evidence"]["error"] == "FileNotFoundError"
