"""Looks between passes for a run that has turned NaN since its audited steps."""

import math
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sanity_callbacks.introspect import device_errors
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.loader_watch import LoaderWatch, Pass
from sanity_callbacks.observe.loss_log import LossLog
from sanity_callbacks.observe.ops import Op
from sanity_callbacks.ops import domains
from sanity_callbacks.ops.domains import UnguardedCalls
from sanity_callbacks.report import Finding, SanityError, SanityWarning
from sanity_callbacks.step.adapter import StepInfo
from sanity_callbacks.step.followers import Follower
from sanity_callbacks.step.reporter import Reporter
from sanity_callbacks.step.view import Step
from sanity_callbacks.update.audit import UpdateAudit
from sanity_callbacks.update.epochs import Epochs
from sanity_callbacks.update.nan_watch import NanWatch
from sanity_callbacks.update.onset import LATE_NAN, RUINED_WEIGHTS, Harm, Onset, read_losses, samples_of
from sanity_callbacks.update.scaler_watch import LONG_STALL, ScalerWatch
from sanity_callbacks.update.trained_weights import TrainedWeights

_TASK = "the look for a later NaN"  # as it is listed if it fails
_LONGEST_RANGE_TEST, _LONGEST_BROKEN_END = 1000, 200  # backward passes


