"""What a rule is, and when its checks run."""

import inspect
import re
import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cache
from typing import Any, TypeVar

from sanity_callbacks.authors import PACKAGE, comes_from, is_within, module_of
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.report import Finding
from sanity_callbacks.step.findings import ErrorIfApplied, IfTrained
from sanity_callbacks.step.view import Step


@dataclass(frozen=True)
class Rule:
    """A code and its page. For a built-in one, the tests run `setup` with `failing`, and again with `fixed`."""

    code: str
    summary: str
    mistake: str
    torch_errors: tuple[str, ...]
    failing: str = ""
    fixed: str = ""
    setup: str = ""
    quiet_for: str = ""


RULES: dict[str, Rule] = {}
_module_of_code: dict[str, str] = {}


def register(code: str, summary: str, mistake: str = "", torch_errors: tuple[str, ...] = (), **example: str) -> str:
    """Add the rule and return its code. A module that runs again, as a notebook's cell does, replaces its own."""
    rule, module = Rule(code, summary, mistake, torch_errors, **example), module_of(sys._getframe(1))
    if not is_within(module, PACKAGE) and not re.fullmatch(r"[a-z0-9-]+/[a-z0-9-]+", code):
        raise ValueError(f"a rule's code needs a prefix and lower case, as in 'acme/pixel-range'; got {code!r}")
    if _module_of_code.setdefault(code, module) != module and RULES[code] != rule:
        raise ValueError(f"both {_module_of_code[code]} and {module} have a rule with the code {code!r}")
    RULES[code] = rule
    return code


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

    @property
    def is_built_in(self) -> bool:
        return comes_from(self.function, PACKAGE)

    def replaces(self, earlier: "Check") -> bool:
        """Whether this check redefines the earlier one, as a cell that runs again does. A factory's checks do not."""
        new, old = (inspect.unwrap(check.function).__code__ for check in (self, earlier))
        is_same_name = (module_of(self.function), new.co_qualname) == (module_of(earlier.function), old.co_qualname)
        is_beside_it = new.co_filename == old.co_filename and new.co_firstlineno != old.co_firstlineno
        return is_same_name and self.codes == earlier.codes and new is not old and not is_beside_it


_OF_STEPS = (When.START, When.LOSS, When.END)
CHECKS: list[Check] = []

Codes = str | Iterable[str]
_CallCheck = TypeVar("_CallCheck", bound=Callable[[Step, Call], Iterable[Finding | IfTrained] | None])
_StepCheck = TypeVar("_StepCheck", bound=Callable[[Step], Iterable[Finding | ErrorIfApplied] | None])


def on_call(
    when: When, names: Iterable[str] = (), *, codes: Codes, hides: Codes = (), is_fallback: bool = False
) -> Callable[[_CallCheck], _CallCheck]:
    """Register `check(step, call)` for the torch calls with these names, or for all."""
    if when not in set(When).difference(_OF_STEPS):
        raise ValueError(f"`on_call` takes When.BEFORE, GUARD, AFTER or FAILED first; got {when!r}")
    return adding_check(when, codes, names, hides, is_fallback)


def on_step(when: When, *, codes: Codes, is_fallback: bool = False) -> Callable[[_StepCheck], _StepCheck]:
    """Register `check(step)` for the start, the loss or the end of each audited step."""
    if when not in _OF_STEPS:
        raise ValueError(f"`on_step` takes When.START, LOSS or END first; got {when!r}")
    return adding_check(when, codes, is_fallback=is_fallback)


def adding_check(
    moment: Hashable, codes: Codes, subjects: Iterable[object] = (), hides: Codes = (), is_fallback: bool = False
) -> Callable[[Any], Any]:
    """Make the decorator that registers a check for a moment. Every `on_...` decorator is built on it."""

    def add(function: Any) -> Any:
        check = Check(function, moment, _as_set(subjects), _as_set(codes), _as_set(hides), is_fallback)
        if not check.is_built_in:
            _validate(check)
            CHECKS[:] = [earlier for earlier in CHECKS if not check.replaces(earlier)]
        CHECKS.append(check)
        checks_for.cache_clear()
        is_named.cache_clear()
        return function

    return add


def _validate(check: Check) -> None:
    """Refuse a team's check that could never run as its author means it to."""
    if not hasattr(inspect.unwrap(check.function), "__code__"):
        raise TypeError(f"a check must be a function, not a {type(inspect.unwrap(check.function)).__name__}")
    if unknown := [code for code in check.codes if code not in RULES or "/" not in code]:
        raise ValueError(f"a check has the code {unknown[0]!r}: `register` a rule of your own first")
    if misspelt := [name for name in check.subjects if not re.fullmatch(r"[a-z\d_]*[a-z\d]", str(name))]:
        raise ValueError(f"no call is named {misspelt[0]!r}: use torch's bare name, such as 'linear' or 'add'")


def _as_set(given: Iterable[Any]) -> frozenset[Any]:
    return frozenset([given] if isinstance(given, str) else given)


@cache
def checks_for(moment: Hashable, subject: object, ignored: tuple[str, ...]) -> tuple[Check, ...]:
    """The checks that are due, in the order of their registration: the built-in ones first, and fallbacks last."""
    due = [check for check in CHECKS if check.moment == moment and (not check.subjects or subject in check.subjects)]
    wanted = [check for check in due if not check.codes.issubset(ignored)]
    return tuple(sorted(wanted, key=lambda check: (check.is_fallback, not check.is_built_in)))


@cache
def is_named(name: str) -> bool:
    """Whether some check is about calls with this name in particular."""
    return any(name in check.subjects for check in CHECKS)
