"""Sums a device's memory by holder, in the user's names. The result holds only text and numbers."""

import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import pairwise, takewhile
from traceback import walk_tb
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from sanity_callbacks.authors import PACKAGE, comes_from, is_users
from sanity_callbacks.crash.lines.running import layer_calls
from sanity_callbacks.crash.memory.allocator import Allocator, allocator_of
from sanity_callbacks.crash.memory.ledger import Block, Ledger
from sanity_callbacks.crash.memory.search import Part, Search, reachable
from sanity_callbacks.crash.optimizer_state import failed_optimizer
from sanity_callbacks.crash.view import Crash, Phase
from sanity_callbacks.introspect import graph_internals, torch_internals
from sanity_callbacks.introspect.containers import has_type, leaves
from sanity_callbacks.introspect.descriptions import briefly
from sanity_callbacks.introspect.sites import variables
from sanity_callbacks.introspect.weak import instances_of
from sanity_callbacks.ops.optimizers import optimized, parameters_of
from sanity_callbacks.step.view import Step

_DOMINANT = 0.75  # of a collection's bytes, for one item to be named in its place
_NEARLY_ALL = 0.8  # of what is allocated, after which the heap is not searched
_MANY = 4  # results of a model in one list, which are no single step's
_LONGEST_PATH = 3


class Held(Enum):
    """What memory is for."""

    WEIGHTS = auto()
    GRADIENTS = auto()
    STATE = auto()  # of an optimizer
    STEP = auto()  # its batch and its activations
    KEPT = auto()  # by a variable or an attribute
    GARBAGE = auto()  # nothing in Python leads to it
    UNNAMED = auto()  # something does, but no variable of the run


@dataclass
class Holding:
    """The memory of one holder."""

    kind: Held
    name: str
    size: int = 0
    in_graphs: int = 0  # of `size`: results that need a gradient, and what was saved for it
    tensors: int = 0
    in_views: int = 0  # the bytes that those tensors show, which is less if they are slices
    largest: str = ""  # its dtype and shape
    names_inside: tuple[str, ...] = ()  # the variable and the attributes on the way to that one
    is_model: bool = False
    is_data: bool = False
    by_layer: Counter[str] = field(default_factory=Counter)


@dataclass
class Account:
    """The holders, largest first, beside the allocator's figures."""

    allocator: Allocator
    holdings: list[Holding]
    trainable: int  # bytes of the weights that get a gradient

    def size_of(self, *kinds: Held) -> int:
        return sum(holding.size for holding in self.holdings if holding.kind in kinds)

    @property
    def found(self) -> int:
        return self.size_of(*set(Held) - {Held.UNNAMED}) + self.allocator.freed

    @property
    def covers_most(self) -> bool:
        return self.allocator.in_use is not None and 2 * self.found >= self.allocator.in_use


def account_for(step: Step, crash: Crash, first_node: int) -> Account:
    """Take the account. What the autograd nodes from number `first_node` on hold belongs to the running step."""
    return _Accountant(step, crash, first_node).account()


