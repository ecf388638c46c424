"""Counts each block of memory once, for the first tensor or graph that is found to hold it. It reads no value."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sanity_callbacks.introspect import graph_internals, torch_internals
from sanity_callbacks.introspect.containers import has_type
from sanity_callbacks.introspect.graph_internals import nodes_behind, number_of

_HOST = torch.device("cpu")
# Torch frees the nodes that Python has seen by recursion, and a chain of 70,000 overflows a stack of 8 MiB.
MOST_NODES, _MORE_FOR_THE_STEP = 20_000, 10_000


class Block(NamedTuple):
    """One storage, or the memory of one array."""

    device: torch.device
    size: int
    node: Any = None  # of the graph, that has made it or saved it


def plain(tensor: Tensor) -> Any:
    """The tensor's own attributes and methods, past any override in its class."""
    return super(Tensor, tensor)


class Ledger:
    """The blocks and the nodes that have been counted."""

    def __init__(self, tensors_in: Callable[[Any], Iterable[Tensor]]) -> None:
        """`tensors_in` opens what a hook or a custom function has stored in a node."""
        self._tensors_in, self._room = tensors_in, MOST_NODES
        self._layer_at: dict[tuple[torch.device, int], str] = {}  # by address; empty unless it is a weight's
        self._nodes: dict[Any, str] = {}  # each with the layer of a weight that it has saved

    def claim(self, value: Any, node: Any = None, layer: str = "") -> list[Block]:
        """The memory of a tensor or an array, unless it has been counted. `layer` is for a weight."""
        device, address, size = _memory_of(value)
        if not size or (device, address) in self._layer_at:
            return []
        self._layer_at[device, address] = layer
        return [Block(device, size, node)]

    def claim_with_graph(self, value: Any) -> Iterator[Block]:
        """The same, with the tensor's gradient, and all that its graph has saved for backward."""
        last = plain(value).grad_fn if has_type(value, Tensor) else None
        yield from self.claim(value, last)
        if last is None and has_type(value, Tensor) and plain(value).grad is not None:
            yield from self.claim(plain(value).grad)
        if last is None or last in self._nodes:
            return
        uncounted = (node for node in nodes_behind([last], self._is_new) if node not in self._nodes)
        for node in list(islice(uncounted, max(self._room - len(self._nodes), 0))):
            self._nodes[node] = ""
            for stored in graph_internals.stored_in(node):
                for saved in [stored] if has_type(stored, Tensor) else self._tensors_in(stored):
                    yield from self.claim(saved, plain(saved).grad_fn or node)
                    self._nodes[node] = self._nodes[node] or self._layer_of(saved)

    @property
    def nodes_counted(self) -> int:
        return len(self._nodes)

    def make_room_for_the_step(self) -> None:
        self._room = MOST_NODES + _MORE_FOR_THE_STEP

    def _is_new(self, node: Any) -> bool:
        return node not in self._nodes

    def _layer_of(self, tensor: Any) -> str:
        return self._layer_at.get(_memory_of(tensor)[:2], "") if has_type(tensor, Tensor) else ""

    def layers_of_nodes(self, first: int) -> dict[Any, str]:
        """For each node from number `first` on, the layer whose weights it has used, or else the latest before it."""
        layers: dict[Any, str] = {}
        for node in sorted((node for node in self._nodes if number_of(node) >= first), key=number_of):
            inputs = [before for before, _ in node.next_functions if before is not None]
            own = (self._layer_of(getattr(before, "variable", None)) for before in inputs)
            earlier = max((before for before in inputs if layers.get(before)), key=number_of, default=None)
            layers[node] = self._nodes[node] or next(filter(None, own), layers.get(earlier, ""))
        return layers


def is_a_slice(value: Any) -> bool:
    """Whether the tensor or array shows less than half of its memory."""
    return 2 * bytes_shown(value) < _memory_of(value)[2]


def bytes_shown(array: Any) -> int:
    """The size of its values, which for a slice is less than that of its memory."""
    return int(array.nbytes if has_type(array, np.ndarray) else plain(array).numel() * plain(array).element_size())


def _memory_of(value: Any) -> tuple[torch.device, int, int]:
    if has_type(value, np.ndarray):
        while has_type(value.base, np.ndarray):
            value = value.base
        if not has_type(value.base, Tensor):  # else it is a tensor's; with any other base, a file's or a buffer's
            return _HOST, np.asarray(value).ctypes.data, value.nbytes if value.base is None else 0
        value = value.base
    try:
        tensor = torch_internals.local_part(value)
        tensor = plain(tensor if plain(tensor).layout is torch.strided else torch_internals.stored_values(tensor))
        storage = tensor.untyped_storage()
        is_real = storage.device.type != "meta"  # a compiler's fake tensor names another device
        return tensor.device, torch_internals.address_of(storage), storage.nbytes() * is_real
    except RuntimeError:  # it has no memory of its own, as a tensor under `vmap`
        return _HOST, 0, 0
