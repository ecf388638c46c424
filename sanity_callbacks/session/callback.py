"""What every framework's callback shares: the options, the report, and how it is pickled."""

import sys
from collections.abc import Iterable
from typing import Any

from sanity_callbacks.authors import module_of
from sanity_callbacks.config.options import DEFINITIONS, Options, given_options, is_off
from sanity_callbacks.report import Report

_FRAMEWORKS = ("lightning", "skorch", "transformers")


def rule_codes() -> Iterable[str]:
    """The codes of all rules. It imports the rules, which an import of an adapter does not."""
    from sanity_callbacks.rules import RULES

    return RULES


class CheckedOptions(Options):
    """Options whose values are checked as they are given, unless the audit is off."""

    def __post_init__(self) -> None:
        if not is_off(self):
            given_options(self, rule_codes)


class AuditingCallback(CheckedOptions):
    """The base of each framework's `SanityCallback`."""

    # skorch takes every attribute that does not end in an underscore for a parameter.
    report_: Report | None = None

    @property
    def report(self) -> Report:
        """The report of the latest fit, validation, test or prediction."""
        return self.report_ or Report()

    def __getattr__(self, name: str) -> Any:
        """Raise AttributeError, naming the right import if another framework asks: all call theirs SanityCallback."""
        caller = module_of(sys._getframe(1)).partition(".")[0].removeprefix("pytorch_")
        text = f"{type(self).__name__!r} object has no attribute {name!r}"
        adapter = f"sanity_callbacks.{caller}"
        if caller in _FRAMEWORKS and not any(cls.__module__ == adapter for cls in type(self).__mro__):
            text += f": under {caller}, use `from {adapter} import SanityCallback`"
        raise AttributeError(text)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only options and plain data, so that the pickle opens in any later release."""
        transient = self._transient()
        state = {name: value for name, value in vars(self).items() if name not in transient}
        return state | {"report_": self.report_.to_dict() if self.report_ else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(dict.fromkeys(DEFINITIONS) | state)
        self.report_ = Report.from_dict(state["report_"]) if state.get("report_") else None

    def _transient(self) -> set[str]:
        """The attributes that belong to a run, and stay out of pickles."""
        return set()
