"""Collects the facts of the first step for the report. They cost one device read, for all the batch's ranges."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sanity_callbacks.authors import comes_from
from sanity_callbacks.introspect import device_errors, torch_internals
from sanity_callbacks.introspect.torch_internals import registered_tensors
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.ops import Op
from sanity_callbacks.observe.origins import Field, Origin
from sanity_callbacks.ops import values
from sanity_callbacks.ops.losses import BINARY_LOSSES, CROSS_ENTROPIES, LOSSES
from sanity_callbacks.ops.optimizers import is_scaled
from sanity_callbacks.ops.values import Span
from sanity_callbacks.report.contents import FirstStep
from sanity_callbacks.report.facts import LossFacts, ModelFacts, TensorFacts
from sanity_callbacks.step.followers import Follower
from sanity_callbacks.step.record import Objective, SeenLoss
from sanity_callbacks.step.reporter import Reporter
from sanity_callbacks.step.view import Step

_MOST_TENSORS = 16
_MOST_OF_ONE_LIST = 2  # in a batch that has more than the most
_MOST_LOSSES = 8
_RAGGED = -1  # the size of a jagged tensor's dimension
_MOST_MODELS_AT_ONCE = 8  # of a plain loop; further ones are counted together
_LARGEST_COPY = 2**20  # entries, of a dtype that torch cannot reduce


@dataclass
class FirstValues:
    """What the report has read of a step, for the rules that want it at no further read. Empty for any other step."""

    fields: dict[Origin, TensorFacts] = field(default_factory=dict)
    losses: dict[Origin, LossFacts] = field(default_factory=dict)  # by their result
    stored_counts: dict[int, dict[int, int]] = field(default_factory=dict)  # of labels, by the bit of their field


class _Unread(NamedTuple):
    """A loss's place in the report, and the ends of its numbers, taken before the step can edit them."""

    place: int
    result: Origin
    value: Tensor | None
    labels: Tensor | None
    mean: Tensor | None

    @property
    def pairs(self) -> tuple[Tensor | None, ...]:
        return self.value, self.labels, self.mean


