"""What `check` prints, in a terminal and under GitHub Actions."""

import re
from pathlib import Path

from support.runs import python, script

from sanity_callbacks import Finding
from sanity_callbacks.cli import github

FIT = """\
import sys, skorch, torch
from torch import nn
x, y = torch.rand(40, 6) * 255, torch.arange(40) % 4 + ("shifted" in sys.argv)
net = skorch.NeuralNetClassifier(nn.Linear(6, 4), criterion=nn.CrossEntropyLoss, batch_size=8, train_split=None)
net.fit(x, y)
"""


def check(*words, **environment):
    return python("-m", "sanity_callbacks", "check", *words, env={"GITHUB_ACTIONS": ""} | environment)


def test_a_clean_check_shows_the_table_and_says_how_far_it_went():
    done = check(script(FIT), GITHUB_ACTIONS="true")
    assert done.returncode == 0 and "audited the first fit only" in done.stdout, done.stdout
    assert re.search(r"batch\[0] +\(8, 6\) +float32 +cpu +[\d.]+ to 2\d\d", done.stdout)
    assert "chance 1.39" in done.stdout and "\n::" not in done.stdout


def test_the_users_line_is_annotated_under_github_actions_only(tmp_path, monkeypatch):
    Path("models").mkdir()
    monkeypatch.chdir("models")
    done = check(script(FIT), "shifted", GITHUB_ACTIONS="true", GITHUB_WORKSPACE=str(tmp_path))
    (annotation,) = re.findall("^::.*", done.stdout, re.MULTILINE)
    assert done.returncode == 1 and "%0Ahelp: " in annotation
    assert annotation.startswith("::error file=models/train.py,line=5,title=label-range::target contains class 4")
    assert "\n::" not in check("train.py", "shifted").stdout


def test_an_annotation_is_one_line_for_all_ranks_whatever_its_text(monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    placed = [Finding("a", "warning", "50%\r\nof it", "b", file="x,y:z.py", line=3, rank=rank) for rank in (0, 1)]
    github.annotate([*placed, Finding("c", "error", "d", "e")])
    assert list(filter(None, capsys.readouterr().out.splitlines())) == [
        r"::warning file=x%2Cy%3Az.py,line=3,title=a::50%25\r\nof it%0Ahelp: b",
        "::error title=c::d%0Ahelp: e",
    ]


def test_a_rank_that_writes_after_the_verdict_ends_and_leaves_no_folder():
    Path("reports").mkdir()
    late_rank = """
        import os, pathlib
        from sanity_callbacks.outputs import check_channel
        from sanity_callbacks.report import Report

        def as_the_command_ends(*arguments, write=check_channel.write_json):
            os.rmdir("reports")
            write(*arguments)

        check_channel.write_json = as_the_command_ends
        check_channel.CheckChannel(pathlib.Path("reports"), "fit").stop(Report())
    """
    assert python(script(late_rank), timeout=30).returncode == 0
    assert not Path("reports").exists()


def test_an_error_that_the_script_catches_around_an_audit_block_is_no_failure():
    catching = """
        import contextlib, sanity_callbacks, torch
        model = torch.nn.Linear(2, 2)
        for error in (StopIteration(), RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED")):
            with contextlib.suppress(type(error)), sanity_callbacks.audit(model):
                model(torch.ones(2))
                raise error
    """
    done = python("-m", "sanity_callbacks", "check", script(catching))
    assert done.returncode == 0, done.stdout
