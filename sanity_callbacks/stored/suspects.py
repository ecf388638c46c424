"""Reports failures predicted from stored data, and confirms or withdraws each at the first batch with its row."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from sanity_callbacks.contract.requirements import Need
from sanity_callbacks.observe.loader_watch import LoaderWatch
from sanity_callbacks.ops import values
from sanity_callbacks.ops.optimizers import is_scaled
from sanity_callbacks.report import Finding, Skipped
from sanity_callbacks.step.adapter import StepInfo
from sanity_callbacks.step.followers import Follower
from sanity_callbacks.step.record import Objective
from sanity_callbacks.step.reporter import Reporter
from sanity_callbacks.step.view import Step
from sanity_callbacks.stored.foresight import Foreseen
from sanity_callbacks.stored.suspect_rows import Suspect, SuspectRows
from sanity_callbacks.update.nan_watch import NanWatch

Entry = Finding | Skipped
_TASK = "the watch on suspect rows"  # as it is listed if it fails
_NOUNS = {Need.CLASSES: ("class", "classes"), Need.IDS: ("id", "ids"), Need.LENGTH: ("a length of", "lengths of")}


@dataclass(eq=False)
class _Case:
    """One cause, which may lie in several splits, and its entries in the report."""

    shown: list[Entry]
    suspects: list[Suspect] = field(default_factory=list)


def entry_for(finding: Finding, foreseen: Foreseen, bad: list[float], place: str) -> Entry:
    """The rule's finding, at the level of the verdict or at its own, whichever is lower."""
    level, why = foreseen.verdict
    if level == "skipped":
        named = values.named(bad, *_NOUNS.get(foreseen.term.requirement.need, ("", "")))
        return Skipped(foreseen.scan_title, f"{place} holds {named}, but {why}")
    if level == "remark":
        return replace(finding, severity=level, message=f"{finding.message} ({place}; {why})")
    return finding if level == "error" else replace(finding, severity=level)


