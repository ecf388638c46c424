"""Checks a loader's stored data against the contract of the first step, and reports a breach only with proof."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

from sanity_callbacks.checking import registry
from sanity_callbacks.checking.adapter import LoaderInfo
from sanity_callbacks.checking.registry import When
from sanity_callbacks.checking.step import Step
from sanity_callbacks.engine.reporter import Reporter
from sanity_callbacks.facts.contract import Breach, Need, Requirement
from sanity_callbacks.observe.containers import Path
from sanity_callbacks.report import Finding

if TYPE_CHECKING:
    from sanity_callbacks.engine.loader_scan import LoaderScan


class StoredData:
    """The scans of one run."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._judged: set[Requirement] = set()
        self._scans: dict[tuple[str, Path], LoaderScan] = {}

    def check(self, step: Step) -> list[Finding]:
        """Each requirement is judged once, as soon as weights may be about to change."""
        ignored, record, stage = step.settings.ignore, step.record, step.info.stage
        if stage is None:
            return []
        new = self._new_requirements(step)
        has_no_loss = not record.losses and not record.class_requirements
        is_blind = bool(record.observer.unseen) and has_no_loss and stage != "predict"
        loaders = step.adapter.loaders(stage, step.info.dataloader) if new or is_blind else []
        if loaders and is_blind:
            step.skip("the label scan", "no loss was seen")
        by_cause: dict[tuple[str, str], Finding] = {}
        for info in loaders if new and find_spec("numpy") else ():
            for breach in self._breaches(step, info, new):
                checks = registry.checks_for(When.BREACH, breach.requirement.need, ignored)
                for found in self._reporter.run_checks(checks, (step, breach)):
                    finding = replace(found.finding, stage=breach.stage)
                    if first := by_cause.get((finding.code, finding.cause)):  # the other side of a split
                        finding = replace(first, notes=tuple(dict.fromkeys((*first.notes, *breach.evidence))))
                    by_cause[finding.code, finding.cause] = finding
        return list(by_cause.values())

    def _new_requirements(self, step: Step) -> list[Requirement]:
        record, ignored = step.record, step.settings.ignore
        new = [requirement for requirement in record.contract if requirement not in self._judged]
        self._judged.update(new)
        if step.may_train and not record.trained_losses:  # it has left this batch out, so it chooses what to train on
            new = [requirement for requirement in new if requirement.is_enforced]

        def is_wanted(need: Need) -> bool:
            is_compared = need is Need.CLASSES and is_wanted(Need.SAME_CLASSES)
            return is_compared or bool(registry.checks_for(When.BREACH, need, ignored))

        return [requirement for requirement in new if is_wanted(requirement.need)]

    def _breaches(self, step: Step, info: LoaderInfo, requirements: list[Requirement]) -> Iterator[Breach]:
        from sanity_callbacks.engine.loader_scan import LoaderScan  # it needs NumPy

        if (info.stage, info.key) not in self._scans:
            self._scans[info.stage, info.key] = LoaderScan(self._reporter)
        scan = self._scans[info.stage, info.key]
        had_labels = scan.labels is not None
        yield from scan.breaches(step, info, requirements)
        if not had_labels and scan.labels:
            yield from self._mismatches(info.stage, scan)

    def _mismatches(self, stage: str, latest: "LoaderScan") -> Iterator[Breach]:
        """Validation comes first where there is a sanity check, and else last."""
        training = [scan for (of_stage, _), scan in self._scans.items() if of_stage == "train"]
        validation = [scan for (of_stage, _), scan in self._scans.items() if of_stage == "validation"]
        if len(training) != 1 or not (trained := training[0].labels):  # another loader may hold the other classes
            return
        for scan in validation:
            if (stage == "train" or scan is latest) and scan.labels and (breach := scan.labels.mismatch_with(trained)):
                yield breach
