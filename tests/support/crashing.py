"""Runs that crash, each under every adapter, and what has to be true of the error that ends them.

A test file lists its own with `@crash`, and imports `TestCrashes`. A maker takes `mend`, and then follows the advice.
"""

import traceback

import pytest
import torch

from sanity_callbacks import SanityError
from support.conformance import ASSERTING_CRASHES, CRASHES, listing_in
from support.late import holding
from support.runs import (
    BATCH,
    CLASSES,
    FEATURES,
    NOTICERS,
    ROWS,
    Outcome,
    audited,
    callback_for,
    pinned,
    reset_device,
    seed,
)

LATE_ROW, LATE_BATCH = 29, 3


crash = listing_in(CRASHES)


def asserting(code, *mentions):
    """A crash that on an accelerator is a kernel's assert."""
    return lambda make: listing_in(ASSERTING_CRASHES)(code, *mentions)(crash(code, *mentions)(make))


def computed(row_at, rows=ROWS):
    """A dataset that no scan can read."""
    return holding(lambda self, row: row_at(row), rows)


def changing(change, at=(LATE_ROW,)):
    """Healthy rows, but for those that `change` is given."""

    def row_at(row):
        x, y = torch.full((FEATURES,), row / ROWS), row % CLASSES
        return change(x, y) if row in at else (x, y)

    return computed(row_at)


def late_rows():
    return range(LATE_BATCH * BATCH, (LATE_BATCH + 1) * BATCH)


def ending_of(run, callback):
    """The error that ends the run, which has to end with each finding."""
    seed()
    with pytest.raises(Exception) as raised:
        run([callback])
    reset_device()
    last_words = "".join(traceback.format_exception_only(raised.value))
    assert all(str(finding) in last_words for finding in callback.report.findings)
    return Outcome(callback.report, raised.value, [])


def crashed(job, adapter, device="cpu", **options):
    return ending_of(
        lambda callbacks: job.fit(adapter, callbacks, device), callback_for(adapter, **job.options | options)
    )


def assert_explained(outcome, code, *mentions):
    if outcome.codes != [code]:
        raise AssertionError(f"wanted {code}, got {outcome.report}") from outcome.error
    assert [text for text in mentions if text not in str(outcome.finding)] == [], outcome.finding


class TestCrashes:
    def test_explained_and_mended(self, any_crash, adapter):
        outcome = crashed(any_crash.make(mend=False), adapter)
        assert_explained(outcome, any_crash.code, *any_crash.mentions)
        if not isinstance(outcome.error, SanityError):
            with pytest.raises(type(outcome.error)):
                any_crash.make(mend=False).fit(adapter, [])
        assert audited(any_crash.make(mend=True), adapter).codes == []

    @pytest.mark.parametrize("first_to_notice", NOTICERS)
    def test_explained_after_an_assert(self, asserting_crash, adapter, sim, first_to_notice):
        reset_device(first_to_notice)
        outcome = crashed(pinned(asserting_crash.make(mend=False)), adapter, "sim:0")
        assert_explained(outcome, asserting_crash.code, *asserting_crash.mentions, "the device was not read")
