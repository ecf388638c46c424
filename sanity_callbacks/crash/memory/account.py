"""Sums a device's memory by holder, in the user's names. The result holds only text and numbers."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sanity_callbacks.authors import package_of
from sanity_callbacks.crash.memory.allocator import Allocator, allocator_of
from sanity_callbacks.crash.memory.claims import EARLIER_ERROR, Claims, Held
from sanity_callbacks.crash.memory.ledger import MOST_NODES, Block, bytes_shown, plain
from sanity_callbacks.crash.memory.search import Part, lies_behind_a_cycle, reachable
from sanity_callbacks.crash.view import Crash, Phase
from sanity_callbacks.introspect import graph_internals, torch_internals
from sanity_callbacks.introspect.containers import has_type
from sanity_callbacks.introspect.descriptions import briefly
from sanity_callbacks.introspect.weak import instances_of
from sanity_callbacks.step.view import Step

_DOMINANT = 0.75  # of a collection's bytes, for one item to be named in its place
_NEARLY_ALL = 0.8  # of what is allocated, after which the heap is not searched
_MANY = 4  # results of a model in one list, which are no single step's
_LONGEST_PATH = 3
_STRAYS = {
    Held.UNNAMED: "what no variable of this run leads to",
    Held.GATHERED: "what a running call or a library holds",
    Held.GARBAGE: "garbage in reference cycles",
}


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
    names_inside: tuple[str, ...] = ()  # of the variable, the attributes and the packages on the way to that one
    is_model: bool = False
    is_data: bool = False
    is_pile: bool = False  # a list of many, as a loop appends to
    is_sampled: bool = False  # it has so many items that the figures are estimates
    by_layer: Counter[str] = field(default_factory=Counter)


@dataclass
class Account:
    """The holders, largest first, beside the allocator's figures."""

    allocator: Allocator
    holdings: list[Holding]
    trainable: int  # bytes of the weights that get a gradient
    untrained: set[str]  # the layers that have such weights, and that no optimizer updates, beside some that it does
    long_graph: str  # the variable whose graph is too long to be counted whole, if there is one

    def size_of(self, *kinds: Held) -> int:
        return sum(holding.size for holding in self.holdings if holding.kind in kinds)

    @property
    def found(self) -> int:
        return self.size_of(*Held) + self.allocator.freed

    @property
    def covers_most(self) -> bool:
        return self.allocator.in_use is not None and 2 * self.found >= self.allocator.in_use


def account_for(step: Step, crash: Crash, first_node: int) -> Account:
    """Take the account. What the autograd nodes from number `first_node` on hold belongs to the running step."""
    allocator = allocator_of(crash.error, crash.history.resident_at_start)
    claims = Claims(step, crash, counts_arrays=allocator.is_host)
    device = _device(claims, allocator)
    of_the_step, kept = list(claims.running), []
    is_trained_on = crash.phase is Phase.BACKWARD and not step.has_trained
    for holder, members in _by_holder(claims, device).items():
        is_no_step = holder.path()[0].access == EARLIER_ERROR or (_is_pile(holder, members) and not is_trained_on)
        earlier: list[Block] = []
        for block in (block for _, blocks in members for block in blocks):
            is_earlier = block.node is None or is_no_step or graph_internals.number_of(block.node) < first_node
            (earlier if is_earlier else of_the_step).append(block)
        kept.append(_kept(holder, [part for part, _ in members], earlier))
    fixed = [Holding(kind, name, _size(blocks, device)) for (kind, name), blocks in claims.fixed.items()]
    for weights in (holding for holding in fixed if holding.kind is Held.WEIGHTS):
        for layer, blocks in claims.trainable.values():
            weights.by_layer[layer] += _size(blocks, device) * bool(layer)
    holdings = [*fixed, _activations(claims, [block for block in of_the_step if block.device == device], first_node)]
    unfound = (allocator.allocated or 0) - allocator.freed - sum(holding.size for holding in (*holdings, *kept))
    if allocator.allocated is not None and not allocator.is_host:
        kept = _within_the_allocators_figure(kept, -unfound)
    is_sampled = any(holding.is_sampled and holding.size > unfound / 10 for holding in kept)  # its rest would be strays
    if unfound > (1 - _NEARLY_ALL) * (allocator.allocated or 0) and not is_sampled:
        with suppress(MemoryError):  # the search needs some of the host's
            kept += _on_the_heap(claims, crash, device, math.inf if allocator.is_host else unfound)
    holdings = sorted((one for one in (*holdings, *kept) if one.size), key=lambda holding: -holding.size)
    trained = {layer for key, (layer, _) in claims.trainable.items() if key in claims.optimized}
    untrained = {layer for layer, _ in claims.trainable.values()} - trained if trained else set()
    trainable = sum(_size(blocks, device) for _, blocks in claims.trainable.values())
    nodes, variable = claims.longest_graph
    return Account(
        allocator, holdings, trainable, untrained, variable.access if variable and 2 * nodes > MOST_NODES else ""
    )


