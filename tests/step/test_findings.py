"""What is done about a finding or an error."""

import json
import pickle
from pathlib import Path

import lightning
import pytest
import torch
import torch.nn.functional as F
from support.asserting import moved, rand
from support.jobs import mislabelled
from support.runs import Job, Net, audited, audited_block, callback_for, classifying, mlp, table
from torch import nn

from sanity_callbacks import SanityError, SanityWarning, audit
from sanity_callbacks.ops import values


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
        "   = help: if labels count from 1, subtract 1 in the dataset; "
        "if there are 5 classes, give the head `2` 5 outputs\n"
        "sanity_callbacks: 1 finding (label-range) on cpu; audited Sequential: 1 batch"
    )
    assert isinstance(raised.value.__cause__, IndexError)
    twin = pickle.loads(pickle.dumps(raised.value))
    assert (str(twin), twin.report) == (str(raised.value), report)


def test_fail_on_warning(framework):
    outcome = audited(
        mislabelled(lambda y: y, lambda out, y: F.cross_entropy(out.softmax(1), y)), framework, fail_on="warning"
    )
    assert outcome.error and outcome.codes == ["wrong-activation"]


def test_fail_on_never_leaves_torchs_error(framework):
    with pytest.warns(SanityWarning, match="label-range"), pytest.raises(IndexError, match="Target 4"):
        mislabelled().fit(framework, [callback_for(framework, fail_on="never")])


def test_fail_on_never_reports_before_the_kernel(framework, sim):
    callback = callback_for(framework, fail_on="never", report_path="report.json")
    with pytest.warns(SanityWarning), pytest.raises(RuntimeError, match="device-side assert") as raised:
        mislabelled().fit(framework, [callback], "sim:0")
    assert "error[label-range]" in "".join(raised.value.__notes__)
    assert [f["code"] for f in json.loads(Path("report.json").read_text())["findings"]] == ["label-range"]


def test_ignored_codes_and_lines(framework):
    def excused(out, y):
        return F.cross_entropy(out.softmax(1), y)  # sanity: ignore[non-finite, Wrong_Activation]

    def excused_for_another(out, y):
        return F.cross_entropy(out.softmax(1), y)  # sanity: ignore[non-finite]

    assert audited(mislabelled(lambda y: y, excused), framework).codes == []
    assert audited(mislabelled(lambda y: y, excused_for_another), framework).codes == ["wrong-activation"]
    assert audited(mislabelled(lambda y: y, excused_for_another), framework, ignore="wrong-activation").codes == []
    with pytest.raises(IndexError):
        audited(mislabelled(), framework, ignore=["label-range"])


def test_disabled(framework):
    with pytest.raises(IndexError) as raised:
        audited(mislabelled(), framework, enabled=False)
    assert not hasattr(raised.value, "__notes__")


def test_every_batch_names_the_batch_and_the_position(framework, device):
    late = mislabelled(lambda y: y.index_fill(0, torch.tensor([29]), 9))
    (finding,) = audited(late, framework, device, batches=-1, scan_labels=False).error.report.findings
    assert finding.batch == 3
    assert "train batch 3" in str(finding) and "first at index 5" in str(finding)


def test_two_causes_at_one_call(framework):
    outcome = audited(mislabelled(F.one_hot, lambda out, y: F.cross_entropy(out.long(), y)), framework)
    assert outcome.codes == ["prediction-dtype", "one-hot-target"]


def test_an_unexplained_error_gains_a_note(framework):
    model = Net(lambda m, x: m.inner(x), inner=Net(lambda m, x: x.histc(bins=0), head=mlp()))
    with pytest.raises(RuntimeError, match="bins must be") as raised:
        audited(mislabelled(model=model), framework)
    (note,) = raised.value.__notes__
    assert type(raised.value) is RuntimeError
    assert all(part in note for part in ("inner` (Net)", "float32 tensor of shape (8, 6)", "batch[0]"))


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

    assert audited(mislabelled(lambda y: y, loss), framework).codes == []
    assert len(caught) == 6 and not hasattr(caught[0], "__notes__")


def test_a_caught_preemption_stays(framework, device):
    def loss(out, y):
        try:
            return F.cross_entropy(out, y)
        except RuntimeError:
            return out.sum()

    outcome = audited(mislabelled(loss=loss), framework, device)
    assert outcome.error and outcome.codes == ["label-range"]


def test_a_fault_in_a_loss_that_is_only_logged_is_a_warning(framework):
    def loss(out, y):
        F.mse_loss(out[:, :1], y.float())
        F.huber_loss(out[:, 0], y.double())
        return F.cross_entropy(out, y)

    outcome = audited(mislabelled(lambda y: y, loss), framework)
    assert (outcome.codes, outcome.error) == (["target-shape"], None)


