"""The JSON file of a process that makes several runs."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import torch
import torch.nn.functional as F
from support.jobs import mislabelled
from support.runs import Evaluated, audited, audited_block, callback_for, loader, mlp, outcome_of, table, trainer

from sanity_callbacks import Report


def stored(path="report.json"):
    return json.loads(Path(path).read_text())


def codes_in(run):
    return Report.from_dict(run).codes


def block(relabel=lambda y: y, path="report.json"):
    model, (x, y) = mlp(), table(8)
    return audited_block(lambda: F.cross_entropy(model(x), relabel(y)), model, report_path=path).report


def test_a_test_after_a_fit_keeps_the_fits_findings():
    class SoftInTraining(Evaluated):
        def training_step(self, batch, index):
            return F.cross_entropy(self.net(batch[0]).softmax(1), batch[1])

    callback, task = callback_for("lightning", report_path="report.json"), SoftInTraining(mlp())
    runner = trainer(callback)
    outcome_of(callback, lambda: runner.fit(task, loader(*table())))
    runner.test(task, loader(*table()))
    latest = stored()
    (fit,) = latest.pop("earlier_runs")
    assert latest == callback.report.to_dict() and (latest["version"], latest["findings"]) == (1, [])
    assert (fit["run"]["task"], codes_in(fit), latest["run"]["task"]) == ("fit", ["wrong-activation"], "test")


def test_each_trial_says_when_and_on_what_it_ran(framework):
    for relabel in (lambda y: y + 1, lambda y: y, lambda y: y):
        audited(mislabelled(relabel), framework, report_path="report.json")
    runs = [*stored()["earlier_runs"], stored()]
    assert [codes_in(run) for run in runs] == [["label-range"], [], []]
    for run in runs:
        assert abs(datetime.now(UTC) - datetime.fromisoformat(run["run"]["started"])) < timedelta(minutes=10)
        assert (run["run"]["framework"].lower(), run["run"]["torch"]) == (framework, torch.__version__)
        assert run["first_step"]["model"]["devices"] == ["cpu"]


def test_a_long_sweep_keeps_its_one_finding_in_a_file_of_bounded_size():
    block(lambda y: y + 1)
    for _ in range(60):
        block()
    earlier = stored()["earlier_runs"]
    assert len(earlier) == 51 and codes_in(earlier[0]) == ["label-range"]


def test_each_file_has_its_own_runs_and_none_of_another_process():
    Path("report.json").write_text(json.dumps(block(lambda y: y + 1, "other.json").to_dict()))
    report = block()
    assert stored() == report.to_dict()


def test_the_file_keeps_its_permissions_and_its_folder(monkeypatch):
    path = Path("report.json").absolute()
    path.touch(mode=0o600)
    Path("elsewhere").mkdir()
    with callback_for("loop", report_path="report.json"):
        monkeypatch.chdir("elsewhere")
        mlp()(table()[0]).sum().backward()
    assert (path.stat().st_mode & 0o777, bool(path.read_text()), list(Path().iterdir())) == (0o600, True, [])
