"""Turns backward passes and optimizer steps into the facts that the rules of the first update judge."""

import math
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from sanity_callbacks.facts.gradients import Stamp, norms, not_finite, stamp
from sanity_callbacks.facts.leftovers import Leftover
from sanity_callbacks.facts.optimizers import applies_as_given, gradients_of, is_stock, optimized, parameters_of
from sanity_callbacks.facts.updates import STEPS_JUDGED, Backward, Round, Stepper, Update, Updates
from sanity_callbacks.observe import torch_internals
from sanity_callbacks.observe.sites import Author, Site, author_of, locate, outward
from sanity_callbacks.observe.update_hooks import StepCall


@dataclass
class Pending:
    """A step between the look at its gradients and its end."""

    update: Update
    optimizer: Optimizer
    lengths: dict[int, float] = field(default_factory=dict)
    stamps: dict[int, Stamp | None] = field(default_factory=dict)
    versions: list[int] = field(default_factory=list)  # of the weights
    suspects: list[int] = field(default_factory=list)  # their gradient is not finite, and the optimizer may mend that


class UpdateRecorder:
    """The one writer of a run's `Updates`. A healthy optimizer costs it one read, at its first step."""

    def __init__(self, updates: Updates, built_at: "weakref.WeakKeyDictionary[Optimizer, Site]") -> None:
        self.updates, self._built_at = updates, built_at
        self.backward_count = self.step_count = 0
        self.most_steps = 0  # of one optimizer
        self._stamps: dict[int, Stamp | None] = {}
        self._parameters: set[int] = set()
        self._cleared_at: Site | None = None  # since the latest backward
        self._had_length: set[int] = set()  # straight after the latest backward, once a step has found only zeros

    @property
    def has_seen_enough(self) -> bool:
        updates = self.updates
        living = [stepper for stepper in updates.steppers if stepper.optimizer() is not None]
        if not living or any(len(stepper.steps) < STEPS_JUDGED for stepper in living):
            return False
        # A framework may list a wrapper, which shares its parameters with the optimizer that is seen to step.
        seen = set().union(*(stepper.held for stepper in living))
        listed = (optimized([optimizer]) for optimizer in updates.optimizers)
        return all(not held or held & seen for held in listed)

    def knows(self, parameter: Tensor) -> bool:
        """Whether it is among the parameters of the backward pass that is running."""
        return id(parameter) in self._parameters

    def before_backward(self, losses: Any, caller: FrameType) -> None:
        updates = self.updates
        self.backward_count += 1
        if updates.rounds[-1].steps:
            updates.rounds.append(Round())
        frames = (frame for frame in outward(caller) if author_of(frame) in (Author.USER, Author.LIBRARY))
        lines = tuple((frame.f_code.co_filename, frame.f_lineno) for frame in frames)
        is_one_number = isinstance(losses, Tensor) and losses.numel() == 1
        loss = losses.detach() if is_one_number and not updates.steppers else None
        updates.rounds[-1].passes.append(Backward(locate(caller), lines, updates.rounds[-1], loss))
        self._parameters, gradients = set(updates.parameters()), updates.gradients()
        self._stamps = {key: stamp(gradient) for key, gradient in gradients.items()}
        updates.leftovers.before_backward(gradients)

    def after_backward(self) -> None:
        updates, gradients = self.updates, self.updates.gradients()
        reached = frozenset(key for key, gradient in gradients.items() if stamp(gradient) != self._stamps.get(key))
        updates.passes[-1].reached = reached
        self._cleared_at, self._had_length = None, set()
        updates.leftovers.after_backward(gradients, reached)
        puzzled = (stepper for stepper in updates.steppers if len(stepper.steps) == 1 and stepper.steps[0].is_zero)
        if watched := reached & set().union(*(stepper.held for stepper in puzzled)):
            lengths = norms({key: gradients[key] for key in watched})
            self._had_length = {key for key, length in lengths.items() if 0 < length < math.inf}  # NaN may be scrubbed

    def gradients_cleared(self, site: Site) -> None:
        self._cleared_at = site
        if self.updates.leftovers.entries:
            self.updates.leftovers.forget_cleared(self.updates.gradients())

    def before_update(self, call: StepCall) -> Pending:
        updates, optimizer = self.updates, call.optimizer
        stepper, round = self._stepper(optimizer), updates.rounds[-1]
        self.step_count += 1
        is_judged = not call.is_inner and len(stepper.judged) < STEPS_JUDGED
        update = updates.latest = Update(stepper, call.site, round, self.step_count, call.is_inner, is_judged)
        gradients = gradients_of(optimizer)
        update.applied = frozenset(gradients)
        round.steps.append(update)
        stepper.steps.append(update)
        self.most_steps = max(self.most_steps, len(stepper.steps))
        return Pending(update, optimizer)

    def look(self, pending: Pending, gradients_are_final: bool) -> None:
        """At the gradients that a step is about to apply."""
        update, updates, stepper = pending.update, self.updates, pending.update.stepper
        gradients = gradients_of(pending.optimizer)
        is_first = not any(earlier.applied for earlier in stepper.steps[:-1])
        if is_first or not gradients.keys().isdisjoint(updates.leftovers.entries):
            pending.lengths = norms(gradients)
            pending.stamps = {key: stamp(gradient) for key, gradient in gradients.items()}
            pending.versions = _versions(pending.optimizer)
        if pending.lengths and not any(pending.lengths.values()):
            update.applied, update.is_zero = frozenset(), True
        for key, entry in updates.leftovers.among(gradients, pending.lengths).items():
            if stepper in entry.applied_by:
                update.repeated.append(key)
            for backward in entry.left_by:
                if backward.round is not update.round:
                    update.inherited.setdefault(backward, set()).add(key)
        if not update.applied:
            self._note_idle(update)
        elif is_first and (broken := not_finite(gradients, pending.lengths)):
            if gradients_are_final and applies_as_given(pending.optimizer):
                update.spoiled = broken
            else:
                pending.suspects = [
                    key for key, length in updates.weight_lengths(broken).items() if math.isfinite(length)
                ]

    def _note_idle(self, update: Update) -> None:
        updates, held = self.updates, update.stepper.held
        if update.round.reached & held and (not update.is_zero or self._cleared_at or self._had_length & held):
            update.is_cleared, update.cleared_at = True, self._cleared_at
        if update.round.passes and not update.round.movers and not updates.first_lengths:
            updates.first_lengths = updates.weight_lengths(updates.parameters())

    def after_update(self, pending: Pending) -> None:
        update, updates = pending.update, self.updates
        updates.latest = update
        if pending.suspects:
            weights = updates.parameters()
            update.spoiled = not_finite(weights, updates.weight_lengths(pending.suspects))
        if not update.is_inner and not self.has_seen_enough:
            self._note_applied(pending)
            self._note_unapplied(update)

    def _note_applied(self, pending: Pending) -> None:
        stepper, entries = pending.update.stepper, self.updates.leftovers.entries
        for key in stepper.held:
            entries.pop(key, None)
        # An optimizer that torch did not write may be accumulating, and so have applied nothing.
        has_moved = is_stock(pending.optimizer) or _versions(pending.optimizer) != pending.versions
        if len(stepper.judged) >= STEPS_JUDGED or not has_moved:
            return
        gradients = {key: value for key, value in gradients_of(pending.optimizer).items() if pending.lengths.get(key)}
        changed = {key: gradient for key, gradient in gradients.items() if stamp(gradient) != pending.stamps[key]}
        lengths = pending.lengths | norms(changed)
        for key, gradient in gradients.items():
            entries[key] = Leftover(stamp(gradient), lengths[key], [stepper])

    def _note_unapplied(self, update: Update) -> None:
        """What this round's backward passes gave to parameters whose optimizer has not stepped."""
        updates = self.updates
        done = (stepper for stepper in updates.steppers if len(stepper.steps) >= STEPS_JUDGED)
        waiting = update.round.reached.difference(*(step.stepper.held for step in update.round.steps))
        waiting = waiting.difference(*(stepper.held for stepper in done))
        if updates.optimizers:
            waiting &= updates.held
        for backward in update.round.passes:
            for key in backward.reached & waiting:
                entry = updates.leftovers.entries.setdefault(key, Leftover(None, None))
                if backward not in entry.left_by:
                    entry.left_by.append(backward)

    def _stepper(self, optimizer: Optimizer) -> Stepper:
        steppers = self.updates.steppers
        stepper = next((known for known in steppers if known.optimizer() is optimizer), None)
        if stepper is None:
            built_at = self._built_at.get(optimizer) if isinstance(optimizer, Hashable) else None
            stepper = Stepper(weakref.ref(optimizer), type(optimizer).__name__, built_at)
            stepper.shapes = [tuple(weight.shape) for weight in parameters_of([optimizer]) if not is_lazy(weight)]
            steppers.append(stepper)
        stepper.held = optimized([optimizer])
        return stepper


def _versions(optimizer: Optimizer) -> list[int]:
    return [torch_internals.version_of(parameter) for parameter in parameters_of([optimizer])]
