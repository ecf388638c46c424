"""Explains an error that a kernel's assert has caused, or may have."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sanity_callbacks import render
from sanity_callbacks.contract import late_batches
from sanity_callbacks.contract.routes import Term
from sanity_callbacks.contract.view import findings_of
from sanity_callbacks.crash import rows
from sanity_callbacks.crash.asserts import asserting
from sanity_callbacks.crash.asserts.late_asserts import LateAsserts, LoaderKey, TestedBatch
from sanity_callbacks.crash.diagnosis import diagnose
from sanity_callbacks.crash.view import Crash, Kind
from sanity_callbacks.introspect import device_errors
from sanity_callbacks.observe.loader_watch import BATCHES_FETCHED_AHEAD
from sanity_callbacks.ops import values
from sanity_callbacks.report import Finding
from sanity_callbacks.step.adapter import StepInfo
from sanity_callbacks.step.findings import any_error
from sanity_callbacks.step.reporter import Reporter
from sanity_callbacks.step.view import Step

StepOf = Callable[[LoaderKey], Step]

_MOST_CALLS_NAMED = 4
_MANY = 4  # batches


def explain(crash: Crash, info: StepInfo, asserts: LateAsserts, step_of: StepOf, reporter: Reporter) -> list[Finding]:
    """Find the assert's cause, or else add a note. A library's failure counts only if a batch is out of range."""
    is_assert = crash.kind is Kind.DEVICE_ASSERT
    results = list(asserts.results(info)) if is_assert or device_errors.is_library_failure(crash.error) else []
    broken, findings = [result for result in results if result.offenders], []
    if culprit := _culprit(broken, is_assert):
        latest = next(result for result in reversed(broken) if result.term is culprit.term)
        findings = _findings_of(culprit, latest, info, step_of(culprit.key), reporter)
    if not findings:
        step = step_of(key := asserts.key_for(info))
        if not is_assert:
            return diagnose(step, crash, reporter)
        findings = _by_elimination(crash, info, step, asserts.terms(key), results, reporter)
    surfaced = f"the assert surfaced {_moment(info)}"
    surfaced += "" if is_assert else ", as the failure of a library's next call"
    return [replace(finding, notes=(*finding.notes, f"{surfaced}; the device was not read")) for finding in findings]


def _culprit(broken: list[TestedBatch], is_assert: bool) -> TestedBatch | None:
    """The oldest batch that is certain to assert. Where the step may fix such values, a lone recent one counts."""
    for is_enforced in (True, False) if is_assert else (True,):
        alike = [result for result in broken if result.term.requirement.is_enforced is is_enforced]
        if sure := next((result for result in alike if not result.doubt), None):
            return None if _is_routine([result for result in alike if result.term is sure.term]) else sure
        if len({result.age for result in alike}) == 1:
            lone = alike[0]
            signs = lone.age < BATCHES_FETCHED_AHEAD, not lone.term.requirement.doubt
            return lone if (any(signs) if is_assert else all(signs)) else None
    return None


def _is_routine(broken: list[TestedBatch]) -> bool:
    """Whether many batches breach by several values, with valid ones between, as a second head's labels would."""
    if len(broken) < _MANY or broken[0].age - broken[-1].age < len(broken):
        return False
    return len({value for result in broken for value in result.offenders}) > 1


def _findings_of(
    culprit: TestedBatch, latest: TestedBatch, info: StepInfo, step: Step, reporter: Reporter
) -> list[Finding]:
    (stage, dataloader), source = culprit.key, culprit.batch.source
    breach, positions = next(late_batches.breaches([(culprit.term, culprit.tensor)], _subject(culprit)))
    breach.stage = stage
    if source and (drawn := source.rows(culprit.batch.number or 0)):
        dataset = getattr(source.loader(), "dataset", None)
        breach.evidence.append(rows.location(dataset, drawn, next(iter(positions), None)))
    if latest is not culprit:
        breach.evidence.append(f"{_subject(latest)} is out of range too, and is the latest that is")
    if not culprit.is_of_latest_pass:
        breach.evidence.append("that batch is of an earlier pass over the data")
    is_same_epoch = culprit.is_of_latest_pass and (
        stage == info.stage or (stage, info.stage) == ("train", "validation")
    )
    moment: dict[str, Any] = {"stage": stage, "dataloader": dataloader, "batch": culprit.number}
    found = findings_of(step, breach, reporter)
    return [replace(finding, **moment, epoch=info.epoch if is_same_epoch else None) for finding in found]


def _by_elimination(
    crash: Crash, info: StepInfo, step: Step, terms: list[Term], results: list[TestedBatch], reporter: Reporter
) -> list[Finding]:
    """Run the rules on the only call left that can assert. Without a finding, leave the evidence with the crash."""
    enforced = [term for term in terms if term.requirement.is_enforced]
    tests = [[result for result in results if result.term is term] for term in enforced]
    cleared = [own[0].term.requirement for own in tests if own and not any(result.offenders for result in own)]
    suspects = asserting.suspects(step.record, cleared)
    if len(cleared) == len(enforced) and len(suspects) == 1:
        crash.asserted = suspects[0]
    if any_error(findings := diagnose(step, crash, reporter)):
        return findings
    calls = "; ".join(map(step.made_by, (suspects or asserting.calls(step.record))[:_MOST_CALLS_NAMED]))
    notes = [
        f"the assert surfaced {_moment(info)}, and may stem from an earlier batch",
        *[*dict.fromkeys(map(_what_was_seen, enforced, tests))][:_MOST_CALLS_NAMED],
        calls and f"calls that could have asserted: {calls}",
        (rerun := step.rerun_advice("checks every batch before its kernels")) and f"to name it, {rerun}",
    ]
    crash.notes += filter(None, notes)
    return findings


def _what_was_seen(term: Term, results: list[TestedBatch]) -> str:
    name, broken = f"`{term.route.field.name}`", [result for result in results if result.offenders]
    if not results:
        return f"{name} was not tested: no copy of it is on the host, or its layer has changed since the first step"
    batches = f"the last {render.counted(len(results), 'batch', 'batches')}"
    if not broken:
        return f"{name} is in range in {batches}"
    bad = values.named(broken[-1].offenders)
    fact = f"{name} is outside the first step's range in {len(broken)} of {batches}, last in {_subject(broken[-1])}"
    return f"{fact} ({bad})" + (f", but {broken[-1].doubt}" if broken[-1].doubt else "")


def _subject(result: TestedBatch) -> str:
    return "a recent batch" if result.number is None else f"{result.key[0] or ''} batch {result.number}".lstrip()


def _moment(info: StepInfo) -> str:
    return "later" if info.batch_index is None else f"in {info.stage or ''} batch {info.batch_index}".replace("  ", " ")
