"""Explains an error of a step that nobody watched, from its traceback and from the first step."""

from dataclasses import replace

from torch import Tensor

from sanity_callbacks.contract import late_batches
from sanity_callbacks.contract.requirements import Breach, Need
from sanity_callbacks.contract.view import findings_of
from sanity_callbacks.crash import diagnosis, history, rebuilding, rows
from sanity_callbacks.crash.first_steps import FirstStep
from sanity_callbacks.crash.history import History
from sanity_callbacks.introspect.containers import leaves
from sanity_callbacks.observe.calls import Call, tensors_in
from sanity_callbacks.report import Finding
from sanity_callbacks.step.reporter import Reporter
from sanity_callbacks.step.view import Step

# What torch says of each kind of breach, and the code that it gets.
_SIGNS = {
    Need.CLASSES: ("label-range", ("out of bounds", "out of range", "class values")),
    Need.IDS: ("index-range", ("out of bounds", "out of range")),
    Need.LENGTH: ("index-range", ("out of bounds", "out of range", "must match")),
    Need.PROBABILITIES: ("target-range", ("between 0 and 1",)),
    Need.FINITE: ("non-finite", ()),
}
_NOT_ABOUT_THE_BATCH = ("stale-graph", "inplace-edit", "unused-parameter")
_MOST_DIFFERENCES = 3


def explain(step: Step, first: FirstStep | None, error: BaseException, reporter: Reporter) -> list[Finding]:
    if first:
        first.revive(step.info.batch)
    else:
        for leaf in leaves(step.info.batch, "batch", kinds=(Tensor,)):
            step.origins.add_field(leaf)
    call = rebuilding.rebuilt_call(error, step.origins, first.origins if first else [])
    if call.name == "backward":
        _point_at_the_loss(step, call)
    findings = diagnosis.findings_for(step, call, reporter, with_fallbacks=False)
    tensors = {leaf.path: leaf.value for leaf in leaves(step.info.batch, "", kinds=(Tensor,))}
    terms = [term for term in first.terms if term.requirement.need in _SIGNS] if first else []
    breaches = list(late_batches.breaches(((term, tensors.get(term.route.field.path)) for term in terms), "this batch"))
    for breach, _ in breaches:
        if not findings and _has_failed_on(breach, call):
            findings = findings_of(step, breach, reporter)
    findings = findings or diagnosis.findings_for(step, call, reporter)
    return [replace(finding, notes=(*finding.notes, *_evidence(step, finding, breaches))) for finding in findings]


def _has_failed_on(breach: Breach, call: Call) -> bool:
    return breach.requirement.is_enforced and call.error_mentions(*_SIGNS[breach.requirement.need][1])


def _point_at_the_loss(step: Step, call: Call) -> None:
    """A framework calls `backward` in a place of its own, and what the user can edit is the loss."""
    in_first_step = next(reversed(step.record.trained_losses), step.record.returned)
    if in_first_step is None:
        return
    for loss in tensors_in(call.args[:1]):
        if loss.requires_grad:
            rebuilding.inherit(step.origins, loss, in_first_step)
    if call.site.by_framework and in_first_step.site.file:
        call.site = in_first_step.site.in_layer(None)


def _evidence(step: Step, finding: Finding, breaches: list[tuple[Breach, list[int]]]) -> list[str]:
    """How the batch differs from one that worked, and where it lies in the dataset."""
    if step.info.batch is None or step.info.batch_index == 0 or finding.code in _NOT_ABOUT_THE_BATCH:
        return []
    notes = []
    changes = history.differences(step.state(History).first_batch, history.layouts_of(step.info.batch))
    if changes and step.state(History).is_of_this_loader and finding.code != "last-batch":
        notes.append(f"the first batch worked; in this one {'; '.join(changes[:_MOST_DIFFERENCES])}")
    blamed = [
        at for breach, positions in breaches for at in positions if _SIGNS[breach.requirement.need][0] == finding.code
    ]
    if served := step.state(History).served():
        notes.append(rows.whereabouts(served.loader.dataset, served.rows, min(blamed, default=None)))
    return notes