class _Accountant:
    """Looks at the models first, then at the variables from the error outward, and at the heap only if it must."""

    def __init__(self, step: Step, crash: Crash, first_node: int) -> None:
        self._step, self._crash, self._first_node = step, crash, first_node
        self._allocator = allocator_of(crash.error, crash.history.resident_at_start)
        self._kinds = Tensor | Optimizer | np.ndarray if self._allocator.is_host else Tensor | Optimizer
        self._ledger, self._search = Ledger(), Search()
        self._calls = layer_calls(crash.lines)
        self._fixed: dict[tuple[Held, str], list[Block]] = defaultdict(list)
        self._of_the_step: list[Block] = []
        self._found: list[tuple[Part, list[Block]]] = []
        self._layer_of_weight: dict[int, str] = {}
        self._trainable = 0

    def account(self) -> Account:
        self._claim_models()
        self._claim_variables()
        device = self._device()
        holdings = [Holding(kind, name, _size(blocks, device)) for (kind, name), blocks in self._fixed.items()]
        kept = self._kept(device)
        holdings += [self._activations(device), *kept]
        self._drop_what_cannot_be_on_it(holdings, kept)
        unfound = (self._allocator.allocated or 0) - self._allocator.freed - sum(one.size for one in holdings)
        if unfound > (1 - _NEARLY_ALL) * (self._allocator.allocated or 0):
            with suppress(MemoryError):  # the search needs some of the host's
                holdings += self._on_the_heap(device, unfound)
        holdings = sorted((holding for holding in holdings if holding.size), key=lambda holding: -holding.size)
        return Account(self._allocator, holdings, self._trainable)

    def _claim_models(self) -> None:
        modules = dict(self._step.names.registered_modules())
        known = set(map(id, modules.values()))
        for running in (call.layer for call in reversed(self._calls) if id(call.layer) not in known):
            modules |= dict(nn.Module.named_modules(running, prefix=type(running).__name__))
            known |= set(map(id, modules.values()))
        self._search.pass_over(modules.values())
        for name, module in modules.items():
            for key, tensor in torch_internals.registered_tensors(module):
                self._claim_weight(tensor, torch_internals.without_wrappers(name) or key)
        for optimizer in filter(None, [*self._step.info.optimizers, failed_optimizer(self._crash.error)]):
            self._claim_optimizer(optimizer)
        for leaf in leaves(self._step.batch, "", kinds=(Tensor,)):
            with suppress(RuntimeError, NotImplementedError):  # a slice of the whole data is left to the data's holder
                if 2 * leaf.value.nbytes >= leaf.value.untyped_storage().nbytes():
                    self._of_the_step += self._ledger.claim(leaf.value)
        for name, module in modules.items():
            for key, value in torch_internals.plain_attributes(module):
                if not comes_from(type(value), *self._step.adapter.packages):  # its Trainer leads everywhere
                    self._claim_inside(f"{torch_internals.without_wrappers(name) or 'self'}.{key}", value)

    def _claim_weight(self, weight: Tensor, layer: str) -> None:
        if not is_lazy(weight) and id(weight) not in self._layer_of_weight:
            self._layer_of_weight[id(weight)] = layer
            is_buffer_with_a_graph = weight.grad_fn is not None
            blocks = [] if is_buffer_with_a_graph else self._ledger.claim(weight)
            self._fixed[Held.WEIGHTS, "the weights"] += blocks
            self._trainable += sum(block.size for block in blocks) * weight.requires_grad
            if is_buffer_with_a_graph:
                self._claim_inside(f"a buffer of {layer}", weight)
            elif weight.grad is not None:
                self._fixed[Held.GRADIENTS, "the gradients"] += self._ledger.claim(weight.grad)

    def _claim_optimizer(self, optimizer: Any) -> None:
        for weight in parameters_of([optimizer]):
            self._claim_weight(weight, "")
        for part in self._search.leaves("", getattr(optimizer, "state", None), Tensor):
            self._fixed[Held.STATE, f"the state of {type(optimizer).__name__}"] += self._ledger.claim(part.value)

    def _claim_inside(self, name: str, value: Any, is_running: bool = False) -> None:
        for part in self._search.leaves(name, value, self._kinds):
            if not has_type(part.value, Optimizer):
                blocks = list(self._ledger.claim_with_graph(part.value))
            elif optimized([part.value]).isdisjoint(self._layer_of_weight):  # that of another model
                inside = self._search.leaves("", [part.value.param_groups, part.value.state], Tensor)
                blocks = [block for inner in inside for block in self._ledger.claim_with_graph(inner.value)]
            else:
                self._claim_optimizer(part.value)
                continue
            if is_running:
                self._of_the_step += blocks
            elif blocks:
                self._found.append((part, blocks))

    def _claim_variables(self) -> None:
        frames = self._crash.frames
        calls = [depth for depth, frame in enumerate(frames) if frame.f_code is torch_internals.MODULE_CALL_CODE]
        in_torch = len([*takewhile(lambda frame: comes_from(frame, "torch", PACKAGE), frames)])
        depth = max(in_torch, calls[-1] + 1 if calls else 0)
        running, outer = frames[:depth], [frame for frame in frames[depth:] if not comes_from(frame, PACKAGE)]
        late: list[Any] = []
        unwound = {line.frame for line in self._crash.lines}
        for frame in filter(is_users, outer):
            for name, value in variables(frame).items():
                self._claim_inside(name, value)
        for frame in reversed([frame for frame in outer if not is_users(frame)]):
            for name, value in variables(frame).items():
                if has_type(value, Tensor):  # a library's own is on its way through the step
                    late.append(value)
                elif comes_from(frame, *self._step.adapter.packages) or frame in unwound:
                    self._claim_inside(name, value)
        for namespace in {id(frame.f_globals): frame.f_globals for frame in frames if is_users(frame)}.values():
            for name, value in list(namespace.items()):
                self._claim_inside(name, None if name.startswith("__") else value)
        self._claim_inside("", [late, *(_values_in(frame) for frame in running)], is_running=True)
        earlier = (self._crash.raised.__context__, getattr(sys, "last_value", None))
        tracebacks = (error.__traceback__ for error in earlier if has_type(error, BaseException) and error)
        left = {frame for traceback in tracebacks for frame, _ in walk_tb(traceback)}.difference(frames)
        self._claim_inside(EARLIER_ERROR, {id(frame): _values_in(frame) for frame in left})

    def _device(self) -> torch.device | None:
        """The device that the error names, or if nothing lies there, the accelerator or else the host that is used."""
        sizes: Counter[torch.device] = Counter()
        for blocks in (*self._fixed.values(), self._of_the_step, *(blocks for _, blocks in self._found)):
            for block in blocks:
                sizes[block.device] += block.size
        named = self._allocator.device
        fitting = [one for one in sizes if named and one.type == named.type and named.index in (None, one.index)]
        if not fitting and named and (named.type == "cpu" or torch_internals.is_initialized(named.type)):
            return named
        return max(fitting or sizes, key=lambda device: (device.type != "cpu", sizes[device]), default=named)

    def _kept(self, device: torch.device | None) -> list[Holding]:
        """The holdings of variables and attributes, in the order of the search, less the running step's part."""
        found = [(part, here) for part, blocks in self._found if (here := [b for b in blocks if b.device == device])]
        for part, blocks in found:
            size = _size(blocks, device)
            for around in part.path():
                around.size += size
        groups: dict[Part, list[tuple[Part, list[Block]]]] = defaultdict(list)
        for part, blocks in found:
            groups[_holder_of(part)].append((part, blocks))
        return [self._holding(holder, members) for holder, members in groups.items()]

    def _holding(self, holder: Part, members: list[tuple[Part, list[Block]]]) -> Holding:
        holding = Holding(Held.KEPT, _name_of(holder), tensors=len(members), is_data=holder.is_data)
        is_pile = has_type(holder.value, list | deque) and len(members) >= _MANY
        is_no_step = is_pile and not self._step.has_trained and self._crash.phase is not Phase.BACKWARD
        for part, blocks in members:
            holding.in_views += 0 if has_type(part.value, Optimizer) else _bytes_shown(part.value)
            for block in blocks:
                if block.node is None or is_no_step or graph_internals.number_of(block.node) < self._first_node:
                    holding.size += block.size
                    holding.in_graphs += block.size * (block.node is not None)
                else:
                    self._of_the_step.append(block)
        largest = max((part for part, _ in members), key=lambda part: part.size)
        holding.names_inside = tuple(part.access.rpartition(".")[2] for part in largest.path())
        holding.is_model = has_type(largest.value, nn.Parameter | Optimizer)
        inside = [part.access for part in largest.path()[len(holder.path()) :]]
        where = f" at `{''.join(inside)}`" if len(inside) > 1 and all(inside) else ""
        holding.largest = "" if holding.is_model else briefly(largest.value) + where
        return holding

    def _activations(self, device: torch.device | None) -> Holding:
        holding = Holding(Held.STEP, "this step's batch and activations")
        layers = self._ledger.layers_of_nodes(self._first_node, self._layer_of_weight)
        for block in self._of_the_step:
            if block.device == device:
                holding.size += block.size
                holding.in_graphs += block.size * (block.node is not None)
                if layer := layers.get(block.node):
                    holding.by_layer[layer] += block.size
        return holding

    def _drop_what_cannot_be_on_it(self, holdings: list[Holding], kept: list[Holding]) -> None:
        """Where more was found than the allocator has given out, leave out datasets, and then the farthest holders."""
        if self._allocator.is_host or self._allocator.allocated is None:
            return
        excess = sum(holding.size for holding in holdings) - self._allocator.allocated
        for holding in sorted(kept, key=lambda holding: holding.is_data)[::-1]:
            if 2 * excess > holding.size:
                excess, holding.size = excess - holding.size, 0

    def _on_the_heap(self, device: torch.device | None, unfound: int) -> Iterator[Holding]:
        strays = [tensor for tensor in instances_of(Tensor) if tensor.device == device and self._search.is_new(tensor)]
        alive = reachable(self._crash.frames) if sum(map(_bytes_shown, strays)) * 10 > unfound else set(map(id, strays))
        for kind, name in _STRAYS.items():
            tensors = (tensor for tensor in strays if (id(tensor) in alive) == (kind is Held.UNNAMED))
            size = _size([block for tensor in tensors for block in self._ledger.claim_with_graph(tensor)], device)
            if self._allocator.is_host or size <= 1.25 * unfound:  # else they cannot all be the allocator's
                yield Holding(kind, name, size)


