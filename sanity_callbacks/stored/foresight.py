"""How sure a foreseen failure is. That depends on whose code lies between the stored value and the call."""

from typing import Any, Literal, NamedTuple

from sanity_callbacks.authors import package_of
from sanity_callbacks.contract.objections import objection
from sanity_callbacks.contract.requirements import Breach, Requirement
from sanity_callbacks.contract.routes import Term
from sanity_callbacks.introspect import hook_internals
from sanity_callbacks.ops.optimizers import is_stock
from sanity_callbacks.step.adapter import LoaderInfo
from sanity_callbacks.step.libraries import PASS_VALUES_ON
from sanity_callbacks.step.view import Step

Level = Literal["error", "warning", "remark", "skipped"]


class Verdict(NamedTuple):
    """The level at which a predicted failure is reported, and for the two lowest, why."""

    level: Level
    why: str = ""


class BadRows(NamedTuple):
    """Rows that one batch can settle together, since they hold the same value."""

    breach: Breach
    rows: Any  # a sorted array; None for the lone row of a last batch
    place: str  # of the first
    label: int | None = None  # that they store, where the question is whether loading renumbers it
    overlap: bool = False  # the rows are windows on one series, so other rows and other tensors hold the value too


class Foreseen(NamedTuple):
    """A breach that the stored data holds."""

    breach: Breach
    term: Term
    groups: list[BadRows]  # empty if no batch is to settle it
    verdict: Verdict
    scan_title: str  # under which it is listed, if it is skipped
    place: str  # of its first row


def verdict_on_the_step(step: Step, info: LoaderInfo, term: Term, will_arrive: bool) -> Verdict:
    """The verdict for a value that the loader passes on. `will_arrive` says that the first pass is sure to draw it."""
    if why := objection(step, info, term):
        return Verdict("remark", why)
    is_certain = will_arrive and info.is_frameworks_own and _has_only_library_code(step, term.requirement)
    return Verdict("error" if is_certain else "warning")


def _has_only_library_code(step: Step, requirement: Requirement) -> bool:
    """Whether only library code can change the value. A target meets only the loss's callers; the rest, any layer."""
    if not requirement.callers <= PASS_VALUES_ON or any(map(hook_internals.has_input_hooks, step.modules)):
        return False
    if requirement.is_target and requirement.is_enforced:
        return True
    layers = {package_of(type(module)) for module in step.modules}
    has_plain_update = requirement.is_enforced or all(map(is_stock, step.info.optimizers))
    return layers <= PASS_VALUES_ON and has_plain_update and not any(map(hook_internals.has_output_hooks, step.modules))
