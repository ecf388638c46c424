"""What a run has shown before the step that fails: its first steps, and the rows that the loader has drawn."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sanity_callbacks.contract import routes
from sanity_callbacks.contract.routes import NoRouteError, Term
from sanity_callbacks.contract.view import Contract
from sanity_callbacks.introspect import graph_internals
from sanity_callbacks.introspect.containers import leaves
from sanity_callbacks.observe.origins import BATCH, Origin
from sanity_callbacks.ops.values import dtype_name
from sanity_callbacks.step.adapter import StepInfo
from sanity_callbacks.step.view import Step

_MOST_TENSORS = 64


class Layout(NamedTuple):
    """A tensor's shape, dtype and device."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def layouts_of(batch: Any) -> dict[str, Layout]:
    tensors = islice(leaves(batch, "batch", kinds=(Tensor,)), _MOST_TENSORS)
    return {name: Layout(tuple(t.shape), t.dtype, t.device) for t, name, *_ in tensors if not t.is_nested}


def differences(first: dict[str, Layout], later: dict[str, Layout]) -> list[str]:
    """Describe how a later batch differs from the first, as in "`batch[0]` is float64, and was float32"."""
    found = [f"`{name}` is missing" for name in first if name not in later]
    found += [f"`{name}` is new" for name in later if first and name not in first]
    for name, now in later.items():
        was = first.get(name, now)
        if now.dtype != was.dtype:
            found.append(f"`{name}` is {dtype_name(now.dtype)}, and was {dtype_name(was.dtype)}")
        elif now.shape != was.shape:
            found.append(f"`{name}` has shape {now.shape}, and had {was.shape}")
    return found


class Served(NamedTuple):
    """The rows of one batch, and the loader that drew them."""

    rows: list[int]
    loader: Any  # None if the loop has held it in no variable
    number: int  # of the batch, in its pass


@dataclass
class History:
    """What a crash check may know of the run's earlier steps. It is empty in the first step."""

    first_batch: dict[str, Layout] = field(default_factory=dict)
    is_of_this_loader: bool = False  # or else that batch is another stage's
    # Autograd numbers its nodes. These are the first number of this step, if known, and the first step's range.
    first_node: int | None = None
    nodes_of_first_step: range = range(0)
    baselines: Collection["Baseline"] = ()  # one for each loader
    counted_from_zero: frozenset[int] = frozenset()  # the class counts of the losses that have had a label 0
    has_gradients_off: bool = False  # globally: they are still off once the error has left every `no_grad` block
    resident_at_start: int | None = None  # the bytes of the host's memory that the process had when the run began
    is_still_first_step: bool = False  # the framework is running its backward or its update

    @property
    def first_batches(self) -> dict[str | None, dict[str, Layout]]:
        return {baseline.stage: baseline.batch for baseline in self.baselines}


class Baseline:
    """The record of a step that has worked. It holds no tensor."""

    def __init__(self, step: Step) -> None:
        self.record, self.contract = step.record, step.state(Contract)
        self.stage, self._epoch, self._batch_index = step.stage, step.info.epoch, step.info.batch_index
        self.batch = layouts_of(step.batch)
        self.has_trained_in_eval_mode = step.stage == "train" and not any(module.training for module in step.modules)
        self.nodes = range(step.state(History).first_node or 0, graph_internals.nodes_made())
        given = (origin for origin in step.origins if not origin.parents and origin.op is not BATCH)
        self._origin_by_id = {id(tensor): origin for origin in given if (tensor := origin.tensor()) is not None}

    def is_about(self, info: StepInfo) -> bool:
        return (self.stage, self._batch_index) == (info.stage, info.batch_index) and self._epoch in (None, info.epoch)

    @cached_property
    def terms(self) -> list[Term]:
        found = []
        for requirement in self.contract.requirements(self.record):
            try:
                route = routes.route_to(self.record.origins, requirement.tensor)
            except NoRouteError:
                continue
            if route:
                found.append(Term(requirement, route))
        return found

    @cached_property
    def origins(self) -> list[Origin]:
        return list(self.record.all_origins())

    def revive(self, batch: Any) -> None:
        """Give the model's tensors and those of this batch the origins that they had in the first step."""
        _ = self.terms, self.origins  # as they were in the first step
        origins = self.record.origins
        for holder in self.record.observer.names.holders.values():
            origin = self._origin_by_id.get(id(holder.value))
            if origin and isinstance(holder.value, Tensor) and not holder.value.is_nested:
                origins.revive(origin, holder.value)
        field_at = {field.path: field for field in origins.fields}
        for leaf in leaves(batch, "batch", kinds=(Tensor,)):
            if leaf.path in field_at and not leaf.value.is_nested:
                origins.revive(field_at[leaf.path].origin, leaf.value)
            else:
                origins.add_field(leaf)
