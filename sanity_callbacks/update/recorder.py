"""Turns backward passes and optimizer steps into the facts that the rules of the first update judge."""

import math
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from sanity_callbacks.authors import Author, author_of
from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.graph_internals import nodes_behind
from sanity_callbacks.introspect.sites import Site, locate, outward
from sanity_callbacks.observe.calls import tensors_in
from sanity_callbacks.observe.update_hooks import OptimizerCall
from sanity_callbacks.ops import values
from sanity_callbacks.ops.gradients import Stamp, norms_of, not_finite, stamp
from sanity_callbacks.ops.optimizers import (
    applies_as_given,
    gradients_of,
    has_zero_rate,
    is_stock,
    optimized,
    parameters_of,
)
from sanity_callbacks.update.leftovers import Leftover
from sanity_callbacks.update.view import STEPS_JUDGED, Backward, OptimizerRecord, Round, Update, Updates


@dataclass
class Pending:
    """An optimizer step between the read of its gradients and its end."""

    update: Update
    norms: dict[int, float] = field(default_factory=dict)
    stamps: dict[int, Stamp | None] = field(default_factory=dict)
    versions: list[int] = field(default_factory=list)  # of the weights
    suspects: list[int] = field(default_factory=list)  # their gradient is not finite, and the optimizer may fix that


