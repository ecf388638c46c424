"""What autograd's graph shows after a backward has failed."""

import re
from typing import Any, NamedTuple

from torch import Tensor

from sanity_callbacks.crash.history import History
from sanity_callbacks.introspect import graph_internals
from sanity_callbacks.introspect.graph_internals import nodes_behind

NODES_OF_A_FRAMEWORK = 2  # it divides and scales the loss that the step has returned
_OVERWRITTEN = re.compile(
    r"\[\S+ \[([\d, ]*)]](?:, which is output \d+ of (\w+),)? is at version (\d+); expected version (\d+)"
)


class Overwritten(NamedTuple):
    """What torch says of a saved tensor that was edited in place."""

    shape: tuple[int, ...]
    maker: str  # the name of its node, in the spelling of `plain_name`; empty for a leaf
    version: int
    saved_version: int


def overwritten(complaint: str) -> Overwritten | None:
    if not (found := _OVERWRITTEN.search(complaint)):
        return None
    shape = tuple(map(int, re.findall(r"\d+", found[1])))
    return Overwritten(shape, plain_name(found[2] or ""), int(found[3]), int(found[4]))


def plain_name(name: str) -> str:
    """A name that a node shares with the call that makes it, such as "LeakyReluBackward0" with "leaky_relu"."""
    return re.sub(r"backward\d*$|_", "", name.lower())


def node_that_saved(losses: list[Tensor], tensor: Overwritten) -> Any:
    for node in nodes_behind(loss.grad_fn for loss in losses):
        if tensor in map(overwritten, graph_internals.complaints_about_saved_tensors(node)):
            return node
    return None


class Crossing(NamedTuple):
    """The node and shape of a tensor from before this step that the step has used."""

    node: Any
    shape: tuple[int, ...] | None


def first_node_of_step(losses: list[Tensor], known: History) -> int:
    """The number of the step's first autograd node. An unobserved step is taken to make as many as the first did."""
    if known.first_node is not None:
        return known.first_node
    first_step = known.nodes_of_first_step
    last = max((graph_internals.number_of(loss.grad_fn) for loss in losses if loss.grad_fn), default=0)
    if known.is_still_first_step:
        return first_step.start
    return max(first_step.stop, last - len(first_step) - NODES_OF_A_FRAMEWORK)


def crossings(losses: list[Tensor], first_node: int) -> list[Crossing]:
    found = []
    for node in nodes_behind(loss.grad_fn for loss in losses):
        for before, output in node.next_functions if graph_internals.number_of(node) >= first_node else ():
            if before is not None and graph_internals.number_of(before) < first_node:
                found.append(Crossing(before, graph_internals.shape_of_output(before, output)))
    return found
