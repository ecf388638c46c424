"""What one step has shown so far: its losses, and the bounds and slices of its tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.sites import Site
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.observer import Listener, Observer
from sanity_callbacks.observe.ops import Op
from sanity_callbacks.observe.origins import Origin, ancestry
from sanity_callbacks.ops import bounds, cuts, values
from sanity_callbacks.ops.losses import CLASS_LOSSES, LOSSES, Loss, loss_of
from sanity_callbacks.step.uses import TensorUses

_MOST_KEPT = 1000  # losses, so that a loop of any length takes bounded memory


class SeenLoss(NamedTuple):
    """A call of one of torch's losses that has succeeded."""

    name: str
    site: Site
    classes: int | None
    ignore_index: int | None
    reduction: str
    is_weighted: bool
    prediction: Origin
    target: Origin
    result: Origin
    labels: Tensor | None  # a copy of its class indices
    value: Tensor | None  # if it is one number


@dataclass
class Objective:
    """The loss that a step backpropagates or returns."""

    value: Tensor
    origin: Origin
    site: Site
    trained: bool

    @cached_property
    def span(self) -> values.Span:
        return values.span(self.value)


class StepRecord(Listener):
    """The facts of one step. It sees each call before any check does."""

    def __init__(self, observer: Observer) -> None:
        self.observer, self.origins = observer, observer.origins
        self.uses = TensorUses()
        self.losses: list[SeenLoss] = []
        self.trained_losses: list[Origin] = []
        self.returned: Origin | None = None  # for the framework to backpropagate
        self.returned_none = False  # where the framework wanted a loss to backpropagate
        self.cleared_at: Site | None = None  # a `zero_grad` since the latest backward, while updates are followed

    @property
    def results(self) -> list[Origin]:
        return [*self.trained_losses, *(loss.result for loss in self.losses)]

    def all_origins(self) -> Iterator[Origin]:
        """The origins of the known tensors and of the losses, with all that they depend on."""
        return ancestry([*self.origins, *self.results])

    def backpropagated(self) -> Iterator[Origin]:
        """The origins that the gradient of a trained loss passes through."""
        return ancestry(self.trained_losses, lambda origin: origin.grad)

    def backpropagated_losses(self) -> list[SeenLoss]:
        """The calls of torch's losses that the gradient of a trained loss passes through."""
        unfound = {loss.result for loss in self.losses}
        for origin in self.backpropagated():
            unfound.discard(origin)
            if not unfound:  # they lie near the end, so the rest of the graph is seldom walked
                break
        return [loss for loss in self.losses if loss.result not in unfound]

    def wants(self, op: Op) -> bool:
        if op.name in LOSSES or not self.origins.is_complete:
            return op.name in LOSSES
        return op.name in bounds.MAKERS or op.name in cuts.SPELT

    def after(self, call: Call) -> None:
        if call.made and not call.made[-1].dtype.is_floating_point and call.name in bounds.MAKERS:
            bounds.follow(self.origins, call)
        if loss := loss_of(self.origins, call):
            self._note_loss(loss)
        elif (
            call.name in cuts.SPELT and not call.op.is_slice and call.sources and self.origins.field_of(call.sources[0])
        ):
            cuts.note_indices(call)

    def release_tensors(self) -> None:
        """Drop every tensor and layer, so that the record can stay for as long as the run does."""
        self.losses = [loss._replace(labels=None, value=None) for loss in self.losses]
        self.origins.forget_all()
        self.observer.names.refresh()
        self.observer.loose_layers.clear()

    def _note_loss(self, loss: Loss) -> None:
        call, classes, ignore_index = loss.call, loss.classes, loss.ignore_index
        result = self.origins.of(call.result)
        with torch_internals.Untracked():
            labels = loss.target.clone() if loss.name in CLASS_LOSSES and not loss.takes_probabilities else None
            value = None if result.shape else values.detached_number(call.result)
        if len(self.losses) >= _MOST_KEPT:
            del self.losses[_MOST_KEPT // 2]  # the first and the latest tell the most
        is_weighted = call.get("weight") is not None or call.get("pos_weight") is not None
        described = loss.name, call.site, classes, ignore_index, loss.reduction, is_weighted
        self.losses.append(SeenLoss(*described, loss.predicted, loss.wanted, result, labels, value))
