"""Compares the batch that ran out of memory with a first batch that fitted."""

import math
from typing import NamedTuple

from torch import Tensor

from sanity_callbacks.crash.graphs import NODES_OF_A_FRAMEWORK
from sanity_callbacks.crash.history import Baseline, Layout, layouts_of
from sanity_callbacks.crash.lines.running import layer_calls
from sanity_callbacks.crash.view import Crash
from sanity_callbacks.introspect import graph_internals
from sanity_callbacks.introspect.containers import has_type
from sanity_callbacks.step.view import Step

_GROWN = 1.25  # times the first batch's elements


class Growth(NamedTuple):
    """The largest tensor of the batch, and its like in the first batch of a stage."""

    name: str
    shape: tuple[int, ...]
    first_shape: tuple[int, ...] | None = None
    first_stage: str | None = None

    @property
    def factor(self) -> float:
        return math.prod(self.shape) / max(math.prod(self.first_shape), 1) if self.first_shape else 1

    @property
    def has_grown(self) -> bool:
        return self.factor >= _GROWN

    @property
    def row_factor(self) -> float:
        """How much larger each row is. The first axis is taken for the rows."""
        return self.factor * self.first_shape[0] / self.shape[0] if self.first_shape else 1


def growth_of(step: Step, crash: Crash) -> Growth | None:
    """Compare with the same stage's first batch, or else with training's. None if no batch is known."""
    now = layouts_of(step.batch)
    if not now and (calls := layer_calls(crash.lines)):
        inputs = [value for value in calls[-1].arguments.values() if not (has_type(value, Tensor) and value.grad_fn)]
        now = {f"input {at}": layout for at, layout in enumerate(layouts_of(inputs).values())}
    if not (sized := {name: layout for name, layout in now.items() if layout.shape and all(layout.shape)}):
        return None
    name = max(sized, key=lambda name: math.prod(sized[name].shape))
    shown = f"`{name}`" if name.startswith("batch") else "the model's input"
    baselines = crash.history.baselines
    first = min(baselines, key=lambda first: (first.stage != step.stage, first.stage != "train"), default=None)
    growth = Growth(shown, sized[name].shape)
    return growth._replace(first_shape=_like(first, name, sized[name]), first_stage=first.stage) if first else growth


def _like(first: Baseline, name: str, layout: Layout) -> tuple[int, ...] | None:
    origins = [field.origin for field in first.record.origins.fields]
    alike = [one.shape for one in origins if (len(one.shape), one.dtype) == (len(layout.shape), layout.dtype)]
    shape = first.batch[name].shape if name in first.batch else max(alike, key=math.prod, default=None)
    return shape if shape and all(shape) and len(shape) == len(layout.shape) else None


def first_node_of_step(crash: Crash, growth: Growth | None) -> int:
    """The number of the running step's first autograd node. An unobserved step is taken to be as long as the first."""
    history = crash.history
    if history.first_node is not None or not history.baselines:
        return history.first_node or 0
    if history.is_still_first_step:
        return history.nodes_of_first_step.start
    longest = max(len(first.nodes) for first in history.baselines) * max(growth.row_factor if growth else 1, 1)
    return graph_internals.nodes_made() - math.ceil(longest) - NODES_OF_A_FRAMEWORK
