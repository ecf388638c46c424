"""The audit of one fit, validation or test: what has been audited, and what to do about a finding."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from sanity_callbacks import render, report_file
from sanity_callbacks.config import Settings
from sanity_callbacks.gate import Gate
from sanity_callbacks.observe.names import Names
from sanity_callbacks.observe.observer import Observer
from sanity_callbacks.observe.rehearsal import Rehearsal
from sanity_callbacks.observe.source import ignored_codes
from sanity_callbacks.report import Finding, Report, SanityError, SanityWarning, Skipped
from sanity_callbacks.rules.step import Scene
from sanity_callbacks.values import UnreadableError

# The project's own tests set this, so that a bug in a rule fails them and is not contained.
STRICT_VARIABLE = "SANITY_CALLBACKS_RAISE_BUGS"

_RAISING = {"warning": ("warning", "error"), "error": ("error",), "never": ()}


def distributed_rank() -> int | None:
    group = torch.distributed
    return group.get_rank() if group.is_available() and group.is_initialized() and group.get_world_size() > 1 else None


class Run:
    def __init__(self, settings: Settings, rank: int | None, gate: Gate | None = None) -> None:
        self.settings, self.gate = settings, gate
        self.report = Report(rank=rank)
        self.rehearsal: Rehearsal | None = None
        self._lookout: Observer | None = None
        self._audited: Counter[tuple[str | None, int]] = Counter()
        self._told: set[object] = set()
        self._saved: object = None

    def rehearse_if_asked(self, device: torch.device, run_devices: Callable[[], Iterable[Any]] = tuple) -> None:
        if self.settings.rehearse_gpu and device.type == "cpu" and self.rehearsal is None:
            self.rehearsal = Rehearsal(run_devices)

    def audited(self, stage: str | None, dataloader: int = 0) -> int:
        return self._audited[stage, dataloader]

    def wants(self, stage: str | None, dataloader: int = 0) -> bool:
        return self._audited[stage, dataloader] != self.settings.batches

    def count_batch(self, scene: Scene) -> None:
        self._audited[scene.stage, scene.dataloader] += 1
        stage = scene.stage or "audited"
        self.report.batches[stage] = self.report.batches.get(stage, 0) + 1

    def skip(self, what: str, why: str) -> None:
        if Skipped(what, why) not in self.report.skipped:
            self.report.skipped.append(Skipped(what, why))

    def unskip(self, what: str) -> None:
        self.report.skipped[:] = [skipped for skipped in self.report.skipped if skipped.what != what]

    def contain(self, what: str, error: Exception) -> None:
        """A check has raised. That must not end the user's run."""
        if isinstance(error, UnreadableError):
            self.skip("some value checks", f"tensors could not be read: {error}")
        elif os.environ.get(STRICT_VARIABLE):
            raise error
        else:
            self.skip(what, f"a bug in sanity_callbacks: {type(error).__name__}: {error}"[:200])

    def start_watching(self, roots: dict[str, Any]) -> None:
        """A rehearsal follows the moves that hooks make before the first training step."""
        if self.rehearsal and self._lookout is None:
            self._lookout = Observer(Names(roots), self.contain, self.rehearsal, eager=False)
            self._lookout.attach(None)

    def stop_watching(self) -> bool:
        lookout, self._lookout = self._lookout, None
        if lookout:
            lookout.detach()
        return lookout is not None

    def complain(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            warnings.warn(SanityWarning(render.printable(f"sanity_callbacks: {text}")), stacklevel=2)

    def is_wanted(self, finding: Finding) -> bool:
        return finding.code not in self.settings.ignore and finding.code not in ignored_codes(finding.source or "")

    def publish(self, findings: Iterable[Finding], scene: Scene, may_raise: bool = True) -> SanityError | None:
        """Add the findings to the report. Warn of them, or return the error for the caller to raise."""
        wanted = [finding for finding in findings if self.is_wanted(finding)]
        if not wanted:
            return None
        new = []
        for finding in wanted:
            if (key := (finding.code, finding.cause, finding.severity)) not in self._told:
                self._told.add(key)
                new.append(self._placed(finding, scene))
        self.report.findings += new
        self.save()
        is_fatal = may_raise and any(finding.severity in _RAISING[self.settings.fail_on] for finding in wanted)
        if self.gate:  # the command prints the report
            if is_fatal or any(finding.severity == "error" for finding in wanted):
                self.gate.stop(self.report, failed=True)
        elif is_fatal:
            return SanityError(self.report)
        else:
            for finding in new:
                warnings.warn_explicit(str(finding), SanityWarning, finding.file or __file__, finding.line or 0)
        return None

    def _placed(self, finding: Finding, scene: Scene) -> Finding:
        if finding.stage is None:  # a finding about stored labels has a stage of its own, and no batch
            finding = replace(finding, stage=scene.stage, batch=scene.batch_index, dataloader=scene.dataloader)
        return replace(finding, rank=self.report.rank)

    def save(self, final: bool = False) -> None:
        """Write the report where it is wanted. Further batches of one loader add only counts, which can wait."""
        report = self.report
        state = len(report.findings), len(report.skipped), len(self._audited), report.scanned_rows
        if state == self._saved and not final:
            return
        self._saved = state
        if self.gate:
            self.gate.update(report)
        if self.settings.report_path:
            path = report_file.path_for_rank(self.settings.report_path, report.rank)
            try:
                report_file.write_json(path, report.to_dict())
            except OSError as error:
                self.complain(f"could not write the report to {path}: {error.strerror or error}")

    def finish_check(self) -> None:
        """Under `sanity-callbacks check`, the first fit goes no further."""
        if self.gate:
            self.save(final=True)
            self.gate.stop(self.report)

    def summary(self) -> str | None:
        """The line to print, the first time that it is asked for on rank 0."""
        if "summary" in self._told or self.report.rank or self.gate or not self.report.batches:
            return None
        self._told.add("summary")
        return render.summary(self.report)
