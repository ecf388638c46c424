"""What is kept of a loader's first step, so that a later one can be read in its light."""

from functools import cached_property
from typing import Any

from torch import Tensor

from sanity_callbacks.contract import routes
from sanity_callbacks.contract.routes import NoRouteError, Term
from sanity_callbacks.contract.view import Contract
from sanity_callbacks.crash import history
from sanity_callbacks.crash.history import History
from sanity_callbacks.introspect import graph_internals
from sanity_callbacks.introspect.containers import leaves
from sanity_callbacks.observe.origins import BATCH, Origin
from sanity_callbacks.step.adapter import StepInfo
from sanity_callbacks.step.view import Step


class Baseline:
    """The record of a step that has worked. It holds no tensor."""

    def __init__(self, step: Step) -> None:
        self.record, self.contract = step.record, step.state(Contract)
        self._moment = step.stage, step.info.epoch, step.info.batch_index
        self.batch = history.layouts_of(step.batch)
        self.nodes = range(step.state(History).first_node or 0, graph_internals.nodes_made())
        given = (origin for origin in step.origins if not origin.parents and origin.op is not BATCH)
        self._origin_by_id = {id(tensor): origin for origin in given if (tensor := origin.tensor()) is not None}

    def is_about(self, info: StepInfo) -> bool:
        stage, epoch, batch = self._moment
        return (stage, batch) == (info.stage, info.batch_index) and epoch in (None, info.epoch)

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
        """The model's tensors and those of this batch take up the origins that theirs had."""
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
