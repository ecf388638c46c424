"""What an audit found, as plain data that reads well in a terminal, a notebook and a file."""

from typing import Any

from sanity_callbacks.report import html, table, tracebacks
from sanity_callbacks.report.contents import Contents
from sanity_callbacks.report.evidence import Evidence
from sanity_callbacks.report.finding import BUG_IN, Finding, Severity, Skipped
from sanity_callbacks.report.summary_line import summary_with_remarks

__all__ = [
    "BUG_IN",
    "Evidence",
    "Finding",
    "Report",
    "SanityError",
    "SanityWarning",
    "Severity",
    "Skipped",
    "is_a_finding",
]

Evidence.__module__ = Finding.__module__ = Skipped.__module__ = (
    __name__  # pickles name this module, wherever a class is written
)


class Report(Contents):
    """The outcome of one fit, validate, test or predict call, or of one `audit()` or `watch()` block."""

    def __str__(self) -> str:
        told = [*self.findings, *filter(None, [self.evidence])]
        return "\n\n".join(filter(None, [*map(str, told), table.as_text(self), summary_with_remarks(self)]))

    def _repr_html_(self) -> str:
        return html.page(self)

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """Print the report as text, where IPython cannot show HTML."""
        printer.text(str(self))


class SanityError(RuntimeError):
    """The audit found a mistake. The text holds every finding, since only text gets out of some worker processes."""

    def __init__(self, report: Report | str) -> None:
        if isinstance(report, Report):
            findings = "\n\n".join(map(str, report.findings))
            super().__init__(f"{findings}\n{summary_with_remarks(report)}".lstrip())
            self.report = report
        else:  # torch rebuilds a worker's exception from its text alone
            super().__init__(report)
            self.report = Report()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self),), vars(self)

    def _render_traceback_(self) -> list[str]:
        """The lines that IPython shows in place of its own traceback."""
        return tracebacks.for_notebook(self)


class SanityWarning(UserWarning):
    """A finding that is below `fail_on`, or a part of the audit that could not be done as configured."""


def is_a_finding(failure: Any) -> bool:
    """As a module's `__tracebackhide__`, makes pytest leave out our frames from the traceback of a finding."""
    return isinstance(getattr(failure, "value", None), SanityError)
