"""`audit()`, the options, and what is done about a finding or an error."""

import json
import pickle
from collections import UserDict, namedtuple
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import CLASSES, Job, Net, audited, callback_for, mlp, table
from torch import nn

from sanity_callbacks import ConfigError, Report, SanityError, SanityWarning, audit, values


def job(relabel=lambda y: y + 1, loss=F.cross_entropy, model=None):
    x, y = table()
    return Job(model or mlp(), x, relabel(y), loss)


def test_the_message():
    model, (x, y) = mlp(), table(8)
    batch = {"x": x, "labels": y + 1}
    with pytest.raises(SanityError) as raised, audit(model, batch) as report:
        F.cross_entropy(model(x), batch["labels"])
    assert raised.value.report is report
    assert str(raised.value) == (
        "error[label-range]: target contains class 4, but the model scores 4 classes\n"
        f"  --> {__file__}:{report.findings[0].line}\n"
        '   | F.cross_entropy(model(x), batch["labels"])\n'
        '   = note: `batch["labels"]` spans 1 to 4; valid classes are 0 to 3\n'
        "   = note: 2 of 8 labels are affected, first at index 3\n"
        "   = help: if labels count from 1, subtract 1 in the dataset\n\n"
        "sanity_callbacks: 1 finding in 4 checks of 1 audited batch"
    )
    assert isinstance(raised.value.__cause__, IndexError)
    twin = pickle.loads(pickle.dumps(raised.value))
    assert (str(twin), twin.report) == (str(raised.value), report)


@dataclass
class Record:
    labels: torch.Tensor


class Slotted:
    __slots__ = ("labels",)

    def __init__(self, labels):
        self.labels = labels


@pytest.mark.parametrize(
    ("wrap", "name", "path"),
    [
        (lambda y: (None, y), "batch[1]", "1"),
        (lambda y: (None, y), "batch[1]", "-1"),
        (lambda y: [None, {"mask": y}], 'batch[1]["mask"]', "1.mask"),
        (lambda y: UserDict(labels=y), 'batch["labels"]', "labels"),
        (namedtuple("Pair", "labels"), "batch.labels", "labels"),
        (Record, "batch.labels", "labels"),
        (Slotted, "batch.labels", "labels"),
        (lambda y: SimpleNamespace(labels=y), "batch.labels", "labels"),
        (lambda y: {"a\x1b[2J\nb": y}, 'batch["a\\x1b[2J\\nb"]', "a\x1b[2J\nb"),
    ],
)
def test_batches_of_any_kind(wrap, name, path):
    model, (x, y) = mlp(), table()
    y += 1
    with pytest.raises(SanityError) as at_the_loss, audit(model, wrap(y)):
        F.cross_entropy(model(x), y)
    with pytest.raises(SanityError) as at_the_start, audit(model, wrap(y), target=path, num_classes=CLASSES):
        pytest.fail("the step ran")
    assert f"`{name}` spans" in str(at_the_loss.value)
    assert f"`{name}` spans" in str(at_the_start.value)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"ignore": ["lable-range"]}, "did you mean 'label-range'"),
        ({"ignore": 3}, "a rule code or a list"),
        ({"num_classes": 0}, "'num_classes' must be at least 1"),
        ({"num_classes": True}, "whole number"),
        ({"num_classes": 2.5}, "whole number"),
        ({"fail_on": "warn"}, "did you mean 'warning'"),
        ({"batches": 0}, "-1 for every batch"),
        ({"target": "a..b"}, "dotted path"),
        ({"enabled": "no"}, "true or false"),
        ({"report_path": ""}, "path"),
    ],
)
def test_a_wrong_option(framework, options, text):
    with pytest.raises(ConfigError, match=text):
        callback_for(framework, **options)
    with pytest.raises(ConfigError, match=text):
        audit(mlp(), **options)


def test_a_wrong_call(framework):
    with pytest.raises(TypeError, match="did you mean 'num_classes'"):
        callback_for(framework, num_class=3)
    with pytest.raises(TypeError, match="the model"):
        audit(table())


