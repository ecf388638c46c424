"""What a rule is written against, a built-in one and a team's own alike. See docs/custom-rules.md."""

from sanity_callbacks.crash.view import Crash, Kind, Phase, on_crash
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.ops.values import span
from sanity_callbacks.report import Finding
from sanity_callbacks.step.registry import When, on_call, on_step, register
from sanity_callbacks.step.view import Step

__all__ = [
    "Call",
    "Crash",
    "Finding",
    "Kind",
    "Phase",
    "Step",
    "When",
    "on_call",
    "on_crash",
    "on_step",
    "register",
    "span",
]