class LateNanWatch(Follower):
    """Keeps the losses from the first training step on, and warns once."""

    def __init__(
        self, reporter: Reporter, loaders: LoaderWatch, log: LossLog, updates: UpdateAudit, nan_watch: NanWatch
    ) -> None:
        self._reporter, self._loaders, self._log = reporter, loaders, log
        self._updates, self._nan_watch = updates, nan_watch
        self._first: Step | None = None
        self._epochs: Epochs | None = None
        self._weights, self._scaler = TrainedWeights(), ScalerWatch()
        self._rate_at_look = 0.0
        self._looked_at = self._finite_norm_at = 0  # as numbers of backward passes
        self._broken_norms = 0  # in a row
        self._replaced: set[int] = set()  # the ids of ruined weights, beside which a sound copy was seen
        self._warning: Finding | None = None  # that was given, or that waits for the next look
        self._is_first_open = self._has_warned = self._is_overflowing = False
        reporter.revisers.append(self._with_onset)

    def begin(self) -> None:
        """Go on logging, if an earlier part of the run has had its first step."""
        if self._first:
            self._start()

    def step_opened(self, step: Step) -> None:
        is_wanted = bool(self._reporter.due(LATE_NAN)) or step.settings.audit_batch is not None
        if self._first is None and step.stage == "train" and is_wanted:
            self._first, self._is_first_open = step, True
            self._epochs = Epochs(step, self._loaders, self._log)
            self._scaler.start()
            self._start()

    def wants(self, op: Op) -> bool:
        return self._is_first_open and op.name in domains.FOLLOWED

    def after(self, call: Call) -> None:
        if self._first and self._first.origins.is_complete:
            self._first.state(UnguardedCalls).note(call)

    def step_dropped(self, step: Step) -> None:
        if step is self._first:
            self._first, self._is_first_open = None, False
            self._stop()

    def step_ended(self, step: Step, error: BaseException | None) -> None:
        if step is self._first and step.stage != "train":  # a plain loop shows what a step is only as it runs
            self.step_dropped(step)
        elif step is self._first:
            self._is_first_open = False
            info = replace(step.info, batch=None, inputs=None, data=(None, None))
            states: dict[type, Any] = {UnguardedCalls: step.state(UnguardedCalls)}  # other states may hold tensors
            self._first = replace(step, info=info, states=states)
            self._weights = TrainedWeights(step)
            self._log.expects_other_passes = self._log.has_seen_other_passes
            self._log.keeps_losses = not self._weights.are_lazy
            self._follow_rate()

    def _follow_rate(self) -> None:
        if optimizers := self._weights.optimizers():
            self._log.optimizer = weakref.ref(optimizers[0])

    def _start(self) -> None:
        self._loaders.when_a_pass_begins[self] = self.epoch_begins
        self._log.start()

    def _stop(self) -> None:
        self._loaders.when_a_pass_begins.pop(self, None)
        self._scaler.stop()
        self._log.stop()

    def epoch_begins(self, loader_pass: Pass | None = None) -> None:
        """Look, if a training pass begins. With no `loader_pass`, it is a framework that says so."""
        if self._epochs is None or self._is_first_open:
            return
        if self._epochs.begin(loader_pass, self._log.count - self._looked_at):
            self._look(may_raise=True)

    def gradient_norm_read(self, norm: float) -> None:
        """Look, if a norm that the framework has read shows that the run is broken. A scaler's may be so at times."""
        if math.isfinite(norm):
            self._finite_norm_at, self._broken_norms = self._log.count, 0
            return
        self._broken_norms += 1
        steps = (self._log.count - self._finite_norm_at) // self._updates.passes_per_update
        if not self._scaler.has_a_scaler or (self._broken_norms > 1 and steps > LONG_STALL):
            self._look(may_raise=True, is_suspect=True)

    def close(self, error: BaseException | None) -> None:
        """Take the last look, unless the run has been stopped, or the device must be left alone."""
        try:
            is_faulty = error and (device_errors.is_device_error(error) or device_errors.is_out_of_memory(error))
            if not (is_faulty or isinstance(error, SanityError)):
                self._look(may_raise=error is None, is_suspect=True, is_last=True)
        finally:
            self._stop()

    def _look(self, may_raise: bool, is_suspect: bool = False, is_last: bool = False) -> None:
        is_told = self._has_warned or "error" in self._told_in_steps()
        if is_told or not self._log.is_started or self._nan_watch.is_holding or not self._reporter.due(LATE_NAN):
            return
        findings: list[Finding] = []
        with self._reporter.containing_even_the_device(_TASK):
            if is_suspect or not self._seems_healthy():
                findings = self._findings(self._onset(is_last))
            else:
                self._log.clear()
            if self._warning and not self._weights.count:  # they were NaN when they were last seen
                findings = [self._warning]
            self._looked_at = self._log.count
            self._rate_at_look = sum(entry.known_rate or 0 for entry in self._log.latest(1))
            if self._weights.take_in_the_next_model():
                self._follow_rate()
        self._warning = next((finding for finding in findings if finding.severity != "remark"), None)
        self._has_warned = self._warning is not None
        if may_raise:
            self._reporter.publish(findings, StepInfo({}, "train"))
        elif findings:
            with suppress(SanityWarning):  # a filter may raise it, in the place of the error that has ended the run
                self._reporter.publish(findings, StepInfo({}, "train"), may_raise=False)
            self._reporter.amended()

    def _told_in_steps(self) -> set[str]:
        """The severities of what audited steps have reported of NaN."""
        told = (finding for finding in self._reporter.report.findings if finding.code == "non-finite")
        return {finding.severity for finding in told if finding.batch is not None}

    def _seems_healthy(self) -> bool:
        """Read once: the scaler's scale, or else the losses of the latest update, which are one in most runs."""
        latest = self._log.latest(self._updates.passes_per_update)
        if not latest or latest[-1].number < self._looked_at:  # the loop may be leaving out each NaN loss
            return False
        if self._scaler.has_a_scaler:
            return self._scaler.is_steady()
        losses = read_losses(latest)
        self._is_overflowing = any(loss is not None and math.isinf(loss) for loss in losses)
        return all(loss and math.isfinite(loss) for loss in losses)  # `nan_to_num` makes 0 of NaN

    def _onset(self, is_last: bool) -> Onset | None:
        """What the weights and the kept losses show, or None if that is no harm."""
        ruined = self._weights.ruined()
        if is_last and not ruined and self._weights.have_exploded and (onset := self._read_losses([])).has_overflowed:
            return replace(onset, harm=Harm.EXPLODED)
        if self._weights.count and not ruined and self._scaler.is_steady():
            if not self._is_overflowing:  # else the kept losses show a divergence that has yet to reach the weights
                self._log.clear()
            return None
        onset = self._read_losses(ruined)
        is_a_repeat = not onset.before or self._reporter.settings.audit_batch is not None
        if is_a_repeat and self._told_in_steps():  # an audited step has named where it began
            return None
        if not onset.broken:  # then those of another training are not this run's concern
            onset.ruined = [key for key in self._weights.own(ruined) if key not in self._replaced]
        if onset.ruined:
            return None if self._may_be_a_range_test(onset, is_last) else onset
        if not onset.weights:
            self._log.clear()
            return replace(onset, harm=Harm.UNKNOWN) if onset.passes_broken > 1 else None
        steps = onset.passes_broken // onset.passes_per_update
        has_stalled = onset.scale is not None and self._scaler.has_stalled(onset.scale, steps)
        return replace(onset, harm=Harm.STALLED) if has_stalled else None

    def _read_losses(self, ruined: list[int]) -> Onset:
        assert self._first is not None and self._epochs is not None
        has_one_backward = len(self._first.record.trained_losses) == 1
        return Onset(
            samples_of(self._log, self._first.adapter.losses_read(), self._epochs.ahead, has_one_backward),
            self._log.cleared_at,
            self._updates.passes_per_update,
            ruined,
            self._weights.count,
            self._weights.optimizers_of(ruined),
            self._log.optimizer(),
            self._scaler.read_scale(),
        )

    def _may_be_a_range_test(self, onset: Onset, is_last: bool) -> bool:
        """Whether a plain loop may have ruined these weights on purpose: in a copy, or at a rate that still rises."""
        if not (self._first and self._first.info.is_stage_guessed):
            return False
        may_wait = not is_last and self._log.count <= _LONGEST_RANGE_TEST  # the next look will show
        is_new = self._replaced.isdisjoint(onset.ruined)
        if is_new and (may_wait or not onset.broken) and self._weights.has_a_sound_copy(onset.ruined):
            self._replaced.update(onset.ruined)
            return True
        rates = [sample.rate for sample in onset.samples if sample.rate]
        may_wait &= onset.passes_broken <= _LONGEST_BROKEN_END  # else the rate rises in a warm-up
        return may_wait and bool(rates) and rates[-1] > (self._rate_at_look or rates[0])

    def _findings(self, onset: Onset | None) -> list[Finding]:
        if onset is None or self._first is None:
            return []
        try:
            return self._reporter.findings(self._reporter.due(LATE_NAN, self._first, onset))
        finally:
            self._first.names.refresh()

    def _with_onset(self, findings: Sequence[Finding]) -> list[Finding]:
        """Revise the finding of an audited step or a crash that has come upon the ruined weights.

        An error gains when it began. A warning waits for the next look, since a roll-back may follow a validation.
        """
        revised = []
        for found in findings:
            is_of_a_step = found.cause == RUINED_WEIGHTS and found is not self._warning and self._log.is_started
            if is_of_a_step and not self._has_warned:
                with self._reporter.containing_even_the_device(_TASK):
                    onset = self._read_losses(self._weights.ruined())
                    self._warning = next(iter(self._findings(onset)), None)
                    if onset.ruined and found.severity == "warning":
                        continue
                self._has_warned = True
            if is_of_a_step and (late := self._warning):
                found = replace(found, notes=(late.message, *late.notes), help=late.help or found.help)
            revised.append(found)
        return revised
