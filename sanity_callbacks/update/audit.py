"""The audit of a run's first updates: from its first training step to each optimizer's second step.

It waits longer, for `MOST_BATCHES` at most, while an optimizer has yet to step or a check has a provisional finding.
"""

import sys
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.checkpoint import CheckpointFunction

from sanity_callbacks.authors import Author, author_of
from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.patches import Patches
from sanity_callbacks.introspect.sites import Site, locate
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.ops import Op
from sanity_callbacks.observe.origins import PARAMETER, Origin
from sanity_callbacks.observe.update_hooks import Hook, OptimizerCall, UpdateHooks, UpdateListener
from sanity_callbacks.ops.optimizers import is_skipped_by_scaler, optimized_anywhere, optimizers_in_reach
from sanity_callbacks.report import Finding, SanityError, Skipped
from sanity_callbacks.step.adapter import StepInfo
from sanity_callbacks.step.findings import any_error
from sanity_callbacks.step.followers import Follower
from sanity_callbacks.step.record import Objective
from sanity_callbacks.step.reporter import Reporter
from sanity_callbacks.step.view import Step
from sanity_callbacks.update.backward_trace import RISKY_CALLS
from sanity_callbacks.update.first_update import FirstUpdateWatch, why_no_update
from sanity_callbacks.update.modes import ModeSwitches
from sanity_callbacks.update.recorder import Pending, UpdateRecorder
from sanity_callbacks.update.view import (
    NON_FINITE_UPDATE,
    STEPS_JUDGED,
    UPDATES_SEEN,
    WAITING,
    ZERO_RATE,
    Checkpointed,
    CutCheckpoints,
    Updates,
)

MOST_BATCHES = 50  # or backward passes, or steps of one optimizer, after which it waits no longer
_MOST_STEPS_COMPARED = 4  # at a rate of 0, since each costs a read
_GRADIENT_READS = frozenset({"grad", "register_hook"})
_FOLLOWED = RISKY_CALLS | _GRADIENT_READS
_EDITS_OF_NO_WEIGHT = frozenset({"set_grad", "requires_grad", "set_requires_grad"})


