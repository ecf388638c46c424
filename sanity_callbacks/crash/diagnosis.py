"""Asks the rules why a call has failed."""

from sanity_callbacks import render
from sanity_callbacks.crash import failures
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.ops.values import dtype_name
from sanity_callbacks.report import Finding
from sanity_callbacks.step.registry import When
from sanity_callbacks.step.reporter import Reporter
from sanity_callbacks.step.view import Step

REFUSED, ASSERTED = "refused", "asserted"


def findings_for(step: Step, call: Call, reporter: Reporter, with_fallbacks: bool = True) -> list[Finding]:
    due = [pair for when in (When.FAILED, When.GUARD) for pair in reporter.due(when, step, call, subject=call.name)]
    return reporter.findings(sorted(due, key=lambda pair: pair[0].is_fallback), has_error=not with_fallbacks)


def diagnose(step: Step, error: BaseException, reporter: Reporter) -> list[Finding]:
    """Of an error in an audited step. One that no rule explains gains a note on the call's operands, if they tell."""
    call = failures.failed_call(error)
    findings = findings_for(step, call, reporter)
    if not findings and call.name != "backward" and any(tensor.ndim for _, tensor in call.operands):
        error.add_note(_note(step, call))
    return findings


def _note(step: Step, call: Call) -> str:
    inside = f" in {step.layer(call.site.layer)}" if call.site.layer is not None else ""
    lines = [f"sanity_callbacks: `{call.op.label}` failed{inside}, at {call.site}"]
    for role, tensor in call.operands[:8]:
        origin = step.origins.of(tensor)
        name = step.name_of(origin)
        facts = f"shape {origin.shape}, {dtype_name(tensor.dtype)}, on {tensor.device}"
        lines.append(f"  {role}: {facts}" + (f", from {name}" if name else ""))
    return "\n".join(map(render.printable, lines))
