"""The audit of one fit, validation or test: all that an adapter calls."""

import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

import torch
from torch.optim import Optimizer

from sanity_callbacks.authors import add_framework
from sanity_callbacks.config.options import ConfigError, Options
from sanity_callbacks.config.settings import Settings, settle
from sanity_callbacks.contract.writer import ContractWriter
from sanity_callbacks.crash.explainer import CrashExplainer, needs_explaining
from sanity_callbacks.crash.failed_load import describing_worker_loop
from sanity_callbacks.introspect import reserve
from sanity_callbacks.introspect.device_errors import is_out_of_memory
from sanity_callbacks.introspect.names import Names
from sanity_callbacks.observe.loader_watch import LoaderWatch, Pass
from sanity_callbacks.observe.loss_log import LossLog
from sanity_callbacks.observe.observer import Observer
from sanity_callbacks.outputs.base import Output
from sanity_callbacks.outputs.check_channel import CheckChannel
from sanity_callbacks.outputs.console import Console
from sanity_callbacks.outputs.file_guard import FILE_GUARD
from sanity_callbacks.outputs.report_file import ReportFile
from sanity_callbacks.outputs.run_marker import RunMarker
from sanity_callbacks.rehearsal import Rehearsal
from sanity_callbacks.report import Report, SanityError, is_a_finding
from sanity_callbacks.rules import RULES, UNLOADED
from sanity_callbacks.session.precedence import audit_begins, audit_ends
from sanity_callbacks.step.adapter import Adapter, StepInfo
from sanity_callbacks.step.audit import StepAudit
from sanity_callbacks.step.followers import Follower
from sanity_callbacks.step.record import StepRecord
from sanity_callbacks.step.reporter import Reporter
from sanity_callbacks.step.summary_facts import FactCollector
from sanity_callbacks.step.view import Step
from sanity_callbacks.stored.audit import StoredData
from sanity_callbacks.stored.suspects import Suspects
from sanity_callbacks.update.audit import UpdateAudit
from sanity_callbacks.update.chosen_batches import ChosenBatches
from sanity_callbacks.update.first_update import FirstUpdateWatch
from sanity_callbacks.update.late_nan import LateNanWatch
from sanity_callbacks.update.nan_watch import NanWatch
from sanity_callbacks.update.sharing import has_peers

__tracebackhide__ = is_a_finding


def distributed_rank() -> int | None:
    return torch.distributed.get_rank() if has_peers() else None


