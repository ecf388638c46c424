"""Follows a NaN from the loss to the weights, since only there does it do harm."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy
from torch.optim import Optimizer

from sanity_callbacks.introspect.weak import WeakList
from sanity_callbacks.observe.update_hooks import Hook, OptimizerCall, UpdateHooks, UpdateListener
from sanity_callbacks.ops.gradients import norms_of, not_finite
from sanity_callbacks.ops.optimizers import applies_as_given, gradients_of, parameters_of
from sanity_callbacks.report import Finding
from sanity_callbacks.step.adapter import StepInfo
from sanity_callbacks.step.followers import Follower
from sanity_callbacks.step.reporter import Reporter
from sanity_callbacks.step.view import Step
from sanity_callbacks.update.view import parameters_in

_MOST_READS = 1000  # of a gradient that is neither cleared nor applied
_TASK = "the trace of a NaN to the weights"  # as it is listed if it fails


@dataclass
class _HeldWarning:
    """A warning that becomes an error if a weight is hit."""

    finding: Finding
    info: StepInfo
    parameters: WeakList[Tensor]
    if_harmless: Callable[[], None] | None  # takes the place of the warning
    stepped: set[int] = field(default_factory=set)  # the optimizers that have done no harm
    reads: int = 0


class NanWatch(Follower, UpdateListener):
    """Holds one warning back until the gradients, or the weights, show whether it is an error."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._hooks = reporter, UpdateHooks(self)
        self._held: _HeldWarning | None = None
        self._expects_a_loss = False

    @property
    def is_holding(self) -> bool:
        return self._held is not None

    def expect_step(self) -> None:
        """Hook the optimizers before the step, which a framework may run as the optimizer's closure."""
        self._expects_a_loss = True
        self._listen()

    def step_opened(self, step: Step) -> None:
        if step.may_train:
            self.expect_step()

    def update_awaited(self, step: Step, finding: Finding) -> None:
        self.hold(step, finding)

    def hold(self, step: Step, finding: Finding, if_harmless: Callable[[], None] | None = None) -> None:
        """Hold a warning until the update. A loss's own finding replaces one that was only foreseen."""
        if self._held is None:
            used = [tensor for origin in step.origins.parameters if (tensor := origin.tensor()) is not None]
            weights = [*used, *parameters_in(step.modules)] if step.record.observer.unseen or not used else used
            weights += self._plain_weights(step)
            info = StepInfo({}, step.stage, None, step.info.batch_index, step.info.dataloader)
            self._held = _HeldWarning(finding, info, WeakList(w for w in weights if not is_lazy(w)), if_harmless)
            self._listen()
        elif self._held.if_harmless and not if_harmless:
            self._held.finding = finding

    def _plain_weights(self, step: Step) -> list[Tensor]:
        """The finite tensors that are trained without being parameters."""
        with self._reporter.containing(_TASK):
            alive = (origin.tensor() for origin in step.origins if origin.grad and not origin.fields)
            leaves = {id(t): t for t in alive if t is not None and t.is_leaf and not isinstance(t, Parameter)}
            return [leaves[key] for key in leaves.keys() - set(_not_finite(leaves))]
        return []

    def step_ended(self, step: Step, error: BaseException | None) -> None:
        self._expects_a_loss = False
        self._listen()

    def step_dropped(self, step: Step) -> None:
        self.step_ended(step, None)

    def close(self, has_failed: bool, is_whole_step: bool) -> None:
        """Settle the held warning at the run's end. `is_whole_step` says that the gradients are final as they are."""
        held = self._held
        try:
            if held and has_failed:
                self._held = None
                if not held.if_harmless and held.finding.code not in self._reporter.report.codes:
                    self._reporter.publish([held.finding], held.info, may_raise=False)
            elif held:
                is_harmful = self._is_harmed(held)
                self._settle(is_whole_step if is_harmful is None else is_harmful)
        finally:
            self._held, self._expects_a_loss = None, False
            self._listen()

    def _listen(self) -> None:
        self._hooks.listen_to(
            Hook.BACKWARD | Hook.UPDATE if self._held else Hook.UPDATE if self._expects_a_loss else Hook.NONE
        )

    def trains(self, parameter: Tensor) -> bool:
        return self._held is not None and parameter in self._held.parameters

    def before_backward(self, losses: Any, caller: FrameType) -> None:
        if self._held and self._held.reads:  # an update by hand shows only in the weights
            self.after_backward()

    def after_backward(self) -> None:
        if self._held:
            self._settle(self._is_harmed(self._held))

    def before_update(self, call: OptimizerCall) -> object:
        """Check the gradients. If the optimizer or a hook may still fix them, return the weights to check later."""
        if self._held is None:
            return None
        broken, finite = [], set()
        weights = {id(weight): weight for weight in parameters_of([call.optimizer])}
        with self._reporter.containing(_TASK):
            broken = _not_finite(gradients_of(call.optimizer))
            finite = set(broken).difference(_not_finite({key: weights[key] for key in broken}))
        if broken and call.gradients_are_final and applies_as_given(call.optimizer) and not call.is_inner:
            self._settle(is_harmful=True)
        elif broken:
            return WeakList(weights[key] for key in finite)
        elif self._held and not call.is_inner:
            has_stepped_before = id(call.optimizer) in self._held.stepped
            self._held.stepped.add(id(call.optimizer))
            self._settle(False if has_stepped_before else self._is_harmed(self._held))
        return None

    def after_update(self, optimizer: Optimizer, token: WeakList[Tensor]) -> None:
        is_harmful = False
        with self._reporter.containing(_TASK):
            is_harmful = bool(_not_finite({id(weight): weight for weight in token}))
        if self._held:
            self._settle(is_harmful or self._is_harmed(self._held))

    def _is_harmed(self, held: _HeldWarning) -> bool | None:
        """Whether a weight is NaN. None while a gradient that is not finite waits for its update."""
        held.reads += 1
        with self._reporter.containing(_TASK):
            weights = {id(weight): weight for weight in held.parameters}
            if any(map(math.isnan, norms_of(weights).values())):
                return True
            gradients = {key: w.grad for key, w in weights.items() if w.is_leaf and w.grad is not None}
            return None if _not_finite(gradients) and held.reads < _MOST_READS else False
        return False

    def _settle(self, is_harmful: bool | None) -> None:
        if is_harmful is None or self._held is None:
            return
        held, self._held = self._held, None
        self._listen()
        if held.if_harmless and not is_harmful:
            held.if_harmless()
        else:
            self._reporter.publish([replace(held.finding, severity="error" if is_harmful else "warning")], held.info)


def _not_finite(tensors: dict[int, Tensor]) -> list[int]:
    return not_finite(tensors, norms_of(tensors))
