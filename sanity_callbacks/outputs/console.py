"""Tells a run's outcome on the console and in the log, once in each."""

import io
import linecache
import logging
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stderr
from dataclasses import replace
from functools import partial
from typing import Any

from sanity_callbacks import render
from sanity_callbacks.outputs import log, progress_bars
from sanity_callbacks.outputs.base import Output
from sanity_callbacks.outputs.log import Display
from sanity_callbacks.outputs.repeats import PRINTED_SUMMARIES, SummaryKey
from sanity_callbacks.report import Finding, Report, SanityWarning, table
from sanity_callbacks.report.summary_line import MOST_REMARKS, remark_line, summary, summary_with_remarks

_LEVELS = {"error": logging.ERROR, "warning": logging.WARNING}
_redirecting = threading.RLock()


class Console(Output):
    """Logs everything, warns of the findings that do not raise, and prints the summary on rank 0 unless it repeats."""

    def __init__(self, say: Callable[[str], None], is_quiet: Callable[[], bool], prints_table: bool) -> None:
        """`say` prints as the framework does, and `is_quiet` tells whether the user has silenced the framework."""
        self._say, self._is_quiet, self._owes_table = say, is_quiet, prints_table
        self._logged: dict[tuple[str, str], Finding] = {}  # the warnings and remarks, by code and message
        self._logged_outcome: object = None
        self._has_failed = False

    def found(self, report: Report, new: Sequence[Finding], is_fatal: bool) -> None:
        if is_fatal:
            self._log_raised(report, new)
        for finding in () if is_fatal else new:
            self._logged[finding.code, finding.message] = finding
            with progress_bars.cleared():
                level = _LEVELS[finding.severity]
                _warn_and_log(partial(_warn_of, finding), level, str(finding), finding=finding, report=report)

    def explained(self, report: Report, new: Sequence[Finding], error: BaseException) -> None:
        PRINTED_SUMMARIES.clear()  # after a crash, a healthy line is news again
        self._log_raised(report, new)
        if (evidence := report.evidence) and not new:
            log.send(logging.ERROR, str(evidence), Display.RAISED, evidence=evidence, report=report)

    def complained(self, report: Report, text: str) -> None:
        warn(text)

    def summarized(self, report: Report) -> None:
        self._print_table(report)
        key = SummaryKey.of(report)
        is_silenced = report.rank or self._is_quiet() or log.logger().level > logging.INFO
        if is_silenced or any(map(key.is_like, PRINTED_SUMMARIES.copy())):
            self._log_summary(report, Display.LEFT_OUT)
            return
        PRINTED_SUMMARIES.append(key)
        with progress_bars.cleared():
            if not self._log_summary(report, Display.PRINTED):
                self._say(summary_with_remarks(report))

    def closed(self, report: Report) -> None:
        """Log the summary of a run that prints none, as a failed one and an `audit()` block do."""
        self._print_table(report)
        if (report.batches or report.findings or report.evidence) and _outcome(report) != self._logged_outcome:
            self._log_summary(report, Display.RAISED if self._has_failed else Display.LEFT_OUT)

    def _log_raised(self, report: Report, findings: Sequence[Finding]) -> None:
        self._has_failed = True
        for finding in findings:
            log.send(_LEVELS[finding.severity], str(finding), Display.RAISED, finding=finding, report=report)

    def _log_summary(self, report: Report, display: Display) -> bool:
        """Log the summary and each new remark. Returns whether a handler has shown the summary on the console."""
        self._logged_outcome = _outcome(report)
        self._log_withdrawn(report)
        was_shown = log.send(logging.INFO, summary(report), display, report=report)
        new = [remark for remark in report.remarks if (remark.code, remark.message) not in self._logged]
        for at, remark in enumerate(new):
            self._logged[remark.code, remark.message] = remark
            shown = Display.LEFT_OUT if display is Display.PRINTED and at >= MOST_REMARKS else display
            log.send(logging.INFO, remark_line(remark), shown, finding=remark, report=report)
        return was_shown

    def _log_withdrawn(self, report: Report) -> None:
        standing = {entry.code for entry in (*report.findings, *report.remarks)}
        for key in [key for key in self._logged if key[0] not in standing]:
            entry = self._logged.pop(key)
            text = render.printable(f"withdrawn, as the run has disproved it: {entry.severity}[{entry.code}]: {key[1]}")
            log.send(logging.INFO, text, Display.LEFT_OUT, withdrawn=entry, report=report)

    def _print_table(self, report: Report) -> None:
        if self._owes_table and report.first_step and not report.rank:
            self._owes_table = False
            with progress_bars.cleared():
                self._say(table.as_text(report))


def _outcome(report: Report) -> object:
    return report.codes, report.lacks_an_update, report.evidence, [remark.message for remark in report.remarks]


def _warn_and_log(issue: Callable[[], None], level: int, text: str, **attributes: Any) -> None:
    """Issue a warning and log it. Filters act on it as ever, and a console handler prints it in Python's place."""
    printed, display = io.StringIO(), Display.RAISED  # if a filter makes an error of it
    try:
        with _redirecting, redirect_stderr(printed) if log.has_console_handler() else nullcontext():
            issue()
        if not log.has_warnings_on_the_console():
            display = Display.PRINTED if printed.tell() else Display.LEFT_OUT
    finally:
        if not log.send(level, text, display, **attributes) and printed.tell():
            render.remark(printed.getvalue().removesuffix("\n"))


def _warn_of(finding: Finding) -> None:
    file, line = finding.file or __file__, finding.line or 0
    file = render.cell_name(file) or file
    if linecache.getline(file, line):  # Python prints it below the text
        finding = replace(finding, source=None)
    warnings.warn_explicit(str(finding), SanityWarning, file, line)


def warn(text: str) -> None:
    """Warn that a part of the audit cannot be done as it is configured."""
    text = render.printable(f"sanity_callbacks: {text}")
    _warn_and_log(partial(warnings.warn, SanityWarning(text), stacklevel=3), logging.WARNING, text)
