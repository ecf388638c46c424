"""Checks the loaders' stored data against the contract of the first step."""

from collections.abc import Iterator
from dataclasses import replace

from sanity_callbacks.contract.requirements import Breach, Need, Requirement
from sanity_callbacks.contract.view import BREACH, Contract, findings_of
from sanity_callbacks.introspect.containers import Path
from sanity_callbacks.observe.loader_watch import LoaderWatch
from sanity_callbacks.report import Finding
from sanity_callbacks.step.adapter import LoaderInfo
from sanity_callbacks.step.followers import Follower
from sanity_callbacks.step.reporter import Reporter
from sanity_callbacks.step.view import Step
from sanity_callbacks.stored.foresight import Foreseen
from sanity_callbacks.stored.loader_scan import Comparisons, LoaderScan, ScanHistory
from sanity_callbacks.stored.suspect_rows import Suspect, SuspectRows
from sanity_callbacks.stored.suspects import Suspects, entry_for

_Key = tuple[str, Path]  # a loader's stage, and its place among several


class StoredData(Follower):
    """The scans of one run. `may_load` says that it is a trial run, which loads a suspect row to settle it."""

    def __init__(self, reporter: Reporter, suspects: Suspects, loaders: LoaderWatch, may_load: bool) -> None:
        self._reporter, self._suspects, self._loaders, self._may_load = reporter, suspects, loaders, may_load
        self._judged: set[Requirement] = set()
        self._scans: dict[_Key, ScanHistory] = {}
        self._rows: dict[_Key, SuspectRows] = {}

    def foresee(self, step: Step) -> list[Finding]:
        with self._reporter.containing("the scan"):
            return self._scan(step, step.stage) if step.is_first and step.stage else []
        return []

    def _scan(self, step: Step, stage: str) -> list[Finding]:
        """Test the stored data against each requirement that is new."""
        record = step.record
        new = self._new_requirements(step)
        has_no_loss = not record.losses and not step.state(Contract).on_labels
        is_blind = bool(record.observer.unseen) and has_no_loss and stage != "predict"
        loaders = step.adapter.loaders(stage, step.info.dataloader) if new or is_blind else []
        if loaders and is_blind:
            step.skip("the label scan", "no loss was seen")
        by_cause: dict[tuple[str, str], Finding] = {}
        comparisons: Comparisons = {}
        for info in loaders if new else ():
            for key, foreseen in self._foreseen(step, info, new, comparisons):
                if finding := self._register(step, key, foreseen):
                    if first := by_cause.get((finding.code, finding.cause)):  # the other side of a split
                        worse = finding if finding.severity == "error" and first.severity != "error" else first
                        notes = tuple(dict.fromkeys((*first.notes, *foreseen.breach.evidence)))
                        finding = replace(worse, notes=notes) if worse.severity == "error" else finding
                    by_cause[finding.code, finding.cause] = finding
        return list(by_cause.values())

    def _register(self, step: Step, key: _Key, foreseen: Foreseen) -> Finding | None:
        """Return the finding to publish. Unless that is an error, its rows are watched from now on."""
        if (finding := self._finding_for(step, foreseen.breach)) is None:
            return None
        entry = entry_for(finding, foreseen, foreseen.breach.values, foreseen.place)
        if isinstance(entry, Finding) and entry.severity == "error":
            return entry
        worded = ((group, self._finding_for(step, group.breach)) for group in foreseen.groups)
        suspects = [Suspect(foreseen, group, own) for group, own in worded if own]
        self._rows[key].suspects += suspects
        return self._suspects.add(entry, finding, suspects)

    def _finding_for(self, step: Step, breach: Breach) -> Finding | None:
        """The rule's finding for this breach, or None if it is ignored."""
        findings = findings_of(step, breach, self._reporter)
        return replace(findings[0], stage=breach.stage) if findings else None

    def _new_requirements(self, step: Step) -> list[Requirement]:
        record = step.record
        new = [
            requirement for requirement in step.state(Contract).requirements(record) if requirement not in self._judged
        ]
        self._judged.update(new)
        if step.may_train and not record.trained_losses:  # it has left this batch out, so it chooses what to train on
            new = [requirement for requirement in new if requirement.is_enforced]

        def is_wanted(need: Need) -> bool:
            is_compared = need is Need.CLASSES and is_wanted(Need.SAME_CLASSES)
            return is_compared or bool(self._reporter.due(BREACH, subject=need))

        return [requirement for requirement in new if is_wanted(requirement.need)]

    def _foreseen(
        self, step: Step, info: LoaderInfo, requirements: list[Requirement], comparisons: Comparisons
    ) -> Iterator[tuple[_Key, Foreseen]]:
        key, is_own_stage = (info.stage, info.key), info.stage == step.stage
        history = self._scans.setdefault(key, ScanHistory())
        scan = LoaderScan(self._reporter, step, info, history, self._may_load)
        if (loader := scan.open(requirements)) is None:
            return
        if key not in self._rows:
            is_sanity_check = is_own_stage and step.is_validation_of_a_fit and not step.has_trained
            self._rows[key] = SuspectRows(loader.inner, info.prefix, not loader.is_plain, passes=1 + is_sanity_check)
            self._suspects.watch(info.stage, step.info.dataloader if is_own_stage else 0, self._rows[key])
        source = self._loaders.pass_of(loader.inner) if is_own_stage else None
        first_rows = source.rows(info.batch_number) if source else None
        if is_own_stage:
            self._rows[key].start_at(loader.inner, source, info.batch_number, step.info.batch_index)
            # A scan ahead of this step may have found suspects in its batch.
            self._suspects.note_batch(self._rows[key], first_rows or [])
        had_labels = history.labels is not None
        for foreseen in scan.foreseen(requirements, first_rows, comparisons):
            yield key, foreseen
        if not had_labels and history.labels:
            yield from self._mismatches(key)

    def _mismatches(self, latest: _Key) -> Iterator[tuple[_Key, Foreseen]]:
        """Yield each validation split whose classes differ from training's. Either may have been scanned first."""
        training = [history for (stage, _), history in self._scans.items() if stage == "train"]
        if len(training) != 1 or not (trained := training[0].labels):  # another loader may hold the other classes
            return
        for key, history in self._scans.items():
            is_due = key[0] == "validation" and (latest[0] == "train" or key == latest)
            if is_due and history.labels and (foreseen := history.labels.mismatch_with(trained)):
                yield key, foreseen
