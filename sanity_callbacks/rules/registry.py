"""What a rule is, and when its checks run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from sanity_callbacks.report import Finding

if TYPE_CHECKING:
    from sanity_callbacks.observe.calls import Call
    from sanity_callbacks.rules.step import Step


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


def register(rule: Rule) -> Rule:
    if RULES.setdefault(rule.code, rule) is not rule:
        raise ValueError(f"two rules have the code {rule.code!r}")
    return rule


class IfTrained(NamedTuple):
    """A finding about a call that holds only if its result is backpropagated."""

    finding: Finding


class When(IntEnum):
    START = auto()  # the batch has arrived
    BEFORE = auto()  # a call is about to run
    GUARD = auto()  # before a kernel on an accelerator, whose assert would be fatal; on the host, once torch has raised
    AFTER = auto()  # a call has succeeded
    REHEARSED = auto()  # a call has succeeded, under `rehearse_gpu`
    FAILED = auto()  # an exception has ended the step
    LOSS = auto()  # the step's loss is known, and no weight has been updated from it
    END = auto()


CallCheck = Callable[["Step", "Call"], Iterable[Finding | IfTrained]]
StepCheck = Callable[["Step"], Iterable[Finding]]

_call_checks: dict[When, list[tuple[frozenset[str], CallCheck]]] = defaultdict(list)
STEP_CHECKS: dict[When, list[StepCheck]] = defaultdict(list)


def on_call(when: When, names: Iterable[str] = ()) -> Callable[[CallCheck], CallCheck]:
    """Run the check for the calls with these names, or for all."""

    def add(check: CallCheck) -> CallCheck:
        _call_checks[when].append((frozenset(names), check))
        for lookup in (call_checks, is_named, is_watched):
            lookup.cache_clear()
        return check

    return add


def on_step(when: When) -> Callable[[StepCheck], StepCheck]:
    def add(check: StepCheck) -> StepCheck:
        STEP_CHECKS[when].append(check)
        return check

    return add


@cache
def call_checks(when: When, name: str) -> tuple[CallCheck, ...]:
    return tuple(check for names, check in _call_checks[when] if not names or name in names)


@cache
def is_named(name: str) -> bool:
    return any(name in names for checks in _call_checks.values() for names, _ in checks)


@cache
def is_watched(name: str) -> bool:
    """Whether a call needs more than its origin recorded even when it succeeds."""
    return any(call_checks(when, name) for when in (When.BEFORE, When.GUARD, When.AFTER))
