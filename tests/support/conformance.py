"""One suite for all adapters. A test file lists its own faults and near misses, and imports `TestConformance`.

A fault takes `mend`, and then applies the very advice that its finding gives.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from support.late import assert_confirmed
from support.runs import NOTICERS, assert_unchanged, audited, callback_for, is_finite, pinned, reset_device

FAULTS, HEALTHY, CRASHES, ASSERTING_CRASHES, SILENT, SOUND = [], [], [], [], [], []
ASSERTING = ("label-range", "index-range", "target-range", "wrong-activation")


@dataclass
class Fault:
    make: Callable
    code: str
    advice: tuple  # the help has one of these
    mentions: tuple
    severity: str
    needs_device: bool
    foreseeable: bool
    is_late: bool  # it lies in a stored row beyond the first batch


def fault(code, advice, *mentions, severity="error", needs_device=False, foreseeable=False, is_late=False):
    def add(make):
        choices = (advice,) if isinstance(advice, str) else advice
        FAULTS.append(Fault(make, code, choices, mentions, severity, needs_device or foreseeable, foreseeable, is_late))
        return make

    return add


@dataclass
class Named:
    make: Callable
    code: str
    mentions: tuple


def listing_in(cases):
    """Gives a decorator for makers that take `mend`, and then follow the advice."""

    def named(code, *mentions):
        def add(make):
            cases.append(Named(make, code, mentions))
            return make

        return add

    return named


def healthy(make):
    """A correct job that a careless audit would flag or change."""
    HEALTHY.append(make)
    return make


# Each of these arguments of a test stands for some of its file's cases.
CHOICES = {
    "host_fault": lambda fault: not fault.needs_device,
    "any_fault": lambda fault: True,
    "asserting_fault": lambda fault: fault.code in ASSERTING,
    "late_asserting_fault": lambda fault: fault.code in ASSERTING and fault.is_late and fault.severity == "error",
    "foreseeable_fault": lambda fault: fault.foreseeable,
    "portable_fault": lambda fault: fault.foreseeable or not fault.needs_device,
}


OTHER_CASES = {
    "near_miss": HEALTHY,
    "any_crash": CRASHES,
    "asserting_crash": ASSERTING_CRASHES,
    "silent_fault": SILENT,
    "look_alike": SOUND,
}
KINDS = (*CHOICES, *OTHER_CASES)


def cases_of(module, argument):
    if argument in OTHER_CASES:
        makers = ((getattr(case, "make", case), case) for case in OTHER_CASES[argument])
        return {make.__name__: case for make, case in makers if make.__module__ == module}
    return {f.make.__name__: f for f in FAULTS if f.make.__module__ == module and CHOICES[argument](f)}


def assert_named_and_mended(fault, adapter, device):
    updates = []
    with register_optimizer_step_post_hook(lambda *_: updates.append(1)):
        outcome = audited(job := fault.make(mend=False), adapter, device)
    assert outcome.codes == [fault.code], outcome.report
    (finding,) = outcome.report.findings
    assert finding.severity == fault.severity
    if was_foretold := fault.is_late and outcome.foretold:
        assert_confirmed(outcome, fault.code)
        assert is_finite(job.model)
        (finding,) = (*outcome.foretold.findings, *outcome.foretold.remarks)
    assert [text for text in fault.mentions if text not in str(finding)] == [], finding
    assert any(advice in finding.help for advice in fault.advice), finding
    assert Path(__file__).parents[1] in Path(finding.file).parents
    assert finding.stage == "train"
    if was_foretold:
        assert len(updates) == outcome.finding.batch
    elif fault.severity == "error":
        assert str(finding) in str(outcome.error)
        # A plain loop's step ends only with its next batch, and some findings wait for the step's end.
        assert len(updates) <= (adapter == "loop" and fault.code in ("num-classes", "detached-loss"))
    else:
        assert (outcome.error, outcome.warned) == (None, [str(replace(finding, source=None))])
        assert updates

    mended = fault.make(mend=True)
    outcome = audited(mended, adapter, device)
    assert outcome.codes == [], outcome.report
    assert is_finite(mended.model)


class TestConformance:
    def test_on_the_host(self, host_fault, adapter):
        assert_named_and_mended(host_fault, adapter, "cpu")

    def test_on_a_device(self, any_fault, adapter, device):
        pinning = replace(any_fault, make=lambda mend: pinned(any_fault.make(mend=mend)))
        assert_named_and_mended(pinning, adapter, device)

    def test_no_kernel_asserts(self, asserting_fault, adapter, sim):
        before = sim.asserts
        assert audited(asserting_fault.make(mend=False), adapter, "sim:0").codes == [asserting_fault.code]
        assert sim.asserts == before

    @pytest.mark.parametrize("first_to_notice", NOTICERS)
    def test_named_after_its_assert_with_no_scan(self, late_asserting_fault, adapter, sim, first_to_notice):
        reset_device(first_to_notice)
        callback, before = callback_for(adapter, scan_labels=False), sim.asserts
        with pytest.raises(RuntimeError) as raised:
            pinned(late_asserting_fault.make(mend=False)).fit(adapter, [callback], "sim:0")
        assert (sim.asserts - before, callback.report.codes) == (1, [late_asserting_fault.code])
        assert raised.value.__notes__ == [str(callback.report.findings[0])]

    def test_foreseen_on_the_host(self, foreseeable_fault, framework):
        outcome = audited(foreseeable_fault.make(mend=False), framework, rehearse_gpu=True)
        assert (outcome.codes, outcome.error) == ([foreseeable_fault.code], None), outcome.report
        assert len(outcome.warned) == 1
        assert [text for text in foreseeable_fault.mentions if text not in outcome.warned[0]] == []

    def test_mended_code_is_portable(self, portable_fault, framework):
        job = portable_fault.make(mend=True)
        allowed = set() if job.device is None else {"tensor-device", "unregistered-module"}
        assert set(audited(job, framework, rehearse_gpu=True).codes) <= allowed

    def test_a_near_miss_is_clean_and_bit_identical(self, near_miss, adapter):
        assert_unchanged(near_miss, adapter)

    def test_a_near_miss_is_portable(self, near_miss, framework):
        assert_unchanged(near_miss, framework, rehearse_gpu=True)
