"""`report_of`, the way to the report of a run that no code of the user's has set up."""

import gc
import pickle
import weakref

import pytest
from support.nets import build
from support.runs import (
    ADAPTERS,
    ROOT,
    Task,
    callback_for,
    cold_python,
    loader,
    loopback,
    mlp,
    python,
    script,
    table,
    trainer,
    unpickles_nets,
)

from sanity_callbacks import Report, report_of

FROM_A_FILE = f"""
import gc, sys, weakref, torch
sys.path.insert(0, {str(ROOT / "tests")!r})
from support.runs import Task, loader, mlp, table, trainer
from sanity_callbacks import report_of

def fitted(classes):
    x, y = table()
    if sys.argv[1] == "lightning":
        owner = trainer()
        owner.fit(Task(mlp(classes)), loader(x, y))
    elif sys.argv[1] == "skorch":
        import skorch
        owner = skorch.NeuralNet(mlp(classes), torch.nn.CrossEntropyLoss, max_epochs=1).fit(x, y)
    else:
        import transformers
        class Scoring(transformers.Trainer):
            def compute_loss(self, model, batch, **_):
                return torch.nn.functional.cross_entropy(model(batch["x"]), batch["labels"])
        arguments = transformers.TrainingArguments("out", max_steps=2, use_cpu=True, remove_unused_columns=False)
        arguments.report_to = []
        owner = Scoring(mlp(classes), arguments, train_dataset=[dict(x=a, labels=b) for a, b in zip(x, y)])
        owner.train()
    return owner

owners = [fitted(4), fitted(5)]
print("classes", [report_of(owner).first_step.losses[0].classes for owner in owners])
alive = weakref.ref(owners.pop(0))
gc.collect()
print("freed", alive() is None)
"""

SPAWNED = f"""
import sys, lightning, torch
sys.path.insert(0, {str(ROOT / "tests")!r})
from support.runs import QUIET, Task, callback_for, loader, mlp, table
from sanity_callbacks import report_of

if __name__ == "__main__":
    callback = callback_for("lightning")
    settings = dict(accelerator="cpu", devices=2, strategy=sys.argv[1], max_steps=2, callbacks=[callback])
    runner, classes = lightning.Trainer(**QUIET | settings), int(sys.argv[2])
    rows = max(classes, 48)
    runner.fit(Task(mlp(classes + 1)), loader(table(rows)[0], torch.randint(classes, [rows])))
    report = report_of(runner)
    remarks = [remark.code for remark in report.remarks]
    print("back", report.scanned_rows, remarks, report is callback.report, runner.state.sanity_report)
"""


@pytest.mark.parametrize("way_in", [name for name in ADAPTERS if name != "loop"])
def test_each_run_of_the_config_file_has_its_report(way_in):
    script("enabled = true", "sanity_callbacks.toml")
    said = cold_python(script(FROM_A_FILE), way_in).stdout
    assert "classes [4, 5]" in said and "freed True" in said, said


def test_a_callbacks_report_is_found_too():
    runner = trainer(callback := callback_for("lightning"))
    assert report_of(runner) == Report()
    runner.fit(Task(mlp()), loader(*table()))
    assert report_of(runner) is callback.report and callback.report.batches


@unpickles_nets
def test_a_net_keeps_it_through_pickling(X, y):
    assert report_of(pickle.loads(pickle.dumps(build().fit(X, y)))).batches["train"] == 1


def test_what_was_never_audited_has_an_empty_one_and_a_model_has_none():
    assert str(report_of(trainer())) == "sanity_callbacks: nothing was audited"
    with pytest.raises(TypeError, match="a Trainer or a skorch net; got a Task"):
        report_of(Task(mlp()))


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_it_comes_back_from_the_processes_that_lightning_starts(strategy):
    said = python(script(SPAWNED), strategy, 1, env=loopback()).stdout
    assert "back 48 ['one-class'] True None" in said, said


def test_a_report_of_many_classes_comes_back_without_their_counts():
    assert "back 40000 [] True None" in python(script(SPAWNED), "ddp_fork", 40_000, env=loopback(), timeout=60).stdout


def test_that_keeps_no_callback_alive():
    callback = weakref.ref(callback_for("lightning"))
    gc.collect()
    assert callback() is None
