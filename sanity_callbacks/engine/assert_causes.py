"""Decides what may be said of an error that a kernel's assert has caused, or may have."""

from dataclasses import replace

from sanity_callbacks import render
from sanity_callbacks.checking import registry
from sanity_callbacks.checking.adapter import StepInfo
from sanity_callbacks.checking.registry import When
from sanity_callbacks.checking.step import Step
from sanity_callbacks.engine.late_asserts import Coverage, LateAsserts, StepFor
from sanity_callbacks.engine.reporter import Reporter
from sanity_callbacks.facts import asserting
from sanity_callbacks.observe import device_errors, failures
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.ops import Op
from sanity_callbacks.observe.origins import Origin
from sanity_callbacks.report import Finding

# A step that may drop or mend a bad value does so at every batch, so an old one proves nothing.
_LATEST_IF_IN_DOUBT = 3
_MOST_CALLS_NAMED = 4


def explain(
    error: BaseException, info: StepInfo, asserts: LateAsserts, step_for: StepFor, reporter: Reporter
) -> list[Finding]:
    """An assert with no finding gets a note. Any other error is left alone unless a batch is certain to assert."""
    is_assert = device_errors.is_assert(error)
    if not (is_assert or device_errors.is_library_failure(error)):
        return []
    findings = asserts.findings(info, step_for, lambda needed: needed.is_enforced and not needed.doubt)
    if is_assert and not findings:
        findings = asserts.findings(info, step_for, lambda needed: needed.is_enforced, _LATEST_IF_IN_DOUBT)
        findings = findings or asserts.findings(info, step_for, lambda needed: not needed.is_enforced)
    if is_assert and not findings:
        coverage = asserts.coverage(info)
        step = step_for(coverage.key)
        suspects = asserting.suspects(step.record, (term.requirement for term in coverage.tested))
        if not coverage.untested and len(suspects) == 1:
            call = Call(Op(failures.DEVICE, "a kernel"), (), {}, suspects[0].site, error=error, made=suspects)
            checks = registry.checks_for(When.ASSERTED, call.name, step.settings.ignore)
            findings = [found.finding for found in reporter.run_checks(checks, (step, call))]
        if not findings:
            error.add_note(_evidence(step, info, coverage, suspects))
    surfaced = f"the assert came to light {_moment(info) or 'later'}"
    surfaced += "" if is_assert else ", as the failure of a library's next call"
    return [replace(finding, notes=(*finding.notes, f"{surfaced}; the device was not read")) for finding in findings]


def _moment(info: StepInfo) -> str:
    if info.batch_index is None:
        return "" if info.epoch is None else f"outside the steps of epoch {info.epoch}"
    return f"in {info.stage or ''} batch {info.batch_index}".replace("  ", " ")


def _evidence(step: Step, info: StepInfo, coverage: Coverage, suspects: list[Origin]) -> str:
    tested, untested = (
        ", ".join(dict.fromkeys(f"`{term.route.field.name}`" for term in terms))
        for terms in (coverage.tested, coverage.untested)
    )
    calls = "; ".join(map(step.made_by, (suspects or asserting.calls(step.record))[:_MOST_CALLS_NAMED]))
    lines = [
        f"sanity_callbacks: the assert came to light {_moment(info) or 'here'}, and may stem from an earlier batch",
        tested and f"  in range in the last {render.counted(coverage.batches, 'batch', 'batches')}: {tested}",
        untested and f"  not tested, since no copy is on the host: {untested}",
        calls and f"  calls that could have asserted: {calls}",
        "  to name it, rerun with `batches=-1`, which checks every batch before its kernels",
    ]
    return "\n".join(map(render.printable, filter(None, lines)))
