"""Decides where a plain loop gets an error that could not be raised in its place, or that the loop has swallowed.

An error inside `next()` may pass for the end of the data, and the next thing that a script does may be another trial.
"""

from collections.abc import Iterable, Iterator

from torch import nn

from sanity_callbacks.introspect.weak import WeakList
from sanity_callbacks.loop.candidate import Candidate
from sanity_callbacks.loop.hooks import LoaderPass

_MOST_CALLS = 100  # of other models, after which only the end of the block is left


class DeferredError:
    """The error of one step. Each event's method says whether to raise it now."""

    def __init__(self, step: Candidate | None, was_raised: bool, passes: Iterable[LoaderPass]) -> None:
        """`step` is None if the error came before it could open."""
        models = list(step.info.roots.values()) if step else []
        trained = [layer for model in models for layer in _trainable_layers(model)]
        self._layers = WeakList(trained or (layer for model in models for layer in nn.Module.modules(model)))
        self._has_models, self._passes = bool(step and step.has_called_a_model), list(passes)
        self._was_raised = was_raised
        self._is_due = not was_raised  # one that was caught is due again only if the same pass goes on
        self._times_raised = self._other_calls = 0

    @property
    def is_listening(self) -> bool:
        return self._times_raised < 2 and self._other_calls < _MOST_CALLS

    @property
    def is_due_at_the_end(self) -> bool:
        return self._is_due and (not self._was_raised or self._times_raised > 0)

    def at_fetch(self, loader_pass: LoaderPass) -> bool:
        """Whether to raise at this fetch. A loop that swallowed the error at the model may fetch outside its `try`."""
        if loader_pass not in self._passes:
            return False
        self._is_due = True
        self._times_raised += bool(self._times_raised)
        return self._times_raised == 2

    def at_model(self, model: nn.Module | None) -> bool:
        """Whether to raise at this model call. None stands for a backward pass, in a loop that calls no model."""
        is_the_same = not self._has_models or (model is not None and self._is_same_model(model))
        self._other_calls += not (is_the_same and self._is_due)
        if not (is_the_same and self._is_due) or self._times_raised:
            return False
        self._is_due, self._times_raised = False, 1
        return True

    def _is_same_model(self, model: nn.Module) -> bool:
        """Whether this is the failed step's model. Trials may share a backbone, so all trainable layers must match."""
        is_known = any(layer in self._layers for layer in nn.Module.modules(model))
        return is_known and all(layer in self._layers for layer in _trainable_layers(model))


def _trainable_layers(model: nn.Module) -> Iterator[nn.Module]:
    for layer in nn.Module.modules(model):
        if any(weight.requires_grad for weight in nn.Module.parameters(layer, recurse=False)):
            yield layer
