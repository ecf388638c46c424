"""One suite for both adapters: each fault is named, and its advice mends it."""

import pytest
import torch
from faults import FAULTS
from support import audited
from torch.optim.optimizer import register_optimizer_step_post_hook

from sanity_callbacks.rules import RULES


def cases(chosen):
    return pytest.mark.parametrize("fault", [f for f in FAULTS if chosen(f)], ids=lambda fault: fault.make.__name__)


def assert_named_and_mended(fault, framework, device):
    updates = []
    with register_optimizer_step_post_hook(lambda *_: updates.append(1)):
        outcome = audited(fault.make(mend=False), framework, device)
    assert outcome.codes == [fault.code], outcome.report
    (finding,) = outcome.report.findings
    assert finding.severity == fault.severity
    assert [text for text in fault.mentions if text not in str(finding)] == [], finding
    assert any(advice in finding.help for advice in fault.advice), finding
    assert finding.file.endswith(("faults.py", "support.py"))
    assert finding.stage == "train"
    if fault.severity == "error":
        assert str(finding) in str(outcome.error)
        assert not updates
    else:
        assert (outcome.error, outcome.warned) == (None, [str(finding)])
        assert updates

    mended = fault.make(mend=True)
    outcome = audited(mended, framework, device)
    assert outcome.codes == [], outcome.report
    assert all(torch.isfinite(parameter.cpu()).all() for parameter in mended.model.parameters())


@cases(lambda fault: not fault.needs_device)
def test_on_the_host(fault, framework):
    assert_named_and_mended(fault, framework, "cpu")


@cases(lambda fault: True)
def test_on_a_device(fault, framework, device):
    assert_named_and_mended(fault, framework, device)


@cases(lambda fault: fault.code in ("label-range", "index-range", "target-range", "wrong-activation"))
def test_no_kernel_asserts(fault, framework, sim):
    before = sim.asserts
    assert audited(fault.make(mend=False), framework, "sim:0").codes == [fault.code]
    assert sim.asserts == before


@cases(lambda fault: fault.foreseeable)
def test_foreseen_on_the_host(fault, framework):
    outcome = audited(fault.make(mend=False), framework, rehearse_gpu=True)
    assert (outcome.codes, outcome.error) == ([fault.code], None), outcome.report
    assert len(outcome.warned) == 1
    assert [text for text in fault.mentions if text not in outcome.warned[0]] == []


@cases(lambda fault: fault.foreseeable or not fault.needs_device)
def test_mended_code_is_portable(fault, framework):
    job = fault.make(mend=True)
    if job.device is None:
        assert audited(job, framework, rehearse_gpu=True).codes == []
    else:
        assert set(audited(job, framework, rehearse_gpu=True).codes) <= {"tensor-device", "unregistered-module"}


def test_the_catalogue_covers_every_code():
    assert {fault.code for fault in FAULTS} == set(RULES) - {
        "forward-arguments",
        "input-device",
    }  # see each adapter's tests
