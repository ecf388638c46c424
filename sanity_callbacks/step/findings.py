"""What a check may yield, and the findings that are held until it is known whether they matter."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, get_args

from sanity_callbacks.observe.origins import Origin, ancestry
from sanity_callbacks.render import without_secrets
from sanity_callbacks.report import Finding, Severity

_MOST_HELD = 1000


class IfTrained(NamedTuple):
    """A finding about a call that holds only if its result is backpropagated."""

    finding: Finding


class ErrorIfApplied(NamedTuple):
    """A warning about a loss that becomes an error if its NaN or inf reaches a weight."""

    finding: Finding


class Found(NamedTuple):
    """A finding, with how its check yielded it and the codes that it hides."""

    finding: Finding
    kind: type  # `Finding`, `IfTrained` or `ErrorIfApplied`
    hides: frozenset[str]


class BadFindingError(TypeError):
    """A check has yielded something that it may not."""


def finding_in(given: object, codes: frozenset[str]) -> Finding:
    """Unwrap what a check with these codes has yielded, and mask any secret. Raises for an invalid finding."""
    finding = given.finding if isinstance(given, IfTrained | ErrorIfApplied) else given
    if not isinstance(finding, Finding) or finding.code not in codes or finding.severity not in get_args(Severity):
        raise BadFindingError("a check must yield `step.finding(...)`, with one of its codes and a known severity")
    if not all(isinstance(text, str) for text in (finding.message, finding.help, *finding.notes)):
        raise BadFindingError("a finding's message, help and notes must be strings")
    message, help, *notes = map(without_secrets, (finding.message, finding.help, *finding.notes))
    source = finding.source and without_secrets(finding.source)
    return replace(finding, message=message, help=help, notes=tuple(notes), source=source)


def any_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


class HeldFindings:
    """Findings about calls that succeeded, kept until it is known whether the loss depends on those calls."""

    def __init__(self) -> None:
        self._held: list[tuple[Found, Origin | None]] = []

    @property
    def findings(self) -> list[Finding]:
        return [found.finding for found, _ in self._held]

    def hold(self, found: Iterable[Found], result: Origin | None) -> None:
        if len(self._held) < _MOST_HELD:
            self._held += [(entry, result) for entry in found]

    def release_behind(self, loss: Origin, is_trained: bool) -> list[Finding]:
        """Remove and return the findings whose call feeds this loss, if it is trained, or that belong to no call."""
        if not self._held:
            return []
        behind = set(ancestry([loss], lambda origin: origin.grad or not loss.grad)) if is_trained else set()
        released = [found.finding for found, result in self._held if result is None or result in behind]
        self._held = [(found, result) for found, result in self._held if not (result is None or result in behind)]
        return released

    def release_rest(self, has_trained: bool) -> list[Finding]:
        """Remove the other findings and return all but `IfTrained` ones. Beside a trained loss, errors only warn."""
        rest = [found.finding for found, _ in self._held if found.kind is not IfTrained]
        self._held = []
        return [replace(one, severity="warning") if has_trained and one.severity == "error" else one for one in rest]


def cause_of(finding: Finding) -> tuple[str, str, str]:
    """The key that the repeats of a finding share."""
    return finding.code, finding.cause, finding.severity
