"""Asks the rules for the cause of a crash, in an audited step or in any later one."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from sanity_callbacks.contract import late_batches
from sanity_callbacks.contract.requirements import Breach, Need
from sanity_callbacks.contract.routes import Term
from sanity_callbacks.contract.view import findings_of
from sanity_callbacks.crash.evidence import of_the_batch
from sanity_callbacks.crash.view import CRASHED, MISTAKES, Crash, CrashCheck, Kind
from sanity_callbacks.introspect.best_effort import best_effort
from sanity_callbacks.introspect.containers import leaves
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.origins import BATCH, CASTS, COPIES, MOVES
from sanity_callbacks.ops import lookups, values
from sanity_callbacks.report import Finding
from sanity_callbacks.step.findings import any_error
from sanity_callbacks.step.registry import Codes, When, adding_check
from sanity_callbacks.step.reporter import Reporter
from sanity_callbacks.step.view import Step

# For each kind of breach: the code of its finding, and words of torch's error.
_SIGNS = {
    Need.CLASSES: ("label-range", ("out of bounds", "out of range", "class values")),
    Need.IDS: ("index-range", ("out of bounds", "out of range")),
    Need.LENGTH: ("index-range", ("out of bounds", "out of range", "must match")),
    Need.PROBABILITIES: ("target-range", ("between 0 and 1",)),
    Need.FINITE: ("non-finite", ()),
}
_RANGES = ("label-range", "index-range")
_NOT_ABOUT_THE_BATCH = ("stale-graph", "inplace-edit", "unused-parameter")
_COMPARING = ("last-batch", "out-of-memory")  # the batch with the first, in words of their own
REFUSED = "refused"  # the moment at which a framework raises on its arrays


def diagnose(step: Step, crash: Crash, reporter: Reporter, terms: Sequence[Term] = ()) -> list[Finding]:
    """Find the cause: the rules' findings, else a breach of the first step's `terms`, else the fallbacks' findings."""
    due, call = reporter.due(CRASHED, step, crash), crash.call
    if call and crash.kind in MISTAKES:
        for when in (When.FAILED, When.GUARD):
            due += reporter.due(when, step, call, subject=call.name)
    findings = reporter.findings(due, has_error=True)  # which leaves out the fallbacks
    tensors = {leaf.path: leaf.value for leaf in leaves(step.batch, "", kinds=(Tensor,))}
    tested = ((term, tensors.get(term.route.field.path)) for term in terms if term.requirement.need in _SIGNS)
    breaches = list(late_batches.breaches(tested, "this batch"))
    for breach, _ in breaches:
        if not any_error(findings) and _has_failed_on(breach, crash):
            findings += findings_of(step, breach, reporter)
    findings += reporter.findings([pair for pair in due if pair[0].is_fallback], any_error(findings))
    if not crash.was_audited:
        return [replace(found, notes=(*found.notes, *_batch_notes(step, crash, found, breaches))) for found in findings]
    if not any_error(findings):  # the error stays, and no summary follows it
        for remark in (finding for finding in findings if finding.severity == "remark"):
            add_note(crash.raised, remark)
    return findings


def add_note(error: BaseException, note: object) -> None:
    with suppress(Exception):  # the class may be frozen, and the note is in the report too
        error.add_note(str(note))


def _has_failed_on(breach: Breach, crash: Crash) -> bool:
    return breach.requirement.is_enforced and crash.mentions(*_SIGNS[breach.requirement.need][1])


def _batch_notes(step: Step, crash: Crash, finding: Finding, breaches: list[tuple[Breach, list[int]]]) -> list[str]:
    """Notes on how the batch differs from one that worked, and on which rows of the dataset it holds."""
    if step.batch is None or step.info.batch_index == 0 or finding.code in _NOT_ABOUT_THE_BATCH:
        return []
    blamed = [
        at for breach, positions in breaches for at in positions if _SIGNS[breach.requirement.need][0] == finding.code
    ]
    if finding.code in _RANGES and crash.call and crash.kind is Kind.TORCH:
        blamed = blamed or list(_bad_positions(step, crash.call))
    return list(of_the_batch(step, crash, min(blamed, default=None), compares=finding.code not in _COMPARING))


@best_effort(())
def _bad_positions(step: Step, call: Call) -> list[int]:
    """The first position in the batch of each bad id, where the failed call has got a field with its rows in order."""
    found: list[int] = []
    for lookup in lookups.of_call(call) if call.name in lookups.INDEXING else ():
        source = step.origins.of(lookup.ids).maker(MOVES | CASTS | COPIES | {"squeeze", "unsqueeze"})
        is_by_row = source.op is BATCH and source.shape[:1] == lookup.ids.shape[:1] and values.is_integer(lookup.ids)
        if is_by_row and (outliers := values.outliers(lookup.ids, lookup.least, lookup.size)):
            found += outliers.first[:1]
    return found


def on_refused_data(*, codes: Codes) -> Callable[[CrashCheck], CrashCheck]:
    """Register `check(step, crash)` for a framework that raises on the arrays it was given, before any step."""
    return adding_check(REFUSED, codes)
