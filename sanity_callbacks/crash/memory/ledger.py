"""Counts each block of memory once, for the first tensor or graph that is found to hold it. It reads no value."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sanity_callbacks.introspect import graph_internals, torch_internals
from sanity_callbacks.introspect.containers import has_type

_HOST = torch.device("cpu")
_MOST_NODES = 150_000  # which take about a second


class Block(NamedTuple):
    """One storage, or the memory of one array."""

    device: torch.device
    size: int
    node: Any = None  # of the graph, that has made it or saved it
    is_saved: bool = False  # only the graph is known to hold it
    is_array: bool = False


class Ledger:
    """The blocks and the nodes that have been counted."""

    def __init__(self) -> None:
        self._addresses: set[tuple[torch.device, int]] = set()
        self._nodes: set[Any] = set()

    def claim(self, value: Any, node: Any = None, is_saved: bool = False) -> list[Block]:
        """The memory of a tensor or an array, unless it has been counted."""
        with suppress(RuntimeError, NotImplementedError):  # it has no memory of its own, as a tensor under `vmap`
            device, address, size = _memory_of(value)
            if size and device.type != "meta" and (device, address) not in self._addresses:
                self._addresses.add((device, address))
                return [Block(device, size, node, is_saved, has_type(value, np.ndarray))]
        return []

    def claim_with_graph(self, value: Any) -> Iterator[Block]:
        """The same, with the tensor's gradient, and all that its graph has saved for backward."""
        last = value.grad_fn if has_type(value, Tensor) else None
        yield from self.claim(value, last)
        if last is None and has_type(value, Tensor) and value.grad is not None:
            yield from self.claim(value.grad)
        pending = [last]
        while pending and len(self._nodes) < _MOST_NODES:
            if (node := pending.pop()) is not None and node not in self._nodes:
                self._nodes.add(node)
                for saved in graph_internals.saved_tensors(node):
                    yield from self.claim(saved, saved.grad_fn or node, is_saved=True)
                pending += [before for before, _ in node.next_functions]

    def layers_of_nodes(self, first: int, layer_of_weight: dict[int, str]) -> dict[Any, str | None]:
        """For each node from number `first` on, the layer whose weights it has used, or else the latest before it."""
        layers: dict[Any, str | None] = {}
        numbered = [(number, node) for node in self._nodes if (number := graph_internals.number_of(node)) >= first]
        for _, node in sorted(numbered, key=lambda pair: pair[0]):
            inputs = [before for before, _ in node.next_functions if before is not None]
            own = (layer_of_weight.get(id(getattr(before, "variable", None))) for before in inputs)
            earlier = max((before for before in inputs if layers.get(before)), key=graph_internals.number_of, default=0)
            layers[node] = next(filter(None, own), layers.get(earlier))
        return layers


def _memory_of(value: Any) -> tuple[torch.device, int, int]:
    if has_type(value, np.ndarray):
        while has_type(value.base, np.ndarray):
            value = value.base
        if not has_type(value.base, Tensor):  # else it is a tensor's; with any other base, a file's or a buffer's
            return _HOST, np.asarray(value).ctypes.data, value.nbytes if value.base is None else 0
        value = value.base
    tensor = torch_internals.local_part(value)
    storage = (tensor if tensor.layout is torch.strided else torch_internals.stored_values(tensor)).untyped_storage()
    return tensor.device, torch_internals.address_of(storage), storage.nbytes()