class Suspects(Follower):
    """Tracks the suspect rows of one run, and keeps the report in line with what their batches show."""

    def __init__(self, reporter: Reporter, loaders: LoaderWatch, nan_watch: NanWatch) -> None:
        self._reporter, self._loaders, self._nan_watch = reporter, loaders, nan_watch
        self._rows: dict[tuple[str, int], list[SuspectRows]] = {}  # by stage, and the framework's index of the loader
        self._case_of: dict[Suspect, _Case] = {}
        self._cases: dict[tuple[str, str], _Case] = {}  # by code and cause
        self._in_batch: dict[Suspect, str | None] = {}  # in the batch that is being audited, with where their rows lie
        self._awaiting_update: dict[Suspect, str | None] = {}
        reporter.revisers.append(self._confirmed)

    def watch(self, stage: str, dataloader: int, rows: SuspectRows) -> None:
        self._rows.setdefault((stage, dataloader), []).append(rows)

    def add(self, entry: Entry, finding: Finding, suspects: list[Suspect]) -> Finding | None:
        """Record the suspects, and return the finding to publish. A cause known from another split only gains notes."""
        key = finding.code, finding.cause
        case = self._cases.setdefault(key, _Case([]))
        case.suspects += suspects
        self._case_of |= dict.fromkeys(suspects, case)
        if isinstance(entry, Skipped):
            self._reporter.skip(*entry)
        elif known := next((old for old in case.shown if isinstance(old, Finding)), None):
            if known.severity == entry.severity or entry.severity == "remark":
                entry = replace(known, notes=tuple(dict.fromkeys((*known.notes, *entry.notes))))
            case.shown.remove(known)
            if self._reporter.retract(known) and entry.severity == known.severity:
                self._reporter.restate(entry)
        case.shown.append(entry)
        return entry if isinstance(entry, Finding) else None

    def are_watched(self, stage: str | None = None, dataloader: int = 0) -> bool:
        """Whether suspect rows are being watched in this stage's loader, or with no stage, in any loader."""
        lists = self._rows.values() if stage is None else [self._rows.get((stage, dataloader), [])]
        return any(rows.is_watched for of_step in lists for rows in of_step)

    def stage_of(self, loader: Any, iterator: Any) -> str | None:
        """The stage that watches this very pass over this loader."""
        for (stage, _), of_step in self._rows.items():
            if any(rows.is_watched and rows.loader() is loader and rows.follows(iterator) for rows in of_step):
                return stage
        return None

    def batch_begins(self, info: StepInfo, loader: Any = None) -> bool:
        """Whether the batch holds a suspect row. With `loader`, it is only that loader's part of the step's batch."""
        if loader is None:
            self._in_batch = {}
        holds_one = False
        for rows in self._rows.get((info.stage or "", info.dataloader), ()):
            if info.batch_index is not None and rows.is_watched and (loader is None or rows.loader() is loader):
                latest, held = self._loaders.pass_of(rows.loader()), {}
                with self._reporter.containing(_TASK):
                    held = rows.held_by(info.batch, info.batch_index, latest, is_whole_batch=loader is None)
                for suspect in [suspect for suspect in held if suspect.group.label is not None]:
                    del held[suspect]
                    self._settle_numbering(suspect, rows.tensor_in(info.batch, suspect, loader is None), info)
                rows.audits_left -= bool(held)
                self._in_batch |= held
                holds_one |= bool(held)
        return holds_one

    def note_batch(self, of_loader: SuspectRows, rows: list[int]) -> None:
        """Note the suspects among these rows, which make up the batch that is being audited."""
        held = (suspect for suspect in of_loader.suspects if suspect.group.label is None)
        self._in_batch |= {suspect: None for suspect in held if suspect.positions_in(rows)}

    def pass_ended(self, loader: Any, iterator: Any) -> None:
        for rows in self._all_rows():
            if rows.loader() is loader and rows.follows(iterator):
                rows.end_pass()

    def batch_was_left_out(self) -> None:
        """Withdraw the suspects of a skipped batch that have no other rows, or whose loader has no audits left."""
        in_batch, self._in_batch = self._in_batch, {}
        unwatched = {suspect for rows in self._all_rows() if not rows.audits_left for suspect in rows.suspects}
        self._withdraw([suspect for suspect in in_batch if suspect.has_no_rows_left or suspect in unwatched])

    def forget_batch(self) -> None:
        """Forget the current batch's suspects and leave their findings, since nothing shows what became of it."""
        self._in_batch = {}

    def close(self) -> None:
        self._rows.clear()
        self._in_batch, self._awaiting_update = {}, {}

    def loss_known(self, step: Step, objective: Objective) -> None:
        """Hand the batch's non-finite suspects to the NaN watch, since only the update shows whether they do harm."""
        is_of_an_earlier_batch = step.origins.fields and step.origins.is_complete and not objective.origin.fields
        if not objective.trained or step.info.scales_gradients or is_of_an_earlier_batch:
            return
        for suspect in [*self._in_batch]:
            requirement = suspect.foreseen.term.requirement
            if requirement.need is Need.FINITE and not requirement.is_enforced and not is_scaled(objective.origin):
                self._awaiting_update[suspect] = self._in_batch.pop(suspect)
                self._nan_watch.hold(step, replace(suspect.finding, stage=None), if_harmless=self._update_has_passed)

    def step_ended(self, step: Step, error: BaseException | None) -> None:
        if error is None and step.may_train and not step.record.trained_losses:
            self.batch_was_left_out()
        elif error is None:
            self._withdraw([*self._in_batch])
        self.forget_batch()

    def _all_rows(self) -> list[SuspectRows]:
        return [rows for of_step in self._rows.values() for rows in of_step]

    def _update_has_passed(self) -> None:
        awaiting, self._awaiting_update = self._awaiting_update, {}
        self._withdraw([*awaiting])

    def _settle_numbering(self, suspect: Suspect, labels: Any, info: StepInfo) -> None:
        """Publish or withdraw a class-numbering suspect. The batch's labels show if loading has renumbered them."""
        has_arrived = False
        with self._reporter.containing(_TASK):
            has_arrived = isinstance(labels, Tensor) and suspect.group.label in labels.flatten().tolist()
        self._withdraw([suspect])
        if has_arrived:
            self._reporter.publish([suspect.finding], info)

    def _confirmed(self, findings: Sequence[Finding]) -> list[Finding]:
        """Return the findings, each merged with the prediction that it confirms, which leaves the report."""
        revised, in_batch = list(findings), self._in_batch | self._awaiting_update
        for suspect in [*in_batch, *self._case_of]:
            location = in_batch.get(suspect)
            at = next((at for at, found in enumerate(revised) if _confirms(found, suspect, suspect in in_batch)), None)
            if at is not None and (case := self._case_of.get(suspect)):
                reported = [entry for entry in case.shown if isinstance(entry, Finding)] or [suspect.finding]
                notes = (*revised[at].notes, location, *(note for entry in reported for note in entry.notes))
                advice = _best_advice(revised[at], suspect, reported[0])
                revised[at] = replace(revised[at], notes=tuple(dict.fromkeys(filter(None, notes))), help=advice)
                self._remove(case, case.suspects)
        return revised

    def _withdraw(self, harmless: list[Suspect]) -> None:
        """Remove harmless suspects from the report, and restate the rest of each case value by value."""
        for case in dict.fromkeys(filter(None, map(self._case_of.get, harmless))):
            settled = [suspect for suspect in case.suspects if suspect in harmless]
            self._remove(case, settled)
            case.shown = [entry_for(s.finding, s.foreseen, s.group.breach.values, s.group.place) for s in case.suspects]
            for entry in case.shown:
                self._reporter.restate(entry)
            for suspect in settled:  # the stored values still say nothing of those that the step gets
                if suspect.foreseen.verdict.level == "skipped":
                    self._reporter.restate(Skipped(suspect.foreseen.scan_title, suspect.foreseen.verdict.why))
            self._reporter.amended()

    def _remove(self, case: _Case, settled: list[Suspect]) -> None:
        for entry in case.shown:
            self._reporter.retract(entry)
        case.shown, case.suspects = [], [suspect for suspect in case.suspects if suspect not in settled]
        for suspect in settled:
            del self._case_of[suspect]
        for rows in self._all_rows():
            rows.suspects = [suspect for suspect in rows.suspects if suspect not in settled]


def _confirms(finding: Finding, suspect: Suspect, is_in_batch: bool) -> bool:
    """Whether a finding confirms a suspect. A batch not known to hold the row must fail exactly as predicted."""
    if finding.stage is not None and finding.batch is None:  # it is foreseen itself
        return False
    foreseen = suspect.finding
    is_at_the_call = finding.severity == "error" and (finding.file, finding.line) == (foreseen.file, foreseen.line)
    if is_in_batch:
        return finding.code == foreseen.code or is_at_the_call
    has_no_call = finding.severity == "error" and suspect.foreseen.term.requirement.need is Need.FINITE
    was_reported = finding.code == foreseen.code and suspect.foreseen.verdict.level != "skipped"
    return was_reported and (is_at_the_call or has_no_call)


def _best_advice(found: Finding, suspect: Suspect, reported: Finding) -> str:
    """The help to show. For labels that is the scan's, which knows whether they count from 0 and how high they go."""
    is_about_labels = suspect.foreseen.term.requirement.need is Need.CLASSES and found.code == reported.code
    if not is_about_labels or suspect.foreseen.verdict.level == "skipped":
        return found.help
    return (reported if reported.severity == "warning" else suspect.finding).help