def _device(claims: Claims, allocator: Allocator) -> torch.device | None:
    """The device that the error names. If that is not in use, as under a limit of a test's, the one that is."""
    sizes: Counter[torch.device] = Counter()
    for blocks in (*claims.fixed.values(), claims.running, *(blocks for _, blocks in claims.named)):
        for block in blocks:
            sizes[block.device] += block.size
    named = allocator.device
    fitting = [one for one in sizes if named and one.type == named.type and named.index in (None, one.index)]
    if not fitting and named and (named.type == "cpu" or torch_internals.is_initialized(named.type)):
        return named
    return max(fitting or sizes, key=lambda device: (device.type != "cpu", sizes[device]), default=torch.device("cpu"))


def _by_holder(claims: Claims, device: torch.device | None) -> dict[Part, list[tuple[Part, list[Block]]]]:
    found = [(part, here) for part, blocks in claims.named if (here := [b for b in blocks if b.device == device])]
    for part, blocks in found:
        size = _size(blocks, device)
        for around in part.path():
            around.size += size
    groups = defaultdict(list)
    for part, blocks in found:
        groups[_holder_of(part)].append((part, blocks))
    return groups


def _is_pile(holder: Part, members: Sized) -> bool:
    return has_type(holder.value, list | deque) and len(members) >= _MANY


def _kept(holder: Part, parts: list[Part], blocks: list[Block]) -> Holding:
    largest = max(parts, key=lambda part: part.size)
    path, is_model = largest.path(), has_type(largest.value, nn.Parameter | Optimizer)
    inside = [part.access for part in path[len(holder.path()) :]]
    where = f" at `{''.join(inside)}`" if len(inside) > 1 and all(inside) else ""
    owners = (path[0].owner, *(part.value for part in path))
    return Holding(
        Held.KEPT,
        _name_of(holder),
        sum(block.size for block in blocks),
        sum(block.size for block in blocks if block.node is not None),
        holder.tensors,
        holder.shown,
        "" if is_model else briefly(largest.value) + where,
        (*(part.access.rpartition(".")[2] for part in path), *(package_of(type(owner)) for owner in owners)),
        is_model,
        holder.is_data,
        _is_pile(holder, parts),
        any(part.stands_for > 1 for part in parts),
    )


def _activations(claims: Claims, blocks: list[Block], first_node: int) -> Holding:
    holding, layers = Holding(Held.STEP, "this step's batch and activations"), claims.ledger.layers_of_nodes(first_node)
    for block in blocks:
        holding.size += block.size
        holding.in_graphs += block.size * (block.node is not None)
        if layer := layers.get(block.node):
            holding.by_layer[layer] += block.size
    return holding


def _within_the_allocators_figure(kept: list[Holding], excess: int) -> list[Holding]:
    """Where more was found than the allocator has given out, leave out datasets, and then the farthest holders."""
    left = []
    for holding in sorted(kept, key=lambda holding: holding.is_data)[::-1]:
        if holding.is_sampled and 0 < excess < holding.size:  # its items share more memory than the sample's do
            left.append(replace(holding, size=holding.size - excess))
            excess = 0
        elif 2 * excess > holding.size:
            excess -= holding.size
        else:
            left.append(holding)
    return left


def _on_the_heap(claims: Claims, crash: Crash, device: torch.device | None, unfound: float) -> Iterator[Holding]:
    """The tensors that no name has led to: those that something else does, and those that nothing does."""
    strays = [one for one in instances_of(Tensor) if plain(one).device == device and claims.search.is_new(one)]
    strays.sort(key=bytes_shown, reverse=True)
    alive = reachable(crash.frames) if strays else set()
    for is_alive in (True, False):
        sizes = {
            at: size
            for at, tensor in enumerate(strays)
            if (id(tensor) in alive) == is_alive and (size := _size(claims.ledger.claim_with_graph(tensor), device))
        }
        if not sizes or sum(sizes.values()) > 1.25 * unfound:  # they cannot all be the allocator's
            continue
        largest = max(sizes, key=sizes.__getitem__)
        kind = Held.UNNAMED if is_alive else Held.GARBAGE if lies_behind_a_cycle(strays, largest) else Held.GATHERED
        yield Holding(kind, _STRAYS[kind], sum(sizes.values()), tensors=len(sizes), largest=briefly(strays[largest]))


def _size(blocks: Iterable[Block], device: torch.device | None) -> int:
    return sum(block.size for block in blocks if block.device == device)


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
