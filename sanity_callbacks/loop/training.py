"""Records the models and loaders of a plain loop's training step, to tell which stage a later call belongs to."""

from collections.abc import MutableMapping
from typing import Any

import torch
from torch import nn

from sanity_callbacks.introspect.weak import WeakList
from sanity_callbacks.loop.candidate import TRAIN, VALIDATION, Candidate, is_learning
from sanity_callbacks.loop.stack import ModelCall
from sanity_callbacks.observe.loader_watch import Pass


class Training:
    """The latest training step that has ended, or none yet. It holds the models and the loaders weakly."""

    def __init__(self, step: Candidate | None = None) -> None:
        self.was_seen = step is not None
        self.had_models = bool(step and step.has_called_a_model)  # which may have been freed since
        self.roots: MutableMapping[str, nn.Module] = step.info.roots if step else {}
        self.loaders: WeakList[Any] = WeakList(batch.loader_pass.loader() for batch in (step.batches if step else ()))
        self._datasets = {id(loader.dataset) for loader in self.loaders}  # a script may make a loader for each epoch
        self._learners: WeakList[nn.Module] = step.learners if step else WeakList()
        self.calls: set[ModelCall] = set(step.calls) if step else set()
        self.own_calls: set[ModelCall] = set(step.own_calls) if step else set()  # no evaluation in later steps either

    @property
    def is_in_eval_mode(self) -> bool:
        return bool(self._learners) and not any(model.training for model in self._learners)

    def add(self, late: Candidate) -> None:
        """Take in the step of an optimizer that has started later than the first."""
        self._learners.extend(late.learners)
        self.calls |= late.calls
        self.own_calls |= late.own_calls

    def has_dataset_of(self, loader_pass: Pass) -> bool:
        return loader_pass.dataset_id in self._datasets

    def is_helper(self, model: nn.Module) -> bool:
        """Whether the training step runs this model without training it, like a teacher or a target network."""
        roots = self.roots.values()
        helpers = (root for root in roots if not any(_shares_module(root, learner) for learner in self._learners))
        return any(_shares_module(helper, model) for helper in helpers)

    def stage_of_call(self, model: nn.Module) -> str | None:
        """The stage that a call of this model belongs to, or None if it could be either."""
        if is_learning(model) and (model.training or not self.is_in_eval_mode):
            return TRAIN
        if not self.was_seen:
            return VALIDATION
        return None if self.is_helper(model) or (model.training and torch.is_grad_enabled()) else VALIDATION


def _shares_module(model: nn.Module, layer: nn.Module) -> bool:
    """Whether the two share a module. Either may be inside a wrapper that the other is not."""
    return not set(map(id, nn.Module.modules(model))).isdisjoint(map(id, nn.Module.modules(layer)))
