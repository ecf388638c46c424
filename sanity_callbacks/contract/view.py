"""The contract of one step, and the checks that describe a breach of it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from sanity_callbacks.contract import non_finite
from sanity_callbacks.contract.requirements import Breach, Need, Requirement
from sanity_callbacks.observe.origins import Origin
from sanity_callbacks.report import Finding
from sanity_callbacks.step.record import StepRecord
from sanity_callbacks.step.registry import Codes, adding_check
from sanity_callbacks.step.reporter import Reporter
from sanity_callbacks.step.view import Step

BREACH = "breach"  # the moment at which stored data or a later batch is found to break the contract
_MOST_LOSSES_FOLLOWED = 8  # of a step that calls `backward` in a loop


class Contract:
    """What a step has required of its batch so far. It is `step.state(Contract)`."""

    def __init__(self) -> None:
        self.of_calls: list[Requirement] = []
        self.by_need: defaultdict[Need, list[Requirement]] = defaultdict(list)
        self._finite_for: dict[tuple[tuple[Origin, ...], bool], list[Requirement]] = {}

    def add(self, requirement: Requirement) -> None:
        self.of_calls.append(requirement)
        self.by_need[requirement.need].append(requirement)

    def requirements(self, record: StepRecord) -> list[Requirement]:
        """What the calls enforce, in their order, and then what has to be finite for the losses so far."""
        found = list(self.of_calls)
        if not any(field.origin.dtype.is_floating_point for field in record.origins.fields):
            return found
        trained: list[tuple[Origin, ...]] = [(loss,) for loss in record.trained_losses[:_MOST_LOSSES_FOLLOWED]]
        for losses in trained or [tuple(record.results)]:
            key = losses, bool(trained)
            if key not in self._finite_for:
                self._finite_for[key] = list(non_finite.requirements(record.uses, *key))
            found += self._finite_for[key]
        return found

    @property
    def on_labels(self) -> list[Requirement]:
        return self.by_need[Need.CLASSES]


def on_breach(need: Need, *, codes: Codes) -> Callable[[Any], Any]:
    """Register `check(step, breach)` for the breaches of one kind of requirement."""
    return adding_check(BREACH, codes, [need])


def findings_of(step: Step, breach: Breach, reporter: Reporter) -> list[Finding]:
    return reporter.findings(reporter.due(BREACH, step, breach, subject=breach.requirement.need))
