"""What a run prints: the summary line, warnings, and the traceback of an error."""

import logging
import os
import re
import subprocess
import termios
import traceback
import warnings
from contextlib import suppress

import pytest
import torch.nn.functional as F
from sklearn.model_selection import cross_val_score
from support.jobs import mislabelled
from support.nets import build
from support.runs import (
    Evaluated,
    Job,
    audited,
    callback_for,
    loader,
    mlp,
    python,
    script,
    table,
    trainer,
    warm_programs,
)
from torch import nn

from sanity_callbacks import SanityError, SanityWarning, audit

WITH_A_BAR = """
import sys, lightning, torch
from lightning.pytorch import callbacks
from sanity_callbacks.lightning import SanityCallback

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(6, 4)
    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self.head(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

rows = torch.utils.data.TensorDataset(torch.randn(64, 6), torch.arange(64) % 4)
attached = [getattr(callbacks, sys.argv[1])(), SanityCallback()]
trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, callbacks=attached)
trainer.fit(Task(), torch.utils.data.DataLoader(rows, 8))
"""
WHOLE_LINE = (
    "sanity_callbacks: no findings on cpu; audited Task: first train batch, 64 stored rows; "
    r"labels 0 to 3 for 4 classes; first loss [\d.]+ \(chance 1.39\)"
)


@pytest.fixture
def said(caplog, capsys):
    """Gives the lines that Lightning's runs have printed."""
    caplog.set_level(logging.INFO, "lightning.pytorch")
    lines = []

    def so_far():
        lines.extend(line for line in capsys.readouterr().err.splitlines() if line.startswith("sanity_callbacks"))
        return lines

    return so_far


def softened(out, y):
    return F.cross_entropy(out.softmax(1), y)


def on_a_terminal(*arguments):
    reader, writer = os.openpty()
    termios.tcsetwinsize(writer, (24, 80))
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    written = b""
    with subprocess.Popen([warm_programs() / "python", *arguments], stdout=writer, stderr=writer, env=environment):
        os.close(writer)
        with suppress(OSError):  # the script has closed its end
            while chunk := os.read(reader, 4096):
                written += chunk
    os.close(reader)
    return written.decode()


def as_shown(row):
    """What is left on a terminal's row after carriage returns and erasures."""
    shown = ""
    for part in re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", row.rpartition("\x1b[2K")[2]).split("\r"):
        shown = part + shown[len(part) :]
    return shown.rstrip()


@pytest.mark.parametrize("bar", ["TQDMProgressBar", "RichProgressBar"])
def test_the_line_stands_alone_beside_a_bar(bar):
    if bar == "RichProgressBar":
        pytest.importorskip("rich")
    terminal = [as_shown(row) for row in on_a_terminal(script(WITH_A_BAR), bar).split("\n")]
    log = python("train.py", bar).stdout.split("\n")
    for rows in (terminal, log):
        assert any("Epoch 0" in row for row in rows)
        (ours,) = [row for row in rows if "sanity_callbacks" in row]
        assert re.fullmatch(WHOLE_LINE, ours)


def test_folds_say_it_once_and_a_silent_fit_does_not_count(X, y, capsys):
    build().fit(X, y)
    cross_val_score(build(verbose=1), X, y, cv=3, error_score="raise")
    assert capsys.readouterr().out.count("sanity_callbacks: no findings") == 1


def test_predict_calls_say_it_once(said):
    runner, task = trainer(callback_for("lightning")), Evaluated(mlp())
    runner.fit(task, loader(*table()))
    for rows in (8, 3, 20):
        runner.predict(task, loader(*table(rows)))
    assert ["predict batch" in line for line in said()] == [False, True]


def test_a_trial_that_differs_is_said(said):
    x, y = table()
    for job in (Job(mlp(), x, y), Job(mlp(), x, y), Job(mlp(5), x, y), Job(mlp(), x * 255, y)):
        audited(job, "lightning")
    assert len(said()) == 3


def test_another_model_of_the_same_class_is_said(said):
    models = mlp(), mlp(), nn.Linear(6, 4), mlp().insert(1, nn.Tanh()), nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 4))
    for model in (*models, *(nn.Sequential(nn.GroupNorm(groups, 6), nn.Linear(6, 4)) for groups in (1, 2))):
        audited(Job(model, *table()), "lightning")
    assert len(said()) == 6


@pytest.mark.parametrize("relabel", [lambda y: y, lambda y: y + 1], ids=["healthy", "faulty"])
def test_the_option_prints_the_table_once(adapter, relabel, capsys):
    script("print-table = true", "sanity_callbacks.toml")
    outcome = audited(mislabelled(relabel), adapter)
    printed = "".join(capsys.readouterr())
    assert printed.count("first train batch  ") == 1 and "(8, 6)  float32" in printed
    assert ("0 without a gradient" in printed) == (outcome.error is None)