def test_fail_on_warning(framework):
    outcome = audited(job(lambda y: y, lambda out, y: F.cross_entropy(out.softmax(1), y)), framework, fail_on="warning")
    assert outcome.error and outcome.codes == ["wrong-activation"]


def test_fail_on_never_leaves_torchs_error(framework):
    with pytest.warns(SanityWarning, match="label-range"), pytest.raises(IndexError, match="Target 4"):
        job().fit(framework, [callback_for(framework, fail_on="never")])


def test_fail_on_never_reports_before_the_kernel(framework, sim):
    callback = callback_for(framework, fail_on="never", report_path="report.json")
    with pytest.warns(SanityWarning), pytest.raises(RuntimeError, match="device-side assert") as raised:
        job().fit(framework, [callback], "sim:0")
    assert not hasattr(raised.value, "__notes__")
    assert [f["code"] for f in json.loads(Path("report.json").read_text())["findings"]] == ["label-range"]


def test_ignored_codes_and_lines(framework):
    def excused(out, y):
        return F.cross_entropy(out.softmax(1), y)  # sanity: ignore[non-finite, Wrong_Activation]

    def excused_for_another(out, y):
        return F.cross_entropy(out.softmax(1), y)  # sanity: ignore[non-finite]

    assert audited(job(lambda y: y, excused), framework).codes == []
    assert audited(job(lambda y: y, excused_for_another), framework).codes == ["wrong-activation"]
    assert audited(job(lambda y: y, excused_for_another), framework, ignore="wrong-activation").codes == []
    with pytest.raises(IndexError):
        audited(job(), framework, ignore=["label-range"])


def test_disabled(framework):
    with pytest.raises(IndexError) as raised:
        audited(job(), framework, enabled=False)
    assert not hasattr(raised.value, "__notes__")


def test_every_batch_names_the_batch_and_the_position(framework, device):
    late = job(lambda y: y.index_fill(0, torch.tensor([29]), 9))
    (finding,) = audited(late, framework, device, batches=-1, scan_labels=False).error.report.findings
    assert finding.batch == 3
    assert "train batch 3" in str(finding) and "first at index 5" in str(finding)


def test_two_causes_at_one_call(framework):
    outcome = audited(job(F.one_hot, lambda out, y: F.cross_entropy(out.long(), y)), framework)
    assert outcome.codes == ["prediction-dtype", "one-hot-target"]


def test_an_unexplained_error_gains_a_note(framework):
    model = Net(lambda m, x: m.inner(x), inner=Net(lambda m, x: x.view(7, 5), head=mlp()))
    with pytest.raises(RuntimeError, match="is invalid for input of size 48") as raised:
        audited(job(model=model), framework)
    (note,) = raised.value.__notes__
    assert type(raised.value) is RuntimeError
    assert all(part in note for part in ("Tensor.view", "inner", "shape (8, 6), float32, on cpu", "batch[0]"))


@pytest.mark.parametrize("error", [ValueError("mine"), torch.OutOfMemoryError("CUDA out of memory")])
def test_other_errors_pass_untouched(error):
    with pytest.raises(type(error)) as raised, audit(mlp()):
        raise error
    assert raised.value is error and not hasattr(error, "__notes__")


def test_an_error_that_the_step_catches_stays_torchs(framework):
    caught = []

    def loss(out, y):
        try:
            return F.cross_entropy(out, y + 1)
        except IndexError as error:
            caught.append(error)
            return F.cross_entropy(out, y)

    assert audited(job(lambda y: y, loss), framework).codes == []
    assert len(caught) == 6 and not hasattr(caught[0], "__notes__")


def test_a_caught_preemption_stays(framework, device):
    def loss(out, y):
        try:
            return F.cross_entropy(out, y)
        except RuntimeError:
            return out.sum()

    outcome = audited(job(loss=loss), framework, device)
    assert outcome.error and outcome.codes == ["label-range"]


