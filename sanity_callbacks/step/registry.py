"""What a rule is, and when its checks run."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cache
from typing import Any, NamedTuple, TypeVar

from sanity_callbacks.observe.calls import Call
from sanity_callbacks.report import Finding
from sanity_callbacks.step.view import Step


@dataclass(frozen=True)
class Rule:
    """A code and its page. The tests run `setup` with `failing`, and again with `fixed`."""

    code: str
    summary: str
    mistake: str
    torch_errors: tuple[str, ...]
    failing: str
    fixed: str
    setup: str = ""
    quiet_for: str = ""


RULES: dict[str, Rule] = {}


def register(rule: Rule) -> str:
    """Gives the code, for the rule's own checks to use."""
    if RULES.setdefault(rule.code, rule) is not rule:
        raise ValueError(f"two rules have the code {rule.code!r}")
    return rule.code


class IfTrained(NamedTuple):
    """A finding about a call that holds only if its result is backpropagated."""

    finding: Finding


class ErrorIfApplied(NamedTuple):
    """A warning about a loss that becomes an error if its NaN or inf reaches a weight."""

    finding: Finding


class When(IntEnum):
    """The moments of a step at which a check can run."""

    START = auto()  # the batch has arrived
    BEFORE = auto()  # a call is about to run
    GUARD = auto()  # before a kernel on an accelerator, whose assert would be fatal; on the host, once torch has raised
    AFTER = auto()  # a call has succeeded
    FAILED = auto()  # a call has raised, and its error has ended the step
    LOSS = auto()  # the step's loss is known, and no weight has been updated from it
    END = auto()


@dataclass(frozen=True)
class Check:
    """A function that looks for mistakes, with what it has declared."""

    function: Callable[..., Iterable[Finding | IfTrained | ErrorIfApplied] | None]
    moment: Hashable  # a `When`, or a moment that a follower defines
    subjects: frozenset[object]  # such as the names of calls; empty for all
    codes: frozenset[str]  # it never runs if all of them are ignored
    hides: frozenset[str]  # codes that its findings make needless at the same moment
    is_fallback: bool  # it runs only while no error has been found, of which its finding could be the consequence


CHECKS: list[Check] = []

Codes = str | Iterable[str]
_CallCheck = TypeVar("_CallCheck", bound=Callable[[Step, Call], Iterable[Finding | IfTrained] | None])
_StepCheck = TypeVar("_StepCheck", bound=Callable[[Step], Iterable[Finding | ErrorIfApplied] | None])


def on_call(
    when: When, names: Iterable[str] = (), *, codes: Codes, hides: Codes = (), is_fallback: bool = False
) -> Callable[[_CallCheck], _CallCheck]:
    """Register `check(step, call)` for the torch calls with these names, or for all."""
    return adding_check(when, codes, names, hides, is_fallback)


def on_step(when: When, *, codes: Codes, is_fallback: bool = False) -> Callable[[_StepCheck], _StepCheck]:
    """Register `check(step)` for the start, the loss or the end of each audited step."""
    return adding_check(when, codes, is_fallback=is_fallback)


def adding_check(
    moment: Hashable, codes: Codes, subjects: Iterable[object] = (), hides: Codes = (), is_fallback: bool = False
) -> Callable[[Any], Any]:
    """The decorator behind those of every moment."""

    def add(function: Any) -> Any:
        CHECKS.append(Check(function, moment, _as_set(subjects), _as_set(codes), _as_set(hides), is_fallback))
        checks_for.cache_clear()
        is_named.cache_clear()
        return function

    return add


def _as_set(given: Iterable[Any]) -> frozenset[Any]:
    return frozenset([given] if isinstance(given, str) else given)


@cache
def checks_for(moment: Hashable, subject: object, ignored: tuple[str, ...]) -> tuple[Check, ...]:
    """The checks that are due, in the order of their registration, with the fallbacks last."""
    due = [check for check in CHECKS if check.moment == moment and (not check.subjects or subject in check.subjects)]
    wanted = [check for check in due if not check.codes.issubset(ignored)]
    return tuple(sorted(wanted, key=lambda check: check.is_fallback))


@cache
def is_named(name: str) -> bool:
    """Whether some check is about calls with this name in particular."""
    return any(name in check.subjects for check in CHECKS)