EARLIER_ERROR = "the traceback of an earlier error"
_STRAYS = {
    Held.UNNAMED: "tensors that no variable of this run leads to",
    Held.GARBAGE: "tensors that nothing in Python leads to any more",
}


def _values_in(frame: FrameType) -> list[Any]:
    return list(variables(frame).values())


def _size(blocks: Iterable[Block], device: torch.device | None) -> int:
    return sum(block.size for block in blocks if block.device == device)


def _bytes_shown(array: Any) -> int:
    return int(array.nbytes if has_type(array, np.ndarray) else array.numel() * array.element_size())


def _holder_of(leaf: Part) -> Part:
    """The part to name for a tensor: past attributes, and into a collection only where one item is most of it."""
    path = leaf.path()
    for whole, part in pairwise(path):
        is_dominant = part.size >= _DOMINANT * whole.size and part is not leaf
        if not (part.access.startswith(".") or (part.access and is_dominant)):
            return whole
    return leaf


def _name_of(holder: Part) -> str:
    """Spell the path to a holder. A long one is cut to its last attribute, with the class that has it."""
    path = holder.path()
    if " " in path[0].access:
        return path[0].access
    last = max((at for at, part in enumerate(path) if part.access.startswith(".")), default=0)
    if last and (len(path) > _LONGEST_PATH or path[0].access == "self"):
        return f"`{type(path[last - 1].value).__name__}{''.join(part.access for part in path[last:])}`"
    return f"`{''.join(part.access for part in path)}`"
