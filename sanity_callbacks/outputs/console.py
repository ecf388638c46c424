"""Where a run's findings go. Each output does one thing with them."""

import linecache
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

from sanity_callbacks import render
from sanity_callbacks.outputs import progress_bars
from sanity_callbacks.outputs.repeats import PRINTED_SUMMARIES, SummaryKey
from sanity_callbacks.report import Finding, Report, SanityWarning
from sanity_callbacks.report.summary_line import summary_with_remarks


class Output:
    """Receives a run's outcome. Each method is optional."""

    def changed(self, report: Report) -> None:
        pass

    def found(self, report: Report, new: Sequence[Finding], is_fatal: bool) -> None:
        """Called with the new errors and warnings. `is_fatal` says that a SanityError follows."""

    def explained(self, report: Report, new: Sequence[Finding], error: BaseException) -> None:
        """Called when the run ends with this error. The findings, if any, say why."""

    def complained(self, report: Report, text: str) -> None:
        """Called when an option does not fit the run."""

    def summarized(self, report: Report) -> None:
        """Called when the summary is due."""

    def closed(self, report: Report) -> None:
        pass


class Console(Output):
    """Warns of the findings that do not raise, and gives the summary line on rank 0, unless it is a repeat."""

    def __init__(self, say: Callable[[str], bool | None]) -> None:
        """`say` prints the summary, and returns False if the user has silenced it."""
        self._say = say

    def found(self, report: Report, new: Sequence[Finding], is_fatal: bool) -> None:
        for finding in () if is_fatal else new:
            with progress_bars.cleared():
                _warn_of(finding)

    def explained(self, report: Report, new: Sequence[Finding], error: BaseException) -> None:
        PRINTED_SUMMARIES.clear()  # after a crash, a healthy line is news again

    def complained(self, report: Report, text: str) -> None:
        warn(text)

    def summarized(self, report: Report) -> None:
        if report.rank or any(map((key := SummaryKey.of(report)).is_like, PRINTED_SUMMARIES.copy())):
            return
        with progress_bars.cleared():
            if self._say(summary_with_remarks(report)) is not False:
                PRINTED_SUMMARIES.append(key)


def _warn_of(finding: Finding) -> None:
    file, line = finding.file or __file__, finding.line or 0
    file = render.cell_name(file) or file
    if linecache.getline(file, line):  # Python prints it below the text
        finding = replace(finding, source=None)
    warnings.warn_explicit(str(finding), SanityWarning, file, line)


def warn(text: str) -> None:
    warnings.warn(SanityWarning(render.printable(f"sanity_callbacks: {text}")), stacklevel=2)
