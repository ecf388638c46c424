"""Runs checks, and decides which of their findings are told: it ignores, hides, holds and merges them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.source import ignored_codes
from sanity_callbacks.observe.origins import Origin, ancestry
from sanity_callbacks.report import Finding
from sanity_callbacks.step.registry import Check, ErrorIfApplied, IfTrained

_MOST_HELD = 1000


class Found(NamedTuple):
    """A finding as a check gave it."""

    finding: Finding
    only_if_trained: bool = False
    hides: frozenset[str] = frozenset()
    awaits_update: bool = False


def run_checks(
    checks: Sequence[Check],
    arguments: tuple[Any, ...],
    ignored: Sequence[str],
    contain: Callable[[str, Exception], None],
    has_error: bool = False,
    count_ignored: Callable[[Finding], None] | None = None,
) -> list[Found]:
    """The findings that are neither ignored nor hidden. Hiding comes second, so that an ignored one hides nothing."""
    found: list[Found] = []
    if not checks:
        return found
    dropped: list[Finding] = []
    with torch_internals.OffTheRecord():
        for check in checks:
            if check.is_fallback and (has_error or any_error(entry.finding for entry in found)):
                continue
            try:
                for given in check.function(*arguments) or ():
                    finding = given if isinstance(given, Finding) else given.finding
                    assert finding.code in check.codes, f"it has not declared {finding.code}"
                    if finding.code in ignored or finding.code in ignored_codes(finding.source or ""):
                        dropped.append(finding)
                    else:
                        awaits_update = isinstance(given, ErrorIfApplied)
                        found.append(Found(finding, isinstance(given, IfTrained), check.hides, awaits_update))
            except Exception as error:
                contain(check.function.__name__, error)
    hidden = {code for entry in found for code in entry.hides - {entry.finding.code}}
    for finding in dropped:
        if count_ignored and finding.code not in hidden:
            count_ignored(finding)
    return [entry for entry in found if entry.finding.code not in hidden]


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
        """Those that a trained loss depends on, and those that are about no result."""
        if not self._held:
            return []
        behind = set(ancestry([loss], lambda origin: origin.grad or not loss.grad)) if is_trained else set()
        released = [found.finding for found, result in self._held if result is None or result in behind]
        self._held = [(found, result) for found, result in self._held if not (result is None or result in behind)]
        return released

    def release_rest(self, has_trained: bool) -> list[Finding]:
        """These were not backpropagated, so in a step that trains they cannot be certain to do harm."""
        rest = [found.finding for found, _ in self._held if not found.only_if_trained]
        self._held = []
        return [replace(finding, severity="warning") for finding in rest] if has_trained else rest


class ToldFindings:
    """Merges the repeats of one cause over a run."""

    def __init__(self) -> None:
        self._causes: set[tuple[str, str, str]] = set()

    def new_among(self, findings: Iterable[Finding]) -> list[Finding]:
        new = []
        for finding in findings:
            if (cause := (finding.code, finding.cause, finding.severity)) not in self._causes:
                self._causes.add(cause)
                new.append(finding)
        return new

    def forget(self, finding: Finding) -> None:
        self._causes.discard((finding.code, finding.cause, finding.severity))
