"""Keeps the report of one run, and passes its changes to the outputs."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from typing import Any

import torch

from sanity_callbacks.authors import PACKAGE, module_of
from sanity_callbacks.config.settings import Settings
from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.best_effort import STRICT_VARIABLE
from sanity_callbacks.introspect.device_errors import is_device_error, is_out_of_memory
from sanity_callbacks.introspect.error_text import quoted
from sanity_callbacks.introspect.sites import entries_of
from sanity_callbacks.ops.values import UnreadableError
from sanity_callbacks.outputs import short_tracebacks
from sanity_callbacks.outputs.base import Output
from sanity_callbacks.outputs.report_file import new_run_id
from sanity_callbacks.render import place, without_secrets
from sanity_callbacks.report import BUG_IN, Evidence, Finding, Report, SanityError, Skipped, is_a_finding
from sanity_callbacks.report.contents import FirstStep
from sanity_callbacks.report.facts import ModelFacts, Run
from sanity_callbacks.step.adapter import StepInfo
from sanity_callbacks.step.findings import BadFindingError, Found, any_error, cause_of, finding_in
from sanity_callbacks.step.ignoring import is_ignored, with_comment_faults
from sanity_callbacks.step.registry import Check, checks_for

__tracebackhide__ = is_a_finding

Due = list[tuple[Check, tuple[Any, ...]]]  # checks, each with its arguments

_RAISING = {"warning": ("warning", "error"), "error": ("error",), "never": ()}


class Reporter:
    """The one writer of a run's report."""

    def __init__(self, settings: Settings, report: Report, outputs: Sequence[Output], task: str | None = None) -> None:
        self.settings, self.report, self._outputs = settings, report, outputs
        self._reported, self._ignored = set[object](), set[object]()  # the causes
        self._complaints: set[str] = set()
        self._saved: object = None
        self.errors_raised = 0
        self.revisers: list[Callable[[Sequence[Finding]], list[Finding]]] = []  # get findings before the report does
        self._summarized: tuple[object, set[str]] | None = None  # the outcome, and the remarks
        started = datetime.now().astimezone().isoformat(timespec="seconds")
        report.run = Run(started, task, torch=str(torch.__version__), id=new_run_id())
        report.ignored_rules = list(settings.ignore)

    def set_rank(self, rank: int | None) -> None:
        self.report.rank = rank

    def set_first_step(self, facts: FirstStep | None) -> None:
        self.report.first_step = facts

    def set_evidence(self, evidence: Evidence) -> Evidence:
        notes = tuple(map(without_secrets, evidence.notes))
        self.report.evidence = evidence = replace(evidence, notes=notes, rank=self.report.rank)
        self.save(always=True)
        return evidence

    def name_model(self, framework: str, model: str | None) -> None:
        self.report.run = self.report.run and self.report.run._replace(framework=framework, model=model)

    def count_work(self, checks: int = 0, rows: int = 0) -> None:
        self.report.checks += checks
        self.report.scanned_rows += rows

    def count_batches(self, stage: str | None, count: int) -> None:
        self.report.batches = dict(Counter(self.report.batches) + Counter({stage or "audited": count}))

    def count_classes(self, split: str, counts: Mapping[int, int], names: Mapping[int, str]) -> None:
        """Record how many stored labels each class has. A later call for the same split replaces an earlier one."""
        if counts:
            self.report.class_counts[split] = {int(label): int(count) for label, count in sorted(counts.items())}
            self.report.class_names |= {int(label): names[label] for label in sorted(counts) if label in names}

    def count_parameters(
        self, trainable: int, frozen: int, without_gradient: int | None = None, in_no_optimizer: int | None = None
    ) -> None:
        """Record the parameter counts, in elements. The last two are among the trainable ones, and None if unknown."""
        if step := self.report.first_step:
            devices, dtypes, *_ = step.model or ModelFacts()
            step.model = ModelFacts(devices, dtypes, trainable, frozen, without_gradient, in_no_optimizer)
            self.save()

    def due(self, moment: Hashable, *arguments: Any, subject: object = None) -> Due:
        """The checks of this moment that are not ignored."""
        return [(check, arguments) for check in checks_for(moment, subject, self.settings.ignore)]

    def findings(self, due: Due, has_error: bool = False) -> list[Finding]:
        return [found.finding for found in self.run_checks(due, has_error)]

    def run_checks(self, due: Due, has_error: bool = False) -> list[Found]:
        """Run the checks, and return the findings that are neither ignored nor hidden. An ignored one hides nothing."""
        found: list[Found] = []
        ignored: list[Finding] = []
        for check, arguments in due:
            if check.is_fallback and (has_error or any_error(entry.finding for entry in found)):
                continue
            with self.containing(check.function.__name__, PACKAGE if check.is_built_in else module_of(check.function)):
                result = check.function(*arguments)
                for given in [result] if isinstance(result, Finding) else result or ():
                    finding = finding_in(given, check.codes)
                    if is_ignored(finding, self.settings):
                        ignored.append(finding)
                    else:
                        found.append(Found(with_comment_faults(finding), type(given), check.hides))
        hidden = {code for entry in found for code in entry.hides}
        for finding in ignored:
            if finding.code not in hidden and cause_of(finding) not in self._ignored:
                self._ignored.add(cause_of(finding))
                self.report.ignored_findings[finding.code] = self.report.ignored_findings.get(finding.code, 0) + 1
        return [entry for entry in found if entry.finding.code not in hidden - entry.hides]

    def skip(self, what: str, why: str) -> None:
        if Skipped(what, why) not in self.report.skipped:
            self.report.skipped.append(Skipped(what, why))

    def unskip(self, what: str) -> None:
        self.report.skipped[:] = [skipped for skipped in self.report.skipped if skipped.what != what]

    def restore_skipped(self, earlier: list[Skipped]) -> None:
        self.report.skipped[:] = earlier

    def contain(self, what: str, error: Exception, author: str = PACKAGE) -> None:
        """List a check that has raised as skipped, so that it does not end the user's run."""
        if is_device_error(error):  # the user's own, which our read was the first to meet
            raise error
        if isinstance(error, UnreadableError):
            self.skip("some value checks", f"tensors could not be read: {error}")
        elif is_out_of_memory(error):
            self.skip("some checks", "there was no memory left for them")
        elif os.environ.get(STRICT_VARIABLE):
            raise error
        else:
            entries = [entry for entry in entries_of(error.__traceback__) if module_of(entry.tb_frame) == author]
            where = place(entries[-1].tb_frame.f_code.co_filename, entries[-1].tb_lineno) if entries else author
            self.skip(what, f"{BUG_IN} {where}: {error if isinstance(error, BadFindingError) else quoted(error)}")

    @contextmanager
    def containing(self, what: str, author: str = PACKAGE) -> Iterator[None]:
        """Run a block of ours that no mode sees, and `contain` its error."""
        try:
            with torch_internals.Untracked():
                yield
        except Exception as error:
            self.contain(what, error, author)

    @contextmanager
    def containing_even_the_device(self, what: str) -> Iterator[None]:
        """The same, but drop a device's error. It lasts, so the run meets it where it would have, or has failed."""
        try:
            with self.containing(what):
                yield
        except Exception as error:
            if not is_device_error(error):
                raise

    def complain(self, text: str) -> None:
        if text not in self._complaints:
            self._complaints.add(text)
            self.save(always=True)
            for output in self._outputs:
                output.complained(self.report, text)

    def revise(self, findings: Sequence[Finding]) -> list[Finding]:
        for reviser in self.revisers:
            findings = reviser(findings)
        return list(findings)

    def publish(
        self, findings: Sequence[Finding], info: StepInfo, may_raise: bool = True, cause: BaseException | None = None
    ) -> None:
        """Add the findings to the report, and raise a SanityError if one is as severe as `fail_on`."""
        if not findings:
            return
        findings = self.revise(findings)
        new = self._add(findings, info)
        is_fatal = may_raise and any(finding.severity in _RAISING[self.settings.fail_on] for finding in findings)
        for output in self._outputs:
            output.found(self.report, new, is_fatal)
        if may_raise and not is_fatal and self._summarized is not None:
            self.summarize()
        if is_fatal:
            self.errors_raised += 1
            raise SanityError(self.report) from cause

    def entries_like(self, findings: Sequence[Finding]) -> list[Finding]:
        """These findings as the report lists them, which is with their stage and rank."""
        causes = set(map(cause_of, findings))
        return [entry for entry in (*self.report.findings, *self.report.remarks) if cause_of(entry) in causes]

    def retract(self, entry: Finding | Skipped) -> bool:
        """Remove the entry from the report. False if it was not there."""
        listed: list[Any] = self.report.skipped if isinstance(entry, Skipped) else self._list_of(entry)
        if isinstance(entry, Finding):
            self._reported.discard(cause_of(entry))
            entry = replace(entry, rank=self.report.rank)
        if was_listed := entry in listed:
            listed.remove(entry)
        return was_listed

    def restate(self, entry: Finding | Skipped) -> None:
        """Put the entry back in the report without a warning, since the user has already seen it."""
        if isinstance(entry, Skipped):
            self.skip(*entry)
        else:
            self._add([entry], StepInfo({}))

    def amended(self, is_news: bool = False) -> None:
        """Save the report after a change, and update a printed summary if its outcome differs or the change is news."""
        self.save(always=True)
        if self._summarized is not None:
            self._summarized = (None, self._summarized[1]) if is_news else self._summarized
            self.summarize()

    def crashed(self, error: BaseException, findings: Sequence[Finding], info: StepInfo) -> None:
        """Report the findings that explain the error which ends the run. The error is not replaced."""
        new = self._add(findings, info) if findings else []
        for output in self._outputs:
            output.explained(self.report, new, error)

    def _add(self, findings: Sequence[Finding], info: StepInfo) -> list[Finding]:
        """Add the findings that are no repeats to the report, and return the errors and warnings among them."""
        new = []
        for finding in findings:
            if cause_of(finding) in self._reported:
                continue
            self._reported.add(cause_of(finding))
            if finding.stage is None and finding.batch is None:  # one about stored data has a stage, and no batch
                finding = replace(finding, stage=info.stage, batch=info.batch_index, dataloader=info.dataloader)
            new.append(replace(finding, rank=self.report.rank))
            self._list_of(finding).append(new[-1])
        self.save(always=bool(new))
        return [finding for finding in new if finding.severity != "remark"]

    def _list_of(self, finding: Finding) -> list[Finding]:
        return self.report.remarks if finding.severity == "remark" else self.report.findings

    def save(self, always: bool = False) -> None:
        """Pass the report to the outputs if it has changed. The counts of a stage's further batches can wait."""
        report = self.report
        model = report.first_step.model if report.first_step else None
        state = len(report.findings), len(report.skipped), len(report.batches), report.scanned_rows, model
        if always or state != self._saved:
            self._saved = state
            for output in self._outputs:
                output.changed(report)

    def summarize(self) -> None:
        """Print the summary once, and again only if its outcome has changed or a remark is new."""
        report = self.report
        outcome, remarks = report.codes or report.lacks_an_update, {remark.message for remark in report.remarks}
        printed_outcome, printed_remarks = self._summarized or (None, set())
        if (report.batches or report.lacks_an_update) and (outcome != printed_outcome or remarks - printed_remarks):
            self._summarized = outcome, remarks | printed_remarks
            for output in self._outputs:
                output.summarized(report)

    def close(self) -> None:
        if isinstance(error := sys.exception(), SanityError) and error.report is self.report:
            short_tracebacks.trim(error)
        self.save(always=True)
        for output in self._outputs:
            output.closed(self.report)
