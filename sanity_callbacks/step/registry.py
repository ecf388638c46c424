"""What a rule is, and when its checks run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cache
from typing import Any, NamedTuple, TypeVar

from sanity_callbacks.contract.requirements import Breach, Need
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.report import Finding
from sanity_callbacks.step.view import Step
from sanity_callbacks.update.view import Updates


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
    """The moment at which a check runs."""

    START = auto()  # the batch has arrived
    BEFORE = auto()  # a call is about to run
    GUARD = auto()  # before a kernel on an accelerator, whose assert would be fatal; on the host, once torch has raised
    AFTER = auto()  # a call has succeeded
    REHEARSED = auto()  # a call has succeeded, and would not on a GPU
    FAILED = auto()  # an exception has ended the step, or the run
    REFUSED = auto()  # the framework has raised on the arrays that it was given, before any step
    ASSERTED = auto()  # a kernel has asserted, and only one call can have; the device cannot be read
    LOSS = auto()  # the step's loss is known, and no weight has been updated from it
    BREACH = auto()  # stored data or a later batch breaks the contract
    END = auto()
    UPDATE = auto()  # an optimizer's step is certain to make weights NaN or infinite, or has done so
    UPDATES_SEEN = auto()  # each optimizer has stepped twice, or the wait for that is over


@dataclass(frozen=True)
class Check:
    """A function that looks for mistakes, with what it has declared."""

    function: Callable[..., Iterable[Finding | IfTrained | ErrorIfApplied] | None]
    when: When
    subjects: frozenset[object]  # the names of calls, or the needs of breaches; empty for all
    codes: frozenset[str]  # it never runs if all of them are ignored
    hides: frozenset[str]  # codes that its findings make needless at the same moment
    is_fallback: bool  # it runs only while no error has been found, of which its finding could be the consequence
    only_if: Callable[[Call], bool] | None  # a quick test, for a call that most steps make often


_checks: list[Check] = []

Codes = str | Iterable[str]
_CallCheck = TypeVar("_CallCheck", bound=Callable[[Step, Call], Iterable[Finding | IfTrained] | None])
_StepCheck = TypeVar("_StepCheck", bound=Callable[[Step], Iterable[Finding | ErrorIfApplied] | None])
_UpdateCheck = TypeVar("_UpdateCheck", bound=Callable[[Step, Updates], Iterable[Finding]])
_BreachCheck = TypeVar("_BreachCheck", bound=Callable[[Step, Breach], Iterable[Finding]])


def on_call(
    when: When,
    names: Iterable[str] = (),
    *,
    codes: Codes,
    hides: Codes = (),
    is_fallback: bool = False,
    only_if: Callable[[Call], bool] | None = None,
) -> Callable[[_CallCheck], _CallCheck]:
    """Run the check for the calls with these names, or for all. A check that only takes notes returns None."""
    return _adding(when, names, codes, hides, is_fallback, only_if)


def on_step(when: When, *, codes: Codes, is_fallback: bool = False) -> Callable[[_StepCheck], _StepCheck]:
    return _adding(when, (), codes, (), is_fallback)


def on_updates(when: When, *, codes: Codes, hides: Codes = ()) -> Callable[[_UpdateCheck], _UpdateCheck]:
    """The check gets the first training step, which may be over. After an error it does not run."""
    return _adding(when, (), codes, hides, is_fallback=True)


def on_breach(need: Need, *, codes: Codes) -> Callable[[_BreachCheck], _BreachCheck]:
    return _adding(When.BREACH, [need], codes)


def _adding(
    when: When,
    subjects: Iterable[object],
    codes: Codes,
    hides: Codes = (),
    is_fallback: bool = False,
    only_if: Callable[[Call], bool] | None = None,
) -> Callable[[Any], Any]:
    def add(function: Any) -> Any:
        _checks.append(Check(function, when, frozenset(subjects), _as_set(codes), _as_set(hides), is_fallback, only_if))
        checks_for.cache_clear()
        is_named.cache_clear()
        return function

    return add


def _as_set(codes: Codes) -> frozenset[str]:
    return frozenset([codes] if isinstance(codes, str) else codes)


def all_checks() -> list[Check]:
    return list(_checks)


@cache
def checks_for(when: When, subject: object = None, ignored: tuple[str, ...] = ()) -> tuple[Check, ...]:
    """In the order in which they were registered, with the fallbacks last."""
    due = [check for check in _checks if check.when is when and (not check.subjects or subject in check.subjects)]
    wanted = [check for check in due if not check.codes.issubset(ignored)]
    return tuple(sorted(wanted, key=lambda check: check.is_fallback))


@cache
def is_named(name: str) -> bool:
    """Whether some check is about calls with this name in particular."""
    return any(name in check.subjects for check in _checks)