def test_a_filter_on_warnings_does_not_hide_the_codes(said):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        mislabelled(lambda y: y, softened).fit("lightning", [callback_for("lightning")])
    (line,) = said()
    assert line.startswith("sanity_callbacks: 1 finding (wrong-activation) on cpu")


def test_a_code_that_is_found_after_the_line_gets_another(said):
    class BroadcastsInValidation(Evaluated):
        def validation_step(self, batch, index):
            self.log("loss", F.mse_loss(self.net(batch[0])[:, :1], batch[1].float()))

    runner = trainer(callback_for("lightning", fail_on="never"), num_sanity_val_steps=0)
    with pytest.warns(SanityWarning):
        runner.fit(BroadcastsInValidation(mlp()), loader(*table()), loader(*table()))
    assert "1 finding (target-shape)" in said()[-1]


def test_the_line_counts_what_is_ignored(said):
    def excused(out, y):
        return F.cross_entropy(out.softmax(1), y)  # sanity: ignore[wrong-activation]

    audited(mislabelled(lambda y: y, excused), "lightning", batches=3)
    audited(mislabelled(lambda y: y, softened), "lightning", ignore=["wrong-activation"])
    by_comment, by_option = said()
    assert "no findings" in by_comment and "1 ignored finding (wrong-activation)" in by_comment
    assert "1 ignored rule (wrong-activation)" in by_option


def test_a_warning_shows_its_source_line_once(framework):
    with pytest.warns(SanityWarning) as caught:
        mislabelled(lambda y: y, softened).fit(framework, [callback_for(framework)])
    (ours,) = [warning for warning in caught if warning.category is SanityWarning]
    text = warnings.formatwarning(ours.message, ours.category, ours.filename, ours.lineno)
    assert text.count("return F.cross_entropy(out.softmax(1), y)") == 1


def printed_error(run):
    with pytest.raises((SanityError, IndexError, RuntimeError)) as raised:
        run()
    return raised.value, "".join(traceback.format_exception(raised.value))


def assert_is_short(run_audited, run_plain, users_line):
    (error, ours), (torchs_error, torchs) = printed_error(run_audited), printed_error(run_plain)
    assert isinstance(error, SanityError) and repr(error.__cause__) == repr(torchs_error)
    assert len(ours.splitlines()) <= len(torchs.splitlines()) + 10, ours
    assert users_line in ours and ours.splitlines()[-1].startswith("sanity_callbacks: 1 finding")


def test_an_error_in_a_fit_is_hardly_longer_than_torchs(framework):
    def loss(out, y):
        return F.cross_entropy(out, y)

    job = mislabelled(loss=loss)
    assert_is_short(lambda: job.fit(framework, [callback_for(framework)]), lambda: job.fit(framework, []), ", in loss")


@pytest.mark.parametrize(("features", "shift"), [(6, 1), (5, 0)])
def test_an_error_in_a_block_is_hardly_longer_than_torchs(features, shift):
    model, (x, y) = mlp(), table()

    def run(enabled):
        with audit(model, (x, y), enabled=enabled):
            F.cross_entropy(model(x[:, :features]), y + shift)

    assert_is_short(lambda: run(True), lambda: run(False), "y + shift")


FAILING_TESTS = """
import torch, torch.nn.functional as F
from sanity_callbacks import audit, watch
net, x, y = torch.nn.Linear(4, 3), torch.randn(3, 4), torch.arange(3)

def test_at_backward():
    with audit(net, fail_on="warning"):
        F.cross_entropy(net(x).softmax(1), y).backward()

def test_at_the_end():
    with audit(net, fail_on="warning"):
        F.cross_entropy(net(x).softmax(1), y)

def test_in_place_of_torchs_error():
    with audit(net):
        F.cross_entropy(net(x), y + 1)

def test_after_the_update():
    with audit(net, fail_on="warning"):
        F.cross_entropy(net(x), y).backward()
        torch.optim.SGD(torch.nn.Linear(4, 3).parameters()).step()

def test_watched():
    with watch(fail_on="warning"):
        F.cross_entropy(net(x).softmax(1), y).backward()
"""


def test_pytest_shows_only_the_tests_own_frame():
    done = python("-m", "pytest", script(FAILING_TESTS, "test_steps.py"), env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    failures = re.split(r"_{5,} test_\w+ _{5,}", done.stdout.partition("short test summary")[0])[1:]
    assert len(failures) == 5, done.stdout
    for failure in failures:
        assert set(re.findall(r"^(\S+\.py):\d+:", failure, re.MULTILINE)) == {"test_steps.py"}, failure
        assert re.search(r"^E .*SanityError: (error|warning)\[", failure, re.MULTILINE), failure


def test_a_scripts_traceback_keeps_the_frame_of_the_block():
    model, (x, y) = mlp(), table()

    def train():
        with audit(model, fail_on="warning"):
            softened(model(x), y).backward()

    assert ", in train\n    softened(model(x), y).backward()" in printed_error(train)[1]