def test_a_bug_in_a_rule_is_contained(framework, monkeypatch):
    monkeypatch.setattr(values.Span, "is_empty", property(lambda span: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        audited(mislabelled(lambda y: y), framework)
    monkeypatch.delenv("SANITY_CALLBACKS_RAISE_BUGS")
    outcome = audited(mislabelled(lambda y: y), framework)
    assert outcome.codes == [] and "a bug in sanity_callbacks: ZeroDivisionError" in outcome.skipped


def test_advice_for_a_plain_loop(device):
    model, (x, _) = mlp(), table()
    with pytest.raises(SanityError, match=rf'(?s)model-device.*model.to\("{device}"\)'), audit(model):
        model(x.to(device))
    with pytest.raises(SanityError, match=r"(?s)input-device.*\.to\(device\)"), audit(model.to(device), x):
        model(x)
    with audit(model, x) as report:
        model(x.to(device))
    assert report.findings == []


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="newer than this torch")
def test_the_class_count_of_a_fused_head_is_in_its_weight(framework, device):
    class FusedHead(nn.Module):
        def __init__(self, classes):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(classes, 7))

        def forward(self, hidden, y):
            return F.linear_cross_entropy(hidden, self.weight, y)

    outcome = audited(mislabelled(lambda y: y, FusedHead(3), mlp(7)), framework, device)
    assert "class 3, but the model scores 3 classes" in str(outcome.error) and "give the head 4" in str(outcome.error)
    assert audited(mislabelled(lambda y: y, FusedHead(4), mlp(7)), framework, device).codes == []


def test_an_ignored_error_hides_nothing():
    model, (x, _) = mlp(1), table(8)
    x[0, 0] = torch.nan
    broadcast = audited_block(lambda: F.mse_loss(model(x), torch.zeros(8)).backward(), model, ignore="target-shape")
    assert broadcast.codes == ["non-finite"]
    one_logit = mislabelled(lambda y: y % 2, model=mlp(1))
    assert audited(one_logit, "lightning").codes == ["num-classes"]
    assert audited(one_logit, "lightning", ignore="num-classes").codes == ["label-range"]


def test_a_check_whose_codes_are_ignored_never_runs(monkeypatch):
    monkeypatch.setattr(values, "is_binary", lambda *_: pytest.fail("it ran"))
    unsigned = classifying(F.soft_margin_loss, 1, lambda y: (y[:, None] % 2).float())
    assert audited(unsigned, "lightning", ignore="target-range").codes == []


def test_a_broken_context_says_nothing_about_the_call_that_meets_it():
    def fail(*_):
        raise error

    model, error = nn.Linear(2, 2), RuntimeError("CUDA error: an illegal memory access was encountered (device, size)")
    model.register_forward_pre_hook(fail)
    outcome = audited_block(lambda: torch.ones(3).apply_(fail), model)
    assert (outcome.error, outcome.codes, hasattr(error, "__notes__")) == (error, [], False)


def test_a_device_error_that_our_read_meets_is_the_users(sim, monkeypatch):
    monkeypatch.delenv("SANITY_CALLBACKS_RAISE_BUGS")
    x, y, ids = rand(2, 4), moved([0, 1]), moved([7])

    def step():
        with torch._C.DisableTorchFunction():  # as inside an extension
            x[:, ids]
        F.cross_entropy(x, y)

    outcome = audited_block(step)
    assert "device-side assert" in str(outcome.error) and "bug" not in outcome.skipped


@pytest.mark.parametrize("way", ["code", "environment", "file"])
def test_nothing_raises_with_the_audit_off(framework, monkeypatch, way):
    Path("sanity_callbacks.toml").write_text("enabled = false\nbatchez = 0" if way == "file" else "[[broken")
    monkeypatch.setenv("SANITY_CALLBACKS", "0" if way == "environment" else "")
    options = {"code": {"enabled": False, "batches": 0}, "environment": {"batches": 0}, "file": {}}[way]
    assert audited(Job(mlp(), *table()), framework, **options).report.batches == {}


def test_the_wrong_callback_names_the_right_import(framework):
    if framework == "lightning" and lightning.__version__.startswith("2.2"):
        pytest.skip("this Lightning refuses a foreign callback before it asks for any attribute")
    (other,) = {"lightning", "skorch"} - {framework}
    with pytest.raises(AttributeError, match=f"from sanity_callbacks.{framework} import SanityCallback"):
        Job(mlp(), *table()).fit(framework, [callback_for(other)])
