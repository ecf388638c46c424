"""Says that no update was seen, and takes that back if one comes after the audit has stopped waiting."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sanity_callbacks.introspect.guesses import may_set_a_rate
from sanity_callbacks.introspect.patches import Patch
from sanity_callbacks.observe.loader_watch import LoaderWatch, Pass
from sanity_callbacks.observe.update_hooks import Hook, UpdateHooks, UpdateListener
from sanity_callbacks.ops.optimizers import gradients_of, has_a_schedule, has_zero_rate, is_scaled
from sanity_callbacks.render import counted
from sanity_callbacks.report import Finding, Skipped
from sanity_callbacks.report.finding import FIRST_UPDATE
from sanity_callbacks.step.adapter import StepInfo
from sanity_callbacks.step.reporter import Reporter
from sanity_callbacks.update.view import Updates

_LONGEST_START = 10  # steps of a scheduler
_AT_ZERO_RATE = Skipped(FIRST_UPDATE, "the learning rate was 0 at every step")


def why_no_update(updates: Updates, batches: int, steps_skipped: int) -> Skipped:
    if steps_skipped and not updates.stepped:
        skipped = f"all {steps_skipped} steps" if steps_skipped > 1 else "the only step"
        return Skipped(FIRST_UPDATE, f"the gradient scaler found NaN or inf, and skipped {skipped}")
    if updates.applied:
        return _AT_ZERO_RATE
    if updates.stepped:
        return Skipped(FIRST_UPDATE, f"there was no gradient to apply in {counted(len(updates.steps), 'step')}")
    unseen = f"no optimizer was seen to step in {counted(max(batches, 1), 'batch', 'batches')}"
    if any(map(is_scaled, updates.record.trained_losses)):
        return Skipped(FIRST_UPDATE, f"{unseen}; the gradient scaler leaves out each step that has NaN or inf")
    is_otherwise = updates.edited_by_hand or updates.reads_gradients
    return Skipped(
        FIRST_UPDATE, f"{unseen}; updates by hand or in compiled code are not checked" if is_otherwise else unseen
    )


class FirstUpdateWatch(UpdateListener):
    """Listens for a step that has a gradient and a rate, and leaves at the first. It reads nothing from the device."""

    def __init__(self, reporter: Reporter, loaders: LoaderWatch, is_trial_run: bool) -> None:
        self._reporter, self._loaders, self._is_trial_run = reporter, loaders, is_trial_run
        self._hooks, self._scheduler_step = UpdateHooks(self), Patch(LRScheduler, "step", self._step_scheduler)
        self._told: list[Finding | Skipped] = []  # what an update would disprove
        self._zero_rate: _ZeroRate | None = None

    def take_back_at_an_update(self, told: list[Finding | Skipped]) -> None:
        self._told = told
        self._hooks.listen_to(Hook.STEP)

    def hold(self, optimizer: Optimizer, findings: list[Finding], is_plain_loop: bool) -> None:
        """Keep the findings about a rate of 0 until the run ends, since it may be that of a warm-up."""
        if self._zero_rate is None:
            first_pass = next((one for one in self._loaders.passes() if one.is_under_way), None)
            self._zero_rate = _ZeroRate(optimizer, first_pass, is_plain_loop)
            self._hooks.listen_to(Hook.STEP)
            self._scheduler_step.install()
        self._zero_rate.findings = findings

    def step_called(self, optimizer: Optimizer) -> None:
        if has_zero_rate(optimizer):
            if self._zero_rate:
                self._zero_rate.note_step(self._loaders.passes())
        elif self._zero_rate or gradients_of(optimizer):
            told = self._told
            self.stop()
            if [entry for entry in told if self._reporter.retract(entry)]:
                self._reporter.skip("the checks of the first update", "it came after the audit had stopped waiting")
                self._reporter.amended()

    def _step_scheduler(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        if self._zero_rate:  # the optimizer may be freed before the run ends
            self._zero_rate.note_scheduler_step()
        return result

    def close(self, may_raise: bool) -> None:
        findings = self._zero_rate.proved(self._is_trial_run) if self._zero_rate else []
        self.stop()
        if findings:
            self._reporter.retract(_AT_ZERO_RATE)
            self._reporter.publish(findings, StepInfo({}, "train"), may_raise)

    def stop(self) -> None:
        self._told, self._zero_rate = [], None
        self._scheduler_step.remove()
        self._hooks.listen_to(Hook.NONE)


class _ZeroRate:
    """What tells a rate that is stuck at 0 from a warm-up by epoch that the run has not outlasted."""

    def __init__(self, optimizer: Optimizer, first_pass: Pass | None, is_plain_loop: bool) -> None:
        self.findings: list[Finding] = []
        self._optimizer, self._first_pass = weakref.ref(optimizer), first_pass
        self._is_scheduled = has_a_schedule(optimizer)
        # A rate that the run has worked out is another object than the one that the optimizer was built with.
        self._is_as_built = all(group["lr"] is optimizer.defaults.get("lr") for group in optimizer.param_groups)
        self._may_be_raised_here = is_plain_loop and may_set_a_rate(sys._getframe(), anywhere_in_file=False)
        is_stepped_by_the_user = is_plain_loop or not self._is_scheduled
        self._may_be_raised = not is_stepped_by_the_user or may_set_a_rate(sys._getframe(), anywhere_in_file=True)
        self._has_a_base_rate = any(
            isinstance(rate := group.get("initial_lr"), Tensor) or rate for group in optimizer.param_groups
        )
        self._later_pass: Pass | None = None
        self._scheduler_steps = 0

    def note_step(self, passes: list[Pass]) -> None:
        first = self._first_pass
        if first and passes and passes[0] is not first and passes[0].dataset_id == first.dataset_id:
            self._later_pass = passes[0]

    def note_scheduler_step(self) -> None:
        self._scheduler_steps += 1
        self._look_again()

    def _look_again(self) -> None:
        if (optimizer := self._optimizer()) is not None and not has_zero_rate(optimizer):
            self.findings = []

    def proved(self, is_trial_run: bool) -> list[Finding]:
        self._look_again()
        return self.findings if self._is_stuck(is_trial_run) else []

    def _is_stuck(self, is_trial_run: bool) -> bool:
        if self._scheduler_steps and self._has_a_base_rate:  # a schedule may stay at 0 for a while
            return self._scheduler_steps >= _LONGEST_START and bool(self._later_pass and self._later_pass.is_used_up)
        if self._later_pass or not (self._is_scheduled or self._is_as_built):
            return self._later_pass is not None
        has_run_its_course = not is_trial_run and (self._first_pass is None or self._first_pass.is_used_up)
        has_had_its_chance = self._scheduler_steps > 0 or not self._may_be_raised_here
        return (has_run_its_course and has_had_its_chance) or not self._may_be_raised