class UpdateAudit(Follower, UpdateListener):
    """Follows the first training step and the updates after it, and runs their checks. Then it calls `when_over`."""

    def __init__(
        self, reporter: Reporter, first_update: FirstUpdateWatch, lists_optimizers: bool, when_over: Callable[[], None]
    ) -> None:
        self._reporter, self._lists_optimizers, self._when_over = reporter, lists_optimizers, when_over
        self._hooks, self._patches, self._in_the_step = UpdateHooks(self), Patches(), Patches()
        self._built_at: weakref.WeakKeyDictionary[Optimizer, Site] = weakref.WeakKeyDictionary()
        self._audit: tuple[Step, UpdateRecorder] | None = None
        self._first_update = first_update
        self._provisional: list[Finding] = []  # which the rest of the wait may disprove
        self._reviewed: object = None  # the progress at which those were last asked for
        self._remarks: list[Finding] = []  # of this audit, as the report lists them
        self._steps_judged: int | None = None  # when the checks last ran
        self._is_step_open = self._is_over = self._is_updating = self._has_gap = self._has_warned = False
        self._batches = self._steps_skipped = 0
        self.passes_per_update = 1  # backward passes from one step of an optimizer to its next, as far as was seen

    @property
    def is_running(self) -> bool:
        return self._audit is not None

    def expect_training(self) -> None:
        """Hook the optimizers before the first step, which a framework may run as the optimizer's closure."""
        if not self._is_over and not self._audit:
            self._hooks.listen_to(Hook.BUILD | Hook.UPDATE)

    def batch_ended(self) -> None:
        self._batches += self.is_running
        self._end_if_due()

    def close(self, may_raise: bool) -> None:
        """Run the checks on what was seen so far, and remove the hooks."""
        try:
            self._conclude(may_raise)
            self._first_update.close(may_raise)
        finally:
            self._first_update.stop()
            self._leave()
            self._built_at.clear()

    def cut_short(self) -> None:
        """Run the checks now, though other optimizers might yet have stepped."""
        if self._audit:
            self._audit[1].updates.is_cut_short = True
            try:
                self._conclude(may_raise=True)
            finally:
                self._leave()

    def yet_to_step(self) -> list[Optimizer]:
        return self._audit[1].updates.yet_to_step() if self._audit else []

    def has_seen_two(self) -> bool:
        """Whether the second update has come. Where there is no optimizer, a backward pass stands for one."""
        if self._audit is None:
            return self._is_over
        recorder = self._audit[1]
        return recorder.most_steps >= STEPS_JUDGED or (
            recorder.backward_count >= STEPS_JUDGED and not optimized_anywhere()
        )

    def abandon(self) -> None:
        """Remove the hooks and run no check. After a failure, what did not happen proves nothing."""
        self._is_over |= self.is_running
        self._first_update.stop()
        self._leave()

    # The audited step

    def step_opened(self, step: Step) -> None:
        if self._audit and step.may_train:
            self._audit[1].updates.latest_record = step.record
        if self._is_over or self._audit or not step.may_train:
            return
        modes = step.state(ModeSwitches)
        modes.progress = self._progress
        updates = Updates(step.record, modes, step.info.optimizers if self._lists_optimizers else ())
        self._audit, self._is_step_open = (step, UpdateRecorder(updates, self._built_at)), True
        self._hooks.listen_to(Hook.BACKWARD | Hook.ZERO_GRAD | Hook.UPDATE)
        self._patches.add(nn.Module, "train", modes.record)
        updates.sharing.watch(self._patches)
        self._in_the_step.add(CheckpointFunction, "apply", self._run_checkpoint)

    def model_found(self, step: Step) -> None:
        """Take in a model that the first training step did not run, so that its gradients are followed and named."""
        if self._audit is None or self._audit[0] is step or not step.may_train:
            return
        first = self._audit[0]
        for name, model in step.info.roots.items():
            if model not in first.modules and (name := name or step.info.main_name) not in first.info.roots:
                first.info.roots[name] = model
                first.record.observer.modules.extend(nn.Module.modules(model))

    def step_dropped(self, step: Step) -> None:
        if self._audit and self._audit[0] is step:
            self._leave()
            self._hooks.listen_to(Hook.BUILD | Hook.UPDATE)

    def loss_known(self, step: Step, objective: Objective) -> None:
        if self._audit and objective.trained and objective.value.is_floating_point():
            span = objective.span  # the check of the loss shares this read
            self._audit[1].updates.has_broken_loss |= span.has_nan_or_inf

    def step_ended(self, step: Step, error: BaseException | None) -> None:
        if self._audit and self._audit[0] is not step and step.record.trained_losses:
            self._audit[1].updates.later_step = step.record, _parameters_run(step)
        if self._audit is None or self._audit[0] is not step:
            return
        if not step.may_train:  # a plain loop shows what a step is only as it runs
            self.step_dropped(step)
        elif error is not None:
            self.abandon()
        else:
            self._note_step(step, self._audit[1].updates)
            self._is_step_open = False
            self._in_the_step.remove()

    def _note_step(self, step: Step, updates: Updates) -> None:
        if not self._is_step_open:
            return
        updates.ran = _parameters_run(step)
        updates.fields |= {name: weakref.ref(t) for name, t in step.tensors.items() if t.is_floating_point()}

    def wants(self, op: Op) -> bool:
        if self._audit is None or not self._is_step_open or not self._audit[0].origins.is_complete:
            return False
        return op.name not in _EDITS_OF_NO_WEIGHT and (op.name in _FOLLOWED or op.in_place)

    def after(self, call: Call) -> None:
        if self._audit is None or self._is_updating:
            return
        updates = self._audit[1].updates
        if call.name in RISKY_CALLS:
            updates.trace.follow(call)
        if call.name in _GRADIENT_READS and call.frame and author_of(call.frame) <= Author.LIBRARY:
            updates.reads_gradients = True
        if call.op.in_place and call.sources and updates.rounds[0].passes:
            edited = call.sources[0].maker()
            if edited.op is PARAMETER:
                updates.edited_by_hand.add(id(edited.tensor()))

    def _run_checkpoint(self, apply: Callable[..., Any], /, *args: Any) -> Any:
        with torch_internals.unobserved():
            needs_gradient = any(isinstance(value, Tensor) and value.requires_grad for value in args)
        if self._audit is None or needs_gradient or not (torch.is_grad_enabled() and self._hooks.hears()):
            return apply(*args)
        step = self._audit[0]
        known = len(step.origins.parameters)
        result = apply(*args)
        site = locate(sys._getframe())
        step.state(CutCheckpoints).append(Checkpointed(site, step.origins.parameters[known:]))
        return result

    def _progress(self, module: nn.Module) -> tuple[bool, int]:
        if self._audit is None:
            return False, 0
        step, recorder = self._audit
        had_run = not self._is_step_open or any(map(step.origins.find, nn.Module.parameters(module)))
        return had_run, recorder.step_count

    # Backward passes and optimizer steps

    def trains(self, parameter: Tensor) -> bool:
        return self._audit is not None and id(parameter) in self._audit[1].parameters

    def optimizer_built(self, optimizer: Optimizer, site: Site) -> None:
        if isinstance(optimizer, Hashable):
            self._built_at[optimizer] = site

    def before_backward(self, losses: Any, caller: FrameType) -> None:
        self._is_updating = False
        self._end_if_due()
        if self._audit:
            with self._contained():
                self._audit[1].before_backward(losses, caller)

    def after_backward(self) -> None:
        if self._audit and not self._has_gap:
            with self._contained():
                self._audit[1].after_backward()

    def gradients_cleared(self, owner: Optimizer | nn.Module, site: Site) -> None:
        if self._audit:
            with self._contained():
                self._audit[1].gradients_cleared(owner, site)

    def before_update(self, call: OptimizerCall) -> Pending | None:
        pending = None
        if self._audit:
            with self._contained():
                if is_skipped_by_scaler(call.optimizer):  # the scaler would not have called any other optimizer at all
                    self._steps_skipped += 1
                    return None
                pending = self._audit[1].before_update(call)
                self._is_updating = True
                self._look_for_other_optimizers(*self._audit)
                if pending.update.is_judged or not (call.is_inner or pending.update.optimizer.had_a_gradient_earlier):
                    self._reporter.count_work(checks=1)
                    self._audit[1].read_gradients(call, pending)
        if pending and pending.update.non_finite_parameters:
            self._judge(NON_FINITE_UPDATE)
        return pending

    def _look_for_other_optimizers(self, step: Step, recorder: UpdateRecorder) -> None:
        """At a plain loop's first update, note the optimizers that may start later, as an actor's does."""
        if recorder.step_count == 1 and step.info.is_stage_guessed:
            recorder.updates.in_reach.extend([*self._built_at, *optimizers_in_reach()])

    def after_update(self, optimizer: Optimizer, token: Pending) -> None:
        if self._audit:
            with self._contained():
                self._audit[1].after_update(optimizer, token)
        if token.suspects and token.update.non_finite_parameters:
            self._judge(NON_FINITE_UPDATE)
        if not token.update.is_inner:
            self._is_updating = False
            self._end_if_due()

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """Contain an error of the block, and end the audit at the next chance: a record with a gap proves nothing."""
        with self._reporter.containing("the first update"):
            try:
                yield
            except Exception:
                self._has_gap = True
                raise

    def _end_if_due(self) -> None:
        if self._audit is None:
            return
        step, recorder = self._audit
        updates, waited = recorder.updates, max(self._batches, recorder.backward_count, recorder.most_steps)
        is_done = recorder.has_seen_enough
        progress = waited, is_done, waited >= STEPS_JUDGED and len(updates.stepped)  # not each of many optimizers
        if progress != self._reviewed and (waited >= STEPS_JUDGED or updates.has_updated):
            self._reviewed = progress
            self._review(step, updates)
        if is_done:
            updates.is_cut_short = True
            try:
                self._judge_updates(updates)  # now, since the models may be freed before the wait is over
            except SanityError:
                self.abandon()
                raise
            may_yet_begin = not (updates.has_updated or self._has_warned)
            is_done = not (may_yet_begin or self._provisional or updates.yet_to_step())
        if waited >= MOST_BATCHES and updates.has_updated and recorder.most_steps < STEPS_JUDGED:
            self._reporter.skip("the second update", f"it had not come after {MOST_BATCHES} batches")
        if is_done or waited >= MOST_BATCHES or self._has_gap:
            self.cut_short()
            self._when_over()

    def _review(self, step: Step, updates: Updates) -> None:
        self._provisional = self._findings(WAITING)
        steps = updates.steps
        has_no_rate = STEPS_JUDGED <= len(steps) <= _MOST_STEPS_COMPARED and all(
            update.has_zero_rate for update in steps
        )
        if has_no_rate and (optimizer := steps[-1].optimizer.reference()) is not None:
            self._first_update.hold(optimizer, self._findings(ZERO_RATE), step.info.is_stage_guessed)

    def _judge_updates(self, updates: Updates, may_raise: bool = True) -> None:
        """Run the checks on the updates, and again only when another optimizer has had its turn."""
        if self._steps_judged != (judged := sum(len(record.judged) for record in updates.stepped)):
            self._steps_judged = judged
            with self._contained():
                if counts := updates.parameter_counts():
                    self._reporter.count_parameters(*counts)
            if updates.passes or updates.stepped:
                self._judge(UPDATES_SEEN, may_raise)

    def _conclude(self, may_raise: bool) -> None:
        if self._audit is None:
            return
        self._is_over = True
        step, recorder = self._audit
        if stepped := [record for record in recorder.updates.stepped if record.steps]:
            self.passes_per_update = max(len(recorder.updates.passes) // min(len(one.steps) for one in stepped), 1)
        step.record.cleared_at = None  # later calls of `zero_grad` go unseen
        self._judge_updates(recorder.updates, may_raise)
        if self._has_gap:
            return
        updates, warned_of = recorder.updates, self._reporter.report.codes
        findings = [finding for finding in self._provisional if finding.code not in warned_of]
        self._publish(findings, replace(step.info, batch_index=None), may_raise)
        if updates.has_updated or not (step.stage or self._steps_skipped):  # an `audit()` block need not train
            return
        told: list[Finding | Skipped] = [*self._reporter.entries_like(findings)]
        if not self._has_warned:
            told.append(
                entry := why_no_update(updates, max(self._batches, recorder.backward_count), self._steps_skipped)
            )
            self._reporter.skip(*entry)
        # A placeholder, or a fused optimizer that a scaler holds back, would be listened to for ever.
        if findings or updates.applied or not (updates.stepped or self._steps_skipped):
            self._first_update.take_back_at_an_update(told)

    def _findings(self, moment: str) -> list[Finding]:
        if self._audit is None or self._has_gap:
            return []
        (step, recorder), reporter = self._audit, self._reporter
        with torch_internals.unobserved():
            self._note_step(step, recorder.updates)
        findings = reporter.findings(reporter.due(moment, step, recorder.updates), any_error(reporter.report.findings))
        step.names.refresh()
        return findings

    def _judge(self, moment: str, may_raise: bool = True) -> None:
        if self._audit:
            info = self._audit[0].info  # findings of the other moments are about several batches
            info = info if moment == NON_FINITE_UPDATE else replace(info, batch_index=None)
            self._publish(self._findings(moment), info, may_raise)

    def _publish(self, findings: list[Finding], info: StepInfo, may_raise: bool) -> None:
        codes = {finding.code for finding in findings if finding.severity != "remark"}
        self._has_warned |= bool(codes)
        for remark in [remark for remark in self._remarks if remark.code in codes]:  # which said less about the same
            self._reporter.retract(remark)
        codes |= set(self._reporter.report.codes)
        findings = [finding for finding in findings if finding.severity != "remark" or finding.code not in codes]
        self._reporter.publish(findings, info, may_raise)
        self._remarks += self._reporter.entries_like([finding for finding in findings if finding.severity == "remark"])

    def _leave(self) -> None:
        audit, self._audit, self._is_step_open = self._audit, None, False
        self._provisional, self._steps_judged = [], None
        try:
            self._hooks.listen_to(Hook.NONE)
        finally:
            self._in_the_step.remove()
            self._patches.remove()
        if audit:
            audit[1].updates.trace.stop()
            audit[1].updates.modes.is_complete = False


def _parameters_run(step: Step) -> dict[int, Origin]:
    used = ((origin.tensor(), origin) for origin in step.origins.parameters)
    return {id(parameter): origin for parameter, origin in used if parameter is not None}