class Session:
    """One run. Leaving it as a context manager, or calling `end`, explains any error and removes every hook."""

    def __init__(
        self, settings: Settings, adapter: Adapter, reporter: Reporter, task: str, channel: CheckChannel | None
    ) -> None:
        self.settings, self.report = settings, reporter.report
        self._adapter, self._reporter, self._channel = adapter, reporter, channel
        self._thread = os.getpid(), threading.get_ident()
        self._nan_watch = NanWatch(reporter)
        self._loaders = LoaderWatch(describing_worker_loop)
        self._suspects = Suspects(reporter, self._loaders, self._nan_watch)
        self._crashes = CrashExplainer(reporter, adapter, self._loaders)
        first_update = FirstUpdateWatch(reporter, self._loaders, is_trial_run=channel is not None)
        self._updates = UpdateAudit(reporter, first_update, task == "fit", when_over=self._summarize_if_asked)
        self._losses = LossLog()
        self._late_nan = LateNanWatch(reporter, self._loaders, self._losses, self._updates, self._nan_watch)
        self._chosen = ChosenBatches(reporter, self._losses, self._nan_watch)
        self._followers = [
            ContractWriter(),
            FactCollector(reporter),
            self._crashes,
            self._updates,
            self._suspects,
            self._nan_watch,
            self._late_nan,
            self._chosen,
        ]
        if settings.scan_labels:
            self._followers.append(StoredData(reporter, self._suspects, self._loaders, may_load=channel is not None))
        self._task = task
        self._reports_only_news = task == "watch"  # an idle one has no report worth putting in the place of another
        self._latest_step: Callable[[], StepAudit | None] = lambda: None  # weak, since it holds what checks keep
        self._owes_summary = False
        self._audited: Counter[tuple[str | None, int]] = Counter()
        self._rehearsal: Rehearsal | None = None

    @classmethod
    def start(cls, options: Options, adapter: Adapter, task: str, rank: int | None = None) -> "Session | None":
        """Start a session, or return None if the audit is off. `task` is "fit" to train, "watch" if a loop may."""
        audit_begins(adapter, may_train=task in ("fit", "watch", "audit"))
        settings = settle(options, lambda: RULES)
        channel = CheckChannel.open(task)
        if not settings.enabled:
            if channel and task == "fit":
                channel.stop(Report())
            return None
        add_framework(adapter.packages)
        outputs: list[Output] = [ReportFile(settings.report_path)] if settings.report_path else []
        outputs += [RunMarker(), channel or Console(adapter.say, adapter.is_quiet, settings.print_table)]
        report = Report(rank=distributed_rank() if rank is None else rank, skipped=list(UNLOADED))
        session = cls(settings, adapter, Reporter(settings, report, outputs, task), task, channel)
        if channel and task in ("fit", "watch"):
            FILE_GUARD.watch_for(session, session._has_begun, session._end_before)
            adapter.shorten_run(settings.batches, session.end)
        return session

    @classmethod
    def explain(cls, options: Options, adapter: Adapter, task: str, error: BaseException) -> Report | None:
        """Explain an error that no session has heard of, in one of its own. None if there is nothing to report."""
        with suppress(ConfigError):  # a broken config file must not take the place of the error
            if needs_explaining(error) and (session := cls.start(options, adapter, task)):
                session._reports_only_news = True
                session.end(error)
                return session.report if session._has_news else None
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.end(error)

    def begin(self, info: StepInfo) -> None:
        """Install the run's hooks. Call it when the model is known, before the framework's hooks run."""
        is_on_host = info.device is not None and info.device.type == "cpu"
        if self.settings.rehearse_gpu and is_on_host and self._rehearsal is None:
            self._rehearsal = Rehearsal(self._reporter, self._adapter)
            self._followers.append(self._rehearsal)
        reserve.set_aside()
        self._loaders.start()
        self._crashes.begin(info)
        if self._task in ("fit", "watch"):
            self._updates.expect_training()
            self._late_nan.begin()
        if self._rehearsal and not self.audited("train"):
            self._rehearsal.observe_hooks(info.roots)

    @property
    def errors_raised(self) -> int:
        return self._reporter.errors_raised

    def audited(self, stage: str | None, dataloader: int = 0) -> int:
        return self._audited[stage, dataloader]

    def wants(self, stage: str | None, dataloader: int = 0) -> bool:
        """Whether this loader's next batch is one of the first, or one that `audit_batch` names."""
        return self.wants_first_batches(stage, dataloader) or (stage == "train" and self._chosen.are_due)

    def wants_first_batches(self, stage: str | None, dataloader: int = 0) -> bool:
        return not 0 <= self.settings.batches <= self._audited[stage, dataloader]

    @property
    def awaits_chosen_batches(self) -> bool:
        return self._chosen.are_pending

    @property
    def backward_passes(self) -> int:
        return self._losses.count

    def follows(self, stage: str, dataloader: int = 0) -> bool:
        """Whether the adapter has to call `batch_begins` for this loader's next batch."""
        is_awaited = self._suspects.are_watched(stage, dataloader) or (stage == "train" and self._chosen.are_pending)
        return self.wants(stage, dataloader) or is_awaited

    def batch_begins(self, stage: str, batch: Any, index: int | None, dataloader: int = 0) -> bool:
        """Whether to audit this batch: it is one of the first, or holds a suspect row. No optimizer is in its step."""
        holds_a_suspect = self._suspects.batch_begins(StepInfo({}, stage, batch, index, dataloader))
        is_audited = holds_a_suspect or self.wants(stage, dataloader)
        if is_audited and stage == "train":
            self._nan_watch.expect_step()
        return is_audited

    def needs_more(self, stage: str) -> bool:
        """Whether `check` has to let this stage run another batch."""
        return self.wants(stage) or (stage == "train" and self._updates.is_running)

    def training_batch_ended(self) -> None:
        """Count a batch while training `needs_more`. Without this, the wait for an update counts backward passes."""
        self._updates.batch_ended()

    def epoch_begins(self) -> None:
        """Call before each training epoch. It is needed only where the batches come from no DataLoader."""
        self._late_nan.epoch_begins()

    def gradient_norm_read(self, norm: float) -> None:
        """Call with a norm of the gradients that the framework has read to the host for its own log."""
        self._late_nan.gradient_norm_read(norm)

    def step(self, info: StepInfo) -> StepAudit:
        """The audit of a step, which begins with its `open` or its `with` block."""
        audit = self.possible_step(info)
        self._latest_step = weakref.ref(audit)
        self.count(info)
        return audit

    def possible_step(self, info: StepInfo, *followers: Follower) -> StepAudit:
        """The audit of what may turn out to be a step. The adapter will `count` it, or `drop` it."""
        reporter = self._reporter
        if self._task == "watch":  # the process group may be younger than the session
            reporter.set_rank(distributed_rank())
        record = StepRecord(Observer(Names(info.roots), reporter.contain, self.settings.eager_audit))
        step = Step(self.settings, self._adapter, info, record, reporter.skip)
        step.has_trained, step.is_first = bool(self.audited("train")), not self.audited(info.stage, info.dataloader)
        return StepAudit(reporter, step, [*self._followers, *followers])

    def count(self, info: StepInfo, steps: int = 1) -> None:
        """Count a step, or with -1 take that back."""
        self._audited[info.stage, info.dataloader] += steps
        self._audited = +self._audited
        self._reporter.count_batches(info.stage, steps)

    def summarize(self) -> None:
        """Print the summary: now, or when the audit of the first updates or the run has ended."""
        self._owes_summary = True
        if not self._updates.is_running:
            self._summarize_if_asked()

    def _summarize_if_asked(self) -> None:
        if self._owes_summary:
            self._owes_summary = False
            self._reporter.summarize()

    def end(self, error: BaseException | None = None) -> None:
        """End the run, and any step that is still open. A run that goes on after all may use the session again."""
        reserve.give_back(error)
        try:
            if step := self._latest_step():
                step.close(error)
            if error is not None:
                self._updates.abandon()
                self._crashes.explain(error, self._adapter.failed_step(error), may_be_caught=self._task == "audit")
                self._nan_watch.close(has_failed=True, is_whole_step=False)
                self._owes_summary &= not is_out_of_memory(error)  # a loop may catch it, and try again
            elif self._task != "audit":
                self._owes_summary = True
        finally:
            self._release(error)

    def explain_afterwards(self, error: BaseException) -> None:
        """Explain an error that has come since the session gave way to another audit."""
        if needs_explaining(error):
            self.end(error)

    @property
    def _has_news(self) -> bool:
        return bool(self.report.batches or self.report.findings or self.report.evidence or self.report.lacks_an_update)

    def _release(self, error: BaseException | None) -> None:
        FILE_GUARD.release(self)
        if self._rehearsal:
            self._rehearsal.stop_observing_hooks()
        self._loaders.stop()
        self._crashes.close()
        try:
            self._chosen.close()
            try:
                self._nan_watch.close(sys.exception() is not None, is_whole_step=self._task == "audit")
            finally:
                try:
                    self._updates.close(may_raise=sys.exception() is None)
                finally:
                    self._late_nan.close(sys.exception() or error)
            if not isinstance(sys.exception(), SanityError):
                self._summarize_if_asked()
        finally:
            self._suspects.close()
            if self._has_news or not self._reports_only_news:
                self._reporter.close()
            audit_ends()

    def skip(self, what: str, why: str) -> None:
        self._reporter.skip(what, why)

    def skip_aloud(self, what: str, why: str) -> None:
        """List this as skipped, and print the summary again if it has been printed without it."""
        self._reporter.skip(what, why)
        self._reporter.amended(is_news=True)

    def skip_evaluation(self, why: str) -> None:
        """List the evaluation as skipped, unless one of its batches has been audited."""
        if "validation" not in self.report.batches:
            self.skip("the evaluation", why)

    # For an adapter that sees loaders and not steps

    def expect_training(self) -> None:
        """Call when a loader starts that may be the one to train on."""
        self._crashes.expect_training()

    def optimizers_yet_to_step(self) -> list[Optimizer]:
        """Those that the audit of the first updates is still waiting for."""
        return self._updates.yet_to_step()

    def current_batches(self) -> list[tuple[Pass, int]]:
        """Each pass that is under way, with the number of its latest batch. The newest comes first."""
        return [(one, number) for one in self._loaders.passes() if (number := one.latest_served) is not None]

    @property
    def watches_rows(self) -> bool:
        """Whether `batch_fetched` and `pass_ended` have to be called."""
        return self._suspects.are_watched()

    def batch_fetched(self, loader: Any, iterator: Any, batch: Any, number: int) -> str | None:
        """The stage in which to audit this batch, if it holds a suspect row."""
        stage = None if loader is None else self._suspects.stage_of(loader, iterator)
        return stage if stage and self._suspects.batch_begins(StepInfo({}, stage, batch, number), loader) else None

    def batch_left_out(self) -> None:
        """Call when the loop has fetched again without training on the latest batch."""
        self._suspects.batch_was_left_out()

    def batch_lost(self) -> None:
        """Call when nothing shows what became of the latest batch."""
        self._suspects.forget_batch()

    def pass_ended(self, loader: Any, iterator: Any) -> None:
        self._suspects.pass_ended(loader, iterator)

    # Under `check`

    def _has_begun(self) -> bool:
        return bool(self._audited) or self._adapter.is_in_a_step()

    def _end_before(self, harm: str) -> None:
        """End the script under `check`, in the middle of whatever it is doing."""
        is_complete = self._updates.has_seen_two()
        if is_complete and self._thread == (os.getpid(), threading.get_ident()):
            self._updates.cut_short()
        self._reporter.skip("the rest of the run", f"`check` ended it before it could {harm}")
        self.skip_evaluation("`check` ended the run before any")
        if self._channel:
            self._channel.interrupt(self.report, None if is_complete else harm)
