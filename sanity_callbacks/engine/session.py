"""The audit of one fit, validation or test: all that an adapter calls."""

import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from sanity_callbacks.checking.adapter import Adapter, StepInfo
from sanity_callbacks.config.options import Options
from sanity_callbacks.config.settings import Settings, settle
from sanity_callbacks.engine.check_channel import CheckChannel
from sanity_callbacks.engine.crash import CrashExplainer
from sanity_callbacks.engine.outputs import Console, Output
from sanity_callbacks.engine.precedence import STANDBYS
from sanity_callbacks.engine.report_file import ReportFile
from sanity_callbacks.engine.reporter import Reporter
from sanity_callbacks.engine.run_marker import RunMarker
from sanity_callbacks.engine.step_audit import StepAudit
from sanity_callbacks.engine.step_facts import StepFacts
from sanity_callbacks.engine.stored_data import StoredData
from sanity_callbacks.engine.update_audit import UpdateAudit
from sanity_callbacks.facts.rehearsal import Rehearsal
from sanity_callbacks.observe import sites
from sanity_callbacks.observe.names import Names
from sanity_callbacks.observe.observer import Observer
from sanity_callbacks.report import Report, SanityError
from sanity_callbacks.rules import RULES


def distributed_rank() -> int | None:
    group = torch.distributed
    return group.get_rank() if group.is_available() and group.is_initialized() and group.get_world_size() > 1 else None


class Session:
    """One run, from the adapter's first hook to its last."""

    def __init__(self, settings: Settings, adapter: Adapter, reporter: Reporter, task: str) -> None:
        self.settings, self.report = settings, reporter.report
        self._adapter, self._reporter = adapter, reporter
        self._stored_data = StoredData(reporter) if settings.scan_labels else None
        self.crashes = CrashExplainer(reporter, adapter)
        self._updates = UpdateAudit(reporter, lists_optimizers=task == "fit", when_over=self._summarize_if_asked)
        self._followers = [StepFacts(reporter), self.crashes, self._updates]
        self._may_train = task in ("fit", "watch")
        self._owes_summary = False
        self._audited: Counter[tuple[str | None, int]] = Counter()
        self._rehearsal: Rehearsal | None = None
        self._hook_observer: Observer | None = None
        self._roots: Mapping[str, Any] = {}

    @classmethod
    def start(cls, options: Options, adapter: Adapter, task: str, rank: int | None = None) -> "Session | None":
        """None if the audit is off. `task` is "fit" for a run that trains, and "watch" for a loop that may."""
        STANDBYS.audit_begins(adapter, may_train=task in ("fit", "watch", "audit"))
        settings = settle(options, lambda: RULES)
        channel = CheckChannel.open(task)
        if not settings.enabled:
            if channel and task == "fit":
                channel.stop(Report())
            return None
        sites.add_framework(adapter.packages)
        outputs: list[Output] = [ReportFile(settings.report_path)] if settings.report_path else []
        outputs += [RunMarker(), channel or Console(adapter.say)]
        report = Report(rank=distributed_rank() if rank is None else rank)
        session = cls(settings, adapter, Reporter(settings, report, outputs, task), task)
        if channel and task in ("fit", "watch"):
            adapter.shorten_run(settings.batches, session.close)
        return session

    def begin(self, info: StepInfo) -> None:
        """The model is known, and the framework's hooks are about to run."""
        is_on_host = info.device is not None and info.device.type == "cpu"
        if self.settings.rehearse_gpu and is_on_host and self._rehearsal is None:
            self._rehearsal = Rehearsal(self._adapter.run_devices, self._adapter.other_models())
        self._roots = info.roots
        self.crashes.begin(info)
        if self._may_train:
            self._updates.expect_training()
        self._observe_hooks()

    def audited(self, stage: str | None, dataloader: int = 0) -> int:
        return self._audited[stage, dataloader]

    def wants(self, stage: str | None, dataloader: int = 0) -> bool:
        return self._audited[stage, dataloader] != self.settings.batches

    def needs_more(self, stage: str) -> bool:
        """Whether `check` has to let this stage run another batch."""
        return self.wants(stage) or (stage == "train" and self._updates.is_running)

    def training_batch_ended(self) -> None:
        """Optional, and only while training `needs_more`. Without it the wait for an update counts backward passes."""
        self._updates.batch_ended()

    def step(self, info: StepInfo) -> StepAudit:
        """The audit of a step, which begins with its `open` or its `with` block."""
        audit = self.possible_step(info)
        self.count(info)
        return audit

    def possible_step(self, info: StepInfo) -> StepAudit:
        """The audit of what may turn out to be a step. The adapter will `count` it, or `drop` it."""
        self._stop_observing_hooks()
        is_first = not self.audited(info.stage, info.dataloader)
        audit = StepAudit(self._reporter, self._adapter, info, self._rehearsal, bool(self.audited("train")))
        audit.stored_data = self._stored_data if is_first else None
        audit.followers = self._followers
        audit.when_closed = self._step_closed
        return audit

    def count(self, info: StepInfo) -> None:
        self._audited[info.stage, info.dataloader] += 1
        self._reporter.count_batch(info.stage)

    def failed(self, error: BaseException, info: StepInfo) -> list[str]:
        """This exception ends the run. Gives the notes that it has gained, unless an audited step has explained it."""
        self._stop_observing_hooks()
        earlier = len(getattr(error, "__notes__", ()))
        self._updates.abandon()
        self.crashes.explain(error, info)
        return list(getattr(error, "__notes__", ())[earlier:])

    def summarize(self) -> None:
        """The line waits for the audit of the first updates, or for the end of the run."""
        self._owes_summary = True
        if not self._updates.is_running:
            self._summarize_if_asked()

    def _summarize_if_asked(self) -> None:
        if self._owes_summary:
            self._owes_summary = False
            self._reporter.summarize()

    def close(self, has_run: bool = True) -> None:
        """The run is over, however it ended. A run that goes on after all may use the session again."""
        self._stop_observing_hooks()
        self.crashes.close()
        try:
            self._updates.close(may_raise=sys.exception() is None)
            if not isinstance(sys.exception(), SanityError):
                self._summarize_if_asked()
        finally:
            if has_run:  # else there is no report worth putting in the place of another
                self._reporter.close()
            STANDBYS.audit_ends()

    def _step_closed(self, audit: StepAudit, is_clean: bool) -> None:
        if is_clean and audit.step.info.stage == "validation" and not self.audited("train"):
            self._observe_hooks()
        elif self._rehearsal:
            self._rehearsal.lose_sight()

    def _observe_hooks(self) -> None:
        """A rehearsal follows the moves that hooks make before the first training step."""
        if self._rehearsal and self._hook_observer is None and not self.audited("train"):
            self._hook_observer = Observer(Names(self._roots), self._reporter.contain)
            self._hook_observer.attach([self._rehearsal])

    def _stop_observing_hooks(self) -> None:
        observer, self._hook_observer = self._hook_observer, None
        if observer:
            observer.detach()
            observer.origins.forget_all()
