"""Asks the rules for the cause of a crash, in an audited step or in any later one."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from sanity_callbacks import render
from sanity_callbacks.contract import late_batches
from sanity_callbacks.contract.requirements import Breach, Need
from sanity_callbacks.contract.routes import Term
from sanity_callbacks.contract.view import findings_of
from sanity_callbacks.crash import history, rows
from sanity_callbacks.crash.view import CRASHED, MISTAKES, Crash, CrashCheck
from sanity_callbacks.introspect.containers import leaves
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.ops.values import dtype_name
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
_NOT_ABOUT_THE_BATCH = ("stale-graph", "inplace-edit", "unused-parameter")
_MOST_DIFFERENCES = 3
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
        return [replace(found, notes=(*found.notes, *_evidence(step, crash, found, breaches))) for found in findings]
    if not any_error(findings):  # the error stays, and no summary follows it
        for remark in (finding for finding in findings if finding.severity == "remark"):
            crash.raised.add_note(str(remark))
        if call and call.name != "backward" and any(tensor.ndim for _, tensor in call.operands):
            crash.raised.add_note(_operands_note(step, call))
    return findings


def _has_failed_on(breach: Breach, crash: Crash) -> bool:
    return breach.requirement.is_enforced and crash.mentions(*_SIGNS[breach.requirement.need][1])


def _operands_note(step: Step, call: Call) -> str:
    inside = f" in {step.layer(call.site.layer)}" if call.site.layer is not None else ""
    lines = [f"sanity_callbacks: `{call.op.label}` failed{inside}, at {call.site}"]
    for role, tensor in call.operands[:8]:
        origin = step.origins.of(tensor)
        name = step.name_of(origin)
        facts = f"shape {origin.shape}, {dtype_name(tensor.dtype)}, on {tensor.device}"
        lines.append(f"  {role}: {facts}" + (f", from {name}" if name else ""))
    return "\n".join(map(render.printable, lines))


def _evidence(step: Step, crash: Crash, finding: Finding, breaches: list[tuple[Breach, list[int]]]) -> list[str]:
    """Notes on how the batch differs from one that worked, and on which rows of the dataset it holds."""
    if step.batch is None or step.info.batch_index == 0 or finding.code in _NOT_ABOUT_THE_BATCH:
        return []
    notes = []
    changes = history.differences(crash.history.first_batch, history.layouts_of(step.batch))
    if changes and crash.history.is_of_this_loader and finding.code != "last-batch":
        notes.append(f"the first batch worked; in this one {'; '.join(changes[:_MOST_DIFFERENCES])}")
    blamed = [
        at for breach, positions in breaches for at in positions if _SIGNS[breach.requirement.need][0] == finding.code
    ]
    if served := crash.served:
        notes.append(rows.location(served.loader.dataset, served.rows, min(blamed, default=None)))
    return notes


def on_refused_data(*, codes: Codes) -> Callable[[CrashCheck], CrashCheck]:
    """Register `check(step, crash)` for a framework that raises on the arrays it was given, before any step."""
    return adding_check(REFUSED, codes)
