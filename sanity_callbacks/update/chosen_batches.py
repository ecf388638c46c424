"""Picks the later batches that `audit_batch` names, and traces their backward passes as the first one's."""

from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.loss_log import LossLog
from sanity_callbacks.observe.ops import Op
from sanity_callbacks.observe.update_hooks import Hook, UpdateHooks, UpdateListener
from sanity_callbacks.render import counted
from sanity_callbacks.step.followers import Follower
from sanity_callbacks.step.record import Objective
from sanity_callbacks.step.reporter import Reporter
from sanity_callbacks.step.view import Step
from sanity_callbacks.update.backward_trace import RISKY_CALLS, BackwardTrace
from sanity_callbacks.update.nan_watch import NanWatch
from sanity_callbacks.update.onset import NON_FINITE_BACKWARD

_OPTION = "audit_batch"
_MOST_IDLE_STEPS = 20


class ChosenBatches(Follower, UpdateListener):
    """Counts batches by their backward passes, as the warning of a later NaN does."""

    def __init__(self, reporter: Reporter, log: LossLog, nan_watch: NanWatch) -> None:
        self._reporter, self._log, self._nan_watch = reporter, log, nan_watch
        first, _, last = (reporter.settings.audit_batch or "").partition("-")
        self._numbers = range(int(first), int(last or first) + 1) if first else range(0)
        # A step may make no backward pass, and none does in some loops once the loss is NaN.
        self._audits_left = self._most_audits = len(self._numbers) + _MOST_IDLE_STEPS * bool(self._numbers)
        self._hooks, self._trace = UpdateHooks(self), BackwardTrace()
        self._step: Step | None = None

    @property
    def are_pending(self) -> bool:
        return self._audits_left > 0 and self._log.count < self._numbers.stop

    @property
    def are_due(self) -> bool:
        return self._audits_left > 0 and self._log.count in self._numbers

    def step_opened(self, step: Step) -> None:
        self._leave()
        if step.stage == "train" and self.are_due:
            self._audits_left -= 1
            self._step = step
            self._hooks.listen_to(Hook.BACKWARD)

    def step_dropped(self, step: Step) -> None:
        self._audits_left += step is self._step
        self._leave()

    def step_ended(self, step: Step, error: BaseException | None) -> None:
        if step.record.returned is None:  # else the framework's backward pass is still to come
            self._leave()

    def wants(self, op: Op) -> bool:
        return self._step is not None and op.name in RISKY_CALLS

    def after(self, call: Call) -> None:
        if self._step:
            self._trace.follow(call)

    def loss_known(self, step: Step, objective: Objective) -> None:
        if self._step and objective.value.is_floating_point() and objective.span.has_nan_or_inf:
            self._leave()  # such a loss has its own finding

    def after_backward(self) -> None:
        if (step := self._step) is None:
            return
        with self._reporter.containing(_OPTION):
            for culprit in self._trace.culprits()[-1:] if step.has_trained else ():  # else the first update's does
                for finding in self._reporter.findings(self._reporter.due(NON_FINITE_BACKWARD, step, culprit)):
                    self._nan_watch.hold(step, finding)
        step.names.refresh()
        if step.record.returned is not None:
            self._leave()

    def close(self) -> None:
        self._leave()
        self._reporter.unskip(_OPTION)
        if self._numbers and self._audits_left == self._most_audits:
            passes = counted(self._log.count, "backward pass", "backward passes")
            self._reporter.skip(_OPTION, f"no training batch began at that number, in a run of {passes}")

    def _leave(self) -> None:
        if self._step:
            self._step = None
            self._trace.stop()
            self._hooks.listen_to(Hook.NONE)