class FactCollector(Follower):
    """Fills in the report's facts of one run."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._step: Step | None = None  # while it is the one to describe
        self._facts = FirstStep()
        self._replaced: FirstStep | None = None
        self._unread: list[_Unread] = []
        self._values = FirstValues()
        self._has_lazy_layer = False  # whose parameters can be counted only after the step
        self._has_more_models = False

    def step_opened(self, step: Step) -> None:
        self._step, self._unread = None, []
        known, stage = self._reporter.report.first_step, step.stage
        if known and (known.stage == "train" or stage != "train"):
            return
        self._step, self._replaced, self._facts = step, known, FirstStep(stage)
        self._values = step.state(FirstValues)
        self._reporter.set_first_step(self._facts)
        self._describe_model(step)
        # A fit's first training step takes the place of its sanity check, whose values are not worth a read.
        self._describe_batch(step.origins.fields, may_read=not step.is_validation_of_a_fit)

    def model_found(self, step: Step) -> None:
        self._has_more_models = step is self._step and len(step.info.roots) > _MOST_MODELS_AT_ONCE
        if step is self._step and not self._has_more_models:
            self._describe_model(step)

    def inputs_found(self, step: Step, fields: Sequence[Field]) -> None:
        if step is self._step:
            self._facts.tensors = []
            self._describe_batch(fields, may_read=True)

    def step_dropped(self, step: Step) -> None:
        if step is self._step:
            self._step, self._unread = None, []
            self._reporter.set_first_step(self._replaced)

    def wants(self, op: Op) -> bool:
        return self._step is not None and op.name in LOSSES

    def after(self, call: Call) -> None:
        listed, losses = self._facts.losses, self._step.record.losses if self._step else []
        if not losses or losses[-1].result not in call.made or len(listed) == _MOST_LOSSES:
            return
        seen = losses[-1]
        facts = LossFacts(seen.name, str(seen.site), seen.reduction, seen.classes, seen.ignore_index, _chance(seen))
        if not any(facts == other._replace(value=None, low=None, high=None, mean=None) for other in listed):
            with torch_internals.Untracked():
                pairs = _ends(seen.value), _ends(seen.labels, seen.ignore_index), _ends(_mean(seen, call.result))
            self._unread.append(_Unread(len(listed), seen.result, *pairs))
            listed.append(facts)

    def loss_known(self, step: Step, objective: Objective) -> None:
        if step is self._step and self._has_more_models and self._facts.loss is None:
            self._describe_model(step)
        if step is not self._step or (self._facts.loss is not None and not self._unread):
            return
        if span := self._read_losses(along_with=_ends(objective.value)):
            objective.span = span  # the checks need no read of their own
            if self._facts.loss is None and objective.value.numel() == 1 and not is_scaled(objective.origin):
                self._facts.loss = span.low

    def step_ended(self, step: Step, error: BaseException | None) -> None:
        if step is not self._step:
            return
        self._step, self._facts.stage = None, step.stage  # a plain loop's may show only as it runs
        model = self._facts.model
        is_incomplete = self._has_lazy_layer or self._has_more_models
        if model is None or (is_incomplete and model.without_gradient is None):  # else an update has counted
            self._describe_model(step)
        if error is None or all(pair.is_cpu for loss in self._unread for pair in loss.pairs if pair is not None):
            self._read_losses()
        self._unread = []

    def _describe_batch(self, fields: Sequence[Field], may_read: bool) -> None:
        tensors = [(entry, tensor) for entry in _worth_listing(fields) if (tensor := entry.origin.tensor()) is not None]
        spans = _read([_ends(tensor) if may_read or tensor.is_cpu else None for _, tensor in tensors])
        self._facts.unlisted_tensors = len(fields) - len(tensors)
        for (entry, tensor), span in zip(tensors, spans, strict=True):
            shape = tuple(size if isinstance(size, int) else _RAGGED for size in entry.origin.shape)
            dtype = values.dtype_name(tensor.dtype)
            self._facts.tensors.append(TensorFacts(entry.name, shape, dtype, str(tensor.device), *span or ()))
            self._values.fields[entry.origin] = self._facts.tensors[-1]

    def _describe_model(self, step: Step) -> None:
        modules = [module for _, module in step.names.registered_modules()]
        held = (tensor for module in modules for _, tensor in registered_tensors(module))
        parameters = {id(tensor): tensor for tensor in held if isinstance(tensor, nn.Parameter)}.values()
        made = [parameter for parameter in parameters if not nn.parameter.is_lazy(parameter)]
        self._has_lazy_layer, self._has_more_models = len(made) < len(parameters), False
        trainable = sum(torch_internals.whole_size(parameter) for parameter in made if parameter.requires_grad)
        frozen = sum(torch_internals.whole_size(parameter) for parameter in made if not parameter.requires_grad)
        self._facts.architecture = hash((trainable, frozen, *map(_kind_and_sizes, modules)))
        if parameters:
            devices = tuple(map(str, dict.fromkeys(parameter.device for parameter in parameters)))
            dtypes = tuple(map(values.dtype_name, dict.fromkeys(parameter.dtype for parameter in parameters)))
            self._facts.model = ModelFacts(devices, dtypes, trainable, frozen)
        model = torch_internals.without_compilation(step.info.roots.get(""))
        self._reporter.name_model(step.adapter.name, None if model is None else type(model).__name__)

    def _read_losses(self, along_with: Tensor | None = None) -> Span | None:
        """Read the pending loss values and label ranges. Return the span of `along_with`, which shares the read."""
        unread, self._unread = self._unread, []
        other, *spans = _read([along_with, *(pair for loss in unread for pair in loss.pairs)])
        losses = self._facts.losses
        for (at, result, *_), value, labels, mean in zip(unread, spans[::3], spans[1::3], spans[2::3], strict=True):
            losses[at] = losses[at]._replace(value=value and value.low, mean=mean and mean.low)
            if labels and not labels.is_empty:
                losses[at] = losses[at]._replace(low=labels.low, high=labels.high)
            self._values.losses[result] = losses[at]
        return other


def _worth_listing(fields: Sequence[Field]) -> Sequence[Field]:
    """Choose the fields to list, so that a long list of images does not crowd out their targets."""
    if len(fields) <= _MOST_TENSORS:
        return fields
    listed, seen = [], Counter[str]()
    for entry in fields:
        kind = re.sub(r"(?<!^batch)\[\d+]", "[]", entry.name)
        seen[kind] += 1
        if seen[kind] <= _MOST_OF_ONE_LIST:
            listed.append(entry)
    return listed[:_MOST_TENSORS]


def _kind_and_sizes(module: nn.Module) -> tuple[object, ...]:
    sizes = vars(module).values() if comes_from(type(module), "torch.nn") else ()  # the user's may count a fold
    return type(module).__name__, *(size for size in sizes if type(size) is int)


def _chance(loss: SeenLoss) -> float | None:
    if loss.name in BINARY_LOSSES:
        return math.log(2)
    return math.log(loss.classes) if loss.classes and loss.name in {*CROSS_ENTROPIES, "nll_loss"} else None


def _mean(loss: SeenLoss, result: Tensor) -> Tensor | None:
    """The loss for each label, still on its device. None if the loss is a mean already, or has no chance level."""
    if loss.reduction == "mean" or _chance(loss) is None or not result.numel():
        return None
    total, scores = result.sum(dtype=None if result.dtype is torch.float64 else torch.float32), loss.prediction.shape
    if loss.labels is not None and loss.ignore_index is not None:
        return total / loss.labels.long().ne(loss.ignore_index).sum().clamp(min=1)
    per_term = scores[-1] if loss.name == "multilabel_soft_margin_loss" else loss.classes or 1
    return total * per_term / max(math.prod(scores), 1)


def _ends(tensor: Tensor | None, ignore: int | None = None) -> Tensor | None:
    """The tensor's min and max, still on its device. None if it has no range, or none that is cheap to compute."""
    if tensor is None or (tensor.dtype not in values.REDUCIBLE and tensor.numel() > _LARGEST_COPY):
        return None
    try:
        pair = values.ends(tensor, ignore)
        return values.readable(pair)
    except Exception as error:  # it is empty, quantized or unreadable, or of a subclass that has no such kernel
        if device_errors.is_device_error(error):
            raise
        return None


def _read(pairs: Sequence[Tensor | None]) -> list[Span | None]:
    spans = iter(values.read_together([pair for pair in pairs if pair is not None]))
    return [None if pair is None else next(spans) for pair in pairs]