class UpdateRecorder:
    """The one writer of a run's `Updates`. A healthy optimizer costs it one read, at its first step."""

    def __init__(self, updates: Updates, built_at: "weakref.WeakKeyDictionary[Optimizer, Site]") -> None:
        self.updates, self._built_at = updates, built_at
        self.backward_count = self.step_count = 0
        self.most_steps = 0  # of one optimizer
        self.parameters: set[int] = set()  # those of the backward pass that is running
        self._stamps: dict[int, Stamp | None] = {}
        self._records: dict[int, OptimizerRecord] = {}  # by the id of the optimizer
        self._unfinished: list[OptimizerRecord] = []  # those that may have steps to be judged
        self._has_seen_all_listed: bool | None = None  # None until it is asked, after each new optimizer
        self._outside_the_graph: set[int] = set()  # of the latest backward, among those with a leftover gradient
        self._discarded: set[int] = set()
        self._round_noted: Round | None = None
        self._had_gradient: set[int] = set()  # straight after the latest backward, once a step has found only zeros

    @property
    def has_seen_enough(self) -> bool:
        """Whether every optimizer has had its judged steps. It runs after each step, so it must not scan them all."""
        while self._unfinished:
            if self._unfinished[-1].reference() is not None and len(self._unfinished[-1].steps) < STEPS_JUDGED:
                return False
            self._unfinished.pop()
        living = (record for record in reversed(self.updates.stepped) if record.reference() is not None)
        if (latest := next(living, None)) and self._has_seen_all_listed is None:
            # A framework may list a wrapper, which shares its parameters with the optimizer that is seen to step.
            seen = latest.held.union(*(record.held for record in living))
            listed = (optimized([optimizer]) for optimizer in self.updates.optimizers)
            self._has_seen_all_listed = all(not held or held & seen for held in listed)
        return bool(latest and self._has_seen_all_listed)

    def before_backward(self, losses: Any, caller: FrameType) -> None:
        updates = self.updates
        self.backward_count += 1
        if updates.rounds[-1].steps:
            updates.rounds.append(Round())
        frames = (frame for frame in outward(caller) if author_of(frame) in (Author.USER, Author.LIBRARY))
        lines = tuple((frame.f_code.co_filename, frame.f_lineno) for frame in frames)
        is_one_number = isinstance(losses, Tensor) and losses.numel() == 1
        loss = values.detached_number(losses) if is_one_number and not updates.stepped else None
        if not (updates.stepped or updates.has_discarded):
            self._note_discard()
        updates.rounds[-1].passes.append(Backward(locate(caller), lines, updates.rounds[-1], loss))
        self.parameters, gradients = set(updates.parameters()), updates.gradients()
        self._stamps = {key: stamp(gradient) for key, gradient in gradients.items()}
        updates.leftovers.before_backward(gradients)
        # Backward adds only to the leaves of its graph. A hook may overwrite the gradient of a master copy.
        outside = set(updates.leftovers.entries)
        if outside and (outside := outside - updates.model().keys()):
            nodes = nodes_behind(loss.grad_fn for loss in tensors_in(losses))
            outside -= {id(getattr(node, "variable", None)) for node in nodes}
        self._outside_the_graph = outside

    def _note_discard(self) -> None:
        """Note the gradients of earlier passes that are gone, though no optimizer has stepped."""
        updates, reached = self.updates, self.updates.reached
        left = {key: gradient for key, gradient in updates.gradients().items() if key in reached} if reached else {}
        self._discarded |= reached - left.keys()
        if updates.record.cleared_at:  # which may have set them to zero
            self._discarded |= {key for key, norm in norms_of(left).items() if not norm}
        if reached and reached <= self._discarded:
            updates.has_discarded, updates.discarded_at = True, updates.record.cleared_at
            updates.note_first_norms()

    def after_backward(self) -> None:
        updates, gradients = self.updates, self.updates.gradients()
        reached = frozenset(key for key, gradient in gradients.items() if stamp(gradient) != self._stamps.get(key))
        updates.passes[-1].reached = reached
        updates.passes[-1].round.reached |= reached
        updates.record.cleared_at, self._had_gradient = None, set()
        updates.leftovers.forget(reached & self._outside_the_graph)
        updates.leftovers.after_backward(gradients, reached)
        only_zeros = (record for record in updates.stepped if len(record.steps) == 1 and record.steps[0].is_zero)
        if watched := reached & set().union(*(record.held for record in only_zeros)):
            norms = norms_of({key: gradients[key] for key in watched})
            self._had_gradient = {key for key, norm in norms.items() if 0 < norm < math.inf}  # NaN may be scrubbed

    def gradients_cleared(self, owner: Optimizer | nn.Module, site: Site) -> None:
        if self.updates.rounds[-1].passes:
            self.updates.record.cleared_at = site
        if self.updates.leftovers.entries:
            weights = nn.Module.parameters(owner) if isinstance(owner, nn.Module) else parameters_of([owner])
            self.updates.leftovers.forget(id(weight) for weight in weights if weight.grad is None)

    def before_update(self, call: OptimizerCall) -> Pending:
        updates, optimizer = self.updates, call.optimizer
        record, round = self._record_of(optimizer), updates.rounds[-1]
        self.step_count += 1
        is_judged = not call.is_inner and len(record.judged) < STEPS_JUDGED
        update = updates.latest = Update(record, call.site, round, self.step_count, call.is_inner, is_judged)
        gradients = gradients_of(optimizer)
        update.applied, update.has_zero_rate = frozenset(gradients), has_zero_rate(optimizer)
        round.steps.append(update)
        record.steps.append(update)
        _note_gradient_use(update)
        if len(record.steps) == STEPS_JUDGED and all(step.has_zero_rate for step in updates.steps):
            updates.note_first_norms()
        self.most_steps = max(self.most_steps, len(record.steps))
        return Pending(update)

    def read_gradients(self, call: OptimizerCall, pending: Pending) -> None:
        """Read the gradients that a step is about to apply, and note those that are zero, stale or not finite."""
        update, updates, record = pending.update, self.updates, pending.update.optimizer
        gradients = gradients_of(call.optimizer)
        is_first = not record.had_a_gradient_earlier
        if is_first or not gradients.keys().isdisjoint(updates.leftovers.entries.keys()):
            pending.norms = norms_of(gradients)
            pending.stamps = {key: stamp(gradient) for key, gradient in gradients.items()}
            pending.versions = _versions(call.optimizer)
        if pending.norms and not any(pending.norms.values()):
            update.applied, update.is_zero = frozenset(), True
            _note_gradient_use(update)
        for key, entry in updates.leftovers.among(gradients, pending.norms).items():
            if record in entry.applied_by:
                update.repeated.append(key)
            for backward in entry.left_by:
                if backward.round is not update.round:
                    update.inherited.setdefault(backward, set()).add(key)
        if not update.applied:
            self._note_idle(update)
        elif is_first and (broken := not_finite(gradients, pending.norms)):
            if call.gradients_are_final and applies_as_given(call.optimizer):
                update.non_finite_parameters = broken
            else:
                pending.suspects = [key for key, norm in updates.weight_norms(broken).items() if math.isfinite(norm)]

    def _note_idle(self, update: Update) -> None:
        updates, held = self.updates, update.optimizer.held
        if update.round.reached & held and (
            not update.is_zero or updates.record.cleared_at or self._had_gradient & held
        ):
            update.is_cleared, update.cleared_at = True, updates.record.cleared_at
        is_in_vain = bool(update.round.passes) and not update.round.optimizers_with_gradients
        if is_in_vain or not update.optimizer.has_had_a_gradient:
            updates.note_first_norms()

    def after_update(self, optimizer: Optimizer, pending: Pending) -> None:
        update, updates = pending.update, self.updates
        updates.latest = update
        if pending.suspects:
            weights = updates.parameters()
            update.non_finite_parameters = not_finite(weights, updates.weight_norms(pending.suspects))
        if not update.is_inner and not self.has_seen_enough:
            self._note_applied(optimizer, pending)
            if update.round is not self._round_noted:  # its later steps only take from what is waiting
                self._round_noted = update.round
                self._note_unapplied(update)

    def _note_applied(self, optimizer: Optimizer, pending: Pending) -> None:
        record, entries = pending.update.optimizer, self.updates.leftovers.entries
        for key in record.held:
            entries.pop(key, None)
        # An optimizer that torch did not write may be accumulating, and so have applied nothing.
        has_moved = is_stock(optimizer) or _versions(optimizer) != pending.versions
        if len(record.judged) >= STEPS_JUDGED or not has_moved:
            return
        gradients = {key: value for key, value in gradients_of(optimizer).items() if pending.norms.get(key)}
        changed = {key: gradient for key, gradient in gradients.items() if stamp(gradient) != pending.stamps[key]}
        norms = pending.norms | norms_of(changed)
        for key, gradient in gradients.items():
            entries[key] = Leftover(stamp(gradient), norms[key], [record])

    def _note_unapplied(self, update: Update) -> None:
        """Record as leftovers the gradients that this round gave to parameters whose optimizer has not stepped."""
        updates = self.updates
        done = (record for record in updates.stepped if len(record.steps) >= STEPS_JUDGED)
        waiting = update.round.reached.difference(*(step.optimizer.held for step in update.round.steps))
        waiting = waiting.difference(*(record.held for record in done))
        if updates.optimizers:
            waiting &= updates.held
        for backward in update.round.passes:
            for key in backward.reached & waiting:
                entry = updates.leftovers.entries.setdefault(key, Leftover(None, None))
                if backward not in entry.left_by:
                    entry.left_by.append(backward)

    def _record_of(self, optimizer: Optimizer) -> OptimizerRecord:
        record = self._records.get(id(optimizer))
        if record is None or record.reference() is not optimizer:
            built_at = self._built_at.get(optimizer) if isinstance(optimizer, Hashable) else None
            record = OptimizerRecord(weakref.ref(optimizer), type(optimizer).__name__, built_at)
            record.shapes = [tuple(weight.shape) for weight in parameters_of([optimizer]) if not is_lazy(weight)]
            self._records[id(optimizer)], self._has_seen_all_listed = record, None
            self._unfinished.append(record)
            self.updates.stepped.append(record)
        record.held = optimized([optimizer])
        return record


def _note_gradient_use(update: Update) -> None:
    update.round.optimizers_with_gradients.discard(update.optimizer)
    if any(step.applied and step.round is update.round for step in update.optimizer.steps):
        update.round.optimizers_with_gradients.add(update.optimizer)


def _versions(optimizer: Optimizer) -> list[int]:
    return [torch_internals.version_of(parameter) for parameter in parameters_of([optimizer])]