def test_a_fault_in_a_loss_that_is_only_logged_is_a_warning(framework):
    def loss(out, y):
        F.mse_loss(out[:, :1], y.float())
        F.huber_loss(out[:, 0], y.double())
        return F.cross_entropy(out, y)

    outcome = audited(job(lambda y: y, loss), framework)
    assert (outcome.codes, outcome.error) == (["target-shape"], None)


def test_a_bug_in_a_rule_is_contained(framework, monkeypatch):
    monkeypatch.setattr(values, "span", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        audited(job(lambda y: y), framework)
    monkeypatch.delenv("SANITY_CALLBACKS_RAISE_BUGS")
    outcome = audited(job(lambda y: y), framework)
    assert outcome.codes == [] and "a bug in sanity_callbacks: ZeroDivisionError" in outcome.skipped


@pytest.mark.parametrize("value", [255, -1, CLASSES])
@pytest.mark.parametrize("as_module", [True, False])
def test_declared_labels_respect_the_losss_own_ignore_index(framework, value, as_module):
    class Ignoring(nn.Module):
        def forward(self, out, y):
            return F.cross_entropy(out, y, ignore_index=value)

    void = job(lambda y: y.where(y > 0, value), nn.CrossEntropyLoss(ignore_index=value) if as_module else Ignoring())
    assert audited(void, framework, target="1", num_classes=CLASSES).codes == []


def test_declared_labels_in_any_loss(framework):
    def loss(out, y):
        return (out * (y[:, None] == torch.arange(CLASSES))).sum()

    declared = {"target": "1", "num_classes": CLASSES}
    assert audited(job(loss=loss), framework, **declared).error
    assert audited(job(lambda y: y - 1, loss), framework, **declared).codes == ["label-range"]
    assert audited(job(lambda y: y - 1, loss), framework, ignore_index=-1, **declared).codes == []
    assert "set `target`" in audited(job(loss=loss), framework, num_classes=CLASSES).skipped


def test_a_target_path_that_is_not_in_the_batch(framework):
    outcome = audited(job(lambda y: y), framework, target="labels", num_classes=CLASSES)
    assert outcome.warned == ["sanity_callbacks: option 'target' is 'labels', but `batch` has no 'labels'; it has 0, 1"]


def test_advice_for_a_plain_loop(device):
    model, (x, _) = mlp(), table()
    with pytest.raises(SanityError, match=rf'(?s)model-device.*model.to\("{device}"\)'), audit(model):
        model(x.to(device))
    with pytest.raises(SanityError, match=r"(?s)input-device.*\.to\(device\)"), audit(model.to(device), x):
        model(x)
    with audit(model, x) as report:
        model(x.to(device))
    assert report.findings == []


def test_the_report_file(framework):
    outcome = audited(job(), framework, report_path=Path("new/folder/report.json"))
    assert [path.name for path in Path("new/folder").iterdir()] == ["report.json"]
    assert Report.from_dict(json.loads(Path("new/folder/report.json").read_text())) == outcome.report


@pytest.mark.parametrize("path", ["file/report.json", "."])
def test_a_report_that_cannot_be_written_is_a_warning(framework, path):
    Path("file").touch()
    outcome = audited(job(lambda y: y), framework, report_path=path)
    assert outcome.error is None and len(outcome.warned) == 1
    assert "could not write the report" in outcome.warned[0]


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="newer than this torch")
def test_the_class_count_of_a_fused_head_is_in_its_weight(framework, device):
    class FusedHead(nn.Module):
        def __init__(self, classes):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(classes, 7))

        def forward(self, hidden, y):
            return F.linear_cross_entropy(hidden, self.weight, y)

    outcome = audited(job(lambda y: y, FusedHead(3), mlp(7)), framework, device)
    assert "class 3, but the model scores 3 classes" in str(outcome.error) and "give the head 4" in str(outcome.error)
    assert audited(job(lambda y: y, FusedHead(4), mlp(7)), framework, device).codes == []
